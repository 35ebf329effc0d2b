"""Lower precisions for a float32 TFLite file."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import cast

import numpy as np

from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.formats.tflite.draft import Draft
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.outline import multiply_adds
from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.formats.tflite.quantized.from_plan import Job, PlannedCopy
from nbconvert_kit.formats.tflite.quantized.input_factors import with_input_factors
from nbconvert_kit.formats.tflite.quantized.kernels import FLOAT_IN_XNNPACK, floats
from nbconvert_kit.formats.tflite.quantized.network import network_of
from nbconvert_kit.formats.tflite.runtime import WORKER, LiteRT
from nbconvert_kit.formats.tflite.versions import stamp_versions
from nbconvert_kit.formats.tflite.write import write
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.quantize.calibration import Calibration, has_samples
from nbconvert_kit.quantize.network import Network
from nbconvert_kit.quantize.plans import Layer, Level, Plan, Shrinker, feeds_for
from nbconvert_kit.quantize.ports import IntegerPort, integer_ports
from nbconvert_kit.quantize.ranges import better_in_float
from nbconvert_kit.quantize.weight import FEWEST_WEIGHTS, Weight

_ABOVE_INT8 = (Level.DYNAMIC_INT8, Level.STORED_INT8, Level.STORED_FLOAT16, Level.FLOAT32)


def shrinker_for(source: OnnxFile, request: Request, options: Mapping[str, object]) -> "TfliteShrinker":
    if request.calibration:
        WORKER.start()  # while the graph is lowered
    tune = bool(options.get("tune", True))
    in_float32 = request.in_float32 or write(source, request, tune=tune)
    return TfliteShrinker(cast(Translation[TfliteFile], in_float32), request, tune)


class TfliteShrinker(Shrinker):
    ladders = MappingProxyType(
        {
            "int8": (Level.INT8, *_ABOVE_INT8),
            "int8-weights": _ABOVE_INT8,
            "int8-weights-only": _ABOVE_INT8[1:],
            "int4-weights": (Level.DYNAMIC_INT4, *_ABOVE_INT8),
            "float16": _ABOVE_INT8[2:],
        }
    )

    def __init__(self, in_float32: Translation[TfliteFile], request: Request, tune: bool) -> None:
        self._in_float32 = in_float32
        self._base = in_float32
        """The float32 file that is rewritten."""
        if request.precision == "int4-weights" and has_samples(request):
            network = network_of(in_float32.file.main, _weights_of(in_float32.file))
            self._base = replace(in_float32, file=with_input_factors(in_float32.file, network))
        self._request = request
        self._tune = tune

    @cached_property
    def layers(self) -> list[Layer]:
        return [self._layer(operator) for operator in self._base.file.operators]

    def _layer(self, operator: Operator) -> Layer:
        origins = (self._base.origins.get(tensor.name) for tensor in operator.outputs)
        sources = (operator.name, *(origin.tensor for origin in origins if origin))
        counts = [_count(tensor) for tensor in operator.inputs if tensor and tensor in self._weights]
        weights = sum(count for count in counts if count >= FEWEST_WEIGHTS)
        products = multiply_adds(operator, lambda tensor: tensor.stored_shape)
        return Layer(operator.name, sources, weights, work=products or sum(map(_count, operator.outputs)))

    @cached_property
    def _calibration(self) -> Calibration:
        file, request = self._base.file, self._request
        gather = partial(LiteRT(file).gather, feeds_for(self._base, request.calibration))
        in_float = self._in_float if self._tune and request.device is None else None
        return Calibration(request, partial(network_of, file.main, self._weights), gather, in_float=in_float)

    def _in_float(self, network: Network) -> set[str]:
        """Also the results that XNNPACK would dequantize at once. Their layers then round nothing.

        Padding for such a layer stays in float too, or it could not be fused with the layer.
        """
        operators = self._base.file.main.operators
        float_kernels = {operator.name for operator in operators if operator.op in FLOAT_IN_XNNPACK}
        paddings = {operator.name for operator in operators if operator.op == "PAD"}
        found = better_in_float(network)
        for product in network.products:
            readers = [reader.name for reader in network.readers.get(product.name, ())]
            if readers and float_kernels.issuperset(readers):
                found.add(product.name)
                if product.data in paddings and network.readers[product.data] == [product]:
                    found.add(product.data)
        return found

    @cached_property
    def _weights(self) -> dict[FileTensor, Weight]:
        return _weights_of(self._base.file)

    def in_float32(self) -> Translation[TfliteFile]:
        return self._in_float32

    def write(self, plan: Plan) -> Translation[TfliteFile]:
        file, choices = self._base.file, self._calibration.choices(plan)
        job = Job(plan, choices, self._weights, self._tune, self._request.device)
        ports = _by_tensor_name(integer_ports(file, self._request.io, choices.ranges), file)
        draft = Draft(file)
        for graph in draft.subgraphs:
            PlannedCopy(graph, job, ports if graph.source is file.main else {}).write()
        model = draft.finish()
        notes = (*self._base.notes[:-1], stamp_versions(model))  # the last one names the oldest runtime
        origins = dict(self._base.origins)
        for name in origins.keys() & choices.rescaled.keys():
            origins[name] = replace(origins[name], gains=choices.rescaled[name])
        return Translation(TfliteFile(pack(model)), origins, notes)


def _by_tensor_name(ports: Mapping[str, IntegerPort], file: TfliteFile) -> dict[str, IntegerPort]:
    """An output that has the name of an input is a tensor of another name."""
    ends = file.interface.inputs + file.interface.outputs
    return {file.main.tensors[end.index].name: ports[end.spec.name] for end in ends if end.spec.name in ports}


def _weights_of(file: TfliteFile) -> dict[FileTensor, Weight]:
    """Equal tensors share a Weight, and so a buffer, even where an exporter has untied an embedding."""
    by_fingerprint: dict[Hashable, list[Weight]] = {}

    def first_equal_to(weight: Weight) -> Weight:
        alike = by_fingerprint.setdefault(weight.fingerprint, [])
        for earlier in alike:
            if np.array_equal(earlier.values, weight.values):
                return earlier
        alike.append(weight)
        return weight

    weights = {}
    for graph in file.subgraphs:
        for tensor in floats(graph.tensors):
            if tensor.content is not None:
                weights[tensor] = first_equal_to(Weight(tensor.stored()))
    return weights


def _count(tensor: FileTensor) -> int:
    return math.prod(tensor.stored_shape)
