"""How values are spelled in PyTorch: as tensors, as Python's own numbers, or as parameters and buffers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbconvert_kit.codegen import constants, names
from nbconvert_kit.codegen.expressions import (
    Expression,
    Member,
    Setting,
    Variable,
    call,
    formula,
    method,
    width,
)
from nbconvert_kit.codegen.spelling import Facts, Spelled, Speller
from nbconvert_kit.codegen.statements import Statement
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.table import Table
from nbconvert_kit.lowering.graph import BOOL, FLOAT, INT, Dim, Dtype, Graph, Node, Value
from nbconvert_kit.lowering.learned_weights import WITH_KERNELS, is_fixed_kernel
from nbconvert_kit.lowering.sizes import is_size, same

SPELLINGS = Table()
"""For each core operator, a function of the speller and a node."""
spells = SPELLINGS.entry

ON_NUMBERS = {
    "Add": "{} + {}",
    "Sub": "{} - {}",
    "Mul": "{} * {}",
    "FloorDiv": "{} // {}",
    "Mod": "{} % {}",
    "Neg": "-{}",
    "Abs": "abs({})",
    "Max": "max({}, {})",
    "Min": "min({}, {})",
    "Equal": "{} == {}",
    "Less": "{} < {}",
    "LessOrEqual": "{} <= {}",
    "And": "{} and {}",
    "Or": "{} or {}",
    "Not": "not {}",
}
"""Sizes, and what is worked out from them alone, are Python's ints and bools."""
_NUMBER_TYPES = (INT, np.dtype("int32"), BOOL)

Operand = Expression | Variable | Setting


def dtype_keywords(dtype: Dtype, *implied: Dtype) -> dict[str, Expression]:
    return {} if dtype in implied else {"dtype": torch_dtype(dtype)}


def torch_dtype(dtype: Dtype) -> Expression:
    return formula(f"torch.{dtype.name}")


class TorchSpeller(Speller):
    def __init__(self, facts: Facts, graph: Graph, numbers: Sequence[Value] = ()) -> None:
        """`numbers` are the inputs that are no tensors."""
        super().__init__(facts)
        self._numbers = set(numbers)
        for node in graph.nodes:
            if self._gives_number(node):
                self._numbers.add(node.output)
        self._tensor_inputs = [value for value in graph.inputs if value not in self._numbers]

    def _gives_number(self, node: Node) -> bool:
        if node.op not in (*ON_NUMBERS, "Cast", "Where"):
            return node.op == "Size"
        if node.op == "Mul" and not is_size(node.output):
            return False  # as in a hash, it may be meant to wrap around
        return node.output.dtype in _NUMBER_TYPES and all(map(self.is_number, node.inputs))

    def is_number(self, value: Value) -> bool:
        if value.is_constant:
            return not value.rank and value.dtype in _NUMBER_TYPES
        return value in self._numbers

    def spell(self, node: Node) -> Expression | Spelled | Statement:
        if node.op == "Size" or node.output not in self._numbers:
            return SPELLINGS[node.op](self, node)
        operands = [self.operand(value) for value in node.inputs]
        if node.op == "Where":
            return formula("{} if {} else {}", operands[1], operands[0], operands[2])
        if node.op == "Cast" and BOOL in (node.inputs[0].dtype, node.output.dtype):
            return call("bool" if node.output.dtype == BOOL else "int", *operands)
        if node.op == "Cast":
            return Spelled(formula("{}", *operands), "Copy")
        return Spelled(formula(ON_NUMBERS[node.op], *operands), "Size")

    def is_scalar(self, value: Value) -> bool:
        """Whether `operand` gives a Python number for it."""
        is_literal = value.is_constant and not value.rank and value not in self.facts.trained
        return is_literal or self.is_number(value)

    def operand(self, value: Value, name: str = "constant") -> Operand:
        """A tensor or, where it is simpler, a Python number. `name` is that of a literal one."""
        if not value.is_constant:
            return self.variable(value)
        if not self.is_scalar(value):
            return self._constant(value)
        is_lowest = value.dtype == FLOAT and value.item() == np.finfo(FLOAT).min
        return formula("torch.finfo(torch.float32).min") if is_lowest else constants.number_of(value, name)

    def tensor(self, value: Value, role: str | None = None) -> Operand:
        if self.is_scalar(value):
            return call("torch.tensor", self.operand(value), **dtype_keywords(value.dtype, FLOAT, INT, BOOL))
        return self._constant(value) if value.is_constant else self.variable(value, role)

    def number(self, value: Value) -> Operand:
        return self.operand(value) if self.is_scalar(value) else formula("{}.item()", self.tensor(value))

    def size(self, size: Dim, near: Value | None = None, name: str = "size") -> Operand:
        """A free size is read from the tensor `near` if that has it, which keeps a block to itself."""
        if type(size) is int:
            return width(name, size)
        if near is not None and not near.is_constant:
            for axis, own in enumerate(near.shape):
                if same(size, own):
                    return formula("{}.shape[{}]", self.variable(near), axis)
        return self.number(size)

    def device(self, sizes: Sequence[Dim] = ()) -> dict[str, Expression]:
        """Where a new tensor goes: beside the one that it takes a size from, or else beside an input."""
        measured = [size.operands("Size")[0] for size in sizes if type(size) is Value and size.op == "Size"]
        for value in (*measured, *self._tensor_inputs):
            if not value.is_constant and value.rank:
                return {"device": formula("{}.device", self.variable(value))}
        return {}

    def _constant(self, value: Value) -> Expression:
        readers = self.facts.readers[value]
        data = constants.without_leading_ones(value, readers)
        if value in self.facts.trained or _is_kernel(value, readers):
            return self.member(value, _parameter(value, data, readers), is_shared=len(readers) > 1)
        return self.member(value, _buffer(value, data), is_shared=len(readers) > 1)


