"""Makes a changed copy of a TFLite file, one subgraph at a time."""

import copy
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from nbconvert_kit.core.quantization import Quantization, packed_int4
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator, Subgraph
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.schema import TENSOR_TYPES, OperatorCodes, SchemaObject, fb

_SMALLEST_SCALE = np.finfo(np.float16).smallest_subnormal
"""XNNPACK refuses a scale of 0."""


class Draft:
    """Starts with empty subgraphs, and ends with only the tensors, buffers and codes that were added."""

    def __init__(self, source: TfliteFile) -> None:
        self._source = source.tables
        self._buffers = [fb.BufferT()]
        self._buffer_indices: dict[int, int] = {}
        self._packed: dict[int, tuple[Array, Array]] = {}
        self.codes = OperatorCodes()
        self.subgraphs = [SubgraphDraft(self, graph) for graph in source.subgraphs]

    def buffer(self, content: Array | None) -> int:
        if content is None:
            return 0
        if id(content) not in self._buffer_indices:
            self._buffer_indices[id(content)] = len(self._buffers)
            self._buffers.append(fb.BufferT(data=content))
        return self._buffer_indices[id(content)]

    def in_blocks(self, steps: Quantization, integers: Array) -> tuple[Array, Array]:
        """The bytes of a 4-bit weight and its scales, made once so that they are stored once."""
        if id(integers) not in self._packed:
            self._packed[id(integers)] = (
                packed_int4(integers),
                np.maximum(steps.scale.astype(np.float16), _SMALLEST_SCALE),
            )
        return self._packed[id(integers)]

    def finish(self, signature: SchemaObject | None = None) -> SchemaObject:
        """The new `fb.ModelT`. The source's signatures stay, but for those of the given one's subgraph."""
        model = copy.copy(self._source)
        model.subgraphs = [graph.table for graph in self.subgraphs]
        model.signatureDefs = self._signatures(signature)
        model.metadata = copy.deepcopy(self._source.metadata)
        for entry in model.metadata or ():
            entry.buffer = self.buffer(self._source.buffers[entry.buffer].data)
        model.buffers = self._buffers
        model.operatorCodes = self.codes.codes
        return model

    def _signatures(self, new: SchemaObject | None) -> list[SchemaObject]:
        signatures = copy.deepcopy(self._source.signatureDefs or [])
        if new:
            signatures = [other for other in signatures if other.subgraphIndex != new.subgraphIndex]
        for signature in signatures:
            graph = self.subgraphs[signature.subgraphIndex]
            old = [tensor.index for tensor in graph.source.inputs + graph.source.outputs]
            new_indices = dict(zip(old, graph.table.inputs + graph.table.outputs, strict=True))
            for entry in (*(signature.inputs or ()), *(signature.outputs or ())):
                entry.tensorIndex = new_indices[entry.tensorIndex]
        return [new, *signatures] if new else signatures


class SubgraphDraft:
    """A new tensor is known by its index."""

    def __init__(self, draft: Draft, source: Subgraph) -> None:
        self.source = source
        self.table = fb.SubGraphT(name=source.name, tensors=[], operators=[])
        self._draft = draft

    def copy(self, tensor: FileTensor, *, as_input: bool = False) -> int:
        table = copy.copy(tensor.table)
        if tensor.quantization and tensor.quantization.block:  # it refers to other tensors by their index
            table.quantization = copy.deepcopy(table.quantization)
            details = table.quantization.details
            details.scales = self.copy(self.source.tensors[details.scales])
            if details.zeroPoints >= 0:
                details.zeroPoints = self.copy(self.source.tensors[details.zeroPoints])
        return self._append(table, tensor.name, None if as_input else tensor.content)

    def retyped(
        self,
        tensor: FileTensor,
        name: str,
        dtype: DTypeLike,
        quantization: Quantization | None = None,
        content: Array | None = None,
    ) -> int:
        """A new tensor with the shape of `tensor`."""
        table = copy.copy(tensor.table)
        table.type = TENSOR_TYPES[np.dtype(dtype)]
        table.quantization = quantization and fb.QuantizationParametersT(
            scale=quantization.scale,
            zeroPoint=quantization.zero_point.astype(np.int64),
            quantizedDimension=quantization.axis,
        )
        return self._append(table, name, content)

    def in_blocks(self, tensor: FileTensor, steps: Quantization, integers: Array) -> int:
        """A symmetric 4-bit matrix, whose scales are a tensor of their own."""
        packed, scales = self._draft.in_blocks(steps, integers)
        scales_index = self.new(f"{tensor.name}/scales", scales.dtype, scales.shape, scales)
        table = copy.copy(tensor.table)
        table.type = fb.TensorType.INT4
        table.quantization = fb.QuantizationParametersT(
            detailsType=fb.QuantizationDetails.BlockwiseQuantization,
            details=fb.BlockwiseQuantizationT(scales=scales_index, zeroPoints=-1, blockSize=steps.block),
        )
        return self._append(table, tensor.name, packed)

    def new(self, name: str, dtype: DTypeLike, shape: Sequence[int], content: Array | None = None) -> int:
        table = fb.TensorT(type=TENSOR_TYPES[np.dtype(dtype)], shape=list(shape), hasRank=True)
        return self._append(table, name, content)

    def flattened(self, tensor: FileTensor, name: str, dtype: DTypeLike, axes: int) -> int:
        """A new tensor with the shape of `tensor`, but for its first `axes`, which are one."""
        stored = tensor.stored_shape
        index = self.new(name, dtype, [math.prod(stored[:axes]), *stored[axes:]])
        if not tensor.spec.is_static:
            self.table.tensors[index].shapeSignature = [-1, *stored[axes:]]
        return index

    def add(self, op: str, inputs: Sequence[int], result: int, options: SchemaObject = None) -> int:
        """Returns `result`."""
        table = fb.OperatorT(opcodeIndex=self._draft.codes.builtin(op), inputs=list(inputs), outputs=[result])
        if options is not None:
            table.builtinOptionsType = getattr(fb.BuiltinOptions, type(options).__name__.removesuffix("T"))
            table.builtinOptions = options
        self.table.operators.append(table)
        return result

    def repeat(self, operator: Operator, inputs: Sequence[int], outputs: Sequence[int]) -> SchemaObject:
        """`operator` on other tensors. Returns its table."""
        table = copy.copy(operator.table)
        table.opcodeIndex = self._draft.codes.index(operator.code)
        table.inputs, table.outputs = list(inputs), list(outputs)
        if table.intermediates is not None:
            table.intermediates = [self.copy(self.source.tensors[index]) for index in table.intermediates]
        self.table.operators.append(table)
        return table

    def _append(self, table: SchemaObject, name: str, content: Array | None) -> int:
        table.name = name
        table.buffer = self._draft.buffer(content)
        self.table.tensors.append(table)
        return len(self.table.tensors) - 1
