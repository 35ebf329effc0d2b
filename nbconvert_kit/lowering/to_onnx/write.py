"""Lowers a model, and writes it back as ONNX with the same inputs and outputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.translation import Origin, Translation
from nbconvert_kit.hub.builder import Builder
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import pipeline
from nbconvert_kit.lowering.graph import DOUBLE, FLOAT, INT, Dtype, Graph, Node, Value
from nbconvert_kit.lowering.rebuild import as_list, interpret
from nbconvert_kit.lowering.target import Target
from nbconvert_kit.lowering.to_onnx.operators import FIRST_OPSETS, WRITERS, held, objection
from nbconvert_kit.lowering.to_onnx.quantized import with_integer_weights

Cast = Callable[[Builder, str, Dtype, Dtype], str]
"""Adds what turns a tensor of the first type into one of the second."""

_FLOAT64_OPERATORS = (
    *("Abs", "Neg", "Add", "Sub", "Mul", "Div", "Max", "Min", "Equal", "Less", "Where", "Cast", "Size"),
    *("ReduceMax", "ReduceMin", "ReduceSum", "Concat", "Expand", "Gather", "Reshape", "Slice", "Transpose"),
)


def target_for(opset: int) -> Target:
    """For onnxruntime. TensorRT's is this with a few changes."""
    operators = {op for op in (*WRITERS, "Cast", "If", "While") if FIRST_OPSETS.get(op, 0) <= opset}
    return Target(
        f"ONNX opset {opset}",
        operators,
        objection,
        passes=pipeline.PASSES,
        channels_last=False,
        last_axis_only={"LayerNorm"},
        explicit_padding=True,
        max_rank=32,
        integer_types={np.dtype("int32"), INT},
        float64_operators=_FLOAT64_OPERATORS,
    )


def _plain_cast(builder: Builder, x: str, old: Dtype, new: Dtype) -> str:
    return builder.cast(x, new)


def rebuilt(source: OnnxFile, target: Target, opset: int, cast: Cast = _plain_cast) -> Translation[OnnxFile]:
    """Raises BlockedError."""
    graph = pipeline.lower(source, target)
    result = written(graph, source.inputs, source.outputs, opset, cast)
    file, notes = with_integer_weights(result.file, graph)
    return replace(result, file=file, notes=(*graph.notes, *notes))


def written(
    graph: Graph,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    opset: int,
    cast: Cast = _plain_cast,
) -> Translation[OnnxFile]:
    builder = Builder(opset, reserved=(spec.name for spec in (*inputs, *outputs)))
    writer = _Writer(builder, cast)
    arguments = []
    for spec, value in zip(inputs, graph.inputs, strict=True):
        dtype = _interface_dtype(spec, value)
        name = builder.input(TensorSpec(spec.name, dtype, spec.shape))
        arguments.append(writer.cast(name, dtype, held(value.dtype)))
    results = writer.write(graph, arguments)
    for spec, value, result in zip(outputs, graph.outputs, results, strict=True):
        dtype = _interface_dtype(spec, value)
        shape = spec.shape if spec.shape and len(spec.shape) == value.rank else value.known_shape
        since = builder.node_count
        result = writer.cast(result, held(value.dtype), dtype)
        # TensorRT takes 8-bit integers only straight from the node that makes them.
        builder.output(builder.rename(result, spec.name, since=since), TensorSpec(spec.name, dtype, shape))
    return Translation(builder.finish(), writer.origins)


def _interface_dtype(spec: TensorSpec, value: Value) -> Dtype:
    """The source's, unless float64 had to become float32."""
    is_narrowed = spec.dtype == DOUBLE and value.dtype == FLOAT
    return value.dtype if spec.dtype is None or is_narrowed else spec.dtype


class _Writer:
    """Writes one graph: the main one, a branch or a loop's body."""

    def __init__(self, builder: Builder, cast: Cast) -> None:
        self._builder = builder
        self._cast = cast
        self.origins: dict[str, Origin] = {}

    def write(self, graph: Graph, inputs: Sequence[str]) -> list[str]:
        return interpret(graph, inputs, self._constant, self._node)

    def cast(self, x: str, old: Dtype, new: Dtype) -> str:
        return x if old == new else self._cast(self._builder, x, old, new)

    def _constant(self, value: Value) -> str:
        name = f"{value.weight}__stored" if value.weight else None
        return self._builder.constant(np.asarray(value.data, held(value.dtype)), name)

    def _node(self, node: Node, *inputs: str, **attributes: object) -> list[str]:
        self._builder.scope = node.name
        if node.op == "Cast":
            results = [self.cast(inputs[0], held(node.inputs[0].dtype), held(node.output.dtype))]
        elif node.op == "If":
            results = self._branch(node, *inputs)
        elif node.op == "While":
            results = self._loop(node["body"], inputs)
        else:
            results = as_list(WRITERS[node.op](self._builder, node, *inputs, **attributes))
        for name, value in zip(results, node.outputs, strict=True):
            if value.origin:
                self.origins[name] = value.origin
        return results

    def _branch(self, node: Node, condition: str, *inputs: str) -> list[str]:
        then_branch = self._branch_body(node["then_branch"], inputs)
        else_branch = self._branch_body(node["else_branch"], inputs)
        return self._builder.add_many(
            "If", condition, outputs=len(node.outputs), then_branch=then_branch, else_branch=else_branch
        )

    def _branch_body(self, graph: Graph, inputs: Sequence[str]) -> Builder:
        inner = self._builder.subgraph()
        results = _Writer(inner, self._cast).write(graph, inputs)
        for value, result in zip(graph.outputs, results, strict=True):
            inner.output(result, _spec(f"{inner.graph.name}/result", value))
        return inner

    def _loop(self, body: Graph, inputs: Sequence[str]) -> list[str]:
        """The first of the state says whether to go on. The inputs after the state stay as they are."""
        count = len(body.outputs)
        state = body.inputs[:count]
        inner, carried = self._builder.loop_body(
            [_spec(f"{self._builder.scope}/state", value) for value in state]
        )
        results = _Writer(inner, self._cast).write(body, [*carried, *inputs[count:]])
        for index in (0, *range(count)):
            inner.output(results[index], _spec(f"{inner.graph.name}/result", state[index]))
        return self._builder.add_many("Loop", None, inputs[0], *inputs[:count], outputs=count, body=inner)


def _spec(name: str, value: Value) -> TensorSpec:
    return TensorSpec(name, held(value.dtype), value.known_shape)
