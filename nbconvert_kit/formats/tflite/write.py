"""TFLite as a target: builtin operators only, and one signature under the source's names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.core.translation import Origin, Request, Translation
from nbconvert_kit.formats.tflite.from_graph.builder import FileBuilder, GraphBuilder
from nbconvert_kit.formats.tflite.from_graph.example_shapes import example_shapes
from nbconvert_kit.formats.tflite.from_graph.fixed_sizes import fixed_inputs
from nbconvert_kit.formats.tflite.from_graph.rounding import keeping_rounding, spelling_out_rounding
from nbconvert_kit.formats.tflite.from_graph.targets import DEVICE_TARGETS, TARGET, with_tuning
from nbconvert_kit.formats.tflite.from_graph.tuning import Tuning
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.formats.tflite.quantized.from_source import in_integers
from nbconvert_kit.formats.tflite.schema import SchemaObject, fb
from nbconvert_kit.formats.tflite.versions import stamp_versions
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.quantized.port_types import with_real_ports
from nbconvert_kit.hub.quantized.restating import is_quantized
from nbconvert_kit.lowering import pipeline
from nbconvert_kit.lowering.graph import Graph
from nbconvert_kit.lowering.target import Target


def blockers(source: OnnxFile) -> list[Finding]:
    if not is_quantized(source):
        return pipeline.blockers(source, TARGET)
    try:
        return _in_integers(source, Request())[1]
    except BlockedError as error:
        return list(error.findings)


def write(source: OnnxFile, request: Request, *, tune: bool = True) -> Translation[TfliteFile]:
    """In the source's own precision. For a lower one, it is the float32 file that the quantizer rewrites.

    The last note names the oldest runtime for the file.
    """
    if request.precision == "float32" and is_quantized(source):
        exact = partial(_in_float32, with_real_ports(source), request, tune=False)
        return replace(_in_integers(source, request)[0], exact=exact, can_be_shrunk=False)
    return _in_float32(source, request, tune=tune)


def _in_float32(source: OnnxFile, request: Request, *, tune: bool) -> Translation[TfliteFile]:
    tuning = Tuning(winograd=request.precision == "float32")
    target = with_tuning(TARGET, tuning) if tune else TARGET
    graph = _lowered(source, request.device, target, spelling_out_rounding)
    return replace(_written(graph, source, request, tuning.notes), can_be_shrunk=not tuning.notes)


def _in_integers(source: OnnxFile, request: Request) -> tuple[Translation[TfliteFile], list[Finding]]:
    """A quantized source, and what of its quantization TFLite can't hold."""
    real = with_real_ports(source)
    graph = _lowered(real, request.device, TARGET, keeping_rounding)
    marked = _written(graph, real, request)
    model, lost = in_integers(marked.file, graph, source, request)
    notes = (*graph.notes, *(finding.message for finding in lost), stamp_versions(model))
    return Translation(TfliteFile(pack(model)), marked.origins, notes), [*graph.warnings, *lost]


def _written(
    graph: pipeline.LoweredGraph, source: OnnxFile, request: Request, notes: Sequence[str] = ()
) -> Translation[TfliteFile]:
    inputs = [spec.name for spec in source.inputs]
    outputs = [spec.name for spec in source.outputs]
    # Asking for examples waits until the source has run.
    examples = {} if all(value.is_static for value in graph.inputs) else request.example_shapes()
    file = build_file(graph, inputs, outputs, examples, request.device)
    notes = (*graph.notes, *notes, stamp_versions(file.model))
    origins = file.origins | {name: Origin(name) for name in outputs}
    return Translation(TfliteFile(pack(file.model)), origins, notes)


def lower_for_device(source: OnnxFile, device: str) -> pipeline.LoweredGraph:
    return _lowered(with_real_ports(source), device, TARGET, keeping_rounding)


def _lowered(
    source: OnnxFile, device: str | None, for_cpu: Target, adapt: Callable[[Target], Target]
) -> pipeline.LoweredGraph:
    if device is None:
        return pipeline.lower(source, adapt(for_cpu))
    return pipeline.lower(source, adapt(DEVICE_TARGETS[device]), fixed_inputs(source.inputs))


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
