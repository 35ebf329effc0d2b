"""Operators that move, join, split and make tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.hub import composites
from nbconvert_kit.hub.builder import Operand
from nbconvert_kit.hub.composites import BEFORE_START
from nbconvert_kit.hub.tensorflow.analysis.shapes import is_square
from nbconvert_kit.hub.tensorflow.graph import COPIES
from nbconvert_kit.hub.tensorflow.to_onnx.elementwise import Formula, shared_layout
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import (
    Entry,
    Laid,
    Permutation,
    Result,
    Tensor,
    kernel,
    simplified,
    without_axes,
)

_NON_ZERO_TYPES = tuple(map(np.dtype, ("bool", "float32", "int32", "int64", "uint8")))
"""Those for which onnxruntime has a NonZero."""
_WHERE_LACKS = tuple(map(np.dtype, ("int16", "uint16", "uint64")))

kernel(" ".join(COPIES))(lambda builder, x, *_: x)
kernel("IdentityN")(lambda builder, *inputs: list(inputs))
kernel("BroadcastTo")(lambda builder, x, shape: builder.add("Expand", x, builder.vector(shape)))
kernel("Empty")(lambda builder, shape: builder.filled(shape, 0, builder.result.dtype))


@kernel("ZerosLike OnesLike")
def filled_like(builder: Emitter, x: Tensor) -> Laid:
    number = np.array(1 if builder.kind == "OnesLike" else 0, x.dtype)
    return Laid(builder.full(builder.shape_of(x.name), number), x.permutation)


@kernel("Fill")
def fill(builder: Emitter, shape: Tensor, value: Tensor) -> str:
    if value.fact.is_constant:
        return builder.filled(shape, value.value, value.dtype)
    return builder.add("Expand", value, builder.vector(shape))


@kernel("Size Rank")
def count(builder: Emitter, x: Tensor) -> Operand:
    counted = x.name if builder.kind == "Size" else builder.shape_of(x.name)
    return builder.cast(builder.add("Size", counted), builder.result.dtype)


@kernel("Shape ShapeN VariableShape")
def shape(builder: Emitter, *inputs: Tensor) -> list[str]:
    results = []
    for x in inputs:
        if x.permutation or x.fact.is_constant:
            sizes = builder.operand(builder.vector(builder.shape_entries(x)))
        else:
            sizes = builder.shape_of(x.name)
        results.append(builder.cast(sizes, builder.result.dtype))
    return results


@kernel("Where")
def true_positions(builder: Emitter, x: Tensor) -> str:
    mask = x if x.dtype in _NON_ZERO_TYPES else builder.cast(x, bool)
    return builder.add("Transpose", builder.add("NonZero", mask), perm=[1, 0])


def _in_layout(entries: Sequence[Entry], permutation: Permutation) -> list[Entry]:
    return list(entries) if permutation is None else [entries[axis] for axis in permutation]


@kernel("Transpose")
def transpose(builder: Emitter, x: Tensor, order: Tensor) -> Laid:
    """Costs nothing yet: only the record of how the tensor is held changes."""
    rank = len(order.value)
    axes = [axis % rank for axis in order.value.tolist()]
    return Laid(x.name, simplified([axes.index(axis) for axis in x.permutation or range(rank)]))


@kernel("Reshape")
def reshape(builder: Emitter, x: Tensor, shape: Tensor) -> Result:
    # A layout that moves only axes of size 1 has the elements in TensorFlow's order.
    long_axes = [axis for axis in x.permutation or () if x.shape[axis] != 1]
    elements = x.name if x.permutation and long_axes == sorted(long_axes) else x
    inferred = builder.results[0].shape
    if inferred is None:
        return builder.add("Reshape", elements, builder.vector(shape), allowzero=1)
    if inferred == x.fact.shape:
        return x
    given = builder.entries(shape)
    sizes = [size if isinstance(size, int) else entry for size, entry in zip(inferred, given, strict=True)]
    return builder.reshaped(elements, sizes)


@kernel("Squeeze")
def squeeze(builder: Emitter, x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Result:
    if not squeeze_dims and builder.results[0].shape is None:
        return builder.add("Squeeze", x)
    axes = list(squeeze_dims) or [axis for axis, size in enumerate(x.shape) if size == 1]
    if not axes:
        return x
    held_axes = list(map(x.axis, axes))
    return Laid(builder.add("Squeeze", x.name, held_axes), without_axes(x.permutation, axes))


@kernel("ExpandDims")
def expand_dims(builder: Emitter, x: Tensor, axis: Tensor) -> Laid:
    new_axis = axis.value.item()
    if x.permutation is None:
        return Laid(builder.add("Unsqueeze", x.name, [new_axis]), None)
    new_axis %= x.rank + 1
    order = [old + 1 if old >= new_axis else old for old in x.permutation]
    # In front of the axis that follows it, which keeps [batch, channels, *space] as it is.
    place = order.index(new_axis + 1) if new_axis < x.rank - 1 else x.rank
    order.insert(place, new_axis)
    return Laid(builder.add("Unsqueeze", x.name, [place]), simplified(order))


@kernel("ConcatV2")
def concatenate(builder: Emitter, *operands: Tensor) -> Laid:
    *parts, axis = operands
    layout = shared_layout(*parts)
    held_axis = replace(parts[0], permutation=layout).axis(axis.value.item())
    return Laid(builder.add("Concat", *(builder.laid(x, layout) for x in parts), axis=held_axis), layout)


kernel("Concat")(lambda builder, axis, *parts: concatenate(builder, *parts, axis))


@kernel("Pack")
def pack(builder: Emitter, *parts: Tensor, axis: int = 0) -> str:
    rows = [
        np.expand_dims(x.value, axis) if x.fact.is_constant else builder.add("Unsqueeze", x, [axis])
        for x in parts
    ]
    return builder.add("Concat", *rows, axis=axis) if len(rows) > 1 else builder.operand(rows[0])


@kernel("Unpack")
def unpack(builder: Emitter, x: Tensor, *, num: int, axis: int = 0) -> list[Laid]:
    layout = without_axes(x.permutation, [axis])
    rows = builder.add_many("Split", builder.held(x), [1] * num, axis=x.axis(axis), outputs=num)
    return [Laid(builder.add("Squeeze", row, [x.axis(axis)]), layout) for row in rows]


@kernel("Split")
def split(builder: Emitter, axis: Tensor, x: Tensor, *, num_split: int) -> list[Laid]:
    held_axis = x.axis(axis.value.item())
    parts = builder.add_many(
        "Split", builder.held(x), axis=held_axis, num_outputs=num_split, outputs=num_split
    )
    return [Laid(part, x.permutation) for part in parts]


@kernel("SplitV")
def split_by_sizes(builder: Emitter, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Laid]:
    lengths = builder.entries(sizes)
    along = axis.value.item()
    if -1 in lengths:  # which takes the rest
        rest = builder.shape_entries(x)[along]
        for length in lengths:
            if length != -1:
                rest = builder.compute("Sub", rest, length)
        lengths[lengths.index(-1)] = rest
    parts = builder.add_many(
        "Split", builder.held(x), builder.vector(lengths), axis=x.axis(along), outputs=len(lengths)
    )
    return [Laid(part, x.permutation) for part in parts]


@kernel("Pad PadV2 MirrorPad")
def pad(
    builder: Emitter, x: Tensor, paddings: Tensor, fill: Tensor | None = None, *, mode: str = "CONSTANT"
) -> Laid:
    if mode == "SYMMETRIC" and paddings.value.max() > 1:
        return Laid(_mirrored_with_edges(builder, x, paddings.value.tolist()), x.permutation)
    widths = builder.entries(paddings)
    before, after = _in_layout(widths[0::2], x.permutation), _in_layout(widths[1::2], x.permutation)
    onnx_mode = "edge" if mode == "SYMMETRIC" else mode.lower()
    padded = builder.add("Pad", builder.held(x), builder.vector(before + after), fill, mode=onnx_mode)
    return Laid(padded, x.permutation)


def _mirrored_with_edges(builder: Emitter, x: Tensor, paddings: Sequence[Sequence[int]]) -> str:
    """ONNX's own reflection leaves the edge out."""
    name = builder.held(x)
    for axis, (before, after) in enumerate(paddings):
        held_axis = x.axis(axis)
        parts = [name]
        if before:
            parts.insert(0, builder.add("Slice", name, [before - 1], [BEFORE_START], [held_axis], [-1]))
        if after:
            parts.append(builder.add("Slice", name, [-1], [-after - 1], [held_axis], [-1]))
        if len(parts) > 1:
            name = builder.add("Concat", *parts, axis=held_axis)
    return name


