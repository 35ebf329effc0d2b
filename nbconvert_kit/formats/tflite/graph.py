"""A TFLite file unpacked into linked objects. Weights stay mapped."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.tflite.interface import quantization_of, spec_of, stored_shape, unused_name
from nbconvert_kit.formats.tflite.ports import Interface
from nbconvert_kit.formats.tflite.schema import SchemaObject, fb, names_of, operator_name, text_of

_ENUMERATED_OPTIONS = {
    "padding": names_of(fb.Padding),
    "fused_activation_function": names_of(fb.ActivationFunctionType),
}


@dataclass(frozen=True, eq=False)
class FileTensor:
    """Its name is unique in the whole file."""

    spec: TensorSpec
    index: int
    quantization: Quantization | None
    content: Array | None
    """The stored bytes of a constant."""
    table: SchemaObject

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return stored_shape(self.table)

    def stored(self) -> Array:
        """A constant's value, as integers if it is quantized."""
        assert self.content is not None
        shape = self.stored_shape
        count = math.prod(shape)
        if self.table.type == fb.TensorType.INT4:
            return _unpack_int4(self.content)[:count].reshape(shape)
        if self.table.type == fb.TensorType.STRING:
            return _unpack_strings(self.content, count).reshape(shape)
        if self.spec.dtype is None:
            raise ValueError(f"{self.name} has an element type that this toolkit doesn't read")
        if self.table.sparsity is not None:
            return _densify(self.content.view(self.spec.dtype), shape, self.table.sparsity)
        return np.frombuffer(self.content.data, self.spec.dtype, count).reshape(shape)

    def value(self) -> Array:
        """The real numbers that a constant stands for."""
        return self.quantization.dequantize(self.stored()) if self.quantization else self.stored()


@dataclass(frozen=True, eq=False)
class Operator:
    op: str
    inputs: tuple[FileTensor | None, ...]
    outputs: tuple[FileTensor, ...]
    options: dict[str, Any]
    """By the schema's names, in snake case."""
    table: SchemaObject
    code: SchemaObject

    @property
    def is_custom(self) -> bool:
        return bool(self.code.customCode)

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else self.op


@dataclass(frozen=True, eq=False)
class Subgraph:
    name: str
    tensors: tuple[FileTensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]


