"""Translates a whole TFLite file, keeping its interface and its tensors' names."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.core.translation import Origin, Translation
from nbconvert_kit.formats.tflite.findings import lost_in_translation
from nbconvert_kit.formats.tflite.interface import unused_name
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.quantized.kernels import WEIGHTED
from nbconvert_kit.formats.tflite.schema import reporting_damage
from nbconvert_kit.formats.tflite.to_onnx.as_tensorflow import Restatement
from nbconvert_kit.formats.tflite.to_onnx.shapes import restate
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.quantized.storing import as_read
from nbconvert_kit.hub.quantized.weights import KnownWeight, WeightFinder, signed
from nbconvert_kit.hub.tensorflow.graph import Graph, constant, identity, output_name, rewired
from nbconvert_kit.hub.tensorflow.to_onnx import graph as tensorflow


def to_onnx(file: TfliteFile, *, trainable: bool) -> Translation[OnnxFile]:
    """Each call starts from the initial state. A finding keeps `convert` from doing that unasked."""
    return _translate(file, exposes_state=False)


def with_exposed_state(file: TfliteFile) -> Translation[OnnxFile]:
    return _translate(file, exposes_state=True)


def _translate(file: TfliteFile, *, exposes_state: bool) -> Translation[OnnxFile]:
    outputs = _onnx_outputs(file)
    with reporting_damage():
        restated = restate(file.subgraphs, file.variables)
        tensors = [file.main.tensors[port.index] for port in file.interface.outputs]
        results = [restated.results[tensor] for tensor in tensors]
        copies = [
            identity(spec.name, result, spec.dtype)
            for spec, result in zip(outputs, results, strict=True)
            if spec.name != result
        ]
        graph = restated.graph.changed(copies)
        if exposes_state:
            graph = _with_state_ports(graph, restated)
            next_state = [replace(spec, name=f"{spec.name}_next") for spec in file.state]
            translation = tensorflow.translate(graph, [*file.inputs, *file.state], [*outputs, *next_state])
        else:
            state = file.initial_state
            first = [constant(tensor, state[name]) for name, tensor in restated.first_state.items()]
            translation = tensorflow.translate(graph.changed(first), file.inputs, outputs)
    origins = {}
    for name, origin in translation.origins.items():
        tensor = restated.aliases.get(origin.tensor, origin.tensor)
        if tensor in file.outline.tensors:
            origins[name] = replace(origin, tensor=tensor)
    notes = [*translation.notes, *(finding.message for finding in lost_in_translation(file))]
    pairs = zip(file.outputs, outputs, strict=True)
    renamed = {new.name: Origin(old.name) for old, new in pairs if new.name != old.name}
    if renamed:
        notes.append(
            f"An ONNX output can't share its name with an input, so these are new: {listed(renamed)}."
        )
    result = Translation(translation.file, origins | renamed, tuple(notes))
    return as_read(result, WeightFinder(_expanded_weights(file)))


def _expanded_weights(file: TfliteFile) -> Iterator[KnownWeight]:
    """The quantized constants that the restatement holds as real numbers: all but 8-bit kernels."""
    for operator in file.operators:
        for tensor in operator.inputs:
            if not tensor or not tensor.quantization or tensor.content is None:
                continue
            is_kernel = operator.op in WEIGHTED and not tensor.quantization.block
            if not is_kernel and tensor.spec.dtype in (np.int8, np.uint8):
                integers = tensor.stored()
                yield KnownWeight(tensor.name, integers.size, signed(tensor.quantization, integers))


def _with_state_ports(graph: Graph, restated: Restatement) -> Graph:
    """With each variable's name on its first value, and `NAME_next` on its last. Inner tensors give way."""
    taken, new_names, last_values = restated.taken, {}, []
    for name, spec in restated.variables.state.items():
        last = identity(unused_name(f"{name}/last", taken), restated.last_state[name], spec.dtype)
        last_values.append(last)
        for port in (name, f"{name}_next"):
            new_names[port] = unused_name(f"{port}/inner", taken)
        new_names |= {restated.first_state[name]: name, last.name: f"{name}_next"}
    graph = graph.changed(last_values)

    def rename(tensor: str) -> str:
        name, index = graph.locate(tensor)
        return output_name(new_names.get(name, name), index)

    return graph.having(rewired(op, rename) for op in graph.ops.values())


def _onnx_outputs(file: TfliteFile) -> list[TensorSpec]:
    """Shapes are left to inference where the file may know less: it can't tell a scalar from no rank."""
    input_names = {spec.name for spec in file.inputs}
    is_pinned = all(spec.is_static for spec in file.inputs)
    outputs = []
    for port in file.interface.outputs:
        spec = port.spec
        if spec.name in input_names:
            spec = replace(spec, name=file.main.tensors[port.index].name)
        if not spec.shape or (is_pinned and not spec.is_static):
            spec = replace(spec, shape=None)
        outputs.append(spec)
    return outputs
