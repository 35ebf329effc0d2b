"""Makes one block of repeats that differ only in their skip connection.

    y = path(x)        y = path(x) + x        y = path(x) + shortcut(x)

An activation may follow. The sum and the shortcut become options of the block.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nbconvert_kit.codegen.expressions import Expression, Leaf, Member, Setting, Variable, formula
from nbconvert_kit.codegen.repeats import Body, Window
from nbconvert_kit.codegen.statements import (
    Assignment,
    Block,
    Option,
    Statement,
    copy,
    is_sum,
    leaves_of,
    members_among,
    reads_of,
)

ABSENT = object()
"""The value of a setting in an option that its repeat doesn't take."""
_LONGEST_SHORTCUT = 3
_LONGEST_PATH = 40


class _Parts(NamedTuple):
    window: Window
    path: list[Statement]
    shortcut: list[Statement]
    sum: Statement | None = None
    ending: tuple[Statement, ...] = ()

    @property
    def common(self) -> list[Statement]:
        return [*self.path, *self.ending]


def with_options(
    windows: Sequence[Window], bodies: Sequence[Body]
) -> tuple[Block, dict[Window, list[Leaf]]] | None:
    """A block for these windows and their variants, and each one's leaves. None if there is no variant."""
    first = _split(windows[0])
    least_layers = 2 if first and first.sum else 3
    if first is None or len(first.common) > _LONGEST_PATH:
        return None
    if len(members_among(leaves_of(first.common))) < least_layers:
        return None
    variants = _variants_of(first, bodies)
    forms = {(bool(parts.shortcut), bool(parts.sum)) for parts in variants}
    if len(forms) < 2 or len(variants) < len(windows):
        return None
    fullest = max(variants, key=lambda parts: (bool(parts.shortcut), bool(parts.sum)))
    is_sum_optional = (False, False) in forms
    block = _block_of(fullest, is_sum_optional)
    leaves = {parts.window: _leaves_like(fullest, parts, is_sum_optional) for parts in variants}
    return block, leaves


def _split(window: Window) -> _Parts | None:
    statements = window.statements
    are_simple = all(isinstance(item, Assignment) and len(item.results) == 1 for item in statements)
    if not are_simple or len(window.inputs) != 1 or window.outputs != list(statements[-1].results):
        return None
    if any(statement.key is statement for statement in statements):
        return None
    for position in (len(statements) - 1, len(statements) - 2):
        total, ending = statements[position], tuple(statements[position + 1 :])
        if not is_sum(total) or len(set(total.reads)) != 2 or total.leaves:
            continue
        chains = [_chain_to(operand, statements[:position], window) for operand in total.reads]
        shortcut = min((chain for chain in chains if chain is not None), key=len, default=None)
        path = [statement for statement in statements[:position] if statement not in (shortcut or ())]
        if shortcut is not None and path and path[-1].results[0] in total.reads:
            return _Parts(window, path, shortcut, total, ending)
    return _Parts(window, statements, [])


def _chain_to(variable: Variable, earlier: Sequence[Statement], window: Window) -> list[Statement] | None:
    """The few statements that make a variable from the window's input, and serve nothing else."""
    makers = {statement.results[0]: statement for statement in earlier}
    reads = reads_of(window.statements)
    chain: list[Statement] = []
    while variable in makers:
        maker = makers[variable]
        if len(maker.reads) != 1 or reads.count(variable) != 1 or len(chain) == _LONGEST_SHORTCUT:
            return None
        chain.insert(0, maker)
        (variable,) = maker.reads
    return chain


def _form(parts: _Parts) -> list[tuple[Hashable, list[int | None]]]:
    """What the statements that all variants have are, and how they are wired."""
    places = {statement.results[0]: place for place, statement in enumerate(parts.common)}
    if parts.sum:
        places[parts.sum.results[0]] = len(parts.path) - 1
    return [(statement.key, [places.get(read) for read in statement.reads]) for statement in parts.common]


def _variants_of(first: _Parts, bodies: Sequence[Body]) -> list[_Parts]:
    form = _form(first)
    alike = [parts for parts in _nearly_as_long(first, bodies) if _form(parts) == form]
    alike.sort(key=lambda parts: parts.sum is None)  # a path that ends in a sum is no variant by itself
    fullest = next((parts for parts in alike if parts.shortcut), alike[0])
    shortcut = [statement.key for statement in fullest.shortcut]
    variants, taken = [], set[Statement]()
    for parts in alike:
        fits = not parts.shortcut or [statement.key for statement in parts.shortcut] == shortcut
        adds_in_place = parts.sum is None or len(parts.ending) == len(fullest.ending)
        if fits and adds_in_place and taken.isdisjoint(parts.window.statements):
            variants.append(parts)
            taken.update(parts.window.statements)
    return sorted(variants, key=lambda parts: (bodies.index(parts.window.body), parts.window.start))


def _nearly_as_long(first: _Parts, bodies: Sequence[Body]) -> Iterator[_Parts]:
    shortest, last_keys = len(first.common), (first.common[-1].key, first.path[-1].key)
    for body in bodies:
        for end, statement in enumerate(body.statements, start=1):
            if not is_sum(statement) and body.keys[end - 1] not in last_keys:
                continue
            for start in range(max(end - shortest - 1 - _LONGEST_SHORTCUT, 0), end - shortest + 1):
                parts = _split(Window.over(body, start, end))
                if parts is not None:
                    yield parts


def _block_of(parts: _Parts, is_sum_optional: bool) -> Block:
    assert parts.sum
    (x,) = parts.window.inputs
    body = list(parts.path)
    skipped = x
    if parts.shortcut:
        skipped = Variable(is_reassigned=True)
        steps = [_reading(statement, x, skipped) for statement in parts.shortcut]
        steps[-1].results = [skipped]
        body += [copy(skipped, x), Option([skipped], Setting("use_shortcut", True), list(steps))]

    (computed,), (total,) = parts.path[-1].results, parts.sum.results
    if is_sum_optional:
        reassigned = Variable(is_reassigned=True)
        addition = Assignment([reassigned], formula("{} + {}", skipped, reassigned), "Add")
        body += [copy(reassigned, computed), Option([reassigned], Setting("residual", True), [addition])]
    else:
        reassigned = Variable()
        body.append(Assignment([reassigned], formula("{} + {}", skipped, computed), "Add"))
    body += [_reading(statement, total, reassigned) for statement in parts.ending]
    return Block([x], body, body[-1].results)


def _reading(statement: Statement, old: Variable, new: Variable) -> Assignment:
    assert isinstance(statement, Assignment), "`_split` lets no other through"
    return replace(statement, expression=statement.expression.replacing(old, Expression((new,))))


def _leaves_like(fullest: _Parts, parts: _Parts, is_sum_optional: bool) -> list[Leaf]:
    """A variant's leaves, in the order of the block's."""
    common = parts.common
    leaves = leaves_of(common[: len(fullest.path)])
    if fullest.shortcut:
        leaves.append(Setting("use_shortcut", bool(parts.shortcut)))
        leaves += leaves_of(parts.shortcut) if parts.shortcut else map(_absent, leaves_of(fullest.shortcut))
    if is_sum_optional:
        leaves.append(Setting("residual", parts.sum is not None))
    return leaves + leaves_of(common[len(fullest.path) :])


def _absent(leaf: Leaf) -> Leaf:
    return replace(leaf, weights={}, path=()) if isinstance(leaf, Member) else replace(leaf, value=ABSENT)
