"""Restates a TFLite file as a TensorFlow graph. A quantized tensor becomes the real numbers it stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nbconvert_kit.core.refusals import MALFORMED, UnsupportedError
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator, Subgraph
from nbconvert_kit.formats.tflite.interface import unused_name
from nbconvert_kit.formats.tflite.state import Variables, callees, reached
from nbconvert_kit.formats.tflite.to_onnx import kernels  # noqa: F401  (it adds kernels)
from nbconvert_kit.formats.tflite.to_onnx.doubles import hidden_doubles
from nbconvert_kit.hub.integer_kernels import as_unsigned
from nbconvert_kit.hub.tensorflow.analysis.facts import Table
from nbconvert_kit.hub.tensorflow.graph import Callee, Function, Graph, Op, Shape, constant, placeholder

restates = Table()
"""`rule(body, *inputs, **options)` returns an operand for each output. Options are as in the schema."""

Operand = FileTensor | str | ArrayLike
"""A tensor of the file, the name of a new tensor, or a constant. Python ints are int32."""
Options = Mapping[str, Any]
"""An operator's options, whose types are the schema's."""

FLOAT, INT = np.dtype(np.float32), np.dtype(np.int32)
ACTIVATIONS = {"RELU": "Relu", "RELU6": "Relu6", "TANH": "Tanh", "RELU_N1_TO_1": "TfliteReluN1To1"}
_TYPE_ATTRIBUTES = ("T", "Tparams", "DstT", "Tout", "Tidx", "dtype", "out_type", "output_type")
_FIRST_OPTIONAL_INPUT = {
    **dict.fromkeys(("RESHAPE", "UNIDIRECTIONAL_SEQUENCE_LSTM"), 1),
    **dict.fromkeys(("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), 2),
    **dict.fromkeys(("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"), 3),
}


class Restatement:
    """`channels` gives the last size of convolutions' inputs, where the file leaves it free.

    State is passed along as values: the main graph, and the branches and loops that need it, take it
    after their inputs and give it after their outputs.
    """

    def __init__(
        self, subgraphs: Sequence[Subgraph], variables: Variables, channels: Mapping[FileTensor, int]
    ) -> None:
        self.subgraphs = subgraphs
        self.variables = variables
        self.main = main = variables.main
        self.channels = channels
        self.with_free_channels: list[FileTensor] = []
        """The convolutions' inputs that `channels` lacked."""
        self.taken = {tensor.name for graph in subgraphs for tensor in graph.tensors}
        self.aliases: dict[str, str] = {}
        """The file's name for tensors that had to get another."""
        numbers = reached(subgraphs, [main])
        carriers, loop_tests = {main}, set()
        for number in numbers:
            for operator in filter(self.carries_state, subgraphs[number].operators):
                carriers.update(callees(operator))
                loop_tests.add(operator.options.get("cond_subgraph_index"))
        functions = {}
        for number in numbers:
            state = variables.state if number in carriers else {}
            body = Body(self, subgraphs[number])
            functions[str(number)] = body.function(state, gives_state=number not in loop_tests)
        main_function = functions.pop(str(main))
        self.graph = Graph(main_function.ops, functions)
        inputs, outputs = subgraphs[main].inputs, subgraphs[main].outputs
        self.results = dict(zip(outputs, main_function.results, strict=False))
        self.first_state = dict(zip(variables.state, main_function.params[len(inputs) :], strict=True))
        self.last_state = dict(zip(variables.state, main_function.results[len(outputs) :], strict=True))

    def carries_state(self, operator: Operator) -> bool:
        """Whether it is a branch or a loop that uses state."""
        state = self.variables.state
        return bool(state) and not state.keys().isdisjoint(self.variables.used_by(callees(operator)))