@kernel("Tile")
def tile(builder: Emitter, x: Tensor, counts: Tensor) -> Laid:
    repeats = _in_layout(builder.entries(counts), x.permutation) if x.permutation else counts
    return Laid(builder.add("Tile", builder.held(x), builder.vector(repeats)), x.permutation)


@kernel("Range")
def range_(builder: Emitter, start: Tensor, limit: Tensor, step: Tensor) -> str:
    f = Formula(builder, start.dtype)
    if not f.is_float:
        return f.Range(start, limit, step)
    # A runtime's own Range may count in a higher precision than TensorFlow, and so give one more.
    length = builder.cast(f.Ceil(f.Abs(f.Div(f.Sub(limit, start), step))), np.int64)
    indices = builder.cast(builder.add("Range", 0, length, 1), f.dtype)
    return f.Add(start, f.Mul(indices, step))


@kernel("LinSpace")
def evenly_spaced(builder: Emitter, start: Tensor, stop: Tensor, count: Tensor) -> str:
    f = Formula(builder, start.dtype)
    return f.Add(start, f.Mul(f.Sub(stop, start), np.linspace(0, 1, count.value.item(), dtype=f.dtype)))


@kernel("BroadcastArgs")
def broadcast_shapes(builder: Emitter, left: Tensor, right: Tensor) -> str:
    f = Formula(builder, left.dtype)
    [rank] = builder.result.fixed_shape
    first, second = (f.Pad(x, [rank - x.fixed_shape[0], 0], 1) for x in (left, right))
    return f.Where(f.Equal(first, 1), second, first)


