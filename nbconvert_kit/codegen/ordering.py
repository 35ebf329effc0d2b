"""Puts statements in an order in which the repeats of a block are alike, and each lies in one piece."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

from nbconvert_kit.codegen.expressions import Variable
from nbconvert_kit.codegen.statements import Alias, Statement
from nbconvert_kit.core import progress

_FAR_APART = 16
"""Readers with more statements than this between them are taken to lie in different blocks."""
_MOST_MOVED = 64


def in_order(
    outputs: Sequence[Variable], maker_of: Callable[[Variable], Statement | None]
) -> list[Statement]:
    """The statements that the outputs need. Each operand is finished before the next one is begun."""
    ordered: list[Statement] = []
    seen: set[Statement] = set()
    pending: list[Variable | Statement] = list(outputs[::-1])
    while pending:
        item = pending.pop()
        if isinstance(item, Statement):
            ordered.append(item)
            continue
        maker = maker_of(item)
        if maker is not None and maker not in seen:
            progress.checkpoint()
            seen.add(maker)
            pending += [maker, *maker.reads[::-1]]
    return _with_shared_values_first(ordered)


def _with_shared_values_first(ordered: list[Statement]) -> list[Statement]:
    """A mask that all blocks read would otherwise be computed in the middle of the first."""
    makers: dict[Variable, Statement] = {}
    operands: dict[Statement, list[Statement]] = {}
    readers: dict[Statement, list[Statement]] = defaultdict(list)
    for statement in ordered:
        operands[statement] = [makers[variable] for variable in statement.reads if variable in makers]
        for operand in operands[statement]:
            readers[operand].append(statement)
        makers |= dict.fromkeys(statement.results, statement)

    positions = {statement: position for position, statement in enumerate(ordered)}
    ranks: dict[Statement, tuple[int, ...]] = {statement: (positions[statement],) for statement in ordered}
    for statement in ordered:
        own = [positions[reader] for reader in readers[statement]]
        is_shared = bool(own) and own[-1] - own[0] > _FAR_APART
        if not is_shared and not isinstance(statement, Alias):
            continue
        moved = _with_private_operands(statement, operands, readers)
        earlier = set(chain(*(operands[member] for member in moved))) - moved
        anchor = max((ranks[operand] for operand in earlier), default=(-1,))
        ranks |= {member: (*anchor, positions[statement], positions[member]) for member in moved}
    return sorted(ordered, key=ranks.__getitem__)


def _with_private_operands(
    statement: Statement,
    operands: dict[Statement, list[Statement]],
    readers: dict[Statement, list[Statement]],
) -> set[Statement]:
    """The statement and those that serve it alone. Nothing if they are many, as on the network's trunk."""
    found, pending = {statement}, [statement]
    while pending:
        for operand in operands[pending.pop()]:
            if operand not in found and found.issuperset(readers[operand]):
                found.add(operand)
                pending.append(operand)
        if len(found) > _MOST_MOVED:
            return set()
    return found
