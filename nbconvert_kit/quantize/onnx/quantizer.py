"""Lower precisions for a float32 ONNX file."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.translation import Origin, Request, Translation
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.opset_conversion import OpsetError, in_opset
from nbconvert_kit.hub.opsets import allow_unlisted_weights, opset_of
from nbconvert_kit.hub.quantized.ports import rounding_steps
from nbconvert_kit.hub.quantized.storing import BLOCKS_OPSET
from nbconvert_kit.quantize.calibration import Calibration
from nbconvert_kit.quantize.choices import Choices
from nbconvert_kit.quantize.onnx.emitter import Job
from nbconvert_kit.quantize.onnx.facts import Facts
from nbconvert_kit.quantize.onnx.gathering import gather
from nbconvert_kit.quantize.onnx.network import network_of
from nbconvert_kit.quantize.onnx.rewriter import Rewriter
from nbconvert_kit.quantize.plans import Layer, Level, Plan, Shrinker, feeds_for
from nbconvert_kit.quantize.ports import IntegerPort, integer_ports
from nbconvert_kit.quantize.ranges import better_in_float

PER_CHANNEL_OPSET = 13
"""From this one on, DequantizeLinear takes a scale for each channel."""
STORAGE_OPSET = 11
"""From this one on, there is DynamicQuantizeLinear."""
_FLOAT_ARITHMETIC = (Level.STORED_INT8, Level.STORED_FLOAT16, Level.FLOAT32)


class OnnxShrinker(Shrinker):
    """For TensorRT, int8 is symmetric and marked only where a layer with weights reads it."""

    def __init__(
        self,
        in_float32: Translation[OnnxFile],
        request: Request,
        finish: Callable[[Translation[OnnxFile]], Translation[OnnxFile]],
        *,
        for_tensorrt: bool,
    ) -> None:
        """`finish` is the target's last step, which every written file goes through."""
        file = _in_opset_from(in_float32.file, _oldest_opset(request.precision, for_tensorrt))
        self._in_float32 = replace(in_float32, file=file)
        self._has_newer_opset = opset_of(file.proto) > opset_of(in_float32.file.proto)
        self._earlier = request.in_float32
        samples = feeds_for(self._in_float32, request.calibration)
        self._facts = Facts(file, samples)
        self._constants = self._facts.weights(file.proto.graph)
        read_network = partial(network_of, file, self._constants)
        in_float = None if for_tensorrt else better_in_float
        run_samples = partial(gather, file, samples)
        self._calibration = Calibration(request, read_network, run_samples, in_float=in_float)
        self._io = request.io
        self._finish = finish
        self._for_tensorrt = for_tensorrt
        int8_weights = _FLOAT_ARITHMETIC if for_tensorrt else (Level.DYNAMIC_INT8, *_FLOAT_ARITHMETIC)
        int4_weights = Level.STORED_INT4 if for_tensorrt else Level.DYNAMIC_INT4
        self.ladders = {
            "int8": (Level.INT8, *int8_weights),
            "int8-weights": int8_weights,
            "int8-weights-only": _FLOAT_ARITHMETIC,
            "int4-weights": (int4_weights, *int8_weights),
            "float16": (Level.FLOAT16, Level.STORED_FLOAT16, Level.FLOAT32),
        }

    @property
    def layers(self) -> list[Layer]:
        return self._facts.layers

    def overflowing(self) -> set[str]:
        return self._facts.overflowing()

    def in_float32(self) -> Translation[ModelFile]:
        if self._has_newer_opset:
            return replace(self._finish(self._in_float32), can_be_shrunk=False)
        return self._earlier or self._finish(self._in_float32)

    def write(self, plan: Plan) -> Translation[OnnxFile]:
        source, choices = self._in_float32, self._calibration.choices(plan)
        model = source.file.draft()
        allow_unlisted_weights(model)
        job = Job(
            self._facts, plan, choices, self._ports(choices), self._for_tensorrt, Names(self._facts.names)
        )
        Rewriter(model.graph, job).rewrite()
        origins = dict(source.origins)
        for node in model.graph.node:
            for name in node.output:
                held = job.held_tensors.get(name, name)
                if held in self._facts.names:
                    origin = source.origins.get(held, Origin(held))
                    origins[name] = replace(origin, gains=choices.rescaled.get(held))
        file = OnnxFile(model, [*source.file.blobs, *job.weights.blobs])
        return self._finish(replace(source, file=file, origins=origins))

    def _ports(self, choices: Choices) -> dict[str, IntegerPort]:
        if self._io is None:
            return {}
        file, ranges = self._in_float32.file, dict(choices.ranges)
        for spec in file.outputs:
            if spec.name in self._constants:  # calibration measures only what is computed
                ranges[spec.name] = self._constants[spec.name].range
        ports = integer_ports(file, self._io, ranges, symmetric=self._for_tensorrt)
        for name, steps in rounding_steps(file).items():  # those that the source rounds keep its steps
            ports[name] = ports[name]._replace(steps=steps)
        return ports


def _oldest_opset(precision: str, for_tensorrt: bool) -> int:
    if not for_tensorrt or precision == "float16":
        return PER_CHANNEL_OPSET if precision == "int8" else STORAGE_OPSET
    return BLOCKS_OPSET if precision == "int4-weights" else PER_CHANNEL_OPSET


def _in_opset_from(file: OnnxFile, oldest: int) -> OnnxFile:
    try:
        return in_opset(file, max(oldest, opset_of(file.proto)))
    except OpsetError as error:
        raise ModelError(
            f"This precision needs opset {oldest}, and the model can't be brought there, since {error}. "
            f'Rebuild it first: model.convert("onnx", opset={max(oldest, PER_CHANNEL_OPSET)}).'
        ) from None
