"""Which nodes of an ONNX graph read which tensors."""

from collections.abc import Iterable, Iterator
from typing import Any

from nbconvert_kit.formats.onnx.proto import AttributeProto, GraphProto, NodeProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH)


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer tensors that its branches or body use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        names += captured(graph)
    return names


def given(graph: GraphProto) -> set[str]:
    """The tensors that no node makes."""
    names = {value.name for values in (graph.input, graph.initializer) for value in values}
    return names | {sparse.values.name for sparse in graph.sparse_initializer}


def captured(graph: GraphProto) -> list[str]:
    """The tensors that a graph uses and doesn't define."""
    defined = given(graph) | {name for node in graph.node for name in node.output}
    used = [name for node in graph.node for name in reads(node)] + [info.name for info in graph.output]
    return [name for name in dict.fromkeys(used) if name not in defined]


def needed(graph: GraphProto, stop_at: Iterable[str] = ()) -> tuple[list[NodeProto], set[str]]:
    """The nodes, in their present order, and the tensors that the outputs depend on."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    for name in stop_at:
        makers.pop(name, None)
    pending = [info.name for info in graph.output]
    tensors, kept = set(), set()
    while pending:
        tensors.add(name := pending.pop())
        if (index := makers.get(name)) is not None and index not in kept:
            kept.add(index)
            pending += reads(nodes[index])
    return [nodes[index] for index in sorted(kept)], tensors


def prune(graph: GraphProto, stop_at: Iterable[str] = ()) -> set[str]:
    """Drop the nodes and weights that no output depends on. Returns the tensors that are read."""
    nodes, tensors = needed(graph, stop_at)
    if len(nodes) < len(graph.node):
        refill(graph.node, nodes)
    listed = {info.name for info in graph.input}
    refill(graph.initializer, [t for t in graph.initializer if t.name in tensors or t.name in listed])
    refill(graph.value_info, [info for info in graph.value_info if info.name in tensors])
    return tensors


def refill(field: Any, items: Iterable[Any]) -> None:
    """Replace the contents of a repeated field, perhaps by some of its own items."""
    kept = list(items)
    del field[:]
    field.extend(kept)
