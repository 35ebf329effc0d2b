"""TensorFlow as a target: a SavedModel with a `serving_default` signature."""

import keyword
import math
from dataclasses import replace

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.state import fed_back
from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.formats.tensorflow.from_graph.objects import OLDEST_TENSORFLOW, write_folder
from nbconvert_kit.formats.tensorflow.from_graph.operators import TABLE
from nbconvert_kit.formats.tensorflow.from_graph.walk import serving_module
from nbconvert_kit.formats.tensorflow.model import TensorFlowGraph
from nbconvert_kit.formats.tensorflow.saved_model import open_saved_model
from nbconvert_kit.formats.tensorflow.workers import SESSION_WORKER
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import naming, ops, pipeline
from nbconvert_kit.lowering.graph import Node
from nbconvert_kit.lowering.passes.long_means import refine_long_means
from nbconvert_kit.lowering.target import Target
from nbconvert_kit.lowering.tensorflow_limits import kernel_objection, require_float32

_INPUT_NAME = rf"(?!({'|'.join(keyword.kwlist)}|self)$)[A-Za-z]\w*"
"""A signature takes its inputs as Python keywords."""
_OUTPUT_NAME = "(?s).+"
_FLOAT32_ONLY = {*ops.SPATIAL, "Resize", "NonMaxSuppression", "Random"}


def _objection(node: Node) -> str | None:
    if node.op in ops.SPATIAL and node.output.rank == 3:
        return "is one-dimensional"
    if node.op == "Conv" and node.output.rank == 5 and max(node["dilations"]) > 1:
        return "has a dilation in three dimensions"
    if node.op == "Clip" and (node["low"], node["high"]) not in ((0, math.inf), (0, 6)):
        return "has other bounds than a ReLU"
    return kernel_objection(node)


_OPERATORS = {*TABLE, "If", "While"}
TARGET = Target(
    "TensorFlow",
    _OPERATORS,
    _objection,
    passes=(*pipeline.PASSES, refine_long_means),
    last_axis_only={"Softmax"},
    float64_operators=_OPERATORS - _FLOAT32_ONLY,
)


def blockers(source: OnnxFile) -> list[Finding]:
    return pipeline.blockers(source, TARGET)


def _following_state(source: OnnxFile, input_names: list[str]) -> list[TensorSpec]:
    """The outputs. Where a state's input gets a new name, its next value gets that with `_next`."""
    new_names = dict(zip((spec.name for spec in source.inputs), input_names, strict=True))
    pairs = fed_back(source).items()
    wanted = {output: f"{new_names[name]}_next" for name, output in pairs if new_names[name] != name}
    return [replace(spec, name=wanted.get(spec.name, spec.name)) for spec in source.outputs]


def write(source: OnnxFile, request: Request) -> Translation[TensorFlowGraph]:
    require_float32(request, "TensorFlow")
    SESSION_WORKER.start()
    graph = pipeline.lower(source, TARGET)
    inputs = naming.accepted(source.inputs, _INPUT_NAME)
    outputs = naming.accepted(_following_state(source, inputs), _OUTPUT_NAME, taken=inputs)
    module, origins = serving_module(graph, inputs, outputs)
    folder = Blob()
    write_folder(module, folder.path)

    model = open_saved_model(folder, inputs=inputs, outputs=outputs)
    needs = f"TensorFlow {OLDEST_TENSORFLOW}"
    model = replace(model, source=replace(model.source, is_trusted=True, needs=needs))
    renamed, notes = naming.renamings(source.inputs + source.outputs, inputs + outputs)
    return Translation(model, origins | renamed, (*graph.notes, *notes, f"It opens in {needs} and later."))
