"""The statements of a network's code, and the blocks that hold them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TypeAlias

from nbconvert_kit.codegen.expressions import Expression, Leaf, Member, Setting, Variable, formula


class Statement:
    results: Sequence[Variable]

    @property
    def reads(self) -> list[Variable]:
        """In order, once for each use, and with what its bodies read."""
        raise NotImplementedError

    @property
    def leaves(self) -> list[Leaf]:
        """Its settings and members, in the same order as those of any statement with its key."""
        return leaves_of(self.nested)

    @property
    def key(self) -> Hashable:
        """The same for statements that may be repeats of each other."""
        return self

    @property
    def bodies(self) -> list[list[Statement]]:
        return []

    @property
    def nested(self) -> list[Statement]:
        return list(chain(*self.bodies))


@dataclass(eq=False)
class Assignment(Statement):
    results: Sequence[Variable]
    expression: Expression
    op: str = ""
    """The core operator that it stands for."""
    targets: str = ""
    """How nested results are unpacked, such as "{}, ({}, {})"."""

    @property
    def reads(self) -> list[Variable]:
        return self.expression.variables

    @cached_property
    def leaves(self) -> list[Leaf]:
        return self.expression.leaves

    @property
    def key(self) -> Hashable:
        is_fixed_in_place = not self.results or any(result.is_reassigned for result in self.results)
        return self if is_fixed_in_place else self.expression.key


def is_sum(statement: Statement) -> bool:
    return isinstance(statement, Assignment) and statement.op == "Add"


def copy(result: Variable, source: object) -> Assignment:
    return Assignment([result], formula("{}", source), "Copy")


@dataclass(eq=False)
class Alias(Statement):
    """Makes a variable of a member that several statements use, so that blocks can take it as an input."""

    results: Sequence[Variable]
    member: Member

    @property
    def reads(self) -> list[Variable]:
        return []

    @property
    def leaves(self) -> list[Leaf]:
        return Expression((self.member,)).leaves


@dataclass(eq=False)
class Control(Statement):
    """An `if`, a `for` or a `while` of the model's own. Its results are reassigned in its bodies."""

    keyword: str
    results: Sequence[Variable]
    condition: Expression
    body: list[Statement]
    otherwise: list[Statement] = field(default_factory=list)
    start: list[Statement] = field(default_factory=list)
    """Gives the variables of a loop their first values."""
    counter: Variable | None = None
    """Of a `for`, whose `condition` is the range."""

    @property
    def reads(self) -> list[Variable]:
        return [*reads_of(self.nested), *self.condition.variables]

    @property
    def leaves(self) -> list[Leaf]:
        return [*self.condition.leaves, *super().leaves]

    @property
    def bodies(self) -> list[list[Statement]]:
        return [self.start, self.body, self.otherwise]


@dataclass(eq=False)
class Option(Statement):
    """What only some repeats of a block do. The last statement of its body reassigns its result."""

    results: Sequence[Variable]
    flag: Setting
    body: list[Statement]

    @property
    def reads(self) -> list[Variable]:
        return [*self.results, *reads_of(self.body)]

    @property
    def leaves(self) -> list[Leaf]:
        return [self.flag, *super().leaves]

    @property
    def nested(self) -> list[Statement]:
        return self.body


@dataclass(eq=False)
class Block:
    """A class or a function: the network itself, or a part that repeats. Its body is that of one repeat."""

    inputs: Sequence[Variable]
    body: list[Statement]
    outputs: Sequence[Variable]

    def __post_init__(self) -> None:
        self.leaves = leaves_of(self.body)

    def walk(self) -> Iterator[Statement]:
        """Every statement, but not those of the blocks that it calls."""
        pending = self.body[::-1]
        while pending:
            statement = pending.pop()
            yield statement
            pending += statement.nested[::-1]


@dataclass(eq=False)
class Call(Statement):
    results: Sequence[Variable]
    block: Block
    inputs: Sequence[Variable]
    counterparts: dict[Leaf, Leaf]
    """This repeat's own setting or member for each of the block's."""

    @property
    def reads(self) -> list[Variable]:
        return list(self.inputs)

    @property
    def leaves(self) -> list[Leaf]:
        return list(self.counterparts.values())

    @property
    def key(self) -> Hashable:
        return self.block


@dataclass(eq=False)
class Repeat(Statement):
    """A `for` over calls of one block. Each takes `inputs`, among which are the results of the one before."""

    results: Sequence[Variable]
    calls: Sequence[Call]
    inputs: Sequence[Variable]

    @property
    def block(self) -> Block:
        return self.calls[0].block

    @property
    def reads(self) -> list[Variable]:
        return list(self.inputs)

    @property
    def leaves(self) -> list[Leaf]:
        return leaves_of(self.calls)


Child: TypeAlias = Member | Call | Repeat
"""What has a name within a block."""


def leaves_of(statements: Sequence[Statement]) -> list[Leaf]:
    return list(chain.from_iterable(statement.leaves for statement in statements))


def reads_of(statements: Sequence[Statement]) -> list[Variable]:
    return list(chain.from_iterable(statement.reads for statement in statements))


def members_among(leaves: Sequence[Leaf]) -> list[Member]:
    return [leaf for leaf in leaves if isinstance(leaf, Member)]
