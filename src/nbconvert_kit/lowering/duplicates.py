"""Computes each thing once. Free sizes that were worked out twice become provably equal."""

from typing import Any

from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.rebuild import Rewriter

_COMPARED_BYTES = 64


def _identity(value: Value | None) -> Any:
    if value is None or value.data is None or value.weight or value.data.nbytes > _COMPARED_BYTES:
        return value
    return value.dtype, value.shape, value.data.tobytes()


def merge_duplicates(graph: Graph) -> Graph:
    seen: dict[Any, Node] = {}

    def rule(node: Node) -> Any:
        if not any(value is not None and value.data is None for value in node.inputs):
            return None  # it may belong to another branch
        first = seen.setdefault((node.op, *map(_identity, node.inputs), *node.attributes.items()), node)
        return None if first is node else first.outputs

    return Rewriter(rule)(graph)
