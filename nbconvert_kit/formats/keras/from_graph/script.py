"""Puts a Keras script together: a function for each block, `build` and `load`."""

import re
from collections.abc import Collection, Sequence

from nbconvert_kit.codegen import expressions, interface
from nbconvert_kit.codegen.expressions import Expression, Member, Variable, formula, literal
from nbconvert_kit.codegen.files import Draft
from nbconvert_kit.codegen.formatting import INDENT, lines_of
from nbconvert_kit.codegen.printing import Printer, Program, signature
from nbconvert_kit.codegen.statements import Assignment, Block, Call, Child, Repeat
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.keras.architecture import one_or_list
from nbconvert_kit.formats.keras.from_graph import layers, operators, snippets
from nbconvert_kit.formats.keras.from_graph.speller import LAYER_NAME, KerasSpeller, constructor_of
from nbconvert_kit.lowering.graph import FLOAT, Graph, Value

_GLOBALS = {
    *("keras", "layers", "ops", "np", "sys", "Weight", "RepeatForBatch"),
    *("float", "range", "enumerate", "max", "name", "index", "row", "settings"),
}
"""What the functions may use, so that no variable has these names."""
_UNSPELLED_KINDS = (
    *("add", "subtract", "multiply", "divide", "truedivide"),
    *("matmul", "negative", "getitem", "absolute"),
)
"""Keras's names for the operations that the code writes as symbols, or by another name."""
_DEEPEST = 300
"""Keras recurses once for each operation on a path, and a node may become several."""


class _FunctionPrinter(Printer):
    def definition(self) -> list[str]:
        parameters = [*self.inputs, *self.parameters.names.values(), "name"]
        outputs = self.block.outputs
        body = self.body(1, formula("{}", outputs[0] if len(outputs) == 1 else tuple(outputs)))
        return [*signature(0, self.program.titles[self.block], parameters), *body]

    def _name_of(self, child: Child, ending: str = "") -> str:
        prefix = "" if self.block is self.program.network else "{name}_"
        text = f"{prefix}{self.names[child]}{ending}"
        return f"f{literal(text)}" if "{" in text else literal(text)

    def member(self, member: Member) -> str:
        return self.text(member.constructor).replace(LAYER_NAME, self._name_of(member))

    def call(self, call: Call) -> Expression:
        settings = ", ".join([*self.arguments(call), f"name={self._name_of(call)}"])
        inputs = "{}, " * len(call.inputs)
        start = formula(f"{self.program.titles[call.block]}({inputs}", *call.inputs)
        return Expression((*start.parts, settings, ")"))

    def loop(self, repeat: Repeat, depth: int) -> list[str]:
        table = self.table(repeat, "settings", depth)
        rounds = "index, row in enumerate(settings)" if table else f"index in range({len(repeat.calls)})"
        settings = ["*row"] if table else self.arguments(repeat.calls[0])
        arguments = ", ".join(
            [self.listed(repeat.inputs), *settings, f"name={self._name_of(repeat, '_{index}')}"]
        )
        step = lines_of(
            depth + 1,
            f"{self.listed(repeat.results)} = ",
            f"{self.program.titles[repeat.block]}({arguments})",
        )
        return [*table, f"{INDENT * depth}for {rounds}:", *step]

    def may_join(self, line: Assignment) -> bool:
        """In the functional API, each layer has a line of its own."""
        text = self.text(line.expression)
        layer_count = len(re.findall(r"\b(layers\.|Weight\(|RepeatForBatch\()", text))
        if line.op == "Call":
            layer_count += 1
        return layer_count < 2


