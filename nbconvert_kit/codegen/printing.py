"""Writes blocks as text. A framework's subclass says what a definition, a member and a call look like."""

from __future__ import annotations

import itertools
import re
import textwrap
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar

from nbconvert_kit.codegen import block_names, formatting, variables
from nbconvert_kit.codegen.expressions import Expression, Member, Part, Setting, Variable
from nbconvert_kit.codegen.formatting import DEFAULT, INDENT, LINE_LENGTH, lines_of
from nbconvert_kit.codegen.names import Namespace
from nbconvert_kit.codegen.statements import (
    Alias,
    Assignment,
    Block,
    Call,
    Control,
    Option,
    Repeat,
    Statement,
    reads_of,
)
from nbconvert_kit.codegen.structure import Instance, arguments_of, inside, structured

_USUAL_NAME = "value_"
"""As long as the name of a variable is taken to be before it has one."""


class Program:
    """A network's blocks, with their parameters and names."""

    def __init__(self, network: Block, reserved: Collection[str], outermost: Collection[str] = ()) -> None:
        """No member or parameter gets a `reserved` name, and none of the network's own an `outermost` one."""
        self.network = network
        self.definitions = structured(network, reserved)
        self.definitions[network].namespace.taken.update(outermost)
        self.titles = block_names.titles(network, self.definitions)
        """Such as "residual_block"."""
        self.names = {
            block: block_names.child_names(block, definition, self.titles)
            for block, definition in self.definitions.items()
        }

    def members(self) -> Iterator[tuple[tuple[str, ...], Member]]:
        """Each member of the model, with the names that lead to it."""
        return self._members(self.network, self.definitions[self.network].instances[0], ())

    def _members(
        self, block: Block, instance: Instance, scope: tuple[str, ...]
    ) -> Iterator[tuple[tuple[str, ...], Member]]:
        for child, name in self.names[block].items():
            if isinstance(child, Repeat):
                for index, call in enumerate(child.calls):
                    yield from self._members(call.block, inside(call, instance), (*scope, name, str(index)))
            elif isinstance(child, Call):
                yield from self._members(child.block, inside(child, instance), (*scope, name))
            elif isinstance(member := instance[child], Member):
                yield (*scope, name), member


