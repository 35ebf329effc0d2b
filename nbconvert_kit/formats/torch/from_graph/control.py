"""Branches and loops, as Python's own `if`, `for` and `while`."""

import itertools
from collections.abc import Mapping, Sequence

from nbconvert_kit.codegen.expressions import Expression, Variable, call, formula, method
from nbconvert_kit.codegen.statements import Assignment, Control, Statement, copy, reads_of
from nbconvert_kit.formats.torch.from_graph.speller import Operand, TorchSpeller, dtype_keywords, spells
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import BOOL, INT, Graph, Node, Value
from nbconvert_kit.lowering.matching import match, op
from nbconvert_kit.lowering.sizes import dim, same

_ROW_WRITTEN = op("Scatter", "rows", op("Pack", "step"), "row")


@spells("If")
def _branch(speller: TorchSpeller, node: Node) -> Control:
    condition, *captured = node.inputs
    results = [speller.variable(value) for value in node.outputs]
    for result in results:
        result.is_reassigned = True
    operands = [_handed(speller, value) for value in captured]
    branches = []
    for graph in (node["then_branch"], node["else_branch"]):
        inner = _speller_for(graph, speller, operands, list(map(speller.is_number, captured)))
        branches.append(_ending_in(inner, dict(zip(results, map(inner.tensor, graph.outputs), strict=True))))
    return Control("if", results, formula("{}", speller.operand(condition)), branches[0], branches[1])


@spells("While")
def _loop(speller: TorchSpeller, node: Node) -> Control:
    return _Loop(speller, node).statement()