def draft(graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Draft:
    """The names of `inputs` and `outputs` are such as Keras accepts."""
    input_names = interface.identifiers(inputs, "inputs", _GLOBALS)
    output_names = interface.identifiers(outputs, "outputs", {*_GLOBALS, *input_names})
    layer_names = {spec.name for spec in (*inputs, *outputs)}
    program = Program(_network(graph, input_names, outputs, output_names), (), layer_names)
    reserved = {*_GLOBALS, *program.titles.values()}

    weights: dict[str, Array] = {}
    has_constants = False
    for path, member in program.members():
        layer_name = "_".join(path)
        layer_names.add(layer_name)
        weights |= {f"{layer_name}/{index}": array for index, array in member.weights.items()}
        has_constants |= member.is_constant

    blocks = [block for block in program.definitions if block is not program.network]
    sections = ["\n".join(_FunctionPrinter(program, block, reserved).definition()) for block in blocks]
    function = "network" if has_constants else "build"
    sections.append(_network_function(function, program, graph, inputs, input_names, reserved))
    taken = _taken_numbers(layer_names, "\n".join(sections))
    if taken:
        first_input = f"\n{INDENT}{input_names[0]} = "
        sections[-1] = sections[-1].replace(first_input, f"\n{_skipping(taken)}{first_input}", 1)
    for name, helper in (("RepeatForBatch", snippets.REPEAT_FOR_BATCH), ("Weight", snippets.WEIGHT)):
        if any(re.search(rf"\b{name}\(", section) for section in sections):
            sections.insert(0, helper)
    sections.append(snippets.RESTORE)
    if has_constants:
        sections.append(snippets.BUILD_WITH_CONSTANTS)
    sections.append(snippets.LOAD.format(function))

    body = "\n\n\n".join(section.strip("\n") for section in sections)
    docstring = interface.docstring("Keras 3", inputs, input_names, outputs, output_names)
    return Draft(f"{docstring}\n\n{_imports(body)}\n\n\n{body}\n", weights)


def _taken_numbers(layer_names: Collection[str], code: str) -> list[tuple[str, int]]:
    """The names that Keras might give to an operation too, such as `add_2`, each as its kind and number."""
    called = re.findall(r"\b(?:ops|layers)\.(\w+)\((?![^()]*name=)|\b(RepeatForBatch)\(", code)
    kinds = {*_UNSPELLED_KINDS, *("".join(names).replace("_", "").lower() for names in called)}
    taken = []
    for name in sorted(layer_names):
        found = re.fullmatch(r"([a-z][a-z\d_]*?)(?:_(\d{1,5}))?", name)
        if found and found[1].replace("_", "") in kinds:
            taken.append((found[1], int(found[2] or 0)))
    return taken


def _skipping(taken: list[tuple[str, int]]) -> str:
    lines = [
        f"{INDENT}# Keras numbers unnamed operations by their kind. Skip the names that are taken.",
        *lines_of(1, "for kind, number in ", literal(taken), ":"),
        f"{INDENT * 2}while keras.backend.get_uid(kind) <= number:",
        f"{INDENT * 3}pass",
    ]
    return "\n".join(lines)


def _network(
    graph: Graph, input_names: Sequence[str], outputs: Sequence[TensorSpec], output_names: Sequence[str]
) -> Block:
    speller = KerasSpeller(graph)
    inputs = [
        speller.bind(value, Variable(label=name))
        for value, name in zip(graph.inputs, input_names, strict=True)
    ]
    results = [speller.tensor(value) for value in graph.outputs]
    read = graph.readers()
    for value in graph.inputs:
        if value not in read:
            results[0] = operators.connected(results[0], speller.tensor(value))

    named = []
    for value, result, spec, name in zip(graph.outputs, results, outputs, output_names, strict=True):
        identity = constructor_of(layers.identity(value), value.rank, name=spec.name)
        named.append(speller.assigned(expressions.call(identity, result.code), "Identity", name))
    return Block(inputs, speller.statements(named), named)


def _network_function(
    function: str,
    program: Program,
    graph: Graph,
    inputs: Sequence[TensorSpec],
    input_names: Sequence[str],
    reserved: Collection[str],
) -> str:
    lines = [f"def {function}():"]
    if function == "build":
        lines.append(f'{INDENT}"""The network with fresh weights."""')
    depth = _depth(graph)
    if depth > _DEEPEST:
        lines.append(f"{INDENT}# Keras recurses once for each layer on a path.")
        lines.append(f"{INDENT}sys.setrecursionlimit(max(sys.getrecursionlimit(), {10 * depth}))")
    for value, spec, name in zip(graph.inputs, inputs, input_names, strict=True):
        lines += lines_of(1, f"{name} = ", _input(value, spec.name))
    network = program.network
    model = expressions.call("keras.Model", one_or_list(network.inputs), one_or_list(network.outputs))
    printer = _FunctionPrinter(program, network, reserved, input_names)
    return "\n".join([*lines, *printer.body(1, model)])


def _input(value: Value, name: str) -> str:
    shape = value.known_shape
    arguments = [literal(shape[1:]) if shape[:1] == (None,) else f"batch_shape={literal(shape)}"]
    if value.dtype != FLOAT:
        arguments.append(f"dtype={literal(value.dtype.name)}")
    return f"keras.Input({', '.join(arguments)}, name={literal(name)})"


def _depth(graph: Graph) -> int:
    depths: dict[Value, int] = {}
    for node in graph.nodes:
        deepest_input = max((depths.get(value, 0) for value in node.reads()), default=0)
        depths |= dict.fromkeys(node.outputs, deepest_input + 1)
    return max(depths.values(), default=0)


def _imports(body: str) -> str:
    standard = ["import sys"] if "sys.setrecursionlimit" in body else []
    used = ["layers", "ops"] if re.search(r"\bops\.", body) else ["layers"]
    third_party = ["import keras", "import numpy as np", f"from keras import {', '.join(used)}"]
    return "\n".join([*standard, "from pathlib import Path", "", *third_party])
