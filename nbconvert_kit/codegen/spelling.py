"""Turns a graph into statements. A framework's subclass says how each node and constant is spelled."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from nbconvert_kit.codegen import names
from nbconvert_kit.codegen.expressions import Expression, Member, Variable, formula
from nbconvert_kit.codegen.ordering import in_order
from nbconvert_kit.codegen.statements import Alias, Assignment, Statement
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.learned_weights import WITH_WEIGHTS, trained_constants
from nbconvert_kit.lowering.passes.duplicates import view_of


class Spelled(NamedTuple):
    """An expression that stands for something other than its node's operator."""

    expression: Expression
    op: str


class Facts:
    """What is known of the whole graph, with its branches and loops."""

    def __init__(self, graph: Graph) -> None:
        self.trained = trained_constants(graph)
        self.readers: dict[Value, list[Node | None]] = defaultdict(list)
        self.members: dict[Hashable, Member] = {}
        self._nodes = list(graph.walk())
        self.measured = {node.inputs[0] for node in self._nodes if node.op == "Size"}
        """The values that a size is read from, which `readers` leaves out."""
        self._layer_uses = Counter(layer_key(node) for node in self._nodes if node.op in WITH_WEIGHTS)
        self._answers: dict[Callable[[Node], bool], bool] = {}
        self._note_readers(graph)

    def _note_readers(self, graph: Graph) -> None:
        for value, readers in graph.readers().items():
            self.readers[value] += [node for node in readers if node is None or node.op != "Size"]
        for node in graph.nodes:
            for body in node.bodies.values():
                self._note_readers(body)

    def is_private(self, value: Value) -> bool:
        """Whether its elements have one reader at most, which may then absorb it."""
        return len(self.readers[value]) <= 1

    def is_shared(self, layer: Node) -> bool:
        """Whether the layer is called more than once."""
        return self._layer_uses[layer_key(layer)] > 1

    def is_tied(self, layer: Node, weight: Value) -> bool:
        """Whether anything but calls of this layer reads the weight."""
        keys = (node and node.op == layer.op and layer_key(node) for node in self.readers[weight])
        return not self.is_private(weight) and set(keys) != {layer_key(layer)}

    def has(self, test: Callable[[Node], bool]) -> bool:
        """Whether any node passes the test."""
        if test not in self._answers:
            self._answers[test] = any(map(test, self._nodes))
        return self._answers[test]


def layer_key(node: Node) -> Hashable:
    """The same for nodes that are one layer, called several times."""
    parameters = node.inputs[1:4] if node.op == "Recurrent" else node.inputs[1:]
    first = parameters[0]
    if first is None or first.data is None or not first.weight:
        return node
    # Exporters store equal vectors once, so that fresh norms of one width seem to share theirs.
    if first.rank == 1 and (first.data.min() == first.data.max() or not names.weight_path(first)):
        return node
    return node.op, view_of(first.data), *map(_contents, parameters[1:]), *node.attributes.items()


def _contents(parameter: Value | None) -> Hashable:
    if parameter is None or parameter.data is None:
        return parameter
    return parameter.data.tobytes() if parameter.rank == 1 else view_of(parameter.data)


class Speller(ABC):
    """Spells the main graph, a branch or a loop's body. Only what its outputs need is ever spelled."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._variables: dict[Value, Variable] = {}
        self._values: dict[Variable, Value] = {}
        self._makers: dict[Variable, Statement] = {}
        self._aliases: dict[Member, Variable] = {}

    @abstractmethod
    def spell(self, node: Node) -> Expression | Spelled | Statement:
        """It may build new nodes, and look past those that it absorbs."""

    def bind(self, value: Value, variable: Variable) -> Variable:
        """For an input."""
        self._variables[value] = variable
        return variable

    def variable(self, value: Value, role: str | None = None) -> Variable:
        if value not in self._variables:
            variable = self.bind(value, Variable(label=_label_of(value)))
            self._values[variable] = value
        variable = self._variables[value]
        variable.role = variable.role or role
        return variable

    def assigned(self, expression: Expression, op: str = "", role: str | None = None) -> Variable:
        """A new variable with this value."""
        parts = [part for part in expression.parts if part]
        if len(parts) == 1 and isinstance(parts[0], Variable):
            return parts[0]
        variable = Variable(role)
        self._makers[variable] = Assignment([variable], expression, op)
        return variable

    def define(self, value: Value, expression: Expression) -> None:
        """Give one result of the node that is being spelled a statement of its own."""
        variable = self.variable(value)
        self._makers[variable] = Assignment([variable], expression, "Copy")

    def member(self, key: Hashable, member: Member, *, is_shared: bool) -> Expression:
        """Of those that are shared under one key, the first stands for all."""
        if not is_shared:
            return formula("{}", member)
        member = self.facts.members.setdefault(key, member)
        if member not in self._aliases:
            name = names.identifier("_".join(member.path[-1:]), member.kind)
            variable = self._aliases[member] = Variable(name)
            self._makers[variable] = Alias([variable], member)
        return formula("{}", self._aliases[member])

    def layer(self, node: Node, member: Member) -> Expression:
        return self.member(layer_key(node), member, is_shared=self.facts.is_shared(node))

    def statements(self, outputs: Sequence[Variable]) -> list[Statement]:
        return in_order(outputs, self._maker_of)

    def _maker_of(self, variable: Variable) -> Statement | None:
        node = self._values[variable].node if variable in self._values else None
        if node is not None and variable not in self._makers:
            spelled = self.spell(node)
            if isinstance(spelled, Expression):
                spelled = Spelled(spelled, node.op)
            if isinstance(spelled, Spelled):
                spelled = Assignment([self.variable(value) for value in node.outputs], *spelled)
            self._makers |= dict.fromkeys(spelled.results, spelled)
        return self._makers.get(variable)


def _label_of(value: Value) -> str:
    """After the last layer with weights that it has passed, if that is near."""
    node = value.node
    for _ in range(4):
        if node is None or node.op in WITH_WEIGHTS or not node.inputs or node.inputs[0] is None:
            break
        node = node.inputs[0].node
    path = names.layer_path(node) if node and node.op in WITH_WEIGHTS else ()
    if path:
        return names.identifier("_".join(path[-3:-1] or path), "features")
    return "features" if value.dtype.kind == "f" else "values"
