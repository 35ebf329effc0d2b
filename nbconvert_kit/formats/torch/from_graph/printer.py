"""Writes a block as a subclass of `nn.Module`."""

from nbconvert_kit.codegen import expressions
from nbconvert_kit.codegen.expressions import Expression, Member, Setting, Variable, formula, literal
from nbconvert_kit.codegen.formatting import INDENT, lines_of
from nbconvert_kit.codegen.printing import Printer, Program, signature
from nbconvert_kit.codegen.statements import (
    Alias,
    Assignment,
    Block,
    Call,
    Child,
    Control,
    Option,
    Repeat,
    members_among,
)

NETWORK = "Net"
_USUAL_CAPITALS = {"Relu": "ReLU", "Silu": "SiLU", "Bn": "BN"}


def class_name(program: Program, block: Block) -> str:
    if block is program.network:
        return NETWORK
    name = program.titles[block].title().replace("_", "")
    for word, usual in _USUAL_CAPITALS.items():
        name = name.replace(word, usual)
    return name


class ModulePrinter(Printer):
    parameter_prefix = "self."

    def definition(self) -> list[str]:
        outputs = self.block.outputs
        constructor = self._constructor()
        forward = self.body(2, formula("{}", outputs[0] if len(outputs) == 1 else tuple(outputs)))
        sections = [constructor, [*signature(1, "forward", ["self", *self.inputs]), *forward]]
        lines = [f"class {class_name(self.program, self.block)}(nn.Module):"]
        for section in filter(None, sections):
            lines += [*section, ""]
        return lines[:-1]

    def _constructor(self) -> list[str]:
        lines = [f"{INDENT * 2}self.{name} = {name}" for name in self._kept_parameters()]
        options = [statement for statement in self.block.walk() if isinstance(statement, Option)]
        written: set[Child] = set()
        for child in self.names:
            option = next((option for option in options if child in option.leaves), None)
            if option is None:
                lines += self._child(child, 2)
            elif child not in written:
                lines.append(f"{INDENT * 2}if {self.parameters.text(option.flag)}:")
                for member in members_among(option.leaves):
                    lines += self._child(member, 3)
                    written.add(member)
        if not lines:
            return []
        heading = signature(1, "__init__", ["self", *self.parameters.names.values()])
        return [*heading, f"{INDENT * 2}super().__init__()", *lines]

    def _kept_parameters(self) -> list[str]:
        """Those that `forward` reads."""
        parts: list[object] = []
        for statement in self.block.walk():
            if isinstance(statement, Assignment):
                parts += statement.expression.parts
            elif isinstance(statement, Control):
                parts += statement.condition.parts
            elif isinstance(statement, Option):
                parts.append(statement.flag)
        read = {self.parameters.parameter_of(part) for part in parts if isinstance(part, Setting)}
        return [name for name in self.parameters.names.values() if name in read]

    def _child(self, child: Child, depth: int) -> list[str]:
        name = self.names[child]
        if isinstance(child, Call):
            return lines_of(depth, f"self.{name} = ", self._made(child))
        if isinstance(child, Repeat):
            table = self.table(child, "settings", depth)
            if table:
                blocks = f"{class_name(self.program, child.block)}(*row) for row in settings"
            else:
                blocks = f"{self._made(child.calls[0])} for _ in range({len(child.calls)})"
            return [*table, *lines_of(depth, f"self.{name} = ", f"nn.ModuleList({blocks})")]
        constructor = self.text(child.constructor, prefix="")
        if child.variant not in ("buffer", "stored buffer"):
            return lines_of(depth, f"self.{name} = ", constructor)
        persistent = "" if child.is_constant else ", persistent=False"
        return lines_of(depth, "", f"self.register_buffer({literal(name)}, {constructor}{persistent})")

    def _made(self, call: Call) -> str:
        return f"{class_name(self.program, call.block)}({', '.join(self.arguments(call))})"

    def fixed_names(self) -> dict[Variable, str]:
        aliases = (statement for statement in self.block.walk() if isinstance(statement, Alias))
        return {alias.results[0]: self.member(alias.member) for alias in aliases}

    def member(self, member: Member) -> str:
        return f"self.{self.names[member]}"

    def call(self, call: Call) -> Expression:
        return expressions.call(f"self.{self.names[call]}", *call.inputs)

    def loop(self, repeat: Repeat, depth: int) -> list[str]:
        heading = f"{INDENT * depth}for block in self.{self.names[repeat]}:"
        targets = self.listed(repeat.results)
        return [heading, *lines_of(depth + 1, f"{targets} = ", f"block({self.listed(repeat.inputs)})")]
