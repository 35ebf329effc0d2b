"""Joins statements into lines as a person would, and names the variables that are left."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nbconvert_kit.codegen.expressions import Variable
from nbconvert_kit.codegen.names import Namespace
from nbconvert_kit.codegen.statements import Assignment, Control, Option, Repeat, Statement, members_among

_MOST_JOINED = 4
_MAIN_LAYERS = {"conv", "linear", "embedding", "lstm", "gru", "rnn"}
"""A line calls at most one of these, or one block."""
_PLAIN_NAMES = ("x", "y", "z", *(f"x{number}" for number in range(1, 10)))
_LONG_LIFE = 12
"""A variable that is kept for more lines than this is named after its layer."""


def joined(
    statements: Sequence[Statement], read_counts: Counter[Variable], fits: Callable[[Assignment], bool]
) -> list[Statement]:
    """Put each result that is read once, by the very next line, into that line if it then `fits`."""
    lines: list[Statement] = []
    sizes: dict[Statement, int] = {}
    for statement in statements:
        size = 1
        while isinstance(statement, Assignment) and lines and _can_join(lines[-1], statement, read_counts):
            earlier = lines[-1]
            assert isinstance(earlier, Assignment)
            expression = statement.expression.replacing(earlier.results[0], earlier.expression)
            op = earlier.op if statement.op == "Copy" or earlier.op == "Call" else statement.op
            longer = replace(statement, expression=expression, op=op)
            is_short = size + sizes[earlier] <= _MOST_JOINED and fits(longer)
            if not is_short and statement.op != "Copy":
                break
            statement, size = longer, size + sizes[lines.pop()]
        if isinstance(statement, Control) and lines and _is_condition(lines[-1], statement, read_counts):
            test = lines.pop()
            assert isinstance(test, Assignment)
            statement.condition = test.expression
        lines.append(statement)
        sizes[statement] = size
    return lines


def _is_condition(earlier: Statement, control: Control, read_counts: Counter[Variable]) -> bool:
    is_plain = isinstance(earlier, Assignment) and not members_among(earlier.leaves)
    if not is_plain or control.keyword != "if" or list(earlier.results) != control.condition.variables:
        return False
    return read_counts[earlier.results[0]] == 1 and not earlier.results[0].is_reassigned


def _can_join(earlier: Statement, later: Assignment, read_counts: Counter[Variable]) -> bool:
    if not isinstance(earlier, Assignment) or len(earlier.results) != 1:
        return False
    (result,) = earlier.results
    if result.role or result.is_reassigned or read_counts[result] != 1 or result not in later.reads:
        return False
    members = members_among([*earlier.leaves, *later.leaves])
    block_calls = [earlier.op, later.op].count("Call")
    return block_calls + sum(member.kind in _MAIN_LAYERS for member in members) < 2


@dataclass
class _Life:
    first: int
    last: int
    maker: Statement | None = None


def named(
    body: Sequence[Statement],
    given: Mapping[Variable, str],
    outputs: Sequence[Variable],
    reserved: Collection[str],
) -> dict[Variable, str]:
    """A name is used again once its variable is no longer needed. `given` are the inputs, named already."""
    lives = {variable: _Life(-1, -1) for variable in given}
    end = _trace_lives(body, lives, 0)
    for output in outputs:
        lives[output].last = end

    names = dict(given)
    holders = {name: lives[variable] for variable, name in given.items()}
    forbidden = Namespace(reserved).taken
    namespace = Namespace([*reserved, *given.values(), *_PLAIN_NAMES])
    for variable, life in lives.items():
        if variable in names:
            continue
        if life.last == life.first and not variable.is_reassigned:
            names[variable] = "_"
            continue
        wanted = (name for name in _wanted_names(variable, life, names) if name not in forbidden)
        free = (name for name in wanted if name not in holders or _has_ended(holders[name], life))
        name = next(free, None) or namespace.claim(variable.role or variable.label)
        namespace.taken.add(name)
        names[variable], holders[name] = name, life
    return names


def _has_ended(earlier: _Life, later: _Life) -> bool:
    return earlier.last <= later.first and earlier.first < later.first


def _wanted_names(variable: Variable, life: _Life, names: Mapping[Variable, str]) -> list[str]:
    if variable.role:
        return [variable.role, *(f"{variable.role}{number}" for number in range(2, 5))]
    operands = [names[read] for read in (life.maker.reads if life.maker else ()) if read in names]
    inherited = [name for name in operands if name in _PLAIN_NAMES]
    if isinstance(life.maker, Assignment) and life.maker.op == "Copy":
        return [*inherited, *_PLAIN_NAMES]
    is_kept_long = life.last - life.first > _LONG_LIFE and not variable.is_reassigned
    return [] if is_kept_long else ["x", *inherited, *_PLAIN_NAMES]


def _trace_lives(statements: Sequence[Statement], lives: dict[Variable, _Life], line: int) -> int:
    """Note the first and the last line that need each variable. Returns the number of the next line."""
    for statement in statements:
        first_line = line
        if isinstance(statement, Control):
            first_line = line = _trace_lives(statement.start, lives, line)
            _touch(statement.condition.variables, lives, line)
            if statement.counter:
                lives[statement.counter] = _Life(line, line)
            line = _trace_lives([*statement.body, *statement.otherwise], lives, line + 1)
        elif isinstance(statement, Option):
            line = _trace_lives(statement.body, lives, line + 1)
        else:
            _touch(statement.reads, lives, line)
            for result in statement.results:
                lives.setdefault(result, _Life(line, line, statement)).last = line
            line += 1
        if isinstance(statement, Repeat) or (isinstance(statement, Control) and statement.keyword != "if"):
            # The next round needs whatever was made before the loop.
            used = itertools.chain(statement.reads, statement.results)
            _touch([variable for variable in used if lives[variable].first < first_line], lives, line)
            line += 1
    return line


def _touch(variables: Sequence[Variable], lives: dict[Variable, _Life], line: int) -> None:
    for variable in variables:
        lives[variable].last = line
