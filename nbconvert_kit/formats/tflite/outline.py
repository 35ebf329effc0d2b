"""The picture of a TFLite file's own graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator, Subgraph
from nbconvert_kit.formats.tflite.ports import Interface
from nbconvert_kit.formats.tflite.schema import fb
from nbconvert_kit.hub.weights import int4_dtype

ShapeOf = Callable[[FileTensor], Sequence[Size] | None]


def outline_of(
    subgraphs: Sequence[Subgraph], interface: Interface, facts: Mapping[str, str], shape_of: ShapeOf
) -> Outline:
    """The main graph is the first of `subgraphs`. `shape_of` gives the shapes that multiply-adds count by."""
    main, *others = subgraphs
    nodes = [_node(operator, None, shape_of) for operator in main.operators]
    for graph in others:
        nodes += [_node(operator, graph.name, shape_of) for operator in graph.operators]
    tensors = [tensor for graph in subgraphs for tensor in graph.tensors]
    specs = {port.spec.name: port.spec for port in interface.outputs}
    specs.update((tensor.name, _shown_spec(tensor)) for tensor in tensors)
    weights = frozenset(tensor.name for tensor in tensors if tensor.content is not None)
    return Outline(tuple(nodes), specs, weights, facts)


def _shown_spec(tensor: FileTensor) -> TensorSpec:
    """Four bits are read into int8, but shown as they are stored."""
    if tensor.table.type == fb.TensorType.INT4:
        return replace(tensor.spec, dtype=int4_dtype())
    return tensor.spec


def _node(operator: Operator, inside: str | None, shape_of: ShapeOf) -> Node:
    return Node(
        operator.name,
        operator.op,
        tuple(tensor.name if tensor else "" for tensor in operator.inputs),
        tuple(tensor.name for tensor in operator.outputs),
        operator.options,
        multiply_adds=multiply_adds(operator, shape_of),
        inside=inside,
    )


def multiply_adds(operator: Operator, shape_of: ShapeOf) -> int | None:
    """None for an operator that is no product or convolution, or whose count depends on a free size."""
    if len(operator.inputs) < 2 or not operator.outputs:
        return None

    def shape(tensor: FileTensor | None) -> Sequence[Size]:
        return (shape_of(tensor) if tensor else None) or (None,)

    first, kernel = operator.inputs[:2]
    match operator.op:
        case "CONV_2D" | "FULLY_CONNECTED":
            factors = [*shape(operator.outputs[0]), *shape(kernel)[1:]]
        case "DEPTHWISE_CONV_2D" | "CONV_3D":
            factors = [*shape(operator.outputs[0]), *shape(kernel)[:-1]]
        case "TRANSPOSE_CONV" if len(operator.inputs) > 2:
            factors = [*shape(operator.inputs[2]), *shape(kernel)[:-1]]
        case "BATCH_MATMUL" if len(shape(first)) > 1:
            summed_axis = -2 if operator.options.get("adj_x") else -1
            factors = [*shape(operator.outputs[0]), shape(first)[summed_axis]]
        case _:
            return None
    known = [size for size in factors if isinstance(size, int)]
    return math.prod(known) if len(known) == len(factors) else None
