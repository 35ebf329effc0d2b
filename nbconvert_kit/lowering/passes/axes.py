"""Follows one axis through a reshape or a transpose. None says that it is merged, split or of size 1."""

from nbconvert_kit.lowering.graph import Node, Shape
from nbconvert_kit.lowering.sizes import reshape_groups


def axis_after(move: Node, axis: int) -> int | None:
    """The axis of the result that holds this axis of the input."""
    if move.op == "Transpose":
        return int(move["perm"].index(axis))
    return _counterpart(move.inputs[0].shape, move.output.shape, axis)


def axis_before(move: Node, axis: int) -> int | None:
    """The axis of the input that this axis of the result holds."""
    if move.op == "Transpose":
        return int(move["perm"][axis])
    return _counterpart(move.output.shape, move.inputs[0].shape, axis)


def _counterpart(shape: Shape, other_shape: Shape, axis: int) -> int | None:
    for axes, other_axes in reshape_groups(shape, other_shape):
        if axes == [axis] and len(other_axes) == 1:
            return other_axes[0]
    return None
