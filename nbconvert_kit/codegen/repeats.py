"""Finds the run of statements that is most worth writing once. It needs no names, and widths may differ.

Every statement starts a window. Windows that are alike so far grow together, one statement at a time,
and one that has no twin left is dropped. So the work is in proportion to how much repeats.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbconvert_kit.codegen.expressions import Variable
from nbconvert_kit.codegen.names import common_start
from nbconvert_kit.codegen.statements import Alias, Assignment, Call, Statement, is_sum, members_among
from nbconvert_kit.core import progress

_ACTIVATIONS = {"Clip", "LeakyRelu", "PRelu", "Elu", "SiLU", "Gelu", "HardSwish", "Sigmoid", "Tanh"}
_LONGEST = 256
_SHORTEST_LIMIT = 48
_MOST_PERIODS = 8
_MOST_INPUTS = 6
_MOST_OUTPUTS = 3
_BEFORE_BODY = (-1, 0)
"""Where a body's inputs are made."""

# What each thing adds to the code, in lines.
_LAYER_LINES = 1.7
_OPERATION_LINES = 0.4
_CALL_LINES = 2.0
_LOOPED_CALL_LINES = 0.2
_DEFINITION_LINES = 4.0
"""For each result: a block with several is harder to follow."""

_OPEN_SHARE = 0.25
"""How much a window counts whose input is read again after it, as by the sum of a residual block."""
_CUT_SHARE = 0.3
"""How much one counts that parts a layer from its activation, or takes in part of a scope of the source."""
_EXTRA_OUTPUT_SHARE = 0.4
_EXTRA_INPUT_SHARE = 0.9


class Body:
    """A list of statements, and where each of its variables is made and last read."""

    def __init__(self, statements: list[Statement], outputs: Sequence[Variable]) -> None:
        self.statements = statements
        self.reads = [statement.reads for statement in statements]
        self.keys = [statement.key for statement in statements]
        self.lines = list(map(_lines_of, statements))
        self.made_at: dict[Variable, tuple[int, int]] = {}
        self.last_read: dict[Variable, int] = {}
        for position, statement in enumerate(statements):
            self.last_read |= dict.fromkeys(self.reads[position], position)
            self.made_at |= {result: (position, index) for index, result in enumerate(statement.results)}
        self.last_read |= dict.fromkeys(outputs, len(statements))
        paths = _paths_by_position(statements)
        self.named_positions = list(paths)
        self.shared_scopes = [0] * (len(statements) + 1)
        """For each position, how many scopes the named layers before it and from it on have in common."""
        for earlier, later in itertools.pairwise(paths):
            depth = len(common_start([paths[earlier][-1], paths[later][0]]))
            self.shared_scopes[earlier + 1 : later + 1] = [depth] * (later - earlier)

    def is_inside_run(self, position: int) -> bool:
        """Whether the statements before and at this position call the same block."""
        if not 0 < position < len(self.statements):
            return False
        return isinstance(self.statements[position], Call) and self.keys[position] is self.keys[position - 1]

    def finishes_layer(self, position: int) -> bool:
        """Whether the statement here is a batch norm or an activation, and all that reads the one before."""
        statement = self.statements[position] if 0 < position < len(self.statements) else None
        if not isinstance(statement, Assignment) or statement.op not in (*_ACTIVATIONS, "BatchNorm"):
            return False
        earlier = self.statements[position - 1].results
        return list(earlier) == self.reads[position] and self.last_read[earlier[0]] == position


def _paths_by_position(statements: Sequence[Statement]) -> dict[int, list[tuple[str, ...]]]:
    """The source's names for the layers of each statement that has any."""
    found = {}
    for position, statement in enumerate(statements):
        paths = [member.path for member in members_among(statement.leaves) if member.path]
        if paths and not isinstance(statement, Alias):
            found[position] = paths
    return found


def _lines_of(statement: Statement) -> float:
    if isinstance(statement, Call):
        return _CALL_LINES
    has_layer = isinstance(statement, Assignment) and members_among(statement.leaves)
    return _LAYER_LINES if has_layer else _OPERATION_LINES


@dataclass(eq=False)
class Window:
    """The statements from `start` up to, but without, `end`."""

    body: Body
    start: int
    end: int
    inputs: list[Variable] = field(default_factory=list)
    outputs: list[Variable] = field(default_factory=list)

    @classmethod
    def over(cls, body: Body, start: int, end: int) -> Window:
        window = cls(body, start, start)
        while window.end < end:
            window.grow()
        return window

    @property
    def statements(self) -> list[Statement]:
        return self.body.statements[self.start : self.end]

    @property
    def is_closed(self) -> bool:
        """Whether no skip connection passes it by."""
        body = self.body
        for position in range(self.end, min(self.end + 2, len(body.statements))):
            sources = (body.made_at.get(read, _BEFORE_BODY) for read in body.reads[position])
            if is_sum(body.statements[position]) and any(source < self.start for source, _ in sources):
                return False
        return body.last_read[self.inputs[0]] < self.end

    @property
    def is_cut(self) -> bool:
        """Whether one of its ends parts what belongs together more than its own statements do."""
        depths = self.body.shared_scopes
        outer = max(depths[self.start], depths[self.end])
        layers = self.body.named_positions
        inner = layers[bisect_left(layers, self.start) + 1 : bisect_left(layers, self.end)]
        return self.body.finishes_layer(self.end) or any(depths[position] < outer for position in inner)

    def grow(self) -> Hashable:
        """Take in the next statement. Returns what it is and how it is wired."""
        body, position = self.body, self.end
        wiring = tuple(map(self._source_of, body.reads[position]))
        made = [*self.outputs, *body.statements[position].results]
        self.outputs = [variable for variable in made if body.last_read.get(variable, -1) > position]
        self.end += 1
        return body.keys[position], wiring

    def _source_of(self, variable: Variable) -> Hashable:
        position, index = self.body.made_at.get(variable, _BEFORE_BODY)
        if self.start <= position < self.end:
            return position - self.start, index
        if variable not in self.inputs:
            self.inputs.append(variable)
        return self.inputs.index(variable)

    def output_places(self) -> Hashable:
        return tuple(map(self._source_of, self.outputs))


