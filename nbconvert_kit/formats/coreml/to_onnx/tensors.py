"""Operators that make, reshape, cut and join tensors."""

from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.coreml.to_onnx.builder import Builder, Value
from nbconvert_kit.formats.coreml.to_onnx.table import reads
from nbconvert_kit.hub import composites
from nbconvert_kit.hub.composites import BEFORE_START, END

Ints = Sequence[int]
Mask = Sequence[bool]
ZERO = np.zeros((), np.float32)


@reads("shape")
def shape_of(builder: Builder, x: Value) -> Value:
    return builder.cast(builder.sizes(x), np.int32)


@reads("fill")
def fill(builder: Builder, shape: Value, value: Array = ZERO) -> Value:
    return builder.full(shape, value)


@reads("fill_like")
def fill_like(builder: Builder, ref_tensor: Value, value: Array = ZERO) -> Value:
    return builder.full(builder.sizes(ref_tensor), value)


@reads("range_1d")
def range_1d(builder: Builder, start: Value, end: Value, step: Value) -> Value:
    scalars = [builder.reshape(bound, []) if builder.rank(bound) else bound for bound in (start, end, step)]
    return builder.add("Range", *scalars)


@reads("reshape")
def reshape(builder: Builder, x: Value, shape: Value) -> Value:
    if isinstance(shape, np.ndarray) and 0 in shape and len(shape) != builder.rank(x):
        # A zero stands for the size that is as far from the last axis; ONNX counts from the first.
        kept = builder.fold("Concat", np.ones(len(shape), np.int64), builder.sizes(x), axis=0)
        aligned = builder.fold("Gather", kept, np.arange(-len(shape), 0))
        return builder.reshape(x, builder.fold("Where", shape == 0, aligned, shape.astype(np.int64)))
    return builder.add("Reshape", x, builder.cast(shape, np.int64))


@reads("reshape_like")
def reshape_like(
    builder: Builder,
    x: Value,
    ref_tensors: Sequence[Value],
    begins: Sequence[Array],
    ends: Sequence[Array],
    end_masks: Sequence[Array],
) -> Value:
    parts = []
    for reference, begin, end, is_open in zip(ref_tensors, begins, ends, end_masks, strict=True):
        parts.append(builder.sizes(reference, int(begin), None if is_open else int(end)))
    return builder.reshape(x, *parts)


@reads("flatten2d")
def flatten2d(builder: Builder, x: Value, *, axis: int = 1) -> Value:
    return builder.add("Flatten", x, axis=axis)


@reads("expand_dims")
def expand_dims(builder: Builder, x: Value, *, axes: Ints) -> Value:
    return builder.add("Unsqueeze", x, axes)


@reads("squeeze")
def squeeze(builder: Builder, x: Value, *, axes: Ints | None = None) -> Value:
    shape = builder.shape(x)
    if axes is None:
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    # Core ML passes over an axis that is known to be longer than 1.
    axes = [axis for axis in axes if shape[axis] == 1 or not isinstance(shape[axis], int)]
    return builder.add("Squeeze", x, axes) if axes else x


@reads("transpose")
def transpose(builder: Builder, x: Value, *, perm: Ints) -> Value:
    return builder.add("Transpose", x, perm=[axis % len(perm) for axis in perm])


@reads("tile")
def tile(builder: Builder, x: Value, reps: Value) -> Value:
    return builder.add("Tile", x, builder.cast(reps, np.int64))


@reads("stack")
def stack(builder: Builder, values: Sequence[Value], *, axis: int) -> Value:
    return builder.add("Concat", *(builder.add("Unsqueeze", x, [axis]) for x in values), axis=axis)


@reads("concat")
def concat(builder: Builder, values: Sequence[Value], *, axis: int, interleave: bool = False) -> Value:
    first = values[0]
    if builder.rank(first) == 0:
        return stack(builder, values, axis=0)
    if not interleave:
        return builder.add("Concat", *values, axis=axis)
    axis %= builder.rank(first)
    stacked = stack(builder, values, axis=axis + 1)
    return builder.reshape(stacked, builder.sizes(first, 0, axis), [-1], builder.sizes(first, axis + 1))


@reads("split")
def split(
    builder: Builder, x: Value, split_sizes: Value | None = None, *, axis: int, num_splits: int = 0
) -> list[str]:
    if split_sizes is None:
        return builder.add_many("Split", x, outputs=num_splits, axis=axis, num_outputs=num_splits)
    (count,) = builder.fixed_sizes(split_sizes)
    return builder.add_many("Split", x, builder.cast(split_sizes, np.int64), outputs=count, axis=axis)


def _sliced(builder: Builder, x: Value, starts: Value, ends: Value, steps: Array) -> Value:
    if isinstance(starts, str) or isinstance(ends, str):
        return builder.add("Slice", x, starts, ends, np.arange(len(steps)), steps)
    axes = np.flatnonzero((starts != 0) | (ends != END) | (steps != 1))
    return builder.add("Slice", x, starts[axes], ends[axes], axes, steps[axes]) if axes.size else x


