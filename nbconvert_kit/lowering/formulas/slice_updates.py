"""Writing a run of positions into a cache, which ONNX can only say as a scatter."""

import numpy as np

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Value, constant

_INT32 = np.dtype("int32")
_RANK = 4
"""Batch, heads, length and width."""


def as_slice_update(x: Value, indices: Value, update: Value, axis: int) -> Value | None:
    """A ScatterElements whose indices are `start + arange(count)` along its axis, and alike on all others."""
    if x.dtype != FLOAT or x.rank != _RANK or not (x.is_static and update.is_static):
        return None
    count = update.shape[axis]
    if update.shape != (*x.shape[:axis], count, *x.shape[axis + 1 :]):
        return None
    if indices.op == "Expand":
        indices = indices.operands("Expand")[0]
    if indices.shape != tuple(count if other == axis else 1 for other in range(_RANK)):
        return None
    start = _start_of_run(indices)
    if start is None or not _is_clamped_at_zero(start):  # a negative index counts from the end
        return None
    before, after = (constant(np.zeros(size), _INT32) for size in (axis, _RANK - axis - 1))
    starts = ops.concat(before, ops.cast(ops.reshape(start, [1]), _INT32), after, axis=0)
    return ops.update_slice(x, update, starts, axis=axis)


def _start_of_run(positions: Value) -> Value | None:
    if positions.op == "Reshape":
        return _start_of_run(positions.operands("Reshape")[0])
    if positions.op == "Add":
        left, right = positions.operands("Add")
        for start, steps in ((left, right), (right, left)):
            is_run = steps.data is not None and np.array_equal(steps.data.ravel(), np.arange(steps.data.size))
            if is_run and set(start.shape) <= {1}:
                return start
    return positions if set(positions.shape) <= {1} else None


def _is_clamped_at_zero(x: Value) -> bool:
    if x.data is not None:
        return bool((x.data >= 0).all())
    if x.op in ("Reshape", "Min"):
        return all(map(_is_clamped_at_zero, x.operands(x.op)))
    return x.op == "Max" and any(map(_is_clamped_at_zero, x.operands("Max")))


def update_slice(x: Value, update: Value, starts: Value, *, axis: int) -> Value:
    """Each place chooses between its old value and the one of `update` that would lie there."""
    count = update.shape[axis]
    offsets = ops.cast(ops.arange(x.shape[axis]), _INT32) - ops.slice_axis(starts, 0, axis, axis + 1)
    nearest = ops.minimum(ops.maximum(offsets, 0), count - 1)
    spread = update if count == 1 else ops.gather(update, nearest, axis=axis)
    return ops.where(ops.along(ops.equal(nearest, offsets), axis, x.rank), spread, x)