class Body:
    """Builds one subgraph as a function; `operator` is the one that is being restated."""

    operator: Operator

    def __init__(self, restatement: Restatement, source: Subgraph) -> None:
        self.restatement = restatement
        self._source = source
        self._ops: dict[str, Op] = {}
        self._real_values: dict[FileTensor, str] = {}
        self._tables = {operator.inputs[0] for operator in self._source.operators if operator.op == "GATHER"}
        self._weights: dict[tuple[FileTensor, Sequence[int]], str] = {}
        self._constants: dict[FileTensor, Array] = {}
        self._doubles = hidden_doubles(source)
        self._stem = source.name
        self._dtype: np.dtype | None = FLOAT
        self._latest = ""
        self.state: dict[str, str] = {}
        """The tensor that holds each variable's value at this point."""

    def function(self, state: Mapping[str, TensorSpec], *, gives_state: bool) -> Function:
        for tensor in self._source.inputs:
            self._ops[tensor.name] = placeholder(tensor.name, tensor.spec.dtype, tensor.spec.shape)
            self._stem = tensor.name
            self._real_values[tensor] = self.real(tensor.name, tensor)
        for name, spec in state.items():
            self.state[name] = unused_name(name, self.restatement.taken)
            self._ops[self.state[name]] = placeholder(self.state[name], spec.dtype, spec.shape)
        params = (*(tensor.name for tensor in self._source.inputs), *self.state.values())
        for operator in self._source.operators:
            sets_state = operator.op == "ASSIGN_VARIABLE" or self.restatement.carries_state(operator)
            if operator.outputs or sets_state:
                self._restate(operator)
        results = list(map(self.stored, self._source.outputs))
        if gives_state:
            results += self.state.values()
        return Function(params, self._ops, tuple(results))

    def real_type(self, tensor: FileTensor) -> np.dtype | None:
        if tensor in self._doubles:
            return np.dtype(np.float64)
        return FLOAT if tensor.quantization else tensor.spec.dtype

    def variable(self, tensor: FileTensor | None) -> str:
        """The name of the variable that this handle or variable tensor stands for."""
        if tensor is None or tensor not in self.restatement.variables.names:
            raise UnsupportedError("of a variable that is chosen while the model runs")
        return self.restatement.variables.names[tensor]

    def _restate(self, operator: Operator) -> None:
        self.operator = operator
        self._stem = operator.name
        self._dtype = self.real_type(operator.outputs[0]) if operator.outputs else FLOAT
        self._latest = ""
        try:
            results = self._results(operator)
        except UnsupportedError as reason:
            self._refuse(operator, str(reason))
        except MALFORMED as error:
            self._refuse(operator, f"with inputs or options that don't fit together ({error})")
        else:
            for tensor, result in zip(operator.outputs, results, strict=True):
                self._define(tensor, result)

    def _results(self, operator: Operator) -> list[Operand]:
        if operator.op not in restates:
            raise UnsupportedError
        if None in operator.inputs[: _FIRST_OPTIONAL_INPUT.get(operator.op)]:
            raise ValueError("an input is missing")
        result = restates.apply(operator.op, [self, *operator.inputs], operator.options)
        activation = operator.options.get("fused_activation_function", "NONE")
        if activation != "NONE" and not operator.op.endswith("LSTM"):  # whose option is its cell's
            if activation not in ACTIVATIONS:
                raise UnsupportedError(f"with the activation {activation}")
            result = self.op(ACTIVATIONS[activation], result)
        return result if isinstance(result, list) else [result]

    def _refuse(self, operator: Operator, reason: str) -> None:
        """Puts in an operator of a kind that has no kernel, so that one refusal lists it with all others."""
        title = f"The custom operator {operator.op}" if operator.is_custom else operator.op
        kind = f"{title} {reason}".rstrip()
        sources = tuple(
            self._real_values[tensor] for tensor in operator.inputs if tensor in self._real_values
        )
        first, *others = operator.outputs
        self._ops[first.name] = Op(first.name, kind, sources, {"T": self.real_type(first)})
        for tensor in others:
            self._ops[tensor.name] = Op(tensor.name, "Identity", (first.name,), {"T": self.real_type(tensor)})
        self._real_values.update((tensor, tensor.name) for tensor in operator.outputs)

    def _define(self, tensor: FileTensor, result: Operand) -> None:
        steps, dtype = tensor.quantization, tensor.spec.dtype
        if isinstance(result, np.ndarray) and not steps:
            self._constants[tensor] = result
        elif steps and tensor in self._source.outputs:
            self._name(tensor, self.op("TfliteQuantize", result, T=dtype, steps=steps), dtype)
            self._real_values[tensor] = self.real(tensor.name, tensor)
        else:
            if steps:
                result = self.op("TfliteRound", result, T=FLOAT, steps=steps, to=dtype)
            self._name(tensor, self.operand(result), self.real_type(tensor))
            self._real_values[tensor] = tensor.name

    def _name(self, tensor: FileTensor, result: str, dtype: np.dtype | None) -> None:
        """Make `result` known by the tensor's name: by renaming it if it is new, or else by a copy."""
        shapes = {"_output_shapes": [Shape.of(tensor.spec.shape)]} if tensor.spec.shape else {}
        if result == self._latest and len(self.operator.outputs) == 1:
            self._ops[tensor.name] = replace(self._ops.pop(result), name=tensor.name).with_attrs(**shapes)
        else:
            self._ops[tensor.name] = Op(tensor.name, "Identity", (result,), {"T": dtype, **shapes})
            self.restatement.aliases.setdefault(result, tensor.name)

    def op(self, kind: str, *inputs: Operand | None, **attrs: object) -> str:
        """Its result has the type `T`, or else that of the operator's first output."""
        operands = tuple(self.operand(value) for value in inputs if value is not None)
        name = self._latest = unused_name(f"{self._stem}/{kind}", self.restatement.taken)
        types = dict.fromkeys(_TYPE_ATTRIBUTES, attrs.get("T", self._dtype))
        self._ops[name] = Op(name, kind, operands, types | attrs)
        return name

    def ops(self, kind: str, *inputs: Operand, count: int | None = None, **attrs: object) -> list[str]:
        """An operator with as many results as the one that is being restated, or `count`."""
        added = self._ops[self.op(kind, *inputs, **attrs)]
        if count:  # it must keep its name, since others read its further results
            self._latest = ""
        return [added.output(index) for index in range(count or len(self.operator.outputs))]

    def operand(self, value: Operand) -> str:
        if isinstance(value, str):
            return value
        if not isinstance(value, FileTensor):
            name = unused_name(f"{self._stem}/constant", self.restatement.taken)
            self._ops[name] = constant(name, self._array(value))
            return name
        if value not in self._real_values:
            if value.table.isVariable:
                return self.state[self.variable(value)]
            if not self.is_constant(value):
                raise ValueError(f"no operator computes {value.name} before it is read")
            self._ops[value.name] = constant(value.name, self.value(value))
            self._real_values[value] = value.name
        return self._real_values[value]

    def _array(self, value: ArrayLike) -> Array:
        array = np.asarray(value)
        if isinstance(value, np.ndarray | np.generic) or array.dtype == bool:
            return array
        is_float = array.dtype.kind == "f" and array.size > 0  # an empty list is a shape
        return array.astype(self._dtype if is_float else np.int32)

    def real(self, stored: str, like: FileTensor) -> str:
        if not like.quantization:
            return stored
        return self.op("TfliteDequantize", stored, T=FLOAT, steps=like.quantization)

    def stored(self, tensor: FileTensor) -> str:
        """As the file holds it: integers, if it is quantized."""
        if not tensor.quantization:
            return self.operand(tensor)
        is_computed_output = tensor in self._source.outputs and tensor.content is None
        if tensor in self._source.inputs or is_computed_output:
            return tensor.name
        return self.op("TfliteQuantize", tensor, T=tensor.spec.dtype, steps=tensor.quantization)

    def is_constant(self, tensor: FileTensor) -> bool:
        return tensor.content is not None or tensor in self._constants

    def value(self, tensor: FileTensor) -> Array:
        if not self.is_constant(tensor):
            raise UnsupportedError("with a computed tensor in place of a constant")
        if tensor in self._constants:
            return self._constants[tensor]
        return tensor.value().view(np.float64) if tensor in self._doubles else tensor.value()

    def weight(self, tensor: FileTensor, order: Sequence[int]) -> str:
        """With its axes in TensorFlow's order. Weights of 8 bits stay so."""
        if (tensor, order) not in self._weights:
            self._weights[tensor, order] = self._reordered(tensor, order)
        return self._weights[tensor, order]

    def _reordered(self, tensor: FileTensor, order: Sequence[int]) -> str:
        steps, result_type = tensor.quantization, self.operator.outputs[0].spec.dtype
        if tensor in self._tables and not steps and len(order) == 2:
            return self.op("TfliteTiedHead", tensor, T=self.real_type(tensor))
        # Beside int8 weights, onnxruntime would round 16-bit activations to 8 bits.
        is_narrow = tensor.content is not None and tensor.stored().itemsize == 1
        if not steps or steps.block or not is_narrow or result_type == np.int16:
            return self.op("Transpose", tensor, list(order), T=self.real_type(tensor))
        stored = tensor.stored().transpose(order)
        steps = replace(steps, axis=list(order).index(steps.axis))
        if stored.dtype == np.int8 and self.operator.outputs[0].quantization:
            stored, steps = as_unsigned(stored), steps.stored_as(np.uint8)  # or onnxruntime may saturate
        return self.op("TfliteWeight", T=FLOAT, stored=stored, steps=steps, title=tensor.name)

    def biased(self, x: str, bias: FileTensor | None) -> str:
        return x if bias is None else self.op("BiasAdd", x, bias)

    def callee(self, subgraph: int) -> Callee:
        if not 0 <= subgraph < len(self.restatement.subgraphs) or subgraph == self.restatement.main:
            raise UnsupportedError("that calls a missing subgraph")
        return Callee(str(subgraph))
