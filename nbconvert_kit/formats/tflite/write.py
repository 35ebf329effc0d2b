"""TFLite as a target: builtin operators only, and one signature under the source's names."""

from collections.abc import Mapping, Sequence

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.core.translation import Origin, Request, Translation
from nbconvert_kit.formats.tflite.from_graph.builder import FileBuilder, GraphBuilder
from nbconvert_kit.formats.tflite.from_graph.example_shapes import example_shapes
from nbconvert_kit.formats.tflite.from_graph.fixed_sizes import fixed_inputs
from nbconvert_kit.formats.tflite.from_graph.targets import DEVICE_TARGETS, TARGET, with_tuning
from nbconvert_kit.formats.tflite.from_graph.tuning import Tuning
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.formats.tflite.schema import SchemaObject, fb
from nbconvert_kit.formats.tflite.versions import stamp_versions
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import pipeline
from nbconvert_kit.lowering.graph import Graph


def blockers(source: OnnxFile) -> list[Finding]:
    return pipeline.blockers(source, TARGET)


def write(source: OnnxFile, request: Request, *, tune: bool = True) -> Translation[TfliteFile]:
    """Always in float32. For a lower precision, it is the file that the quantizer then rewrites.

    The last note names the oldest runtime for the file.
    """
    tuning = Tuning(winograd=request.precision == "float32")
    if request.device:
        graph = lower_for_device(source, request.device)
    else:
        graph = pipeline.lower(source, with_tuning(TARGET, tuning) if tune else TARGET)
    inputs = [spec.name for spec in source.inputs]
    outputs = [spec.name for spec in source.outputs]
    # Asking for examples waits until the source has run.
    examples = {} if all(value.is_static for value in graph.inputs) else request.example_shapes()
    file = build_file(graph, inputs, outputs, examples, request.device)
    notes = (*graph.notes, *tuning.notes, stamp_versions(file.model))
    origins = file.origins | {name: Origin(name) for name in outputs}
    return Translation(TfliteFile(pack(file.model)), origins, notes)


def lower_for_device(source: OnnxFile, device: str) -> pipeline.LoweredGraph:
    return pipeline.lower(source, DEVICE_TARGETS[device], fixed_inputs(source.inputs))


def build_file(
    graph: Graph,
    inputs: list[str],
    outputs: list[str],
    examples: Mapping[str, tuple[int, ...]],
    device: str | None,
) -> FileBuilder:
    """`inputs` and `outputs` name those of the graph, and `examples` are shapes for the inputs."""
    shapes = example_shapes(graph, [examples.get(name) for name in inputs])
    file = FileBuilder(inputs + outputs, shapes, device)
    main = GraphBuilder(file, graph.inputs)
    tensor_names = Names(inputs)  # an output may share its name with an input, and a tensor may not
    main.finish(main.write(graph), inputs + [tensor_names.claim(name) for name in outputs])
    signature = fb.SignatureDefT(
        signatureKey=DEFAULT_SIGNATURE,
        inputs=_named(inputs, main.table.inputs),
        outputs=_named(outputs, main.table.outputs),
    )
    file.model.signatureDefs = [signature]
    return file


def _named(names: Sequence[str], indices: Sequence[int]) -> list[SchemaObject]:
    return [fb.TensorMapT(name=name, tensorIndex=index) for name, index in zip(names, indices, strict=True)]