@kernel("OneHot")
def one_hot(
    builder: Emitter, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = -1
) -> Operand:
    # ONNX's own OneHot wraps a negative index round, where TensorFlow's gives no class.
    [count] = builder.entries(depth)
    classes: Operand
    if isinstance(count, int):
        classes = np.arange(count)
    else:
        classes = builder.add("Range", 0, builder.scalar(count), 1)
    if axis != -1 and axis < indices.rank:
        classes = builder.reshaped(classes, [-1] + [1] * (indices.rank - axis))
    is_on = builder.add("Equal", builder.add("Unsqueeze", builder.cast(indices, np.int64), [axis]), classes)
    if on.fact.is_constant and off.fact.is_constant and (on.value, off.value) == (1, 0):
        return builder.cast(is_on, on.dtype)
    if on.dtype in _WHERE_LACKS:
        chosen = builder.add("Where", is_on, builder.cast(on, np.int64), builder.cast(off, np.int64))
        return builder.cast(chosen, on.dtype)
    return composites.where(builder, is_on, on, off, on.dtype)


@kernel("MatrixDiag MatrixDiagV2 MatrixDiagV3")
def diagonal_matrix(builder: Emitter, x: Tensor, *form: Tensor) -> str:
    """`form` is empty, or the diagonal's offset, the numbers of rows and of columns, and the filling."""
    if not all(part.fact.is_constant for part in form[:3]) or not is_square(*(part.fact for part in form)):
        raise UnsupportedError("is not square, or is off the main diagonal")
    places = builder.add("Range", 0, builder.scalar(builder.shape_entries(x)[-1]), 1)
    is_diagonal = builder.add("Equal", builder.add("Unsqueeze", places, [1]), places)
    filling = form[3] if form else np.zeros((), x.dtype)
    return builder.add("Where", is_diagonal, builder.add("Unsqueeze", x, [-1]), filling)


@kernel("MatrixBandPart")
def band(builder: Emitter, x: Tensor, below: Tensor, above: Tensor) -> Result:
    result: Result = composites.band(builder, x, below.value.item(), above.value.item())
    return result
