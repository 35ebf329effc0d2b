"""Finds where a graph can be cut so that its refused operators are left out and its layers stay."""

from collections.abc import Collection, Mapping, Sequence

from nbconvert_kit.hub.tensorflow.analysis.facts import UNKNOWN, Fact
from nbconvert_kit.hub.tensorflow.folding import LINEAR
from nbconvert_kit.hub.tensorflow.graph import Graph, Shape


def advice(graph: Graph, facts: Mapping[str, Fact], outputs: Sequence[str], refused: Collection[str]) -> str:
    """A sentence with the call that makes the cut; empty if no cut keeps the layers."""
    layers = {op.name for op in graph.of_kind(LINEAR)}
    if not layers or not all(name in graph.ops for name in refused):
        return ""
    before = graph.needed(refused, controls=False)
    if before.isdisjoint(layers):
        starts = [
            _users_name(graph, name) for name in _leaving(graph, before) if graph.locate(name)[0] in refused
        ]
        if starts and _are_numbers(starts, facts):
            # The other inputs are named too, since they may come from an earlier cut.
            starts += [op.name for op in graph.of_kind({"Placeholder"}) if op.name not in before]
            shapes = ", ".join(f"{name!r}: {_shape_text(facts[name])}" for name in starts)
            return f"It comes before any layer, so you can start after it: nk.load(..., inputs={{{shapes}}})."
    made = [name for name in (*graph.readers, *outputs) if graph.locate(name)[0] in refused]
    after = graph.downstream(made) | set(refused)
    if after.isdisjoint(layers):
        computed = graph.downstream(op.name for op in graph.of_kind({"Placeholder"}))
        ends = [name for name in outputs if graph.locate(name)[0] not in after]
        ends += [name for name in _entering(graph, after) if graph.locate(name)[0] in computed]
        if ends and _are_numbers(ends, facts):
            names = list(dict.fromkeys(ends))
            return f"It comes after every layer, so you can stop before it: nk.load(..., outputs={names!r})."
    return ""


def _leaving(graph: Graph, names: Collection[str]) -> list[str]:
    """The tensors that these operators make and others read."""
    return [
        tensor
        for tensor, readers in graph.readers.items()
        if graph.locate(tensor)[0] in names and any(reader.name not in names for reader in readers)
    ]


def _users_name(graph: Graph, tensor: str) -> str:
    """Cutting at one output of an operator renames it, and leaves copies under the others' old names."""
    copies = (op.name for op in graph.readers[tensor] if op.kind == "Identity" and ":" in op.name)
    return next(copies, tensor)


def _entering(graph: Graph, names: Collection[str]) -> list[str]:
    """The tensors that these operators read and others make."""
    return _leaving(graph, graph.ops.keys() - names)


def _are_numbers(tensors: Sequence[str], facts: Mapping[str, Fact]) -> bool:
    dtypes = (facts.get(name, UNKNOWN).dtype for name in tensors)
    return all(dtype is not None and dtype.kind in "biuf" for dtype in dtypes)


def _shape_text(fact: Fact) -> str:
    sizes = Shape.of(fact.shape).sizes
    return "shape" if sizes is None else str(list(sizes))
