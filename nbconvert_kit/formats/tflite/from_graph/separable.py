"""Two-dimensional windows as one along the rows and then one down the columns, where that is faster."""

import math

import numpy as np

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Attribute, Node, Value, constant
from nbconvert_kit.lowering.rebuild import build

OUTPUTS_AT_ONCE = 8
"""XNNPACK takes as long for one output channel as for this many, or for more where vectors are wider."""
_FEWEST_INPUTS = 16
"""With fewer, writing the results takes the time, and two steps write more."""
_LARGEST_SHARE = 0.8
"""Of a convolution's work, which its two steps may take."""
_NEUTRAL = {"kernel": 1, "strides": 1, "dilations": 1, "before": 0, "after": 0}


def pool(layer: Node) -> Value | None:
    """Before: Pool(5, 5)    After: Pool(1, 5) -> Pool(5, 1)"""
    (x,) = layer.inputs
    if not x.is_static:
        return None
    height, width = layer["kernel"]
    input_rows, output_rows = x.shape[2], layer.output.shape[2]
    reads_in_two_steps = input_rows * width + output_rows * height
    if 2 * reads_in_two_steps > output_rows * height * width:
        return None
    rows = build(layer, [x], **_only_along(layer, axis=1))
    return build(layer, [rows], **_only_along(layer, axis=0))


def narrow_convolution(layer: Node) -> Value | None:
    """One with few outputs, as at the end of an image decoder. Each row of its kernel becomes an output.

    Before:  Conv(3, 3) to 2 channels
    After:   Conv(1, 3) to 6 channels -> Conv(3, 1) of zeros and ones, which adds the rows up
    """
    x, weight, bias = layer.inputs
    outputs, inputs, height, width = weight.shape
    partial_sums = outputs * height
    if not 0 < outputs < OUTPUTS_AT_ONCE or inputs < _FEWEST_INPUTS or layer["strides"][0] > 1:
        return None
    work_in_two_steps = math.ceil(partial_sums / OUTPUTS_AT_ONCE) * width * inputs + height * partial_sums
    if work_in_two_steps > _LARGEST_SHARE * height * width * inputs:
        return None
    kernel_rows = ops.reshape(ops.move_axis(weight, 2, 1), (partial_sums, inputs, 1, width))
    adder = np.eye(partial_sums, dtype=FLOAT).reshape(outputs, height, partial_sums, 1).swapaxes(1, 2)
    rows = build(layer, [x, kernel_rows, None], **_only_along(layer, axis=1))
    return build(layer, [rows, constant(adder), bias], **_only_along(layer, axis=0))


def _only_along(layer: Node, axis: int) -> dict[str, Attribute]:
    """The settings of its window on one spatial axis, with the other left as it is."""
    return {
        key: (layer[key][0], neutral) if axis == 0 else (neutral, layer[key][1])
        for key, neutral in _NEUTRAL.items()
        if key in layer.attributes
    }
