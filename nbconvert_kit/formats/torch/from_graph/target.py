"""What PyTorch can express, and how a graph is lowered for it."""

from nbconvert_kit.formats.torch.from_graph import arithmetic, control, layers, movement, passes, windows  # noqa: F401
from nbconvert_kit.formats.torch.from_graph.speller import SPELLINGS
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import pipeline, tokens
from nbconvert_kit.lowering.free_batch import NOTE, with_free_batch
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node
from nbconvert_kit.lowering.passes.decompose import decompose
from nbconvert_kit.lowering.passes.expanded_norms import fuse_expanded_norms
from nbconvert_kit.lowering.target import Target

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


TARGET = Target(
    "PyTorch",
    SPELLINGS.keys(),
    _objection,
    passes=(
        *pipeline.SIMPLIFYING,
        fuse_expanded_norms,
        passes.take_split_biases,
        passes.fit_layers,
        decompose,
        passes.drop_foreign_layout,
        passes.fold_transposes,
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
