"""Finds the layers that exporters spell out in arithmetic, and drops work that changes nothing.

Each rewrite takes the last node of its pattern. It matches the nodes above that, tests its conditions,
and returns the replacement, or None.
"""

from collections.abc import Callable, Sequence

from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.passes.patterns import activations, layers, norms
from nbconvert_kit.lowering.rebuild import Rewriter, rewritten
from nbconvert_kit.lowering.target import Target

_REWRITES: dict[str, Sequence[Callable[[Node, Rewriter], Value | None]]] = {
    "Add": [layers.take_parameter, layers.drop_expand],
    "Clip": [activations.merge_clips],
    "Conv": [layers.take_padding],
    "Dense": [layers.one_hot_as_gather],
    "Div": [norms.reciprocal_root, activations.fuse_gate, layers.drop_expand],
    "Max": [activations.bound_as_clip],
    "Min": [activations.bound_as_clip],
    "Mul": [activations.fuse_gate, norms.layer_norm, layers.take_parameter, layers.drop_expand],
    "Reshape": [layers.dense_on_any_rank],
    **dict.fromkeys(("Sub", "Where", "And", "Or", "Equal", "Less", "LessOrEqual"), (layers.drop_expand,)),
}
"""By the operator that a pattern ends in. The first that applies wins."""


def fuse_patterns(graph: Graph, target: Target) -> Graph:
    rewrites = _REWRITES if "Softplus" in target.operators else _REWRITES | {"Tanh": [activations.mish_gate]}

    def rule(node: Node, rewriter: Rewriter) -> Value | None:
        for rewrite in rewrites.get(node.op, ()):
            replacement = rewrite(node, rewriter)
            if replacement is not None:
                return replacement
        return None

    return rewritten(graph, rule)
