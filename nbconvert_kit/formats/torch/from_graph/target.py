"""What PyTorch can express, and the passes that make a graph fit its layers."""

import math
from dataclasses import replace

from nbconvert_kit.formats.torch.from_graph import arithmetic, control, layers, movement, windows  # noqa: F401
from nbconvert_kit.formats.torch.from_graph.speller import SPELLINGS
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import ops, pipeline, tokens
from nbconvert_kit.lowering.free_batch import NOTE, with_free_batch
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.matching import match, op
from nbconvert_kit.lowering.passes.decompose import decompose
from nbconvert_kit.lowering.passes.expanded_norms import fuse_expanded_norms
from nbconvert_kit.lowering.passes.layout import assign_layouts
from nbconvert_kit.lowering.passes.transposes import merge_transposes
from nbconvert_kit.lowering.rebuild import Rewriter, build, rewritten
from nbconvert_kit.lowering.sizes import same_shape
from nbconvert_kit.lowering.target import Target

_MOST_KEPT_SHARE = 0.75
"""If more of its transposes than this must stay, they didn't come from another layout."""
_SPLIT_BIAS = op("Add", op("Reshape", op("Dense", name="dense"), name="split"), "bias")
_ANY_TYPE = {"Cast", "Size", "Reshape", "Transpose", "Slice", "Expand", "Concat", "Equal", "If", "While"}
"""PyTorch holds unsigned integers of over 8 bits, but does little else with them."""


def _objection(node: Node) -> str | None:
    dtypes = [value.dtype for value in node.reads()]
    if node.op not in _ANY_TYPE and any(dtype.kind == "u" and dtype.itemsize > 1 for dtype in dtypes):
        return "computes with unsigned integers of over 8 bits, which PyTorch can't"
    if node.op in ("BatchNorm", "LayerNorm", "Recurrent") and node.output.dtype != FLOAT:
        return "is not in float32"
    if node.op == "BatchNorm" and not 2 <= node.output.rank <= 5:
        return "has a rank that no batch norm of PyTorch's takes"
    if node.op == "Recurrent" and node["cell"] == "GRU" and not node["reset_after"]:
        return "resets before its product, and PyTorch's GRU after it"
    if node.op == "Resize" and not windows.can_resize(node):
        return "places its samples as `interpolate` doesn't"
    if node.op == "Pad" and node["mode"] != "constant" and not movement.can_reflect(node):
        return "reflects along other axes or further than PyTorch can"
    return None


def _merge_transposes(graph: Graph, target: Target) -> Graph:
    """A dense layer after a flattened image takes it channels first, and trains as well that way."""
    return merge_transposes(graph, replace(target, trainable=False))


def _take_split_biases(graph: Graph, target: Target) -> Graph:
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
        return ops.reshape(
            build(found["dense"].node, [x, weight, ops.flatten(found["bias"])]), node.output.shape
        )

    return rewritten(graph, rule)


def _fit_layers(graph: Graph, target: Target) -> Graph:
    def rule(node: Node) -> Value | None:
        if node.op == "LayerNorm" and node["axis"] != node.output.rank - 1:
            x, *weights = node.inputs
            normalised = build(node, [ops.move_axis(x, node["axis"], -1), *weights], axis=x.rank - 1)
            return ops.move_axis(normalised, -1, node["axis"])
        return windows.fitted(node) if node.op in ops.SPATIAL else None

    return Rewriter(rule)(graph)


def _drop_foreign_layout(graph: Graph, target: Target) -> Graph:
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


TARGET = Target(
    "PyTorch",
    SPELLINGS.keys(),
    _objection,
    passes=(
        *pipeline.SIMPLIFYING,
        fuse_expanded_norms,
        _take_split_biases,
        _fit_layers,
        decompose,
        _drop_foreign_layout,
        _merge_transposes,
        decompose,
    ),
    trainable=True,
    unrolled_steps=1,
    channels_last=False,
    last_axis_only={"LayerNorm"},
    explicit_padding=True,
    max_rank=32,
    float64_operators=SPELLINGS.keys(),
)


def lower(source: OnnxFile) -> tuple[Graph, list[str]]:
    """The graph to write, and what users should know of it."""
    learned = tokens.tokens_in(source)
    lowered = pipeline.lower(tokens.as_inputs(source, learned), TARGET)
    batched = with_free_batch(lowered, len(source.inputs))
    notes = [*lowered.notes, *([NOTE] if batched else [])]
    return tokens.as_weights(batched or lowered, learned), notes
