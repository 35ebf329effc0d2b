"""Depthwise convolutions in parts that XNNPACK has a depthwise kernel for.

That kernel takes one filter of up to 25 taps for each channel. Any other layer runs as one small
convolution for each channel, which is many times slower.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas.windows import padded, padding_of
from nbconvert_kit.lowering.graph import Node, Value, are_fixed
from nbconvert_kit.lowering.rebuild import build

_MOST_TAPS = 25
_FEWEST_CHANNELS = 8
"""The kernel's vectors run along the channels, so it gains nothing on a few."""
_MOST_FILTERS = 2
"""With more for each channel, interleaving the results takes as long as is saved."""
_MOST_PARTS = 64


def in_parts(layer: Node) -> Value | None:
    """For a stored two-dimensional kernel."""
    outputs, inputs = layer.inputs[1].shape[:2]
    filters = outputs // layer["group"]
    if inputs != 1 or layer["group"] < _FEWEST_CHANNELS:
        return None
    if filters == 1:
        return _by_taps(layer)
    # A reshape to free sizes would take the layers after it out of XNNPACK.
    if 1 < filters <= _MOST_FILTERS and are_fixed(*layer.output.shape[1:]):
        return _by_filters(layer, filters)
    return None


def _by_filters(layer: Node, filters: int) -> Value:
    """The first filter of every channel, then the second, and so on. The results are then interleaved."""
    x, weight, bias = layer.inputs
    parts = []
    for first in range(filters):
        own_weight = ops.slice_axis(weight, 0, first, step=filters)
        own_bias = None if bias is None else ops.slice_axis(bias, 0, first, step=filters)
        part = build(layer, [x, own_weight, own_bias])
        summed = _by_taps(part.node)
        parts.append(part if summed is None else summed)

    joined = ops.move_axis(ops.concat(*parts, axis=1), 1, -1)
    batch, height, width, _ = joined.shape
    by_filter = ops.reshape(joined, (batch, height * width, filters, layer["group"]))
    interleaved = ops.reshape(ops.move_axis(by_filter, 2, 3), joined.shape)
    return ops.move_axis(interleaved, -1, 1)


def _by_taps(layer: Node) -> Value | None:
    """A sum of dilated kernels, each of which has every n-th row and every m-th column."""
    kernel = layer.inputs[1].shape[2:]
    if math.prod(kernel) <= _MOST_TAPS:
        return None
    steps = _fewest_steps(*kernel)
    before, after = padding_of(layer)
    if math.prod(steps) > _MOST_PARTS or not are_fixed(*before, *after):
        return None
    parts = [_taps_from(layer, firsts, steps) for firsts in itertools.product(*map(range, steps))]
    return functools.reduce(ops.add, parts)


def _fewest_steps(height: int, width: int) -> tuple[int, int]:
    options = [
        (math.ceil(height / (_MOST_TAPS // columns)), math.ceil(width / columns))
        for columns in range(min(width, _MOST_TAPS), 0, -1)
    ]
    return min(options, key=math.prod)


def _taps_from(layer: Node, firsts: Sequence[int], steps: Sequence[int]) -> Value:
    """The taps that it leaves out at the kernel's ends cancel against the padding."""
    x, weight, bias = layer.inputs
    before, after = map(list, padding_of(layer))
    dilations = list(layer["dilations"])
    for index, (first, step) in enumerate(zip(firsts, steps, strict=True)):
        taps_after_last = (weight.shape[index + 2] - 1 - first) % step
        before[index] -= first * dilations[index]
        after[index] -= taps_after_last * dilations[index]
        dilations[index] *= step
        weight = ops.slice_axis(weight, index + 2, first, step=step)

    if min(before + after) < 0:
        x = _padded_or_cut(x, before, after)
        before = after = [0, 0]
    inputs = [x, weight, None if any(firsts) else bias]
    return build(layer, inputs, dilations=dilations, before=before, after=after, same=False)


def _padded_or_cut(x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
    """A negative amount is cut off. That comes second, since it may be more than a short input has."""
    x = padded(x, [max(amount, 0) for amount in before], [max(amount, 0) for amount in after])
    starts = [max(-amount, 0) for amount in before]
    ends = [amount if amount < 0 else None for amount in after]
    return ops.crop(x, starts=[0, 0, *starts], ends=[None, None, *ends], steps=[1] * 4)