@reads("slice_by_index")
def slice_by_index(
    builder: Builder,
    x: Value,
    begin: Value,
    end: Value,
    *,
    stride: Ints = (),
    begin_mask: Mask = (),
    end_mask: Mask = (),
    squeeze_mask: Mask = (),
) -> Value:
    unmasked = [False] * builder.rank(x)
    is_squeezed = np.array(squeeze_mask or unmasked)
    steps = np.where(is_squeezed, 1, stride or 1).astype(np.int64)
    open_starts = np.where(steps > 0, 0, -1)
    open_ends = np.where(steps > 0, END, BEFORE_START)
    starts = builder.fold(
        "Where", np.array(begin_mask or unmasked), open_starts, builder.cast(begin, np.int64)
    )
    ends = builder.fold("Where", np.array(end_mask or unmasked), open_ends, builder.cast(end, np.int64))
    if not is_squeezed.any():
        return _sliced(builder, x, starts, ends, steps)
    # A squeezed axis takes the one element at its start.
    is_last = builder.fold("Equal", starts, -1)
    after_starts = builder.fold("Where", is_last, END, builder.fold("Add", starts, 1))
    ends = builder.fold("Where", is_squeezed, after_starts, ends)
    return builder.add("Squeeze", _sliced(builder, x, starts, ends, steps), np.flatnonzero(is_squeezed))


@reads("slice_by_size")
def slice_by_size(builder: Builder, x: Value, begin: Value, size: Value) -> Value:
    begin, size = builder.cast(begin, np.int64), builder.cast(size, np.int64)
    if isinstance(begin, str) or (begin < 0).any():
        from_the_end = builder.fold("Add", begin, builder.sizes(x))
        begin = builder.fold("Where", builder.fold("Less", begin, 0), from_the_end, begin)
    takes_the_rest = builder.fold("Equal", size, -1)
    ends = builder.fold("Where", takes_the_rest, END, builder.fold("Add", begin, size))
    return _sliced(builder, x, begin, ends, np.ones(builder.rank(x), np.int64))


@reads("slice_update")
def slice_update(
    builder: Builder,
    x: Value,
    update: Value,
    begin: Value,
    end: Value,
    *,
    stride: Ints = (),
    begin_mask: Mask = (),
    end_mask: Mask = (),
    squeeze_mask: Mask = (),
) -> Value:
    """Slices a tensor that holds each element's flat position, and scatters to those."""
    positions = builder.reshape(builder.add("Range", 0, builder.add("Size", x), 1), builder.sizes(x))
    builder.declare(positions, TensorSpec(positions, np.dtype(np.int64), builder.shape(x)))
    chosen = slice_by_index(
        builder,
        positions,
        begin,
        end,
        stride=stride,
        begin_mask=begin_mask,
        end_mask=end_mask,
        squeeze_mask=squeeze_mask,
    )
    flat = [builder.reshape(operand, [-1]) for operand in (x, chosen, update)]
    return builder.reshape(builder.add("ScatterElements", *flat), builder.sizes(x))


@reads("reverse")
def reverse(builder: Builder, x: Value, *, axes: Ints | None = None) -> Value:
    axes = range(builder.rank(x)) if axes is None else axes
    return builder.add("Slice", x, [-1] * len(axes), [BEFORE_START] * len(axes), list(axes), [-1] * len(axes))


@reads("reverse_sequence")
def reverse_sequence(
    builder: Builder, x: Value, lengths: Value, *, seq_axis: int = 0, batch_axis: int = 0
) -> Value:
    first = [batch_axis % builder.rank(x), seq_axis % builder.rank(x)]
    order = first + [axis for axis in range(builder.rank(x)) if axis not in first]
    moved = builder.add("Transpose", x, perm=order)
    y = builder.add("ReverseSequence", moved, builder.cast(lengths, np.int64), batch_axis=0, time_axis=1)
    return builder.add("Transpose", y, perm=np.argsort(order).tolist())


@reads("pad")
def pad(
    builder: Builder, x: Value, pad: Value, *, mode: str = "constant", constant_val: float = 0.0
) -> Value:
    rank = builder.rank(x)
    # Core ML has a pair for each of the last axes. ONNX has all the amounts before, then all those after.
    leading = np.zeros(2 * rank - builder.fixed_sizes(pad)[0], np.int64)
    pairs = builder.fold("Concat", leading, builder.cast(pad, np.int64), axis=0)
    pads = builder.fold("Gather", pairs, np.arange(2 * rank).reshape(rank, 2).T.ravel())
    mode = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}[mode]
    return builder.add("Pad", x, pads, builder.like(x, constant_val), mode=mode)


@reads("sliding_windows")
def sliding_windows(builder: Builder, x: Value, *, axis: int, size: int, stride: int = 1) -> Value:
    length = builder.fold("Gather", builder.sizes(x, axis % builder.rank(x)), 0)
    starts = builder.add("Range", 0, builder.fold("Sub", length, size - 1), stride)
    indices = builder.add("Add", builder.reshape(starts, [-1, 1]), np.arange(size))
    return builder.add("Gather", x, indices, axis=axis)


@reads("band_part")
def band_part(builder: Builder, x: Value, *, lower: int = -1, upper: int = -1) -> Value:
    banded: Value = composites.band(builder, x, lower, upper)
    return banded
