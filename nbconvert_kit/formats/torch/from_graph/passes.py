"""Rewrites of a lowered graph that only PyTorch's layers need."""

import math
from dataclasses import replace

from nbconvert_kit.formats.torch.from_graph import windows
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.matching import match, op
from nbconvert_kit.lowering.passes.layout import assign_layouts
from nbconvert_kit.lowering.passes.transposes import merge_transposes
from nbconvert_kit.lowering.rebuild import Rewriter, build, rewritten
from nbconvert_kit.lowering.sizes import same_shape
from nbconvert_kit.lowering.target import Target

_MOST_KEPT_SHARE = 0.75
"""If more of its transposes than this must stay, they didn't come from another layout."""
_SPLIT_BIAS = op("Add", op("Reshape", op("Dense", name="dense"), name="split"), "bias")


def fold_transposes(graph: Graph, target: Target) -> Graph:
    """A dense layer after a flattened image takes it channels first, and trains as well that way."""
    return merge_transposes(graph, replace(target, trainable=False))


def take_split_biases(graph: Graph, target: Target) -> Graph:
    """Keras adds an attention's biases after it has split the heads.

    Before:  Dense(w) -> Reshape -> Add(b)    After:  Dense(w, b) -> Reshape
    """

    def rule(node: Node, rewriter: Rewriter) -> Value | None:
        found = match(_SPLIT_BIAS, node.output)
        if not found or not found["bias"].is_constant:
            return None
        x, weight, own_bias = found["dense"].operands("Dense")
        is_private = rewriter.is_private(found["dense"]) and rewriter.is_private(found["split"])
        shape = (*[1] * (node.output.rank - 2), *found["split"].shape[-2:])
        fits = same_shape(found["bias"].shape, shape) and math.prod(shape) == weight.shape[0]
        if own_bias is not None or not is_private or not fits or not rewriter.is_private(weight):
            return None
        assert found["dense"].node
        biased = build(found["dense"].node, [x, weight, ops.flatten(found["bias"])])
        return ops.reshape(biased, node.output.shape)

    return rewritten(graph, rule)


def fit_layers(graph: Graph, target: Target) -> Graph:
    """A layer norm gets its axis last, and a window only the padding that its layer takes."""

    def rule(node: Node) -> Value | None:
        if node.op == "LayerNorm" and node["axis"] != node.output.rank - 1:
            x, *weights = node.inputs
            normalised = build(node, [ops.move_axis(x, node["axis"], -1), *weights], axis=x.rank - 1)
            return ops.move_axis(normalised, -1, node["axis"])
        return windows.fitted(node) if node.op in ops.SPATIAL else None

    return Rewriter(rule)(graph)


def drop_foreign_layout(graph: Graph, target: Target) -> Graph:
    """The author's own transposes stay where they are: moving them would make blocks unlike each other."""
    assigned = assign_layouts(graph, target)
    before, after = ([node.op for node in found.walk()].count("Transpose") for found in (graph, assigned))
    beside_windows = sum(_is_beside_window(node) for node in graph.walk())
    is_foreign = after <= _MOST_KEPT_SHARE * before and 0 < before - after <= 2 * beside_windows
    return assigned if is_foreign else graph


def _is_beside_window(node: Node) -> bool:
    """Whether it is a window and reads a Transpose, or the other way round."""
    pair = {node.op, node.inputs[0].op} if node.inputs else set()
    return "Transpose" in pair and not pair.isdisjoint((*ops.SPATIAL, "BatchNorm"))
