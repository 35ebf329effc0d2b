"""A lowered graph as an Outline, for a model that is code and has no graph of its own to show."""

import math
from collections.abc import Sequence

from nbconvert_kit.core import outline
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.learned_weights import WITH_KERNELS


class GraphView:
    """Tensors are named after the source's, where they hold one of those."""

    def __init__(self, graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        self.graph = graph
        self.values: dict[str, Value] = {}
        self.origins: dict[str, Origin] = {}
        self._names: dict[Value, str] = {}
        self._unused = Names(spec.name for spec in (*inputs, *outputs))
        for value, spec in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
            self.values[spec.name] = value
            self._names.setdefault(value, spec.name)

        node_names = Names()
        nodes = [self._node(node, node_names.claim(node.name or node.op)) for node in graph.nodes]
        for value, spec in zip(graph.outputs, outputs, strict=True):
            if self._names[value] != spec.name:
                name = node_names.claim(spec.name)
                nodes.append(outline.Node(name, "Identity", (self._names[value],), (spec.name,)))
        tensors = {
            name: TensorSpec(name, value.dtype, value.known_shape) for name, value in self.values.items()
        }
        tensors |= {spec.name: spec for spec in (*inputs, *outputs)}
        weights = frozenset(name for name, value in self.values.items() if value.is_constant)
        self.outline = outline.Outline(tuple(nodes), tensors, weights)

    def _node(self, node: Node, name: str) -> outline.Node:
        inputs = tuple(self._name_of(value) for value in node.reads())
        outputs = tuple(self._name_of(value) for value in node.outputs)
        attributes = {key: value for key, value in node.attributes.items() if _is_plain(value)}
        return outline.Node(name, node.op, inputs, outputs, attributes, multiply_adds=_multiply_adds(node))

    def _name_of(self, value: Value) -> str:
        if value not in self._names:
            origin = None if value.is_constant else value.origin
            own_name = value.weight or f"{value.op or 'constant'}_"
            name = self._unused.claim(origin.tensor if origin else own_name)
            self._names[value], self.values[name] = name, value
            if origin:
                self.origins[name] = origin
        return self._names[value]


def _is_plain(attribute: object) -> bool:
    items = attribute if isinstance(attribute, tuple) else (attribute,)
    return all(isinstance(item, int | float | str | None) for item in items)


def _multiply_adds(node: Node) -> int | None:
    """For one sample, if the batch is free."""
    if node.op not in (*WITH_KERNELS, "MatMul"):
        return None
    x, weight = node.inputs[:2]
    first, *rest = (x if node.op == "ConvTranspose" else node.output).known_shape
    terms = x.known_shape[-1:] if node.op == "MatMul" else weight.known_shape[1:]
    sizes = [first or 1, *rest, *terms]
    return None if None in sizes else math.prod(size or 0 for size in sizes)
