"""A transposed convolution as plain ones, which XNNPACK runs about three times as fast.

With a stride of s, each input position makes a block of s by s results. A place in that block, its phase,
takes every s-th tap of the kernel. So each phase is a convolution, and the phases are then interleaved.
"""

import math

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Node, Value, constant


def by_phases(layer: Node) -> Value:
    """For a stored two-dimensional kernel and fixed sizes."""
    batch, channels, _, width = layer.output.shape
    row_groups, column_groups = map(_phase_groups, layer.inputs[1].shape[2:], layer["strides"])
    bands = [
        ops.concat(*(_phases(layer, rows, columns) for columns in column_groups), axis=3)
        for rows in row_groups
    ]
    blocks = ops.transpose(ops.concat(*bands, axis=2), (0, 2, 1, 3))
    padded_width = math.ceil(width / layer["strides"][1]) * layer["strides"][1]
    image = ops.move_axis(ops.reshape(blocks, (batch, -1, padded_width, channels)), -1, 1)
    return ops.crop(image, starts=[0] * 4, ends=layer.output.shape, steps=[1] * 4)


def _phase_groups(taps: int, stride: int) -> list[range]:
    """The phases with equally many taps, which can share one convolution."""
    return [phases for phases in (range(taps % stride), range(taps % stride, stride)) if phases]


def _phases(layer: Node, rows: range, columns: range) -> Value:
    """As [rows of blocks, columns of blocks, row phases, column phases times channels]."""
    x, weight, bias = layer.inputs
    row_stride, column_stride = layer["strides"]
    kernels = []
    for row in rows:
        for column in columns:
            taps = weight.data[:, :, row::row_stride, column::column_stride]
            kernels.append(constant(taps[:, :, ::-1, ::-1].swapaxes(0, 1), sources=[weight]))
    biases = None if bias is None else ops.tile(bias, repeats=[len(kernels)])

    before = [size - 1 for size in kernels[0].shape[2:]]
    after = [(size - 1) // stride for size, stride in zip(weight.shape[2:], layer["strides"], strict=True)]
    filters = ops.concat(*kernels, axis=0)
    y = ops.conv(x, filters, biases, strides=(1, 1), dilations=(1, 1), before=before, after=after)
    return ops.reshape(ops.move_axis(y, 1, -1), (-1, y.shape[3], len(rows), y.shape[1] // len(rows)))
