"""Weights and activations as integers: those that were chosen, and those that the source has."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from nbconvert_kit.core.quantization import Quantization, Rounded
from nbconvert_kit.formats.coreml.from_graph.program import Program, Var, converted
from nbconvert_kit.formats.coreml.from_graph.table import writes
from nbconvert_kit.hub.quantized.weights import has_four_bits
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.passes.rounding import int8_steps
from nbconvert_kit.lowering.quantized_weights import finder_for
from nbconvert_kit.quantize.choices import Choices, Operand
from nbconvert_kit.quantize.weight import FEWEST_WEIGHTS, Weight

INT8 = np.dtype(np.int8)
WEIGHTS = {"Conv": (1, 0), "ConvTranspose": (1, 1), "Dense": (1, 0), "Gather": (0, 0)}
"""Which input of an operator is its weight, and the axis along which each channel gets a scale."""
QUANTIZED_ELEMENTS = 2048
"""Smaller weights save too little to be worth the error."""
WEIGHTS_VERSION, ACTIVATIONS_VERSION, BLOCKS_VERSION = 7, 8, 9
"""The first versions of the specification that hold each."""


def name_of(value: Value) -> str:
    """What `Choices` calls it."""
    return str(value.serial)


def has_int8_input(node: Node) -> bool:
    """Whether an activation meets a weight here."""
    if node.op not in WEIGHTS or node.op == "Gather":
        return False
    x, weight = node.inputs[:2]
    return weight.data is not None and x.data is None and x.dtype.kind == "f"


def version_for(graph: Graph) -> int:
    """The first that holds a quantized source's steps and integers; 0 for any other source."""
    versions = [0]
    for node in graph.walk():
        versions += [_version_holding(value.quantization) for value in node.reads() if value.quantization]
        if node.op == "Rounded":
            versions.append(ACTIVATIONS_VERSION)
    return max(versions)


def _version_holding(weight_steps: Quantization) -> int:
    return BLOCKS_VERSION if weight_steps.block else WEIGHTS_VERSION


@dataclass
class Shrinking:
    """Which nodes get what. `weights` keeps what was rounded, for all programs of one graph."""

    choices: Choices = field(default_factory=Choices)
    int8_weights: set[Node] = field(default_factory=set)
    int4_weights: set[Node] = field(default_factory=set)
    """Among `int8_weights`, which they fall back to."""
    int8_inputs: set[Node] = field(default_factory=set)
    weights: dict[Value, Weight] = field(default_factory=dict)


class Operands:
    """Gives each node its operands in the form that it is to read them in."""

    def __init__(self, program: Program, graph: Graph, shrinking: Shrinking) -> None:
        self._program = program
        self._shrinking = shrinking
        self._choices = shrinking.choices
        self.source_weights = finder_for(graph)
        self._found: dict[Value, Rounded | None] = {}
        self._replaced: dict[int, tuple[Var, Weight]] = {}
        self._written: dict[Hashable, tuple[Rounded, Var]] = {}

    def of(self, node: Node, given: list[Var | None]) -> list[Var | None]:
        operands = [
            var if var is None or var.data is None else self._constant(node, position, var)
            for position, var in enumerate(given)
        ]
        if node in self._shrinking.int8_inputs and operands[0]:
            span = self._choices.ranges.get(name_of(node.inputs[0]))
            if span and np.isfinite(span).all():
                operands[0] = _in_int8(self._program, operands[0], Quantization.spanning(span))
        return operands

    def _constant(self, node: Node, position: int, var: Var) -> Var:
        value, operand = node.inputs[position], Operand(name_of(node.output), position)
        if var.dtype.kind != "f":
            return var
        values, weight = self._choices.values.get(operand), None
        if values is not None:
            var, weight = self._replaced.setdefault(id(values), (replace(var, data=values), Weight(values)))
        weight_position, axis = WEIGHTS.get(node.op, (None, 0))
        rounded = self._as_in_source(value, axis) if value.quantization and values is None else None
        if rounded is None and position == weight_position and node in self._shrinking.int8_weights:
            weight = weight or self._shrinking.weights.setdefault(value, Weight(value.data))
            rounded = self._rounded(node, operand, weight, axis)
        return self._expanded(rounded, var) if rounded else var

    def _as_in_source(self, value: Value, axis: int) -> Rounded | None:
        assert value.data is not None
        if value not in self._found:
            is_large = value.data.size >= FEWEST_WEIGHTS
            self._found[value] = self.source_weights.find(value.data, axis) if is_large else None
        found = self._found[value]
        if found is None or self._program.version < _version_holding(found.steps):
            return None
        is_cut_short = found.steps.block and found.integers.shape[found.steps.axis] % found.steps.block
        return None if is_cut_short else found

    def _rounded(self, node: Node, operand: Operand, weight: Weight, axis: int) -> Rounded | None:
        if weight.values.size < QUANTIZED_ELEMENTS or not weight.suits_int8:
            return None
        in_int4 = node in self._shrinking.int4_weights and weight.suits_int4(1)
        return self._choices.integers(operand, weight, axis, in_int4=in_int4)

    def _expanded(self, rounded: Rounded, var: Var) -> Var:
        """Layers that share a weight share its integers too."""
        key = (id(rounded.integers), self._program.float)
        if key not in self._written:
            like = Var(var.name, self._program.float, var.shape)
            write = _in_blocks if rounded.steps.block else _by_channel
            self._written[key] = rounded, write(self._program, like, rounded)
        return self._written[key][1]


def _by_channel(program: Program, like: Var, rounded: Rounded) -> Var:
    steps, integers = rounded
    shape = (-1,) if steps.scale.size > 1 else ()
    return program.constant(
        "constexpr_affine_dequantize",
        like.name,
        like,
        quantized_data=integers,
        scale=converted(steps.scale, like.dtype).reshape(shape),
        zero_point=steps.zero_point.astype(INT8).reshape(shape),
        axis=np.array(steps.axis, np.int32),
    )


def _in_blocks(program: Program, like: Var, rounded: Rounded) -> Var:
    steps, integers = rounded
    inputs = {"data": integers, "scale": converted(steps.scale, like.dtype)}
    if steps.zero_point.any():
        inputs["offset"] = steps.zero_point.astype(INT8)
    return program.blockwise_constant(like, inputs, in_four_bits=has_four_bits(rounded))


@writes("Rounded", unless=lambda node: None if int8_steps(node) else "has other than 8 bits")
def rounded(program: Program, x: Var, **_: object) -> Var:
    assert program.node
    steps = int8_steps(program.node)
    assert steps
    return _in_int8(program, x, steps)


def _in_int8(program: Program, x: Var, steps: Quantization) -> Var:
    """A quantize and dequantize pair, from which Core ML takes that the layers around may run in int8."""
    scale = converted(steps.scale.reshape(()), program.float)
    if not np.isfinite(scale):
        return x
    zero = steps.zero_point.reshape(()).astype(INT8)
    parameters = {"scale": program.literal(scale), "zero_point": program.literal(zero)}
    codes = program.add("quantize", x.shape, INT8, input=x, output_dtype="int8", **parameters)
    return program.add("dequantize", x.shape, x.dtype, input=codes, **parameters)
