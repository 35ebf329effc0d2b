"""What PyTorch can express, and the passes that make a graph fit its layers."""

from dataclasses import replace

from nbconvert_kit.formats.torch.from_graph import arithmetic, control, layers, movement, windows  # noqa: F401
from nbconvert_kit.formats.torch.from_graph.speller import SPELLINGS
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import ops, pipeline, tokens
from nbconvert_kit.lowering.free_batch import NOTE, with_free_batch
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.passes.decompose import decompose
from nbconvert_kit.lowering.passes.layout import assign_layouts
from nbconvert_kit.lowering.passes.transposes import merge_transposes
from nbconvert_kit.lowering.rebuild import Rewriter, build
from nbconvert_kit.lowering.target import Target

_MOST_KEPT_SHARE = 0.75
"""If more of its transposes than this must stay, they didn't come from another layout."""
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
    if node.op == "Resize" and windows.interpolation(node) is None:
        return "places its samples as `interpolate` doesn't"
    if node.op == "Pad" and node["mode"] != "constant" and not movement.can_reflect(node):
        return "reflects along other axes or further than PyTorch can"
    return None


def _merge_transposes(graph: Graph, target: Target) -> Graph:
    """A dense layer after a flattened image takes it channels first, and trains as well that way."""
    return merge_transposes(graph, replace(target, trainable=False))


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
    return assigned if after <= _MOST_KEPT_SHARE * before and after < before else graph


TARGET = Target(
    "PyTorch",
    SPELLINGS.keys(),
    _objection,
    passes=(
        *pipeline.SIMPLIFYING,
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
