"""Builds the core operators that a target lacks from those that it has.

Before:  x -> Softplus             x -> Conv(before=1, after=2)
After:   x -> Abs, Exp, Log ...    x -> Pad -> Conv
"""

from collections.abc import Callable
from dataclasses import replace

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas import (
    arithmetic,
    core_resize,
    movement,
    recurrence,
    slice_updates,
    windows,
)
from nbconvert_kit.lowering.graph import Graph, Node, UnsupportedError
from nbconvert_kit.lowering.rebuild import Built, Rewriter, Rule
from nbconvert_kit.lowering.target import Target

_ROUNDS = 8
"""Formulas use each other's operators, but never this deeply."""

_FORMULAS: dict[str, Callable[..., Built]] = {
    "Abs": lambda x: ops.maximum(x, -x),
    "ArgMax": arithmetic.argmax,
    "ArgMin": lambda x, axis: ops.argmax(arithmetic.in_reverse_order(x), axis),
    "Atan": arithmetic.atan,
    "BatchNorm": arithmetic.batch_norm,
    "Ceil": lambda x: -ops.floor(-x),
    "Clip": arithmetic.clip,
    "CumSum": lambda x, axis: arithmetic.running(ops.add, x, axis, 0),
    "Dense": arithmetic.dense,
    "Div": arithmetic.divide,
    "Elu": lambda x: ops.relu(x) + arithmetic.expm1(arithmetic.negative_part(x)),
    "Erf": arithmetic.erf,
    "Gelu": arithmetic.gelu,
    "HardSwish": lambda x: x * ops.clip(x * (1 / 6) + 0.5, low=0.0, high=1.0),
    "LayerNorm": arithmetic.layer_norm,
    "LeakyRelu": lambda x, alpha: ops.relu(x) + arithmetic.negative_part(x) * alpha,
    "Mod": arithmetic.modulo,
    "Neg": lambda x: 0 - x,
    "NonZero": movement.non_zero,
    "Pad": movement.pad,
    "PRelu": arithmetic.prelu,
    "Reverse": movement.reverse,
    "Round": arithmetic.round_even,
    "Rsqrt": lambda x: 1 / ops.sqrt(x),
    "Scatter": movement.scatter,
    "Sign": lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype),
    "Softmax": arithmetic.softmax,
    "Softplus": arithmetic.softplus,
    "Tile": movement.tile,
    "UpdateSlice": slice_updates.update_slice,
}
"""Each takes what the operator's builder takes, and gives None for a use that it has no formula for."""
_LOOPS: dict[str, Callable[..., Built]] = {
    "NonMaxSuppression": movement.suppress,
    "Recurrent": recurrence.recurrent,
}
"""These take `unrolled_steps` too."""
_ON_IMAGES: dict[str, Rule] = {
    "AveragePool": windows.pool,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "MaxPool": windows.pool,
    "Resize": core_resize.resize_by_gathers,
}
"""Each takes a node whose channels are first."""


def decompose(graph: Graph, target: Target) -> Graph:
    """Nodes that can't be rewritten are left in place, for the pipeline to report."""
    stuck: set[Node] = set()

    def is_pending(node: Node) -> bool:
        return node not in stuck and bool(target.objection_to(node) or _has_unwanted_padding(node, target))

    def rule(node: Node) -> Built | None:
        try:
            result = _decomposed(node, target)
        except UnsupportedError:
            result = None
        if result is None:
            stuck.add(node)
        return result

    for _ in range(_ROUNDS):
        if not any(map(is_pending, graph.walk())):
            break
        graph = Rewriter(rule)(graph)
    return graph


def decompose_operators(graph: Graph, target: Target) -> Graph:
    """Like `decompose`, but windows keep their own padding, for the passes that look for them."""
    return decompose(graph, replace(target, explicit_padding=True))


def _has_unwanted_padding(node: Node, target: Target) -> bool:
    is_window = node.op in ("Conv", "MaxPool", "AveragePool")
    return is_window and not target.explicit_padding and any(node["before"] + node["after"])


def _decomposed(node: Node, target: Target) -> Built | None:
    if not target.objection_to(node):
        return windows.without_explicit_padding(node) if _has_unwanted_padding(node, target) else None
    if node.op in _FORMULAS:
        return _FORMULAS[node.op](*node.inputs, **node.attributes)
    if node.op in _LOOPS:
        return _LOOPS[node.op](*node.inputs, **node.attributes, unrolled_steps=target.unrolling_limit)
    if node.op in _ON_IMAGES and not node["channels_last"]:
        return _ON_IMAGES[node.op](node)
    return None
