"""Rewrites operators on tensors of too high a rank.

Each works on a view with merged axes. The reshapes between such operators then merge too, and the
tensors of high rank are gone.

Before:  [a, b, c, d, e, f] -> Softmax(axis=2)
After:   Reshape [a b, c, d e f] -> Softmax(axis=1) -> Reshape
"""

import itertools
import math
from collections.abc import Sequence

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Attribute, Dim, Graph, Node, Value, reachable, serials
from nbconvert_kit.lowering.passes.transposes import coalesced
from nbconvert_kit.lowering.rebuild import Built, Rewriter, as_list, build
from nbconvert_kit.lowering.sizes import same
from nbconvert_kit.lowering.target import Target

_NEUTRAL = {"starts": 0, "ends": None, "steps": 1, "before": 0, "after": 0, "repeats": 1}
"""For each attribute with an entry for every axis, the entry that leaves an axis alone."""


def is_too_high(node: Node, target: Target) -> bool:
    return _has_rank_over(node, target.rank_limit(node.op))


def _has_rank_over(node: Node, limit: int) -> bool:
    if node.op in ("Reshape", "Size"):
        return False
    return any(value is not None and value.rank > limit for value in node.inputs + node.outputs)


def reduce_ranks(graph: Graph, target: Target) -> Graph:
    def rule(node: Node) -> Built | None:
        return _reduced(node, target.rank_limit(node.op)) if is_too_high(node, target) else None

    for _ in range(2):  # broadcasting may add an Expand, which is itself too high
        if any(is_too_high(node, target) for node in graph.walk()):
            graph = Rewriter(rule)(graph)
    return graph


def merge_axes_where_free(graph: Graph, limit: int) -> Graph:
    """Brings a node of fixed sizes within `limit` wherever that takes nothing but reshapes."""

    def is_candidate(node: Node) -> bool:
        values = [*node.reads(), *node.outputs]
        is_static = all(value.is_static for value in values)
        return _has_rank_over(node, limit) and is_static

    def rule(node: Node) -> Built | None:
        if not is_candidate(node):
            return None
        first_new = next(serials)
        result = _reduced(node, limit)
        if result is None:
            return None
        work = [new for new in reachable(as_list(result), first_new) if new.op != "Reshape"]
        return result if len(work) <= 1 else None

    return Rewriter(rule)(graph) if any(map(is_candidate, graph.walk())) else graph


def _reduced(node: Node, limit: int) -> Built | None:
    if node.op == "Random":
        return ops.reshape(build(node, [], shape=[math.prod(node["shape"])]), node["shape"])
    if node.op in ops.ELEMENTWISE:
        return _elementwise(node, limit)
    if node.op in ops.REDUCTIONS or node.op in ("Slice", "Pad", "Tile", "Expand", "Reverse"):
        return _axis_by_axis(node)
    x, *others = node.inputs
    axis = node.attributes.get("axis", x.rank - 1)
    match node.op:
        case "Transpose":
            return _transpose(node, limit)
        case "Concat":
            parts = [_around(part, axis) for part in node.inputs]
            return _restored(build(node, parts, axis=1), x, axis)
        case "Gather":
            rows = ops.gather(_around(x, axis), ops.flatten(others[0]), axis=1)
            return ops.reshape(rows, node.output.shape)
        case "ArgMax" | "ArgMin" | "BatchNorm" | "CumSum" | "LayerNorm" | "Softmax":
            return _restored(build(node, [_around(x, axis), *others], axis=1), x, axis)
        case "Dense":
            return _restored(build(node, [_around(x, axis), *others]), x, axis)
        case "TopK":
            return [_restored(y, x, axis) for y in build(node, [_around(x, axis), *others])]
        case "Scatter":
            indices, updates = others
            rows = build(node, [ops.flatten(x, 1), indices, ops.flatten(updates, 1)])
            return ops.reshape(rows, x.shape)
        case "MatMul":
            return _matmul(node)
    return None


def _matmul(node: Node) -> Value:
    batch = _broadcast([value.shape[:-2] for value in node.inputs])
    expanded = [ops.expand(value, (*batch, *value.shape[-2:])) for value in node.inputs]
    product = build(node, [ops.flatten(value, 0, len(batch)) for value in expanded])
    return ops.reshape(product, (*batch, *node.output.shape[-2:]))


def _around(x: Value, axis: int) -> Value:
    """A view in which `axis` is axis 1, and is the last one if it was."""
    rest = [math.prod(x.shape[axis + 1 :])] if axis + 1 < x.rank else []
    return ops.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], *rest))


def _restored(view: Value, x: Value, axis: int) -> Value:
    return ops.reshape(view, (*x.shape[:axis], view.shape[1], *x.shape[axis + 1 :]))


def _axis_by_axis(node: Node) -> Value:
    x = node.inputs[0]
    for axis in node.attributes.get("axes", range(x.rank)):
        view = _around(x, axis)
        changes: dict[str, Attribute] = {
            key: (neutral, node[key][axis], neutral)[: view.rank]
            for key, neutral in _NEUTRAL.items()
            if key in node.attributes
        }
        if node.op == "Expand":
            changes["shape"] = (view.shape[0], node["shape"][axis], *view.shape[2:])
        elif "axes" in node.attributes:
            changes["axes"] = (1,)
        x = _restored(build(node, [view], **changes), x, axis)
    return x


def _transpose(node: Node, limit: int) -> Value:
    x, perm = coalesced(node.inputs[0], node["perm"])
    if x.rank <= limit:
        return ops.reshape(ops.transpose(x, perm), node.output.shape)
    order = list(range(x.rank))
    for place, axis in enumerate(perm):  # bringing one axis forward takes a rank of 4 at most
        position = order.index(axis)
        order.insert(place, order.pop(position))
        step = [*range(place), position, *(other for other in range(place, x.rank) if other != position)]
        x = ops.reshape(ops.transpose(*coalesced(x, step)), [x.shape[other] for other in step])
    return ops.reshape(x, node.output.shape)


def _broadcast(shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    """The broadcast shape, computed at run time where free sizes meet."""
    return [
        ops.reduce_max(ops.vector([shape[axis] for shape in shapes]), [0]) if size is None else size
        for axis, size in enumerate(ops.broadcast_shape(*shapes))
    ]


def _elementwise(node: Node, limit: int) -> Value:
    """Neighbouring axes merge if each operand is broadcast along both or neither."""
    tensors = [value for value in node.inputs if value.rank]
    shape = _broadcast([value.shape for value in tensors])

    def broadcasting(axis: int) -> list[bool] | int:
        """Which operands are broadcast along an axis. If only a run can tell, a key of its own."""
        sizes = [value.shape[axis] for value in tensors]
        if all(size == 1 or same(size, shape[axis]) for size in sizes):
            return [size == 1 for size in sizes]
        return axis

    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    groups = [list(axes) for _, axes in itertools.groupby(long_axes, broadcasting)]

    def view(value: Value) -> Value:
        if len(groups) > limit:
            return ops.flatten(ops.expand(value, shape))
        return ops.reshape(value, [math.prod(value.shape[axis] for axis in group) for group in groups])

    views = {value: view(value) for value in tensors}  # one for both operands of a square
    return ops.reshape(build(node, [views.get(value, value) for value in node.inputs]), shape)
