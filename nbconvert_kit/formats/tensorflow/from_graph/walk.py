"""Turns a lowered graph into a function that takes the inputs, and then the variables."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.formats.tensorflow.from_graph.builder import FunctionBuilder, Output
from nbconvert_kit.formats.tensorflow.from_graph.objects import Module, Serving, Variable
from nbconvert_kit.formats.tensorflow.from_graph.operators import ARITHMETIC, TABLE, widened
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.tensorflow.dtypes import RESOURCE
from nbconvert_kit.hub.tensorflow.graph import Callee, Shape
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.learned_weights import WITH_KERNELS, as_kernel, is_depthwise, is_learned
from nbconvert_kit.lowering.naming import layer_name, plain
from nbconvert_kit.lowering.rebuild import interpret

VARIABLE_BYTES = 2**20
"""Even a true constant is a variable from this size on, since the graph can't exceed 2 GB."""
_INLINED = {"_lower_using_switch_merge": True}
"""How TensorFlow marks its own branches and loops, which then run without function calls."""

Operand = Output | Value
"""A constant stays a Value until it is read, since a kernel is rearranged first."""


def serving_module(
    graph: Graph, input_names: Sequence[str], output_names: Sequence[str]
) -> tuple[Module, dict[str, Origin]]:
    """A module with one signature, and where its tensors come from."""
    # Python passes a signature's inputs, and names its outputs, in sorted order.
    inputs = dict(sorted(zip(input_names, graph.inputs, strict=True)))
    outputs = dict(sorted(zip(output_names, graph.outputs, strict=True)))
    graph = Graph(list(inputs.values()), list(outputs.values()))
    builder = FunctionBuilder(Names([*input_names, *output_names]), {})
    weights = _Weights()
    walk = _Walk(builder, weights)

    arguments = _parameters(builder, graph.inputs)
    variables = []
    for value in weights.variables_in(graph):
        builder.scope = builder.names.claim(plain(value.weight or "") or "constant")
        variables.append(Variable(builder.scope, np.asarray(value.data), is_learned(value)))
        handle = builder.parameter(RESOURCE, ())
        walk.constants[value] = builder.add("ReadVariableOp", handle, dtype=value.dtype)
    results = walk.run(graph, arguments)
    builder.scope = "outputs"
    shaped = [
        builder.add("EnsureShape", result, shape=Shape(value.known_shape))
        for result, value in zip(results, graph.outputs, strict=True)
    ]
    callee = builder.finish("serve", shaped)
    serving = Serving(callee, _specs(inputs), _specs(outputs), range(len(variables)))
    return Module({DEFAULT_SIGNATURE: serving}, builder.functions, variables, builder.names), walk.origins


def _specs(values: Mapping[str, Value]) -> list[TensorSpec]:
    return [TensorSpec(name, value.dtype, value.known_shape) for name, value in values.items()]


def _parameters(builder: FunctionBuilder, values: Sequence[Value]) -> list[Output]:
    return [builder.parameter(value.dtype, value.known_shape) for value in values]


def _is_variable(constant: Value) -> bool:
    return is_learned(constant) or np.asarray(constant.data).nbytes >= VARIABLE_BYTES


class _Weights:
    """The constants of a model, with its kernels rearranged."""

    def __init__(self) -> None:
        self._kernels: dict[object, Value] = {}

    def kernel(self, node: Node) -> Value:
        """A constant weight in TensorFlow's order, once for all the nodes that share it."""
        key = node.inputs[1], is_depthwise(node) and node["group"]
        if key not in self._kernels:
            self._kernels[key] = as_kernel(node, node.inputs[1], ops.transpose, ops.reshape)
        return self._kernels[key]

    def variables_in(self, *graphs: Graph) -> list[Value]:
        found = dict.fromkeys(value for graph in graphs for value in self._constants(graph))
        return list(filter(_is_variable, found))

    def _constants(self, graph: Graph) -> Iterator[Value]:
        for node in graph.walk():
            for position, value in enumerate(node.inputs):
                if value is not None and value.data is not None:
                    yield self.kernel(node) if position == 1 and node.op in WITH_KERNELS else value


