"""Finds what the frameworks have one call for, and the lowered graph spells out."""

from collections.abc import Callable
from typing import NamedTuple

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Node, Shape, Value
from nbconvert_kit.lowering.matching import is_about, is_multiple, match, op
from nbconvert_kit.lowering.rebuild import build
from nbconvert_kit.lowering.sizes import dim, same

_ABSORBING = -1e18
"""Adding this to a score gives what replacing the score by it does."""
_FARTHEST = 4

_NAN_GUARDS = (
    op("Where", op("Not", op("Equal", "weights", "weights")), "zero", "weights"),
    op("Where", op("Equal", "weights", "weights"), "weights", "zero"),
)
_SILU = (op("Mul", "x", op("Sigmoid", "x")), op("Mul", op("Sigmoid", "x"), "x"))
_WRAPPED = op("Where", op("Less", "indices", "zero"), op("Add", "indices", "size"), "indices")

ROLES = ("query", "key", "value")
IsPrivate = Callable[[Value], bool]


class Attention(NamedTuple):
    """softmax(query @ key.T * scale + mask) @ value, over the last two axes."""

    query: Value
    key: Value
    value: Value
    mask: Value | None
    scale: float | None
    """None for the usual one over the root of the width."""
    zeroes_masked_rows: bool
    """Whether a query that may attend to nothing gives zeros, and not NaN."""


def attention(node: Node, is_private: IsPrivate) -> Attention | None:
    if node.op != "MatMul" or node.output.dtype != FLOAT or node.output.rank < 3:
        return None
    weights, value = node.inputs
    guard = match(_NAN_GUARDS[0], weights) or match(_NAN_GUARDS[1], weights)
    if not is_private(weights) or (guard and ops.number(guard["zero"]) != 0):
        return None
    softmax = (guard["weights"] if guard else weights).node
    if softmax is None or softmax.op != "Softmax" or softmax["axis"] != weights.rank - 1:
        return None

    scores, mask = _unmasked(softmax.inputs[0], is_private)
    scores, scale = _unscaled(scores, is_private)
    if scores.node is None or scores.op != "MatMul" or not is_private(scores):
        return None
    if mask is not None and not _broadcasts_to(mask, scores):
        return None
    query, query_scale = _unscaled(scores.node.inputs[0], is_private)
    key, key_scale = _unscaled(scores.node.inputs[1], is_private)
    scale *= query_scale * key_scale
    features = query.known_shape[-1]
    return Attention(
        query,
        key if scores.node["transpose_b"] else ops.move_axis(key, -1, -2),
        ops.move_axis(value, -1, -2) if node["transpose_b"] else value,
        mask,
        None if features and is_about(scale, features**-0.5) else scale,
        zeroes_masked_rows=bool(guard) and mask is not None,
    )


def _unmasked(scores: Value, is_private: IsPrivate) -> tuple[Value, Value | None]:
    """The scores, and all that is added to them."""
    if not is_private(scores) or scores.op not in ("Add", "Where"):
        return scores, None
    if scores.op == "Add":
        orders = [scores.operands("Add"), scores.operands("Add")[::-1]]
        inner, added = next((order for order in orders if _is_product(order[0])), orders[0])
    else:
        condition, if_true, if_false = scores.operands("Where")
        inner, fill = (if_false, if_true) if if_true.is_constant else (if_true, if_false)
        if not (ops.number(fill) or 0) <= _ABSORBING:
            return scores, None
        added = ops.where(condition, fill, 0) if if_true.is_constant else ops.where(condition, 0, fill)
    inner, earlier = _unmasked(inner, is_private)
    return inner, added if earlier is None else earlier + added


def _is_product(value: Value) -> bool:
    for _ in range(_FARTHEST):
        if value.node and value.op in ("Add", "Mul", "Div"):
            value = value.node.inputs[0]
    return value.op == "MatMul"


def _broadcasts_to(mask: Value, scores: Value) -> bool:
    pairs = zip(mask.known_shape, scores.known_shape, strict=False)
    return mask.rank == scores.rank and all(size == 1 or full != 1 for size, full in pairs)


def _unscaled(x: Value, is_private: IsPrivate, reach: int = _FARTHEST) -> tuple[Value, float]:
    """`x` without the numbers that it was multiplied by, before or after its axes were moved."""
    node = x.node
    if node is None or not reach or not is_private(x):
        return x, 1.0
    if node.op in ("Reshape", "Transpose"):
        inner, scale = _unscaled(node.inputs[0], is_private, reach - 1)
        return (x, 1.0) if scale == 1 else (build(node, [inner]), scale)
    number = ops.number(node.inputs[1]) if node.op in ("Mul", "Div") and not node.inputs[1].weight else None
    if not number or number < 0 or node.inputs[0].rank != x.rank:
        return x, 1.0
    inner, scale = _unscaled(node.inputs[0], is_private, reach - 1)
    return inner, scale * number if node.op == "Mul" else scale / number


def in_reading_order(node: Node) -> tuple[Value, ...]:
    """A node's inputs. Of a sum of tensors the earlier one comes first, as in `x + branch(x)`."""
    if node.op != "Add" or any(value.is_constant for value in node.inputs):
        return node.inputs
    return tuple(sorted(node.inputs, key=lambda value: value.serial))


def silu_input(node: Node) -> Value | None:
    """The `x` of `x * sigmoid(x)`."""
    found = match(_SILU[0], node.output) or match(_SILU[1], node.output)
    return found["x"] if found else None


def hard_sigmoid_input(node: Node) -> Value | None:
    """The `x` of `clip(x / 6 + 0.5, 0, 1)`."""
    found = match(op("Clip", op("Add", op("Mul", "x", name="ramp"), "offset")), node.output)
    if not found or (node["low"], node["high"]) != (0, 1) or ops.number(found["offset"]) != 0.5:
        return None
    return found["x"] if is_multiple(found["ramp"], found["x"], 1 / 6) else None


def signed_indices(gather: Node) -> Value:
    """A Gather's indices before those that count from the end were turned into plain ones."""
    table, indices = gather.inputs
    found = match(_WRAPPED, indices)
    if not found or ops.number(found["zero"]) != 0:
        return indices
    adds_axis_size = same(dim(found["size"]), table.shape[gather["axis"]])
    return found["indices"] if adds_axis_size else indices


def is_zero(value: Value) -> bool:
    while value.node and value.op in ("Expand", "Reshape", "Slice", "Gather", "Transpose"):
        value = value.node.inputs[0]
    return value.data is not None and not value.data.any()


def dropped_axes(reshape: Node) -> tuple[int, ...] | None:
    """The axes of size 1 that a Reshape removes, if it does nothing else."""
    return _extra_axes(reshape.inputs[0].shape, reshape.output.shape)


def added_axes(reshape: Node) -> tuple[int, ...] | None:
    return _extra_axes(reshape.output.shape, reshape.inputs[0].shape)


def _extra_axes(longer: Shape, shorter: Shape) -> tuple[int, ...] | None:
    extra: list[int] = []
    for axis, size in enumerate(longer):
        position = axis - len(extra)
        if position < len(shorter) and same(size, shorter[position]):
            continue
        if size != 1:
            return None
        extra.append(axis)
    return tuple(extra) if len(longer) - len(extra) == len(shorter) else None