def _is_kernel(value: Value, readers: Sequence[Node | None]) -> bool:
    """Whether it is the learned weight or bias of a layer that is called as a function."""
    layers = [node for node in readers if node and node.op in WITH_KERNELS and value in node.inputs[1:]]
    return value.dtype.kind == "f" and any(not is_fixed_kernel(layer.inputs[1]) for layer in layers)


def _sizes(data: Array) -> list[object]:
    return [width("size", size) for size in data.shape] or [()]


def _parameter(value: Value, data: Array, readers: list[Node | None]) -> Member:
    fill = constants.fresh_fill(readers)
    function = "torch.randn" if fill == "normal" else f"torch.{fill}"
    start = call(function, *_sizes(data), **dtype_keywords(value.dtype, FLOAT))
    if fill == "normal":
        start = formula("0.02 * {}", start)
    kind = constants.kind_of(data, fill)
    return Member(kind, call("nn.Parameter", start), {"": data}, names.weight_path(value), "parameter")


def _buffer(value: Value, data: Array) -> Member:
    """Its numbers stand in the code if they are few or simple, and else in the weights file."""
    dtype = dtype_keywords(value.dtype, FLOAT, INT, BOOL)
    path = names.weight_path(value)
    long_axes = [size for size in data.shape if size != 1]
    zeros = call("torch.zeros", *_sizes(data), **dtype_keywords(value.dtype, FLOAT))
    if constants.is_short(data):
        start = constants.spelled_out("torch.tensor", data, **dtype)
    elif not data.any():
        start = zeros
    elif data.min() == data.max():
        start = call("torch.full", tuple(_sizes(data)), Setting("fill", data.flat[0]), **dtype)
    elif value.dtype == INT and len(long_axes) == 1 and np.array_equal(data.ravel(), np.arange(data.size)):
        start = call("torch.arange", width("size", data.size))
        if data.ndim > 1:
            start = method(start, "view", *(1 if size == 1 else -1 for size in data.shape))
        return Member("positions", start, {}, path, "buffer")
    else:
        return Member("constant", zeros, {"": data}, path, "stored buffer", is_constant=True)
    return Member("constant", start, {}, path, "buffer")
