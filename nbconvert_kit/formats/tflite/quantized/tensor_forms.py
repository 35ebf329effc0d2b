"""The forms that the tensors of a float32 subgraph take in its quantized copy."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.quantization import Quantization, Rounded
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tflite.draft import SubgraphDraft
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator
from nbconvert_kit.formats.tflite.quantized.kernels import activations, biases, floats
from nbconvert_kit.formats.tflite.schema import SchemaObject, fb
from nbconvert_kit.hub.integer_kernels import as_unsigned
from nbconvert_kit.quantize.ports import IntegerPort

INT8, INT32, FLOAT = (np.dtype(name) for name in ("int8", "int32", "float32"))


class _Integers(NamedTuple):
    position: int
    """Its index in the new subgraph."""
    steps: Quantization


class TensorForms:
    """Makes each form when an operator first needs it. Methods return its index in the new subgraph.

    Steps are always given as for int8. `dtype` is the type that kernels compute in: int8 or uint8.
    """

    def __init__(
        self, graph: SubgraphDraft, ports: Mapping[str, IntegerPort], dtype: np.dtype = INT8
    ) -> None:
        self._graph = graph
        self._source = graph.source
        self._ports = ports
        self.dtype = dtype
        self._interface = {*self._source.inputs, *self._source.outputs}
        self._unchanged: dict[FileTensor, int] = {}
        self._integers: dict[FileTensor, _Integers] = {}
        """The tensors that are made as integers."""
        self._other_forms: dict[Hashable, int] = {}
        self._integer_outputs: set[int] = set()
        graph.table.inputs = [self._input(tensor) for tensor in self._source.inputs]

    def finish(self) -> None:
        self._graph.table.outputs = [self._output(tensor) for tensor in self._source.outputs]
        ends = (*self._source.inputs, *self._source.outputs)
        for tensor, index in zip(ends, self._graph.table.inputs + self._graph.table.outputs, strict=True):
            self._graph.table.tensors[index].name = tensor.name

    def _input(self, tensor: FileTensor) -> int:
        port = self._ports.get(tensor.name)
        if port is None:
            return self.own(tensor)
        if port.dtype == self.dtype:
            return self.integer_result(tensor, port.steps)
        index = self._retyped(tensor, port.dtype, port.steps)
        self._graph.add("QUANTIZE", [index], self.integer_result(tensor, port.steps))
        return index

    def _output(self, tensor: FileTensor) -> int:
        port = self._ports.get(tensor.name)
        if port is None:
            return self.own(tensor)
        steps = port.steps if port.is_fixed else self.steps(tensor) or port.steps
        integers = self.integers(tensor, steps)
        # An output that only repeats another port needs a tensor of its own.
        is_a_port = integers in self._graph.table.inputs or integers in self._integer_outputs
        if port.dtype == self.dtype and not is_a_port:
            self._integer_outputs.add(integers)
            return integers
        return self._graph.add("QUANTIZE", [integers], self._retyped(tensor, port.dtype, steps))

    # Activations

    def steps(self, tensor: FileTensor) -> Quantization | None:
        """None unless the tensor was made as integers."""
        return self._integers[tensor].steps if tensor in self._integers else None

    def own(self, tensor: FileTensor | None) -> int:
        """In the type that it has in the source."""
        if tensor is None:
            return -1
        if tensor in self._integers:
            return self.dequantized(tensor, self._integers[tensor].position)
        if tensor not in self._unchanged:
            is_integer_port = tensor.name in self._ports
            made = self._retyped(tensor, FLOAT) if is_integer_port else self._graph.copy(tensor)
            self._unchanged[tensor] = made
        return self._unchanged[tensor]

    def integers(self, tensor: FileTensor, steps: Quantization) -> int:
        key = _key(tensor, steps)
        if key in self._other_forms:
            return self._other_forms[key]
        if tensor.content is not None:
            stored = steps.stored_as(self.dtype)
            index = self.constant(tensor, stored, stored.quantize(tensor.stored(), self.dtype))
        else:
            source = self._integers[tensor].position if tensor in self._integers else self.own(tensor)
            index = self._graph.add("QUANTIZE", [source], self._retyped(tensor, self.dtype, steps))
        self._other_forms[key] = index
        return index

    def integer_result(self, tensor: FileTensor, steps: Quantization) -> int:
        """A tensor for an integer kernel to write. An inner one keeps its name for this form."""
        name = f"{tensor.name}/{self.dtype}" if tensor in self._interface else tensor.name
        index = self._graph.retyped(tensor, name, self.dtype, steps.stored_as(self.dtype))
        self.hold(tensor, index, steps)
        return index

    def hold(self, tensor: FileTensor, index: int, steps: Quantization) -> None:
        """The integers at `index` stand for this tensor."""
        self._other_forms[_key(tensor, steps)] = index
        self._integers[tensor] = _Integers(index, steps)

    def dequantized(self, tensor: FileTensor, stored: int) -> int:
        key = (tensor, stored, FLOAT)
        if key not in self._other_forms:
            self._other_forms[key] = self._graph.add("DEQUANTIZE", [stored], self._retyped(tensor, FLOAT))
        return self._other_forms[key]

    def _retyped(self, tensor: FileTensor, dtype: np.dtype, steps: Quantization | None = None) -> int:
        return self._graph.retyped(tensor, f"{tensor.name}/{dtype}", dtype, steps and steps.stored_as(dtype))

    # Constants

    def constant(self, tensor: FileTensor, steps: Quantization | None, content: Array) -> int:
        key = (tensor, id(content))
        if steps is not None or key not in self._other_forms:
            self._other_forms[key] = self._graph.retyped(tensor, tensor.name, content.dtype, steps, content)
        return self._other_forms[key]

    def weight(self, tensor: FileTensor, rounded: Rounded) -> int:
        """Weights in blocks have four bits."""
        key = (tensor, id(rounded.integers), "weight")
        if key not in self._other_forms:
            store = self._graph.in_blocks if rounded.steps.block else self.constant
            self._other_forms[key] = store(tensor, *rounded)
        return self._other_forms[key]

    # Operators that take several forms at once

    def write_unquantized(self, operator: Operator, inputs: Sequence[int]) -> SchemaObject:
        """The operator on these inputs, with its results in their own types. Returns its table."""
        return self._graph.repeat(operator, inputs, [*map(self.own, operator.outputs)])

    def write_integer(
        self, operator: Operator, inputs: Mapping[FileTensor, Quantization], result: Quantization | None
    ) -> None:
        """An operator without weights, with these steps for its floats. Other tensors stay as they are."""
        operands = [
            self.integers(tensor, inputs[tensor]) if tensor and tensor in inputs else self.own(tensor)
            for tensor in operator.inputs
        ]
        real = floats(operator.outputs)
        outputs = [
            self.integer_result(tensor, result) if result and tensor in real else self.own(tensor)
            for tensor in operator.outputs
        ]
        self._graph.repeat(operator, operands, outputs)

    def write_weighted(
        self, operator: Operator, kernel: Rounded, data: Quantization, result: Quantization
    ) -> None:
        """A convolution or dense layer in integers. Its bias gets the steps of its sums."""
        [source], weight = activations(operator), operator.inputs[1]
        assert weight
        sums = data.for_bias(kernel.steps)
        if self.dtype == INT8:
            forms = {weight: self.weight(weight, kernel)}
        else:
            unsigned = as_unsigned(kernel.integers)
            forms = {weight: self.constant(weight, kernel.steps.stored_as(np.uint8), unsigned)}
        forms[source] = self.integers(source, data)
        for bias in biases(operator):
            forms[bias] = self.constant(bias, sums, sums.quantize(bias.stored(), INT32))
        inputs = [
            forms[tensor] if tensor and tensor in forms else self.own(tensor) for tensor in operator.inputs
        ]
        self._graph.repeat(operator, inputs, [self.integer_result(operator.outputs[0], result)])

    def write_dynamic(self, operator: Operator, kernel: Rounded) -> None:
        """A convolution or dense layer that quantizes its float input as it runs."""
        data, weight, *others = operator.inputs
        assert weight
        inputs = [self.own(data), self.weight(weight, kernel), *map(self.own, others)]
        table = self.write_unquantized(operator, inputs)
        if operator.op == "FULLY_CONNECTED":
            table.builtinOptions = copy.copy(table.builtinOptions)
            table.builtinOptions.asymmetricQuantizeInputs = True

    def write_lookup(self, operator: Operator, rows: Rounded) -> None:
        """An embedding that expands only the rows that it is asked for. It takes a vector of int32."""
        table, ids = operator.inputs
        [result] = operator.outputs
        assert table and ids
        positions = self.own(ids)
        if ids.spec.dtype != INT32:
            positions = self._graph.add("CAST", [positions], self._retyped(ids, INT32))
        if len(ids.stored_shape) == 1:
            self._graph.add("EMBEDDING_LOOKUP", [positions, self.weight(table, rows)], self.own(result))
            return
        flat = self._graph.flattened(ids, f"{result.name}/ids", INT32, len(ids.stored_shape))
        found = self._graph.flattened(result, f"{result.name}/rows", FLOAT, len(ids.stored_shape))
        self._graph.add("RESHAPE", [positions, self._sizes(result, [-1])], flat)
        self._graph.add("EMBEDDING_LOOKUP", [flat, self.weight(table, rows)], found)
        self._graph.add("RESHAPE", [found, self._shape_of_rows(result, positions)], self.own(result))

    def _shape_of_rows(self, result: FileTensor, positions: int) -> int:
        shape = [size if isinstance(size, int) else -1 for size in result.spec.shape or ()]
        if shape.count(-1) <= 1:
            return self._sizes(result, shape)
        outer = self._graph.new(f"{result.name}/outer_shape", INT32, [len(shape) - 1])
        whole = self._graph.new(f"{result.name}/shape", INT32, [len(shape)])
        self._graph.add("SHAPE", [positions], outer, fb.ShapeOptionsT(outType=fb.TensorType.INT32))
        parts = [outer, self._sizes(result, shape[-1:])]
        return self._graph.add("CONCATENATION", parts, whole, fb.ConcatenationOptionsT())

    def _sizes(self, owner: FileTensor, sizes: Sequence[int]) -> int:
        return self._graph.new(f"{owner.name}/sizes", INT32, [len(sizes)], np.array(sizes, INT32))


def _key(tensor: FileTensor, steps: Quantization) -> Hashable:
    return tensor, steps.scale.item(), steps.zero_point.item()
