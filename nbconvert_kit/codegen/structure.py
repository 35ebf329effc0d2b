"""Gives a flat list of statements its structure: blocks, their parameters, and loops over them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from nbconvert_kit.codegen.expressions import Leaf, Setting, Variable
from nbconvert_kit.codegen.names import Namespace
from nbconvert_kit.codegen.parameters import Parameters, parameters_for
from nbconvert_kit.codegen.repeats import Body, Window, best_repeats, saved_lines
from nbconvert_kit.codegen.residuals import with_options
from nbconvert_kit.codegen.statements import Block, Call, Repeat, Statement, copy, leaves_of, members_among

_MOST_BLOCKS = 40
_COMPARED_REPEATS = 6
"""A repeat that is not the best by itself may be so with its variants."""
_FEWEST_LOOPED = 3
"""Or two, if they are the same in all settings and have this many layers."""


class Instance(dict[Leaf, Leaf]):
    """For each leaf of a block, the one that the model has there in one repeat. By default it is the same."""

    def __missing__(self, leaf: Leaf) -> Leaf:
        return leaf


@dataclass
class Definition:
    """What is known of a block once all its calls are."""

    instances: list[Instance]
    namespace: Namespace
    """Holds its parameters, and will hold its members."""
    parameters: Parameters = field(default_factory=Parameters)


def structured(network: Block, reserved: Collection[str]) -> dict[Block, Definition]:
    """Changes `network` in place. Returns every block, each after those that it calls."""
    blocks = [network]
    for over_calls in (False, True):
        while len(blocks) <= _MOST_BLOCKS and (block := _extract(blocks, over_calls)):
            blocks.append(block)

    definitions: dict[Block, Definition] = {}
    for block, instance in _instances(network, Instance()):
        definitions.setdefault(block, Definition([], Namespace(reserved))).instances.append(instance)
    for block, definition in definitions.items():
        columns = {
            setting: [_value_of(instance[setting]) for instance in definition.instances]
            for setting in _settings_of(block, definitions)
        }
        definition.parameters = parameters_for(columns, definition.namespace)
        for statements, outputs in list(_statement_lists(block)):
            statements[:] = _with_loops(statements, outputs, definition.parameters, definitions)
    return definitions


def arguments_of(call: Call, definitions: dict[Block, Definition]) -> dict[str, Setting]:
    """The caller's setting for each parameter of the block."""
    names = definitions[call.block].parameters.names
    arguments = {name: call.counterparts[parameter] for parameter, name in names.items()}
    return {name: setting for name, setting in arguments.items() if isinstance(setting, Setting)}


def _value_of(leaf: Leaf) -> object:
    assert isinstance(leaf, Setting)
    return leaf.value


def _statement_lists(block: Block) -> Iterator[tuple[list[Statement], Sequence[Variable]]]:
    """Its body and those of its branches and loops, each with the variables that are read after it."""
    yield block.body, block.outputs
    for statement in block.walk():
        yield from ((body, ()) for body in statement.bodies)


def _extract(blocks: Sequence[Block], over_calls: bool) -> Block | None:
    """Replace the best repeat by calls of a new block."""
    bodies = [Body(*found) for found in itertools.chain(*map(_statement_lists, blocks))]
    repeats = best_repeats(bodies, _COMPARED_REPEATS, over_calls=over_calls)
    choices = [with_options(windows, bodies) or _as_block(windows) for windows in repeats]
    savings = [saved_lines(list(leaves)) for _, leaves in choices]
    if max(savings, default=0) <= 0:
        return None
    block, leaves = choices[savings.index(max(savings))]
    for window in sorted(leaves, key=lambda window: -window.start):
        _replace(window, block, leaves[window])
    return block


def _as_block(windows: Sequence[Window]) -> tuple[Block, dict[Window, list[Leaf]]]:
    first = windows[0]
    leaves = {window: leaves_of(window.statements) for window in windows}
    return Block(first.inputs, first.statements, first.outputs), leaves


def _replace(window: Window, block: Block, leaves: Sequence[Leaf]) -> None:
    counterparts = dict(zip(block.leaves, leaves, strict=True))
    call = Call(window.outputs, block, window.inputs, counterparts)
    window.body.statements[window.start : window.end] = [call]


def _instances(block: Block, instance: Instance) -> Iterator[tuple[Block, Instance]]:
    for statement in block.walk():
        if isinstance(statement, Call):
            yield from _instances(statement.block, inside(statement, instance))
    yield block, instance


def inside(call: Call, caller: Instance) -> Instance:
    """The instance that a call makes, within one instance of its caller."""
    return Instance({leaf: caller[counterpart] for leaf, counterpart in call.counterparts.items()})


def _settings_of(block: Block, definitions: dict[Block, Definition]) -> list[Setting]:
    """Those that its own code states. What a called block has as a constant is not among them."""
    calls = [statement for statement in block.walk() if isinstance(statement, Call)]
    unstated = set(leaves_of(calls))
    for call in calls:
        unstated.difference_update(arguments_of(call, definitions).values())
    return [leaf for leaf in leaves_of(block.body) if isinstance(leaf, Setting) and leaf not in unstated]


def _with_loops(
    statements: Sequence[Statement],
    outputs: Sequence[Variable],
    parameters: Parameters,
    definitions: dict[Block, Definition],
) -> Iterator[Statement]:
    read_counts = Counter(itertools.chain(outputs, *(statement.reads for statement in statements)))
    runs: list[list[Call] | Statement] = []
    for statement in statements:
        run = runs[-1] if runs else None
        if not isinstance(statement, Call):
            runs.append(statement)
        elif isinstance(run, list) and _continues(run, statement, read_counts):
            run.append(statement)
        else:
            runs.append([statement])

    for run in runs:
        if not isinstance(run, list):
            yield run
            continue
        rows = {tuple(map(parameters.text, arguments_of(call, definitions).values())) for call in run}
        is_large = len(members_among(run[0].leaves)) >= _FEWEST_LOOPED
        fewest = 2 if is_large and len(rows) == 1 else _FEWEST_LOOPED
        yield from _as_loop(run) if len(run) >= fewest else run


def _carried(earlier: Call, later: Call) -> list[int] | None:
    """Where among its inputs `later` takes each result of `earlier`, if it shares all other inputs."""
    if later.block is not earlier.block or not set(earlier.results) <= set(later.inputs):
        return None
    places = [later.inputs.index(result) for result in earlier.results]
    pairs = enumerate(zip(earlier.inputs, later.inputs, strict=True))
    return places if all(place in places or old is new for place, (old, new) in pairs) else None


def _continues(run: Sequence[Call], call: Call, read_counts: Counter[Variable]) -> bool:
    places = _carried(run[-1], call)
    if places is None or any(read_counts[result] > 1 for result in run[-1].results):
        return False
    return len(run) == 1 or places == _carried(run[0], run[1])


def _as_loop(run: Sequence[Call]) -> Iterator[Statement]:
    inputs = list(run[0].inputs)
    results = run[-1].results
    for result, place in zip(results, _carried(run[0], run[1]) or (), strict=True):
        result.is_reassigned = True
        yield copy(result, inputs[place])
        inputs[place] = result
    yield Repeat(results, run, inputs)