class _Candidate(NamedTuple):
    saved_lines: float
    start: int
    """Of two that save the same, the later one ends in its norm or activation, and doesn't begin with it."""
    length: int
    places: list[tuple[Body, int]]


def best_repeats(bodies: Sequence[Body], count: int, *, over_calls: bool) -> list[list[Window]]:
    """The best `count` repeats of different lengths. Each is alike windows that don't overlap."""
    by_length: dict[int, _Candidate] = {}
    for found in _candidates(bodies, over_calls):
        by_length[found.length] = max(by_length.get(found.length, found), found, key=_merit)
    best = sorted(by_length.values(), key=_merit, reverse=True)[:count]
    return [
        [Window.over(body, start, start + found.length) for body, start in found.places] for found in best
    ]


def _merit(candidate: _Candidate) -> tuple[float, int]:
    return round(candidate.saved_lines, 3), candidate.start


def _candidates(bodies: Sequence[Body], over_calls: bool) -> Iterator[_Candidate]:
    windows: list[Window] = []
    for body in bodies:
        starts = (start for start in range(len(body.statements)) if not body.is_inside_run(start))
        windows += [Window(body, start, start) for start in starts if not body.finishes_layer(start)]
    pending = [windows]
    while pending:
        progress.checkpoint()
        for group in _grown(pending.pop(), over_calls):
            first = group[0]
            if len(first.inputs) <= _MOST_INPUTS and first.end - first.start <= _longest(group):
                pending.append(group)
                yield from _as_candidates(group)


def _longest(group: Sequence[Window]) -> int:
    """A window needn't grow over many repeats of a shorter one."""
    first, last = group[0], group[-1]
    period = (last.start - first.start) // (len(group) - 1) if first.body is last.body else _LONGEST
    return min(max(_MOST_PERIODS * period, _SHORTEST_LIMIT), _LONGEST)


def _grown(windows: Sequence[Window], over_calls: bool) -> list[list[Window]]:
    groups = defaultdict(list)
    for window in windows:
        statements = window.body.statements
        if window.end < len(statements) and (over_calls or not isinstance(statements[window.end], Call)):
            groups[window.grow()].append(window)
    return [group for group in groups.values() if _are_apart(group[0], group[-1])]


def _are_apart(first: Window, last: Window) -> bool:
    return first.body is not last.body or first.end <= last.start


def _as_candidates(group: Sequence[Window]) -> Iterator[_Candidate]:
    first = group[0]
    length = first.end - first.start
    if length < 2 or all(map(first.body.is_inside_run, range(first.start + 1, first.end))):
        return
    by_outputs = defaultdict(list)
    for window in group:
        if 0 < len(window.outputs) <= _MOST_OUTPUTS and not window.body.is_inside_run(window.end):
            by_outputs[window.output_places()].append(window)
    for alike in by_outputs.values():
        windows = _without_overlaps(alike)
        if len(windows) > 1 and windows[0].inputs:
            places = [(window.body, window.start) for window in windows]
            yield _Candidate(saved_lines(windows), windows[0].start, length, places)


def _without_overlaps(windows: Iterable[Window]) -> list[Window]:
    kept: list[Window] = []
    for window in windows:
        if not kept or _are_apart(kept[-1], window):
            kept.append(window)
    return kept


def saved_lines(windows: Sequence[Window]) -> float:
    """Roughly how much shorter a block makes the code, less what makes it an unnatural one."""
    first = windows[0]
    lines = sum(first.body.lines[first.start : first.end])
    saved = -lines - _DEFINITION_LINES * len(first.outputs)
    if max(first.body.lines[first.start : first.end]) < _LAYER_LINES:
        saved -= 2 * _DEFINITION_LINES  # plain arithmetic reads better in place
    run_length = 0
    for previous, window in itertools.pairwise([None, *windows]):
        assert window is not None
        follows = previous is not None and (previous.body, previous.end) == (window.body, window.start)
        run_length = run_length + 1 if follows else 1
        is_looped = run_length > (1 if lines > 2 * _CALL_LINES else 2)
        gain = lines - (_LOOPED_CALL_LINES if is_looped else _CALL_LINES)
        saved += gain * (1 if window.is_closed else _OPEN_SHARE) * (_CUT_SHARE if window.is_cut else 1)
    saved *= _EXTRA_OUTPUT_SHARE ** (len(first.outputs) - 1)
    return saved * _EXTRA_INPUT_SHARE ** (len(first.inputs) - 1)
