"""Writes a lowered graph, node by node, with its branches and loops."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nbconvert_kit.core.blobs import release
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.formats.coreml.from_graph import (
    arithmetic,  # noqa: F401
    movement,  # noqa: F401
    neural,  # noqa: F401
)
from nbconvert_kit.formats.coreml.from_graph.program import (
    FLOAT,
    HALF,
    INT,
    MAX_RANK,
    Program,
    TensorType,
    Var,
    narrowed,
)
from nbconvert_kit.formats.coreml.from_graph.quantized import Operands
from nbconvert_kit.formats.coreml.from_graph.table import OBJECTIONS, WRITERS
from nbconvert_kit.formats.coreml.proto import Message
from nbconvert_kit.lowering import pipeline
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.rebuild import as_list, interpret
from nbconvert_kit.lowering.target import Target


def _objection(node: Node) -> str | None:
    if node.op == "If" and _has_uneven_branches(node):
        return "has branches whose results differ in shape"
    if node.op == "Reshape" and max(node.inputs[0].rank, node.output.rank) > MAX_RANK:
        return f"has a rank over Core ML's {MAX_RANK}, which holds for inputs and outputs too"
    return OBJECTIONS[node.op](node) if node.op in OBJECTIONS else None


def _has_uneven_branches(node: Node) -> bool:
    return any(map(_differ_in_shape, node["then_branch"].outputs, node["else_branch"].outputs))


def _differ_in_shape(first: Value, second: Value) -> bool:
    sizes = zip(first.known_shape, second.known_shape, strict=True)
    return any(None not in (size, other) and size != other for size, other in sizes)


TARGET = Target(
    "Core ML",
    frozenset({*WRITERS, "If", "While"}),
    _objection,
    passes=pipeline.PASSES,
    channels_last=False,
    explicit_padding=True,
    max_rank=MAX_RANK,
    integer_types={INT},
)


@dataclass
class Walk:
    program: Program
    operands: Operands
    float32_nodes: set[Node] | None = None
    """Where the other nodes compute in float16; None if all compute in float32."""
    written: dict[Value, Var] = field(default_factory=dict)

    def graph(self, graph: Graph, inputs: Sequence[Var], names: Sequence[str] = ()) -> list[Var]:
        """The graph's outputs, under these claimed `names` where they are made in their final form."""
        self.written.update(zip(graph.inputs, inputs, strict=True))
        output_names: dict[Value, str] = {}
        for value, name in zip(graph.outputs, names, strict=False):
            output_names.setdefault(value, name)

        def emit(node: Node, *operands: Var | None, **attributes: object) -> list[Var]:
            results = self._node(node, list(operands), attributes)
            for value, var in zip(node.outputs, results, strict=True):
                self.written[value] = var
                if self.program.is_newest(var) and var not in operands:
                    self._name(var, value, output_names.get(value))
            for operand in node.inputs:
                if operand is not None and operand.data is not None:
                    release(operand.data)
            return results

        return interpret(graph, inputs, _constant, emit)

    @property
    def origins(self) -> dict[str, Origin]:
        return {
            var.name: value.origin for value, var in self.written.items() if value.origin and var.data is None
        }

    def _name(self, var: Var, value: Value, output_name: str | None) -> None:
        if output_name and var.dtype in (FLOAT, INT):
            self.program.rename(var, output_name)
        elif value.origin:
            self.program.rename(var, self.program.names.claim(value.origin.tensor))

    def _node(self, node: Node, operands: list[Var | None], attributes: dict[str, object]) -> list[Var]:
        program = self.program
        program.node = node
        program.layer = node.name
        program.shape = node.output.known_shape
        program.float = FLOAT if self.float32_nodes is None or node in self.float32_nodes else HALF
        if node.op == "If":
            return self._if(node, list(filter(None, operands)))
        if node.op == "While":
            return self._while(node, list(filter(None, operands)))
        return as_list(WRITERS[node.op](program, *self.operands.of(node, operands), **attributes))

    def _result_types(self, node: Node) -> list[TensorType]:
        return [(value.known_shape, self.program.type_for(value.dtype)) for value in node.outputs]

    def _set_outputs(self, block: Message, results: Sequence[Var], types: Sequence[TensorType]) -> None:
        for result, (_, dtype) in zip(results, types, strict=True):
            block.outputs.append(self.program.as_new_result(result, dtype).name)

    def _if(self, node: Node, operands: list[Var]) -> list[Var]:
        condition, *inputs = operands
        types = self._result_types(node)
        blocks = []
        for branch in (node["then_branch"], node["else_branch"]):
            with self.program.inner_block() as (block, _):
                self._set_outputs(block, self.graph(branch, inputs), types)
            blocks.append(block)
        return self.program.add_many("cond", types, blocks, pred=condition)

    def _while(self, node: Node, operands: list[Var]) -> list[Var]:
        """The first of the state says whether to go on."""
        types = self._result_types(node)
        initial_state, invariants = operands[: len(types)], operands[len(types) :]
        with self.program.inner_block(types) as (test, state):
            self._set_outputs(test, state[:1], types[:1])
        with self.program.inner_block(types) as (step, state):
            self._set_outputs(step, self.graph(node["body"], state + invariants), types)
        return self.program.add_many("while_loop", types, [test, step], loop_vars=initial_state)


def _constant(value: Value) -> Var:
    return Var(value.weight or "", narrowed(value.dtype), value.known_shape, value.data)
