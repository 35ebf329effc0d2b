"""Makes a changed copy of a TFLite file, one subgraph at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tflite.file import TfliteFile
from nbconvert_kit.formats.tflite.graph import Operator, Subgraph, Tensor
from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.formats.tflite.schema import TENSOR_TYPES, fb


class Draft:
    """Starts with empty subgraphs, and ends with only the tensors and buffers that were added."""

    def __init__(self, source: TfliteFile) -> None:
        self._source = source
        self.model = copy.copy(source.tables)
        self.model.buffers, self.model.operatorCodes = [fb.BufferT()], []
        self._codes: dict[tuple[str, int], int] = {}
        self._buffers: dict[int, int] = {}
        self.subgraphs = [SubgraphDraft(self, graph) for graph in source.subgraphs]

    def code(self, op: str, version: int, original: Any = None) -> int:
        if (op, version) not in self._codes:
            code = copy.copy(original) or fb.OperatorCodeT()
            if original is None:
                code.builtinCode = getattr(fb.BuiltinOperator, op)
                code.deprecatedBuiltinCode = min(code.builtinCode, 127)
            code.version = version
            self._codes[op, version] = len(self.model.operatorCodes)
            self.model.operatorCodes.append(code)
        return self._codes[op, version]

    def buffer(self, content: Array | None) -> int:
        if content is None:
            return 0
        if id(content) not in self._buffers:
            self._buffers[id(content)] = len(self.model.buffers)
            self.model.buffers.append(fb.BufferT(data=content))
        return self._buffers[id(content)]

    def finish(self) -> TfliteFile:
        model, old = self.model, self._source.tables
        model.subgraphs = [graph.table for graph in self.subgraphs]
        model.signatureDefs, model.metadata = copy.deepcopy((old.signatureDefs, old.metadata))
        for entry in model.metadata or ():
            entry.buffer = self.buffer(old.buffers[entry.buffer].data)
        for signature in model.signatureDefs or ():
            for entry in (*(signature.inputs or ()), *(signature.outputs or ())):
                entry.tensorIndex = self.subgraphs[signature.subgraphIndex].ends[entry.tensorIndex]
        return TfliteFile(pack(model), self._source.signature)


class SubgraphDraft:
    """Tensors are their new indices."""

    def __init__(self, draft: Draft, source: Subgraph) -> None:
        self.source = source
        self.table = fb.SubGraphT()
        self.table.name, self.table.tensors, self.table.operators = source.name, [], []
        self.ends: dict[int, int] = {}
        self._draft = draft

    def copy(self, tensor: Tensor, name: str | None = None) -> int:
        return self._append(copy.copy(tensor.table), name or tensor.name, tensor.content)

    def retyped(
        self,
        tensor: Tensor,
        name: str,
        dtype: Any,
        quantization: Quantization | None = None,
        content: Array | None = None,
    ) -> int:
        """A tensor with the shape of `tensor`."""
        table = copy.copy(tensor.table)
        table.type, table.quantization = TENSOR_TYPES[np.dtype(dtype)], None
        if quantization:
            stored = table.quantization = fb.QuantizationParametersT()
            stored.scale, stored.zeroPoint = quantization.scale, quantization.zero_point
            stored.quantizedDimension = quantization.axis
        return self._append(table, name, content)

    def add(self, op: str, version: int, source: int, result: int) -> int:
        """An operator without options, such as DEQUANTIZE."""
        table = fb.OperatorT()
        table.opcodeIndex, table.inputs, table.outputs = self._draft.code(op, version), [source], [result]
        self.table.operators.append(table)
        return result

    def repeat(
        self, operator: Operator, inputs: Sequence[int], outputs: Sequence[int], version: int = 1
    ) -> Any:
        """`operator` on other tensors. Returns its table."""
        table = copy.copy(operator.table)
        table.opcodeIndex = self._draft.code(operator.op, max(version, operator.code.version), operator.code)
        table.inputs, table.outputs = list(inputs), list(outputs)
        if table.intermediates is not None:
            table.intermediates = [self.copy(self.source.tensors[index]) for index in table.intermediates]
        self.table.operators.append(table)
        return table

    def close(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Give the new tensors for the source's inputs and outputs."""
        self.table.inputs, self.table.outputs = list(inputs), list(outputs)
        old = self.source.inputs + self.source.outputs
        self.ends = {tensor.index: new for tensor, new in zip(old, (*inputs, *outputs), strict=True)}

    def _append(self, table: Any, name: str, content: Array | None) -> int:
        table.name, table.buffer = name, self._draft.buffer(content)
        self.table.tensors.append(table)
        return len(self.table.tensors) - 1
