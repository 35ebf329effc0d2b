"""Reads a whole Core ML model, a pipeline's stages in turn, into an ONNX graph under construction."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.refusals import Refusals, UnsupportedError
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.coreml import features, values
from nbconvert_kit.formats.coreml.outline import outline_of
from nbconvert_kit.formats.coreml.proto import Message, block_of, function_of, network_of, stages_of
from nbconvert_kit.formats.coreml.to_onnx.builder import WIDER, Builder, Value, widened, widened_spec
from nbconvert_kit.formats.coreml.to_onnx.program import ProgramReader
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.values import info_of


@dataclass(frozen=True)
class Reading:
    """`known` holds what each tensor of the model's main graph has become in `builder`."""

    builder: Builder
    known: Mapping[str, Value]

    def finish(self, outputs: Sequence[TensorSpec]) -> OnnxFile:
        builder = self.builder
        builder.refusals.raise_if_any()
        for spec in outputs:
            if spec.name not in self.known:
                raise ModelError(f"Nothing in this Core ML model's main graph computes {spec.name!r}.")
            result = self.known[spec.name]
            if spec.dtype is not None and spec.dtype != builder.spec(result).dtype:
                result = builder.add("Cast", result, to=spec.dtype, output=spec.name)
            builder.output(result, spec)
        return builder.finish()

    def simulation(self, outputs: Sequence[TensorSpec]) -> tuple[OnnxFile, dict[str, str]]:
        """The model with every layer kept, and its name for each tensor."""
        builder = self.builder
        builder.refusals.raise_if_any()
        onnx_names = {}
        for name, value in self.known.items():
            if isinstance(value, str):
                onnx_names[name] = value
            elif name in builder.folded:
                onnx_names[name] = builder.add("Identity", value)
        # While they are outputs, `finish` drops none of them.
        kept = set(onnx_names.values())
        builder.graph.output.extend(info_of(TensorSpec(name, None, None)) for name in kept)
        file = self.finish(outputs)
        del file.proto.graph.output[: len(kept)]
        return file, onnx_names | {spec.name: spec.name for spec in outputs}


def read(
    model: Message,
    files: Mapping[str, Blob],
    inputs: Sequence[TensorSpec],
    outputs: frozenset[str],
    *,
    rounding: bool = False,
) -> Reading:
    """The names in `outputs` are left for `finish` to give. `rounding` rounds float16 results to float16."""
    refusals: Refusals = Refusals(
        "Can't read this Core ML model's computation", advise=lambda _: _advice(model, refusals), noun="layer"
    )
    views = {name: blob.view() for name, blob in files.items()}
    builder = Builder(_tensor_names(model), zip(files.values(), views.values(), strict=True), refusals)
    known: dict[str, Value] = {}
    for spec in inputs:
        with builder.layer(spec.name, "An input"):
            known[spec.name] = _read_input(builder, spec)
    for stage in stages_of(model):
        made: dict[str, Value] = {}
        with builder.layer(str(stage.WhichOneof("Type")), "A model"):
            made = _read_stage(stage, ProgramReader(builder, views, rounding, outputs, dict(known)))
        if stage is not model:  # a pipeline sees only the outputs of its stages
            stage_outputs = [feature.name for feature in stage.description.output]
            made = {name: made[name] for name in stage_outputs if name in made}
        known |= made
    return Reading(builder, known)


def _read_input(builder: Builder, spec: TensorSpec) -> str:
    if spec.dtype is None:
        raise UnsupportedError("that is neither an array nor an image can't be read")
    name = builder.input(spec)
    if spec.dtype in WIDER:
        name = builder.cast(name, widened(spec.dtype))
        builder.declare(name, widened_spec(spec))
    return name


def _read_stage(model: Message, reader: ProgramReader) -> dict[str, Value]:
    if network_of(model) is not None:
        from nbconvert_kit.formats.coreml.to_onnx.network import read_network

        return read_network(reader.builder, model, reader.known, reader.outputs)
    function = function_of(model)
    if function is None:
        raise UnsupportedError("that is neither a neural network nor an ML Program can't be read")
    for declared in function.inputs:
        reader.known.setdefault(declared.name, declared.name)  # a state, which its first use reports
    reader.read(block_of(function))
    return dict(reader.known)


def _tensor_names(model: Message) -> Iterator[str]:
    for stage in stages_of(model):
        network, function = network_of(stage), function_of(stage)
        for layer in network.layers if network else ():
            yield from layer.output
        for operation in values.all_operations(block_of(function)) if function else ():
            yield from (value.name for value in operation.outputs)


def _advice(model: Message, refusals: Refusals) -> str:
    advice = "Convert the model that this one was made from"
    readable = _last_readable_tensors(model, {layer for refusal in refusals for layer in refusal.layers})
    if readable:
        advice += f", or keep what comes before with nk.load(..., outputs={readable})"
    return f"{advice}."


def _last_readable_tensors(model: Message, refused: set[str]) -> list[str]:
    """The computed tensors that the first refused layer reads, as far as they can be outputs."""
    first, *later = stages_of(model)
    outline = outline_of(first)
    operands: tuple[str, ...] = ()
    for node in outline.nodes:
        if node.inside is None:  # a refusal inside a branch or a loop is one of the whole
            operands = node.inputs
        if node.name in refused or node.op in refused:
            specs = outline.specs(name for name in dict.fromkeys(operands) if name in outline.producers)
            return [spec.name for spec in specs if spec.dtype is None or spec.dtype in features.ARRAY_CODES]
    if later and refused.isdisjoint(feature.name for feature in first.description.input):
        return [feature.name for feature in first.description.output]
    return []