class _Walk:
    """Writes one graph into one function."""

    def __init__(self, builder: FunctionBuilder, weights: _Weights) -> None:
        self.builder = builder
        self._weights = weights
        self.constants: dict[Value, Output] = {}
        self.origins: dict[str, Origin] = {}

    def run(self, graph: Graph, inputs: Sequence[Operand]) -> list[Output]:
        results = interpret(graph, inputs, lambda constant: constant, self._emit)
        return [self._output(result) for result in results]

    def _output(self, operand: Operand) -> Output:
        if isinstance(operand, Output):
            return operand
        if operand not in self.constants:
            self.constants[operand] = self.builder.constant(operand.data, operand.dtype)
        return self.constants[operand]

    def _emit(self, node: Node, *operands: Operand | None, **attributes: object) -> list[Output]:
        builder = self.builder
        builder.node = node
        builder.scope = layer_name(node) or plain(node.name) or node.op
        if node.op in WITH_KERNELS:
            x, weight, bias = operands
            operands = x, self._kernel(node, weight), bias
        inputs = [None if operand is None else self._output(operand) for operand in operands]
        given = [x for x in inputs if x is not None]
        written: Output | list[Output]
        if node.op == "If":
            written = self._branch(node, *given)
        elif node.op == "While":
            written = self._loop(node["body"], given)
        elif node.op in ARITHMETIC:
            written = TABLE[node.op](builder, *(widened(builder, x) for x in given), **attributes)
        else:
            written = TABLE[node.op](builder, *inputs, **attributes)

        outputs = written if isinstance(written, list) else [written]
        results = []
        for output, value in zip(outputs, node.outputs, strict=True):
            results.append(builder.cast(output, value.dtype))
            if value.origin:
                self.origins[results[-1].name] = value.origin
        return results

    def _kernel(self, node: Node, weight: Operand | None) -> Operand:
        if not isinstance(weight, Output):
            return self._weights.kernel(node)

        def rearrange(kind: str, x: Output, axes_or_sizes: Sequence[int]) -> Output:
            return self.builder.add(kind, x, self.builder.vector(axes_or_sizes))

        return as_kernel(node, weight, partial(rearrange, "Transpose"), partial(rearrange, "Reshape"))

    def _function(
        self, name: str, body: Graph, variables: Sequence[Value], *, is_loop: bool = False
    ) -> Callee:
        """It takes `variables` after the body's inputs. A loop's hands back all that it takes."""
        builder = self.builder.inner()
        arguments, weights = _parameters(builder, body.inputs), _parameters(builder, variables)
        walk = _Walk(builder, self._weights)
        walk.constants.update(zip(variables, weights, strict=True))
        results = walk.run(body, arguments)
        if is_loop:
            results += (arguments + weights)[len(results) :]
        return builder.finish(name, [builder.add("Identity", result) for result in results])

    def _branch(self, node: Node, condition: Output, *inputs: Output) -> list[Output]:
        bodies = {key: node[key] for key in ("then_branch", "else_branch")}
        variables = self._weights.variables_in(*bodies.values())
        arguments = [*inputs, *map(self._output, variables)]
        return self.builder.add_many(
            "If",
            condition,
            *arguments,
            Tcond=condition.dtype,
            Tin=[argument.dtype for argument in arguments],
            Tout=[value.dtype for value in node.outputs],
            output_shapes=[Shape(value.known_shape) for value in node.outputs],
            **{key: self._function(key, body, variables) for key, body in bodies.items()},
            **_INLINED,
        )

    def _loop(self, body: Graph, inputs: Sequence[Output]) -> list[Output]:
        variables = self._weights.variables_in(body)
        state = [*body.inputs, *variables]
        test = self.builder.inner()
        goes_on = _parameters(test, state)[0]  # the first of a loop's state says so
        results = self.builder.add_many(
            "While",
            *inputs,
            *map(self._output, variables),
            T=[value.dtype for value in state],
            output_shapes=[Shape(value.known_shape) for value in state],
            cond=test.finish("loop_test", [test.add("Identity", goes_on)]),
            body=self._function("loop_body", body, variables, is_loop=True),
            **_INLINED,
        )
        return results[: len(body.outputs)]
