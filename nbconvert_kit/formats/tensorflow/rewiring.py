"""Small changes to a graph that repairs and hand edits are made of."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from nbconvert_kit.hub.tensorflow.graph import Graph, Op, fresh, identity, output_name
from nbconvert_kit.hub.tensorflow.op_signatures import dtype_of, output_types

_TABLE_FILLERS = ("LookupTableImport", "InitializeTable")


def fresh_scope(stem: str, graph: Graph) -> str:
    """A name that none of the graph's own starts with."""
    return fresh(stem, {name.partition("/")[0] for name in graph.ops})


def detached(graph: Graph, tensor: str) -> tuple[Graph, str]:
    """Move what makes the tensor to a new name, which is returned. Copies stand under the old names."""
    op, index = graph.source(tensor), graph.locate(tensor)[1]
    moved = replace(op, name=fresh(f"{op.name.replace(':', '_')}_source", graph.ops))
    copies = [
        identity(op.output(place), moved.output(place), dtype) for place, dtype in enumerate(output_types(op))
    ]
    return graph.changed([moved, *copies]), moved.output(index)


def replacing(graph: Graph, ops: Iterable[Op]) -> Graph:
    """Each operator takes the place of the tensor that it is named after. Its siblings stay."""
    ops = list(ops)
    for op in ops:
        if len(output_types(graph.source(op.name))) > 1:
            graph, _ = detached(graph, op.name)
    return graph.changed(ops)


def named(graph: Graph, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> Graph:
    """The graph in which these names, as in a signature, are those of the tensors that they map to."""
    wanted = {**inputs, **outputs}
    for name in wanted:
        owner, _ = graph.locate(name)  # "scores:1" would hide the second output of an operator "scores"
        if wanted[name] != name and owner in graph.ops and not name.endswith(":0"):
            graph, wanted = _moved(graph, wanted, owner, fresh(f"{owner}_inner", graph.ops))
    for name in inputs:
        if wanted[name] != name:
            if len(output_types(graph.source(wanted[name]))) > 1:
                graph, _ = detached(graph, wanted[name])
            graph, wanted = _moved(graph, wanted, wanted[name], name)
    renamed = (name for name in outputs if wanted[name] != name)
    return graph.changed([identity(name, wanted[name], dtype_of(graph, wanted[name])) for name in renamed])


def _moved(graph: Graph, wanted: dict[str, str], old: str, new: str) -> tuple[Graph, dict[str, str]]:
    """Rename an operator, in the graph and among the tensors that `wanted` maps to."""
    followed = dict(wanted)
    for key, tensor in wanted.items():
        name, index = graph.locate(tensor)
        if name == old:
            followed[key] = output_name(new, index)
    return graph.renamed(old, new), followed


def redirected(ops: Iterable[Op], aliases: Mapping[str, str]) -> list[Op]:
    """Those that read a tensor with an alias, reading that instead."""
    readers = (op for op in ops if not aliases.keys().isdisjoint(op.inputs))
    return [replace(op, inputs=tuple(aliases.get(name, name) for name in op.inputs)) for op in readers]


def table_fillers(graph: Graph, needed: Collection[str]) -> list[str]:
    """The operators that must run first, to fill the lookup tables among `needed`."""
    fillers = (op for op in graph.ops.values() if op.kind.startswith(_TABLE_FILLERS) and op.inputs)
    return [op.name for op in fillers if graph.behind(op.inputs[0]) in needed]


def trimmed(graph: Graph, ends: Iterable[str]) -> Graph:
    """Only what these inputs and outputs need."""
    ends = list(ends)
    part = graph.pruned(ends)
    fillers = table_fillers(graph, part.ops)
    return graph.pruned(ends + fillers) if fillers else part