def unpack(view: memoryview) -> SchemaObject:
    """An `fb.ModelT`, with every buffer's `data` mapped from `view`."""
    model = fb.ModelT.InitFromPackedBuf(view, 0)
    if not model.subgraphs or not model.buffers:
        raise ValueError("it has no graph or no buffers")
    model.operatorCodes = model.operatorCodes or []
    for buffer in model.buffers:
        if buffer.offset > 1:  # kept after the flatbuffer, as in files over 2 GB
            buffer.data = np.frombuffer(view, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    return model


def link(model: SchemaObject, interface: Interface) -> tuple[Subgraph, ...]:
    """The main graph claims its names first, and among its tensors the inputs and then the outputs do."""
    taken: set[str] = set()
    port_names: dict[int, str] = {}
    ports = interface.inputs + interface.outputs
    for port in ports:
        if port.index not in port_names:
            port_names[port.index] = unused_name(port.spec.name, taken)
    taken.update(port.spec.name for port in ports)
    main = _subgraph(model, interface.subgraph, port_names, taken)
    return tuple(
        main if number == interface.subgraph else _subgraph(model, number, {}, taken)
        for number in range(len(model.subgraphs))
    )


def _subgraph(model: SchemaObject, number: int, port_names: dict[int, str], taken: set[str]) -> Subgraph:
    graph = model.subgraphs[number]
    computed = set(_indices(graph.inputs))
    for operator in graph.operators or ():
        computed.update(_indices(operator.outputs))
    tensors = []
    for index, table in enumerate(graph.tensors or ()):
        name = port_names.get(index) or unused_name(text_of(table.name) or f"tensor_{index}", taken)
        spec = spec_of(name, table)
        content = None if index in computed else _content(model.buffers[table.buffer], spec)
        tensors.append(FileTensor(spec, index, quantization_of(table), content, table))
    tensors = [_with_block_scales(tensor, tensors) for tensor in tensors]
    return Subgraph(
        name=text_of(graph.name) or f"subgraph_{number}",
        tensors=tuple(tensors),
        operators=tuple(_operator(model, table, tensors) for table in graph.operators or ()),
        inputs=tuple(tensors[index] for index in _indices(graph.inputs)),
        outputs=tuple(tensors[index] for index in _indices(graph.outputs)),
    )


def _with_block_scales(tensor: FileTensor, tensors: Sequence[FileTensor]) -> FileTensor:
    """A weight in blocks along its last axis has its scales and zero points in other tensors."""
    stored = tensor.table.quantization
    if stored is None or stored.detailsType != fb.QuantizationDetails.BlockwiseQuantization:
        return tensor
    details, shape = stored.details, tensor.stored_shape
    if details.blockSize <= 0:
        return tensor
    scale = tensors[details.scales].stored().reshape(*shape[:-1], -1)
    zero_point = np.broadcast_to(np.int8(0), scale.shape)
    if details.zeroPoints >= 0:
        zero_point = tensors[details.zeroPoints].stored().reshape(scale.shape)
    return replace(tensor, quantization=Quantization(scale, zero_point, len(shape) - 1, details.blockSize))


def _content(buffer: SchemaObject, spec: TensorSpec) -> Array | None:
    if buffer.data is not None and len(buffer.data):
        return buffer.data
    is_empty = 0 in (spec.shape or ())
    return np.zeros(0, np.uint8) if is_empty else None


def _operator(model: SchemaObject, table: SchemaObject, tensors: Sequence[FileTensor]) -> Operator:
    code = model.operatorCodes[table.opcodeIndex]
    inputs = tuple(None if index < 0 else tensors[index] for index in _indices(table.inputs))
    outputs = tuple(tensors[index] for index in _indices(table.outputs))
    return Operator(operator_name(code), inputs, outputs, _options(table), table, code)


def _indices(vector: Array | None) -> list[int]:
    return [] if vector is None else vector.tolist()


def _options(operator: SchemaObject) -> dict[str, Any]:
    options = {}
    for table in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
        for field, value in vars(table).items():
            key = _snake_case(field)
            if isinstance(value, np.ndarray):
                options[key] = value.tolist()
            elif isinstance(value, bytes):
                options[key] = text_of(value)
            elif key in _ENUMERATED_OPTIONS:
                options[key] = _ENUMERATED_OPTIONS[key][value]
            elif value is not None:
                options[key] = value
    if operator.customOptions is not None:
        options["custom_options"] = operator.customOptions.tobytes()
    return options


@cache
def _snake_case(field: str) -> str:
    return re.sub("([A-Z])", r"_\1", field).lower()


def _unpack_int4(content: Array) -> Array:
    """Each byte holds two values, the first in its low half."""
    pairs = content.view(np.int8)
    return np.stack([pairs << 4 >> 4, pairs >> 4], -1).ravel()


def _unpack_strings(content: Array, count: int) -> Array:
    """The count comes first, then the offset of each string and of the end, then the text."""
    offsets = content[4 : 4 * count + 8].view(np.int32)
    return np.array([text_of(content[start:end].tobytes()) for start, end in pairwise(offsets)], object)


def _densify(values: Array, shape: tuple[int, ...], sparsity: SchemaObject) -> Array:
    """Walk the levels of TFLite's block-sparse encoding, keeping the coordinates of every stored value."""
    places = np.zeros((1, 0), np.int64)
    for level in sparsity.dimMetadata:
        if level.format == fb.DimensionType.DENSE:
            counts, steps = level.denseSize, np.tile(np.arange(level.denseSize), len(places))
        else:
            counts, steps = np.diff(level.arraySegments.values), level.arrayIndices.values
        places = np.column_stack([np.repeat(places, counts, 0), steps])
    levels = np.argsort(sparsity.traversalOrder)
    coordinates = [places[:, level] for level in levels[: len(shape)]]
    for axis, level in zip(_indices(sparsity.blockMap), levels[len(shape) :], strict=True):
        coordinates[axis] = coordinates[axis] * sparsity.dimMetadata[level].denseSize + places[:, level]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(coordinates)] = values
    return dense