class _Loop:
    """Each value that the loop carries is known by its place among the body's inputs and outputs."""

    def __init__(self, speller: TorchSpeller, node: Node) -> None:
        self._speller, self._node = speller, node
        self._body: Graph = node["body"]
        self._places = range(len(self._body.outputs))
        self._are_numbers = self._numbers()
        self._counters = list(filter(self._counts_steps, self._places))
        self._count = self._step_count()

    def _numbers(self) -> list[bool]:
        """For each input, whether it is a Python number at every step, as a counter is."""
        body = self._body
        are_numbers = list(map(self._speller.is_number, self._node.inputs))
        while True:
            inner = TorchSpeller(
                self._speller.facts, body, list(itertools.compress(body.inputs, are_numbers))
            )
            stay = [are_numbers[place] and inner.is_number(body.outputs[place]) for place in self._places]
            if stay == are_numbers[: len(stay)]:
                return are_numbers
            are_numbers[: len(stay)] = stay

    def _counts_steps(self, place: int) -> bool:
        terms = self._body.outputs[place].operands("Add")
        adds_one = bool(terms) and terms[0] is self._body.inputs[place] and ops.number(terms[1]) == 1
        return self._are_numbers[place] and adds_one and ops.number(self._node.inputs[place]) == 0

    def _step_count(self) -> Value | None:
        """How often the loop runs, if that is known before it starts."""
        body, inputs = self._body, self._node.inputs
        test = body.outputs[0].operands("Less")
        if not test or test[0] not in [body.outputs[place] for place in self._counters]:
            return None
        unchanged = dict(zip(body.inputs[len(self._places) :], inputs[len(self._places) :], strict=True))
        count = test[1] if test[1].is_constant else unchanged.get(test[1])
        if count is None or self._speller.facts.readers[body.inputs[0]]:
            return None
        if count.is_constant:
            return count if count.item() > 0 and ops.number(inputs[0]) else None
        first_test = inputs[0].operands("Less")
        return count if first_test and ops.number(first_test[0]) == 0 and first_test[1] is count else None

    def _collected_row(self, place: int) -> Value | None:
        """What each step adds, if the value at this place only collects a row for each."""
        body, facts = self._body, self._speller.facts
        rows, written = body.inputs[place], body.outputs[place]
        found = match(_ROW_WRITTEN, written)
        if self._count is None or not found or found["rows"] is not rows or found["row"].shape[0] != 1:
            return None
        is_by_step = found["step"] in [body.inputs[counter] for counter in self._counters]
        is_filled = same(self._node.inputs[place].shape[0], dim(self._count))
        is_replaced = written.node is not None and written.node["reduction"] == "none"
        is_only_written = all(
            facts.is_private(value) and value not in facts.measured for value in (rows, written)
        )
        if is_by_step and is_filled and is_replaced and is_only_written:
            return ops.squeeze(found["row"], 0)
        return None

    def statement(self) -> Control:
        speller, node = self._speller, self._node
        step = Variable("step")
        variables = [Variable(label="state", is_reassigned=True) for _ in self._places]
        variables[0].role = "running"
        carried = list(self._places)
        if self._count is not None:
            carried = [place for place in carried if place and place not in self._counters]
            variables = [step if place in self._counters else variables[place] for place in self._places]
            self._define_counted_results()
        unchanged = [_handed(speller, value) for value in node.inputs[len(variables) :]]
        rows = {place: self._collected_row(place) for place in carried}
        are_no_tensors = [rows.get(place) is not None or flag for place, flag in enumerate(self._are_numbers)]
        inner = _speller_for(self._body, speller, [*variables, *unchanged], are_no_tensors)

        start: list[Statement] = []
        appended: list[Statement] = []
        following: dict[Variable, Operand] = {}
        for place in carried:
            variable, row = variables[place], rows[place]
            if row is None:
                start.append(copy(variable, self._held(speller, node.inputs[place], place)))
                following[variable] = self._held(inner, self._body.outputs[place], place)
                speller.define(node.outputs[place], self._as_tensor(variable, place))
            else:
                variable.role = "rows"
                start.append(copy(variable, []))
                appended.append(Assignment([], method(variable, "append", inner.tensor(row))))
                speller.define(node.outputs[place], self._stacked(variable, place))

        body = _ending_in(inner, following, appended)
        results = [variables[place] for place in carried]
        if self._count is None:
            return Control("while", results, formula("{}", variables[0]), body, start=start)
        return Control(
            "for", results, call("range", speller.number(self._count)), body, start=start, counter=step
        )

    def _define_counted_results(self) -> None:
        assert self._count is not None
        self._speller.define(self._node.output, self._as_tensor(False, 0))
        for place in self._counters:
            steps = call("max", self._speller.number(self._count), 0)
            self._speller.define(self._node.outputs[place], self._as_tensor(steps, place))

    def _held(self, speller: TorchSpeller, value: Value, place: int) -> Operand:
        return speller.operand(value) if self._are_numbers[place] else speller.tensor(value)

    def _as_tensor(self, held: object, place: int) -> Expression:
        if not self._are_numbers[place] and isinstance(held, Variable):
            return formula("{}", held)
        return call("torch.tensor", held, **dtype_keywords(self._node.outputs[place].dtype, INT, BOOL))

    def _stacked(self, rows: Variable, place: int) -> Expression:
        if self._count is not None and self._count.is_constant:
            return call("torch.stack", rows)
        empty = self._speller.tensor(self._node.inputs[place])
        return formula("torch.stack({}) if {} else {}", rows, rows, empty)


def _handed(speller: TorchSpeller, value: Value) -> Variable:
    operand = speller.operand(value) if speller.is_number(value) else speller.tensor(value)
    return speller.assigned(formula("{}", operand))


def _speller_for(
    graph: Graph, outer: TorchSpeller, operands: Sequence[Variable], are_numbers: Sequence[bool]
) -> TorchSpeller:
    inner = TorchSpeller(outer.facts, graph, list(itertools.compress(graph.inputs, are_numbers)))
    for value, variable in zip(graph.inputs, operands, strict=True):
        inner.bind(value, variable)
    return inner


def _ending_in(
    inner: TorchSpeller, values: Mapping[Variable, Operand], earlier: Sequence[Statement] = ()
) -> list[Statement]:
    """A body that assigns all its results at once, since one may be computed from another's old value."""
    changed = {result: value for result, value in values.items() if value is not result}
    ending = list(earlier)
    if len(changed) == 1:
        ending.append(copy(*changed.popitem()))
    elif changed:
        ending.append(Assignment(list(changed), formula("{}", tuple(changed.values()))))
    return [*inner.statements(reads_of(ending)), *ending]
