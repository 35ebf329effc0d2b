"""TensorFlow as a target: a SavedModel with a `serving_default` signature."""

from nbconvert_kit.core.artifact import Request, Translation
from nbconvert_kit.core.blob import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.formats.keras.fitting import naming
from nbconvert_kit.formats.onnx.file import OnnxFile
from nbconvert_kit.formats.tensorflow.file import WORKER as WORKER
from nbconvert_kit.formats.tensorflow.file import TensorFlowGraph
from nbconvert_kit.formats.tensorflow.opening import open_saved_model
from nbconvert_kit.lowering import pipeline
from nbconvert_kit.lowering.graph import BUILDERS, Node
from nbconvert_kit.lowering.target import Target

_INPUT_NAME = r"[A-Za-z]\w*"
"""A signature takes its inputs as Python keywords."""


def kernel_objection(node: Node) -> str | None:
    """What TensorFlow's kernels lack on a CPU."""
    if node.op == "Conv" and max(node["strides"]) > 1 and max(node["dilations"]) > 1:
        return "has both a stride and a dilation"
    if node.op == "Conv" and node.output.rank == 5 and node["group"] > 1:
        return "has groups in three dimensions"
    return None


TARGET = Target("TensorFlow", BUILDERS.keys() - {"BatchNorm", "LayerNorm", "Recurrent"}, kernel_objection)


def require_float32(request: Request, title: str) -> None:
    if request.precision != "float32":
        raise ModelError(
            f"{title} models are written in float32 only. For {request.precision}, convert to TFLite, "
            "ONNX, TensorRT or Core ML."
        )


def blockers(source: OnnxFile) -> list[Finding]:
    return pipeline.blockers(source, TARGET)


def write(source: OnnxFile, request: Request) -> Translation[TensorFlowGraph]:
    require_float32(request, "TensorFlow")
    WORKER.start()
    graph, blob = pipeline.lower(source, TARGET), Blob()
    inputs, outputs = naming.accepted(source.inputs, _INPUT_NAME), naming.accepted(source.outputs, "(?s).+")
    origins = WORKER.call("formats.tensorflow.exporting:export", graph, inputs, outputs, blob.path)
    renamed, notes = naming.renamings(source.inputs + source.outputs, inputs + outputs)
    return Translation(
        open_saved_model(blob, inputs=inputs, outputs=outputs, is_served=True),
        origins | renamed,
        tuple(notes),
    )
