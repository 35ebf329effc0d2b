"""Operators that read or write at positions given by a tensor. Positions are never negative."""

import math
from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.lowering.graph import INT, Dim, ShapeError, Value, constant, core, make
from nbconvert_kit.lowering.ops.elementwise import cast, where
from nbconvert_kit.lowering.ops.folding import move
from nbconvert_kit.lowering.ops.movement import along, arange, concat, flatten, reshape, scalar, slice_axis
from nbconvert_kit.lowering.sizes import is_size

__all__ = [
    "flat_index", "from_end", "gather", "gather_along", "non_zero", "positions_along", "scatter", "suppress",
    "update_slice",
]  # fmt: skip


@core("Gather")
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    """NumPy's `take`."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    positions, size = indices.data, x.shape[axis]
    # On a free axis it stays a Gather: a slice would come out short, in a branch that is not taken too.
    if positions is None or not positions.size or type(size) is not int:
        return make("Gather", [x, indices], x.dtype, shape, axis=axis)
    if positions.max() >= size:
        raise ShapeError(f"reads position {positions.max()} of an axis of size {size}")
    moved = move(lambda array: array.take(positions, axis), [x], shape)
    if moved is not None:
        moved.weight = x.weight
        return moved
    run = _as_run(positions.ravel())
    if run is not None:
        return reshape(slice_axis(x, axis, run.start, run.stop, run.step), shape)
    return make("Gather", [x, indices], x.dtype, shape, axis=axis)


def _as_run(positions: Array) -> range | None:
    """The positions as a range, if they rise in even steps."""
    first, last = int(positions[0]), int(positions[-1])
    step = int(positions[1]) - first if positions.size > 1 else 1
    return range(first, last + 1, step) if step > 0 and (np.diff(positions) == step).all() else None


@core("Scatter")
def scatter(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """`x[indices[k]] = updates[k]` for a vector of indices, or "add", "mul", "max" or "min" into it."""
    if reduction == "none" and indices.data is not None and type(x.shape[0]) is int:
        rows = np.arange(x.shape[0])
        rows[indices.data] = x.shape[0] + np.arange(indices.data.size)
        return gather(concat(x, updates, axis=0), constant(rows, INT), axis=0)
    return make("Scatter", [x, indices, updates], x.dtype, x.shape, reduction=reduction)


@core("UpdateSlice")
def update_slice(x: Value, update: Value, starts: Value, *, axis: int) -> Value:
    """`x` with `update` written over a part of one axis, as into a cache. Both have fixed sizes.

    `starts` is an int32 for each axis, and 0 for all others. The part lies within `x`.
    """
    return make("UpdateSlice", [x, update, starts], x.dtype, x.shape, axis=axis)


@core("NonZero")
def non_zero(mask: Value) -> Value:
    """The int64 positions at which a vector of bools is true."""
    if mask.data is not None:
        return constant(np.flatnonzero(mask.data), INT)
    return make("NonZero", [mask], INT, [None])


@core("NonMaxSuppression")
def suppress(boxes: Value, scores: Value, limit: Value, overlap: Value, threshold: Value) -> Value:
    """The int64 positions of the boxes kept, best first. Boxes are [n, 4] corners, low before high.

    At most `limit` are kept, each scoring over `threshold`, with no IoU over `overlap`: all scalars.
    """
    return make("NonMaxSuppression", [boxes, scores, limit, overlap, threshold], INT, [None])


def from_end(indices: Value, size: Dim) -> Value:
    """Turn positions that count from the end into plain ones."""
    if is_size(indices) or indices.op == "Range" or (indices.data is not None and (indices.data >= 0).all()):
        return indices
    return where(indices < 0, indices + cast(scalar(size), indices.dtype), indices)


def flat_index(coordinates: Sequence[Value], shape: Sequence[Dim]) -> Value:
    """Row-major positions from one tensor of coordinates for each axis; they broadcast together."""
    terms = [
        cast(coordinate, INT) * math.prod(shape[axis + 1 :]) for axis, coordinate in enumerate(coordinates)
    ]
    terms.sort(key=lambda term: not term.is_constant)  # constants first, so that they fold
    return sum(terms[1:], terms[0])


def positions_along(x: Value, indices: Value, axis: int) -> Value:
    """The flat positions in `x` that NumPy's `take_along_axis` reads."""
    grid = [
        indices if other == axis else along(arange(size), other, x.rank)
        for other, size in enumerate(indices.shape)
    ]
    return flat_index(grid, x.shape)


def gather_along(x: Value, indices: Value, axis: int) -> Value:
    return gather(flatten(x), positions_along(x, indices, axis), axis=0)
