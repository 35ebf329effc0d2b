"""Walks a graph and builds it anew, which is how every pass and every writer works."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from nbconvert_kit.core import progress
from nbconvert_kit.core.context import assigned
from nbconvert_kit.lowering.graph import (
    BUILDERS,
    Attribute,
    Graph,
    Node,
    NodeInput,
    UnsupportedError,
    Value,
    current_layer,
    substituted,
)

Built: TypeAlias = Any
"""What a builder returns: a Value or, for an operator with several results, a list of them."""
Rule = Callable[[Node], Built | None]
"""Gives what replaces a node's outputs, or None to keep the node."""
Readers = Mapping[Value, Sequence[Node | None]]
Written: TypeAlias = Any
"""A writer's own kind of tensor."""


class RewriteError(UnsupportedError):
    """A node can't be built on its rewritten inputs, because a size that became known doesn't fit."""

    def __init__(self, node: Node, reason: UnsupportedError) -> None:
        super().__init__(str(reason))
        self.node, self.reason = node, reason


def as_list(result: Built) -> list[Built]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def build(node: Node, inputs: Sequence[NodeInput], **changes: Attribute) -> Built:
    """The same operator, under the same name, on other inputs or with some attributes changed."""
    with assigned(current_layer, node.name):
        return BUILDERS[node.op](*inputs, **(node.attributes | changes))


def interpret(
    graph: Graph, inputs: Sequence[Written], load: Callable[[Value], Written], emit: Callable[..., object]
) -> list[Written]:
    """Run a writer over a graph, and return its tensors for the outputs.

    `load(constant)` makes a tensor, and `emit(node, *inputs, **attributes)` returns one or a list.
    Free sizes in the attributes arrive as the writer's own tensors.
    """
    tensors = dict(zip(graph.inputs, inputs, strict=True))

    def tensor(value: Value) -> Written:
        if value not in tensors:
            tensors[value] = load(value)
        return tensors[value]

    for node in graph.nodes:
        progress.checkpoint()
        operands = [None if value is None else tensor(value) for value in node.inputs]
        results = emit(node, *operands, **substituted(node.attributes, tensor))
        tensors.update(zip(node.outputs, as_list(results), strict=True))
    return [tensor(value) for value in graph.outputs]


class Rewriter:
    """One pass. `rule` sees each node after its inputs have been rewritten."""

    def __init__(self, rule: Rule | None = None) -> None:
        self.rule = rule
        self._readers: dict[Value, list[Node | None]] = defaultdict(list)

    def is_private(self, value: Value) -> bool:
        """Whether a value has one reader at most, so that the reader may absorb it."""
        return len(self._readers[value]) <= 1

    def is_read_only_by(self, value: Value, *operators: str) -> bool:
        return all(node is not None and node.op in operators for node in self._readers[value])

    def __call__(self, graph: Graph) -> Graph:
        readers = graph.readers()
        self._readers.update({value: nodes for value, nodes in readers.items() if value.node is None})
        replaced: dict[Value, Value] = {}
        outputs = self.replay(graph.nodes, graph.outputs, replaced, readers)
        return Graph(graph.inputs, outputs) if replaced else graph

    def replay(
        self, nodes: Iterable[Node], outputs: Sequence[Value], replaced: dict[Value, Value], readers: Readers
    ) -> list[Value]:
        """Build `nodes` again, reading `replaced[value]` in place of each value that is in it."""
        with assigned(current_layer, ""):
            for node in nodes:
                progress.checkpoint()
                current_layer.set(node.name)
                for old, new in zip(node.outputs, self._rewritten(node, replaced), strict=True):
                    self._readers[new] += readers.get(old, ())
                    if new is old:
                        continue
                    replaced[old] = new
                    if new.origin is None and not new.is_constant:
                        new.origin = old.origin
        return [replaced.get(value, value) for value in outputs]

    def _rewritten(self, node: Node, replaced: dict[Value, Value]) -> Sequence[Value]:
        try:
            if not node.bodies and replaced.keys().isdisjoint(node.reads()):
                return self._with_rule_applied(node)
            results = self._rebuilt(node, replaced)
            rebuilt = results[0].node
            if rebuilt is None or rebuilt.op != node.op or rebuilt.outputs != tuple(results):
                return results  # its builder folded it away
            return self._with_rule_applied(rebuilt)
        except RewriteError:
            raise
        except UnsupportedError as reason:
            raise RewriteError(node, reason) from reason

    def _rebuilt(self, node: Node, replaced: dict[Value, Value]) -> Sequence[Value]:
        inputs = [replaced.get(value, value) for value in node.inputs]
        attributes = substituted(node.attributes, lambda size: replaced.get(size, size))
        if self.rule:
            for key, body in node.bodies.items():
                attributes[key] = self(body)
        return as_list(BUILDERS[node.op](*inputs, **attributes))

    def _with_rule_applied(self, node: Node) -> Sequence[Value]:
        replacement = self.rule(node) if self.rule else None
        return node.outputs if replacement is None else as_list(replacement)


def rewritten(graph: Graph, rule: Callable[[Node, Rewriter], Built | None]) -> Graph:
    """One pass, with a rule that asks the Rewriter who else reads a value."""
    rewriter: Rewriter = Rewriter(lambda node: rule(node, rewriter))
    return rewriter(graph)
