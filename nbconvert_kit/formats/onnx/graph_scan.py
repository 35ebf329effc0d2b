"""Finds what breaks ONNX's rules of form, in one walk over a graph and its subgraphs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.formats.onnx import repairs
from nbconvert_kit.hub import operators, topology
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import GraphProto, NodeProto, TensorProto, ValueInfoProto
from nbconvert_kit.hub.topology import title

Entry = TypeVar("Entry", TensorProto, ValueInfoProto)
_HOLDING_GRAPHS = ("If", "Loop", "Scan", "SequenceMap")


class GraphScan:
    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.by_op: dict[tuple[str, str], list[NodeProto]] = defaultdict(list)
        """Every node, by its domain and operator."""
        self._duplicates: dict[str, list[str]] = defaultdict(list)
        self._conflicts: dict[str, list[str]] = defaultdict(list)
        self._missing: dict[str, str] = {}
        """Each tensor that nothing makes, with a node that reads it, or "" for an output."""
        self._unsorted: list[str] = []
        self._on_cycles: list[str] = []
        self._shared_node_names: list[str] = []
        self._walk(file.proto.graph, ())

    def _walk(self, graph: GraphProto, outer: Sequence[Container[str]]) -> None:
        nodes = list(graph.node)
        given = topology.given(graph)
        made = [name for node in nodes for name in node.output if name]
        defined = given | set(made)
        ready = {"", *given}
        too_early = []
        for node in nodes:
            domain, op = operators.key_of(node)
            self.by_op[domain, op].append(node)
            sources = list(node.input)
            if op in _HOLDING_GRAPHS or domain:
                for inner in topology.subgraphs(node):
                    self._walk(inner, (defined, *outer))
                    sources += [name for name in topology.captured(inner) if name in defined]
            for name in sources:
                if name in ready:
                    continue
                if name in defined:
                    too_early.append(title(node))
                elif not any(name in scope for scope in outer):
                    self._missing.setdefault(name, title(node))
            ready.update(node.output)
        for info in graph.output:
            if not any(info.name in scope for scope in (defined, *outer)):
                self._missing.setdefault(info.name, "")
        if too_early:
            self._note_order(graph, too_early)
        self._note_repeats(
            "initializer", graph.initializer, lambda tensor: repairs.weight_key(tensor, self.file)
        )
        self._note_repeats("input", graph.input, repairs.input_key)
        if len(defined) < len(given) + len(made):
            self._note_tensors_made_twice(nodes, given)
        self._shared_node_names += _repeated(node.name for node in nodes if node.name)

    def _note_order(self, graph: GraphProto, too_early: list[str]) -> None:
        stuck = set(range(len(graph.node))) - set(topology.run_order(graph))
        if not stuck:
            self._unsorted += dict.fromkeys(too_early)
            return
        # Walking back from any stuck node must end up going round a cycle.
        producers = {name: index for index in stuck for name in graph.node[index].output}
        steps: dict[int, int] = {}
        index = min(stuck)
        while index not in steps:
            steps[index] = len(steps)
            index = next(producers[name] for name in topology.reads(graph.node[index]) if name in producers)
        cycle = list(steps)[steps[index] :]
        self._on_cycles += [title(graph.node[index]) for index in reversed(cycle)]

    def _note_repeats(self, kind: str, values: Sequence[Entry], key: Callable[[Entry], Hashable]) -> None:
        forms: dict[str, set[Hashable]] = {name: set() for name in _repeated(value.name for value in values)}
        if not forms:
            return
        for value in values:
            if value.name in forms:
                forms[value.name].add(key(value))
        for name, keys in forms.items():
            self._note_repeat(kind, name, is_identical=len(keys) == 1)

    def _note_tensors_made_twice(self, nodes: list[NodeProto], given: set[str]) -> None:
        producers = defaultdict(list)
        for node in nodes:
            for name in filter(None, node.output):
                producers[name].append(node)
        for name, found in producers.items():
            if name in given or len(found) > 1:
                is_identical = name not in given and len(set(map(repairs.node_key, found))) == 1
                self._note_repeat("tensor", name, is_identical=is_identical)

    def _note_repeat(self, kind: str, name: str, *, is_identical: bool) -> None:
        repeats = self._duplicates if is_identical else self._conflicts
        repeats[kind].append(name)

    def findings(self) -> Iterator[Finding]:
        for kind, names in self._duplicates.items():
            message = f"Duplicate {kind}: {_each_is(names)} defined more than once, identically."
            yield Finding(f"duplicate-{kind}", "error", message, tuple(names), (repairs.MergeDuplicates(),))
        for kind, names in self._conflicts.items():
            message = (
                f"Duplicate {kind}: {_each_is(names)} defined more than once, and the definitions differ. "
                "Either could be the right one. Export the model again, or drop one with nk.fixes.apply."
            )
            yield Finding(f"conflicting-{kind}", "error", message, tuple(names))
        if self._unsorted:
            message = (
                f"The graph is not sorted topologically: {counted(len(self._unsorted), 'node')} "
                f"(first: {self._unsorted[0]}) would run before what they read."
            )
            yield Finding("unsorted-nodes", "error", message, tuple(self._unsorted), (repairs.SortNodes(),))
        names = self._shared_node_names
        if names:
            message = f"{_each_is(names)} the name of several nodes, which onnxruntime refuses."
            yield Finding("duplicate-node-name", "error", message, tuple(names), (repairs.NumberNodes(),))
        if self._on_cycles:
            message = (
                f"The graph has a cycle through {listed(self._on_cycles)}. Export the model again with the "
                "loop as a Loop node, or open the cycle with nk.fixes.cut(inputs=[...])."
            )
            yield Finding("cycle", "error", message, tuple(self._on_cycles))
        if self._missing:
            yield self._missing_finding()
        if not self.file.proto.graph.output:
            message = "The graph names no outputs. Choose them with nk.load(..., outputs=[...])."
            yield Finding("no-outputs", "error", message)

    def _missing_finding(self) -> Finding:
        uses = [
            f"{name} (read by {reader})" if reader else f"the output {name}"
            for name, reader in self._missing.items()
        ]
        message = (
            f"Missing tensors: nothing in the graph makes {listed(uses)}. Export the model again, or cut "
            "the graph with nk.load(..., inputs=[...], outputs=[...])."
        )
        return Finding("missing-tensor", "error", message, tuple(filter(None, self._missing.values())))


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _each_is(names: Sequence[str]) -> str:
    return f"{listed(names)} {'is' if len(names) == 1 else 'are each'}"
