"""Branches and loops, as Python's own `if` and `while`."""

import itertools
from collections.abc import Sequence

from nbconvert_kit.codegen.expressions import Variable, formula
from nbconvert_kit.codegen.statements import Assignment, Control, Statement, copy
from nbconvert_kit.formats.torch.from_graph.speller import Operand, TorchSpeller, spells
from nbconvert_kit.lowering.graph import Graph, Node, Value


@spells("If")
def _branch(speller: TorchSpeller, node: Node) -> Control:
    condition, *captured = node.inputs
    results = _reassigned(speller, node.outputs)
    operands = _handed(speller, captured)
    branches = []
    for graph in (node["then_branch"], node["else_branch"]):
        inner = _speller_for(graph, speller, operands, list(map(speller.is_number, captured)))
        branches.append(_ending_in(inner, results, list(map(inner.tensor, graph.outputs))))
    return Control("if", results, formula("{}", speller.operand(condition)), *branches)


@spells("While")
def _loop(speller: TorchSpeller, node: Node) -> Control:
    body: Graph = node["body"]
    count = len(body.outputs)
    are_numbers = _numbers_in(speller, node)
    carried = [Variable("step" if is_number else None, "state", True) for is_number in are_numbers[:count]]
    carried[0].role = "running"
    start: list[Statement] = []
    for variable, value, is_number in zip(carried, node.inputs, are_numbers, strict=False):
        start.append(copy(variable, speller.operand(value) if is_number else speller.tensor(value)))
    for variable, value, is_number in zip(carried, node.outputs, are_numbers, strict=False):
        speller.define(value, formula("torch.tensor({})" if is_number else "{}", variable))

    inner = _speller_for(body, speller, [*carried, *_handed(speller, node.inputs[count:])], are_numbers)
    pairs = zip(body.outputs, are_numbers, strict=False)
    following = [inner.operand(value) if is_number else inner.tensor(value) for value, is_number in pairs]
    return Control(
        "while", carried, formula("{}", carried[0]), _ending_in(inner, carried, following), start=start
    )


def _numbers_in(speller: TorchSpeller, loop: Node) -> list[bool]:
    """For each input, whether it is a Python number at every step, as a counter is."""
    body: Graph = loop["body"]
    are_numbers = list(map(speller.is_number, loop.inputs))
    while True:
        inner = TorchSpeller(speller.facts, body, list(itertools.compress(body.inputs, are_numbers)))
        stay = [was and inner.is_number(value) for was, value in zip(are_numbers, body.outputs, strict=False)]
        if stay == are_numbers[: len(stay)]:
            return are_numbers
        are_numbers[: len(stay)] = stay


def _reassigned(speller: TorchSpeller, values: Sequence[Value]) -> list[Variable]:
    variables = [speller.variable(value) for value in values]
    for variable in variables:
        variable.is_reassigned = True
    return variables


def _handed(speller: TorchSpeller, values: Sequence[Value]) -> list[Variable]:
    operands = (
        speller.operand(value) if speller.is_number(value) else speller.tensor(value) for value in values
    )
    return [speller.assigned(formula("{}", operand)) for operand in operands]


def _speller_for(
    graph: Graph, outer: TorchSpeller, operands: Sequence[Variable], are_numbers: Sequence[bool]
) -> TorchSpeller:
    inner = TorchSpeller(outer.facts, graph, list(itertools.compress(graph.inputs, are_numbers)))
    for value, variable in zip(graph.inputs, operands, strict=True):
        inner.bind(value, variable)
    return inner


def _ending_in(
    inner: TorchSpeller, results: Sequence[Variable], values: Sequence[Operand]
) -> list[Statement]:
    """A body that assigns all its results at once, since one may be computed from another's old value."""
    changed = {result: value for result, value in zip(results, values, strict=True) if value is not result}
    if not changed:
        return []
    if len(changed) == 1:
        last = copy(*changed.popitem())
    else:
        last = Assignment(list(changed), formula("{}", tuple(changed.values())))
    return [*inner.statements(last.reads), last]
