"""Operators that move elements without changing them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nbconvert_kit.core.specs import Array, inverse
from nbconvert_kit.lowering.graph import (
    FLOAT,
    INT,
    INT32_MAX,
    Dim,
    Number,
    Shape,
    ShapeError,
    Value,
    constant,
    core,
    make,
)
from nbconvert_kit.lowering.ops.folding import fold, fold_or_make, move, move_or_make, pack
from nbconvert_kit.lowering.sizes import dim, dims, fixed, quotient, same, same_shape

__all__ = [
    "along", "arange", "concat", "crop", "expand", "flatten", "full", "inverse", "move_axis", "pad",
    "pad_axis", "random", "reshape", "reverse", "scalar", "size_of", "slice_axis", "split", "squeeze",
    "stack", "take", "tile", "transpose", "unsqueeze", "vector", "with_rank",
]  # fmt: skip


@core("Size")
def size_of(x: Value, *, axis: int) -> Value:
    """The size of one axis, as an int64 scalar."""
    return scalar(x.shape[axis])


@core("Reshape")
def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """In a node, `shape` has -1 for a lone free size, and holds the sizes if several are free."""
    sizes = dims(shape)
    if -1 in sizes:
        rest = quotient(x.shape, [size for size in sizes if size != -1])
        sizes = tuple(rest if size == -1 else size for size in sizes)
    free_count = list(map(type, sizes)).count(Value)
    stated = sizes
    if free_count == 1 and 0 not in sizes:
        stated = tuple(size if type(size) is int else -1 for size in sizes)
        if x.is_static:  # so the free size can be worked out
            return reshape(x, stated)
    if x.is_static and not free_count and math.prod(sizes) != math.prod(x.shape):
        raise ShapeError(f"can't reshape {list(x.shape)} to {list(sizes)}")
    if x.op == "Reshape" and not same_shape(x.shape, sizes):
        (x,) = x.operands("Reshape")
    if same_shape(x.shape, sizes):
        return x
    return move_or_make("Reshape", lambda array: array.reshape(sizes), [x], sizes, shape=stated)


@core("Transpose")
def transpose(x: Value, perm: Sequence[int]) -> Value:
    perm = tuple(perm)
    if perm == tuple(range(x.rank)):
        return x
    if x.node and x.op == "Transpose":
        return transpose(x.node.inputs[0], [x.node["perm"][axis] for axis in perm])
    shape = tuple(x.shape[axis] for axis in perm)
    moved = move(lambda array: array.transpose(perm), [x], shape)
    if moved is not None:
        return moved
    long_axes = [axis for axis in perm if x.shape[axis] != 1]
    if long_axes == sorted(long_axes) and x.known_shape.count(None) < 2:
        return reshape(x, shape)
    return make("Transpose", [x], x.dtype, shape, perm=perm)


@core("Concat")
def concat(*parts: Value, axis: int) -> Value:
    parts = tuple(part for part in parts if part.shape[axis] != 0) or parts[:1]
    if len(parts) == 1:
        return parts[0]
    sizes_by_axis = zip(*(part.shape for part in parts), strict=True)
    shape = tuple(
        dim(sum(sizes)) if index == axis else _common_size(sizes, index)
        for index, sizes in enumerate(sizes_by_axis)
    )
    return move_or_make("Concat", lambda *arrays: np.concatenate(arrays, axis), parts, shape, axis=axis)


def _common_size(sizes: Shape, axis: int) -> Dim:
    known = {size for size in sizes if type(size) is int}
    if len(known) > 1:
        raise ShapeError(f"can't join sizes {sorted(known)} of axis {axis}")
    return known.pop() if known else sizes[0]


@core("Slice")
def crop(x: Value, *, starts: Sequence[Dim], ends: Sequence[Dim | None], steps: Sequence[int]) -> Value:
    """Python's `x[start:end:step]` on every axis, with positive steps.

    Fixed bounds on a fixed axis lie within it. Elsewhere they may be negative or too large, and an
    end may be None.
    """
    cuts = [_cut(*bounds) for bounds in zip(x.shape, starts, ends, steps, strict=True)]
    starts, ends, steps, shape = zip(*cuts, strict=True)
    if same_shape(shape, x.shape):
        return x
    window = tuple(map(slice, starts, ends, steps))
    return move_or_make(
        "Slice", lambda array: array[window], [x], shape, starts=starts, ends=ends, steps=steps
    )


class _Cut(NamedTuple):
    start: Dim
    end: Dim | None
    step: int
    size: Dim | None
    """What is left of the axis; None if only a run can tell."""


def _cut(size: Dim, start: Dim, end: Dim | None, step: int) -> _Cut:
    start = dim(start)
    if end is not None:
        end = dim(end)
        is_beyond_any_size = type(end) is int and end >= INT32_MAX
        if is_beyond_any_size or same(end, size):
            end = None
    if type(size) is int and type(start) is int and type(end) is not Value:
        kept = range(size)[start:end:step]
        if not kept:
            return _Cut(0, 0, 1, 0)
        return _Cut(kept[0], kept[-1] + 1, step if len(kept) > 1 else 1, len(kept))
    if type(start) is int:
        start = max(min(start, INT32_MAX), -INT32_MAX)
    keeps_all = (start, end, step) == (0, None, 1)
    return _Cut(start, end, step, size if keeps_all else None)


@core("Reverse")
def reverse(x: Value, *, axes: Sequence[int]) -> Value:
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if not axes:
        return x
    return move_or_make("Reverse", lambda array: np.flip(array, axes), [x], x.shape, axes=axes)


@core("Pad")
def pad(
    x: Value, *, before: Sequence[Dim], after: Sequence[Dim], mode: str = "constant", value: Number = 0
) -> Value:
    """`mode` is "constant" or "reflect". Amounts are not negative."""
    before, after = dims(before), dims(after)
    if all(amount == 0 for amount in before + after):
        return x

    def padded(array: Array) -> Array:
        widths = list(zip(before, after, strict=True))
        return (
            np.pad(array, widths, constant_values=value)
            if mode == "constant"
            else np.pad(array, widths, "reflect")
        )

    shape = dims(low + size + high for low, size, high in zip(before, x.shape, after, strict=True))
    return fold_or_make(
        "Pad", padded, [x], x.dtype, shape, before=before, after=after, mode=mode, value=value
    )


@core("Expand")
def expand(x: Value, shape: Sequence[Dim]) -> Value:
    """Broadcast to exactly `shape`. In a node, the input has the same rank."""
    sizes = dims(shape)
    x = with_rank(x, len(sizes))
    if same_shape(x.shape, sizes):
        return x
    return move_or_make("Expand", lambda array: np.broadcast_to(array, sizes), [x], sizes, shape=sizes)


@core("Tile")
def tile(x: Value, *, repeats: Sequence[Dim]) -> Value:
    repeats = dims(repeats)
    shape = dims(size * count for size, count in zip(x.shape, repeats, strict=True))
    if all(size == 1 or count == 1 for size, count in zip(x.shape, repeats, strict=True)):
        return expand(x, shape)
    return move_or_make("Tile", lambda array: np.tile(array, repeats), [x], shape, repeats=repeats)


@core("Range")
def arange(count: Dim) -> Value:
    """0, 1, ... `count - 1` as int64. In a node, `count` is a scalar input."""
    count = dim(count)
    folded = fold(lambda: np.arange(count), [], INT, (count,))
    return make("Range", [scalar(count)], INT, [count]) if folded is None else folded


@core("Random")
def random(*, shape: Sequence[Dim], normal: bool) -> Value:
    """New float32 numbers on every run: standard normal, or uniform from 0 up to 1."""
    return make("Random", [], FLOAT, dims(shape), shape=dims(shape), normal=normal)


def scalar(size: Dim) -> Value:
    return size if type(size) is Value else constant(size, INT)


def vector(sizes: Sequence[Dim]) -> Value:
    return pack(*map(scalar, sizes), shape=(len(sizes),)) if sizes else constant([], INT)


def full(shape: Sequence[Dim], fill: Number, dtype: DTypeLike) -> Value:
    return expand(constant(fill, dtype), shape)


def move_axis(x: Value, source: int, destination: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != source % x.rank]
    perm.insert(destination % x.rank, source % x.rank)
    return transpose(x, perm)


def with_rank(x: Value, rank: int) -> Value:
    """With axes of size 1 in front, as broadcasting adds them."""
    return x if x.rank >= rank else reshape(x, (1,) * (rank - x.rank) + x.shape)


def unsqueeze(x: Value, *axes: int) -> Value:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    new = {axis % rank for axis in axes}
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Value, *axes: int) -> Value:
    gone = {axis % x.rank for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def flatten(x: Value, start: int = 0, end: int | None = None) -> Value:
    """Merge the axes from `start` up to, but without, `end`."""
    rest = () if end is None else x.shape[end:]
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *rest))


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector as a tensor of `rank` that varies along `axis` only."""
    return reshape(x, [-1 if index == axis % rank else 1 for index in range(rank)])


def slice_axis(x: Value, axis: int, start: Dim = 0, end: Dim | None = None, step: int = 1) -> Value:
    starts, steps = [0] * x.rank, [1] * x.rank
    ends: list[Dim | None] = [None] * x.rank
    starts[axis], ends[axis], steps[axis] = start, end, step
    return crop(x, starts=starts, ends=ends, steps=steps)


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, value: Number = 0) -> Value:
    low, high = [0] * x.rank, [0] * x.rank
    low[axis], high[axis] = before, after
    return pad(x, before=low, after=high, value=value)


def take(x: Value, axis: int, index: int) -> Value:
    """One position of an axis, without the axis."""
    end = None if index == -1 else index + 1
    return squeeze(slice_axis(x, axis, index, end), axis)


def split(x: Value, axis: int, count: int) -> list[Value]:
    size = fixed(x.shape[axis]) // count
    return [slice_axis(x, axis, part * size, (part + 1) * size) for part in range(count)]


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat(*(unsqueeze(part, axis) for part in parts), axis=axis % (parts[0].rank + 1))