class Printer(ABC):
    """Writes one block."""

    parameter_prefix: ClassVar[str] = ""
    """What goes before a parameter of the block where tensors are computed."""

    def __init__(
        self, program: Program, block: Block, reserved: Collection[str], inputs: Sequence[str] | None = None
    ) -> None:
        """`reserved` are the names that no variable may have, and `inputs` those of the network's own."""
        self.program, self.block = program, block
        self.parameters = program.definitions[block].parameters
        self.names = program.names[block]
        self.reserved = {*reserved, *self.parameters.names.values()}
        self.inputs = list(self._input_names() if inputs is None else inputs)
        self.variables = dict(zip(block.inputs, self.inputs, strict=True))

    def _input_names(self) -> Iterator[str]:
        namespace = Namespace(self.reserved)
        plain = iter("xy")
        for variable in self.block.inputs:
            yield namespace.claim(variable.role or next(plain, variable.label))

    @abstractmethod
    def member(self, member: Member) -> str:
        """The expression for a member where tensors are computed."""

    @abstractmethod
    def call(self, call: Call) -> Expression: ...

    @abstractmethod
    def loop(self, repeat: Repeat, depth: int) -> list[str]: ...

    def may_join(self, line: Assignment) -> bool:
        return True

    def body(self, depth: int, returned: Expression) -> list[str]:
        """The lines that compute the block's outputs, and one that returns `returned`."""
        result = Variable()
        statements = [*self.block.body, Assignment([result], returned, _op_of(returned))]
        read_counts = Counter(reads_of(statements))
        *lines, last = self._joined(statements, read_counts, depth)
        assert isinstance(last, Assignment)
        self.variables = variables.named(lines, self.variables, last.reads, self.reserved)
        self.variables |= self.fixed_names()
        return [*self._lines(lines, depth), *lines_of(depth, "return ", self.text(last.expression))]

    def fixed_names(self) -> dict[Variable, str]:
        """The variables that are spelled as something else, and need no line."""
        return {}

    def _joined(
        self, statements: Sequence[Statement], read_counts: Counter[Variable], depth: int
    ) -> list[Statement]:
        def fits(line: Assignment) -> bool:
            target = ", ".join(result.role or _USUAL_NAME for result in line.results)
            text = f"{INDENT * depth}{target} = {formatting.tidied(self.text(line.expression))}"
            return len(text) <= LINE_LENGTH and self.may_join(line)

        for statement in statements:
            for body in [statement.body] if isinstance(statement, Option) else statement.bodies:
                body[:] = self._joined(body, read_counts, depth + 1)
        lines = [
            Assignment(line.results, self.call(line), "Call") if isinstance(line, Call) else line
            for line in statements
        ]
        return variables.joined(lines, read_counts, fits)

    def text(self, expression: Expression, prefix: str | None = None) -> str:
        """`prefix` takes the place of `parameter_prefix`."""
        prefix = self.parameter_prefix if prefix is None else prefix
        pieces = [""]
        for part in expression.parts:
            is_default = isinstance(part, Setting) and self.parameters.is_default(part)
            is_keyword = re.fullmatch(r"\w+=", pieces[-1])
            pieces.append(DEFAULT if is_default and is_keyword else self._part(part, prefix))
        return "".join(pieces)

    def _part(self, part: Part, prefix: str) -> str:
        if isinstance(part, Variable):
            return self.variables.get(part) or part.role or _USUAL_NAME
        if isinstance(part, Setting):
            return f"({self.parameters.text(part, prefix)})"
        return self.member(part) if isinstance(part, Member) else part

    def listed(self, items: Sequence[Variable]) -> str:
        return ", ".join(self.variables[variable] for variable in items)

    def arguments(self, call: Call) -> list[str]:
        """Widths come first and by position, as in the frameworks' own layers."""
        texts = []
        is_positional = True
        for name, setting in arguments_of(call, self.program.definitions).items():
            is_positional &= setting.is_width
            value = self.parameters.text(setting)
            texts.append(value if is_positional else f"{name}={value}")
        return texts

    def table(self, repeat: Repeat, name: str, depth: int) -> list[str]:
        """Assigns the arguments of each call to `name`, or is empty if they are all the same."""
        rows = [arguments_of(call, self.program.definitions) for call in repeat.calls]
        texts = [f"({', '.join(map(self.parameters.text, row.values()))},)" for row in rows if row]
        if len(set(texts)) < 2:
            return []
        margin = INDENT * depth
        heading = textwrap.wrap(", ".join(rows[0]), LINE_LENGTH - len(f"{margin}{INDENT}# "))
        lines = [f"{margin}{name} = [", *(f"{margin}{INDENT}# {line}" for line in heading)]
        for text in texts:
            lines += lines_of(depth + 1, "", text, ",")
        return [*lines, f"{margin}]"]

    def _lines(self, statements: Sequence[Statement], depth: int) -> list[str]:
        return list(itertools.chain(*(self._statement(statement, depth) for statement in statements)))

    def _statement(self, statement: Statement, depth: int) -> list[str]:
        if isinstance(statement, Repeat):
            return self.loop(statement, depth)
        if isinstance(statement, Option):
            flag = self.parameters.text(statement.flag, self.parameter_prefix)
            return [f"{INDENT * depth}if {flag}:", *self._lines(statement.body, depth + 1)]
        if isinstance(statement, Control):
            return self._control(statement, depth)
        targets = self.listed(statement.results)
        if isinstance(statement, Assignment):
            value = self.text(statement.expression)
            if statement.targets:
                targets = statement.targets.format(*targets.split(", "))
        else:
            assert isinstance(statement, Alias), "calls have become assignments"
            value = self.member(statement.member)
        if value.strip("()") == targets:  # as in `x = x`
            return []
        return lines_of(depth, f"{targets} = " if targets else "", value)

    def _control(self, control: Control, depth: int) -> list[str]:
        lines = self._lines(control.start, depth)
        keyword = f"for {self.variables[control.counter]} in" if control.counter else control.keyword
        lines += lines_of(depth, f"{keyword} ", self.text(control.condition), ":")
        lines += self._lines(control.body, depth + 1) or [f"{INDENT * (depth + 1)}pass"]
        otherwise = self._lines(control.otherwise, depth + 1)
        return [*lines, f"{INDENT * depth}else:", *otherwise] if otherwise else lines


def _op_of(returned: Expression) -> str:
    holes = [part for part in returned.parts if part]
    return "Copy" if len(holes) == 1 else "Return"


def signature(depth: int, function: str, parameters: Sequence[str]) -> list[str]:
    return lines_of(depth, "def ", f"{function}({', '.join(parameters)})", ":")
