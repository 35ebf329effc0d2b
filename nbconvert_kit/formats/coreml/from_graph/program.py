"""Builds an ML Program, operation by operation."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.coreml import storage
from nbconvert_kit.formats.coreml.from_graph.names import Identifiers
from nbconvert_kit.formats.coreml.proto import Message, Model, block_of, mil
from nbconvert_kit.formats.coreml.values import DTYPE_NAMES, set_type, set_value
from nbconvert_kit.lowering.graph import Node

FLOAT, HALF, INT, BOOL = (np.dtype(name) for name in ("float32", "float16", "int32", "bool"))
SPELLINGS = {dtype: name for name, dtype in DTYPE_NAMES.items()}
LEAST_HALF = np.finfo(HALF).smallest_subnormal
MAX_RANK = 5
STORED_ELEMENTS = 10
"""Constants from this size on go into the weight file."""
LATER_PARAMETERS: dict[str, list[tuple[int, str, ArrayLike]]] = {
    "gather": [(7, "batch_dims", 0), (8, "validate_indices", False)],
    "gather_along_axis": [(8, "validate_indices", False)],
    "scatter": [(8, "validate_indices", False)],
    "topk": [(7, "sort", True), (7, "return_indices", True), (8, "output_indices_dtype", "int32")],
    "reduce_argmax": [(8, "output_dtype", "int32")],
    "reduce_argmin": [(8, "output_dtype", "int32")],
    "gru": [(9, "reset_after", False)],
}
"""From which version on each parameter exists, and its value. Core ML itself fills in no defaults."""

Shape = Sequence[int | None]
TensorType = tuple[Shape, np.dtype]


@dataclass(eq=False)
class Var:
    """A tensor of the program. A constant has `data`, and is written when it is first used."""

    name: str
    dtype: np.dtype
    shape: Shape
    data: Array | None = None
    is_read: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)


Argument = Var | list[Var] | ArrayLike | None
"""A Var, a list of them, a plain value for a constant, or None to leave the parameter out."""


def narrowed(dtype: np.dtype) -> np.dtype:
    """The type in which Core ML computes with such numbers."""
    if dtype == BOOL:
        return BOOL
    return INT if dtype.kind in "iu" else FLOAT


def converted(data: Array, dtype: np.dtype) -> Array:
    """A constant in another type. A huge integer only ever stands for "no limit", so it saturates."""
    if dtype == INT and data.dtype != INT:
        limits = np.iinfo(INT)
        return np.clip(data.astype(np.float64), limits.min, limits.max).astype(INT)
    if dtype == HALF and data.size == 1 and 0 < abs(data.item()) < LEAST_HALF:
        return np.copysign(LEAST_HALF, data).astype(HALF)  # an epsilon must not vanish
    with np.errstate(over="ignore"):
        return data.astype(dtype, copy=False)


class Program:
    """Floats are brought to `float`, the precision of the current layer, wherever they are used."""

    def __init__(self, version: int) -> None:
        self.version = version
        self.model = Model(specificationVersion=version)
        self.model.mlProgram.version = 1
        self.function = self.model.mlProgram.functions["main"]
        self.function.opset = f"CoreML{version - 1}"
        self.main = self.block = block_of(self.function)
        self.weights = storage.WeightFile()
        self.names = Identifiers()
        """Of tensors."""
        self.layer = ""
        """The source's layer that is being written, after which tensors are named."""
        self.node: Node | None = None
        """The node of the lowered graph that is being written."""
        self.float = FLOAT
        self.shape: Shape = ()
        """That of the current layer's result."""
        self._titles = Identifiers()
        self._constants: dict[Hashable, Var] = {}
        self._derived: ChainMap[tuple[Var, Hashable], Var] = ChainMap()
        self._inputs: list[Var] = []
        self._last: Var | None = None

    def input(self, name: str, dtype: np.dtype, shape: Shape) -> Var:
        set_type(self.function.inputs.add(name=name).type, dtype, shape)
        self._inputs.append(Var(name, dtype, shape))
        return self._inputs[-1]

    def read_unused_inputs(self) -> None:
        """Apple's converter leaves no input unread."""
        for x in self._inputs:
            if not x.is_read:
                self.emit(self.main, "identity", f"{x.name}_unused", [(x.shape, x.dtype)], {"x": [x]})

    def add(
        self, kind: str, shape: Shape | None = None, dtype: np.dtype | None = None, /, **inputs: Argument
    ) -> Var:
        """An operation with one result, which has the layer's shape and the first input's type by default."""
        if dtype is None:
            dtype = next(value.dtype for value in inputs.values() if isinstance(value, Var))
        return self.add_many(kind, [(self.shape if shape is None else shape, dtype)], (), **inputs)[0]

    def add_many(
        self, kind: str, types: Sequence[TensorType], blocks: Sequence[Message] = (), /, **inputs: Argument
    ) -> list[Var]:
        """An operation with results of these types, and with these inner blocks."""
        for first_version, key, value in LATER_PARAMETERS.get(kind, ()):
            if self.version >= first_version:
                inputs[key] = value
        operands = {key: self._operands(value) for key, value in inputs.items() if value is not None}
        results = [(shape, self.float if dtype.kind == "f" else dtype) for shape, dtype in types]
        return self.emit(self.block, kind, f"{self.layer}_{kind}", results, operands, blocks)

    def emit(
        self,
        block: Message,
        kind: str,
        name: str,
        types: Sequence[TensorType],
        operands: dict[str, list[Var]],
        blocks: Sequence[Message] = (),
    ) -> list[Var]:
        """Write an operation just as it is given."""
        operation = block.operations.add(type=kind, blocks=blocks)
        for key, given in operands.items():
            for var in given:
                operation.inputs[key].arguments.add(name=var.name)
                var.is_read = True
        results = [Var(self.names.claim(name), dtype, shape) for shape, dtype in types]
        for var in results:
            set_type(operation.outputs.add(name=var.name).type, var.dtype, var.shape)
        is_constant = kind.startswith("const")
        title = self._titles.claim(name if is_constant or not self.layer else self.layer)
        set_value(operation.attributes["name"], np.array(title))
        self._last = results[0] if len(results) == 1 and not is_constant else None
        return results

    def _operands(self, value: Argument) -> list[Var]:
        if isinstance(value, list) and value and isinstance(value[0], Var):
            return [self.operand(var) for var in value]
        if isinstance(value, Var):
            return [self.operand(value)]
        data = np.asarray(value)
        if data.dtype.kind != "U":
            data = converted(data, self.type_for(data.dtype))
        return [self.literal(data)]

    def type_for(self, dtype: np.dtype) -> np.dtype:
        """The type in which the current layer computes with such numbers."""
        return self.float if narrowed(dtype) == FLOAT else narrowed(dtype)

    def vector(self, sizes: Sequence[int | Var]) -> Var | list[int]:
        """A vector of sizes, some of which may be tensors."""
        fixed = [size for size in sizes if not isinstance(size, Var)]
        if len(fixed) == len(sizes):
            return fixed
        return self.joined_scalars([size if isinstance(size, Var) else self.number(size) for size in sizes])

    def joined_scalars(self, scalars: list[Var]) -> Var:
        return self.add("concat", [len(scalars)], scalars[0].dtype, values=scalars, axis=0, interleave=False)

    def number(self, value: ArrayLike, dtype: np.dtype = INT) -> Var:
        """A constant that is not written until it is used."""
        return Var("", dtype, np.shape(value), np.asarray(value))

    def operand(self, x: Var) -> Var:
        """`x` as a written tensor, in the current layer's precision."""
        return self.cast(x, self.float if x.dtype.kind == "f" else x.dtype)

    def cast(self, x: Var, dtype: np.dtype) -> Var:
        """`x` as a written tensor of exactly this type."""
        if x.data is not None:
            if (x, dtype) not in self._constants:
                data = converted(x.data, dtype)
                written = self.constant("const", x.name, data, val=data) if x.name else self.literal(data)
                self._constants[x, dtype] = written
            return self._constants[x, dtype]
        if x.dtype == dtype:
            return x
        operands = {"x": [x], "dtype": [self.literal(np.array(SPELLINGS[dtype]))]}
        name = f"{x.name}_to_{SPELLINGS[dtype]}"
        return self.once(
            x, dtype, lambda: self.emit(self.block, "cast", name, [(x.shape, dtype)], operands)[0]
        )

    def once(self, x: Var, kind: Hashable, make: Callable[[], Var]) -> Var:
        """What `make` derives from `x`, made only the first time that this block asks for it."""
        if (x, kind) not in self._derived:
            self._derived[x, kind] = make()
        return self._derived[x, kind]

    def shape_of(self, x: Var) -> Var:
        if None not in x.shape:
            return self.number(np.array(x.shape))
        name, types = f"{x.name}_shape", [([x.rank], INT)]
        return self.once(x, "shape", lambda: self.emit(self.block, "shape", name, types, {"x": [x]})[0])

    def literal(self, data: Array) -> Var:
        """A constant without a name. Small ones, such as strides and axes, are written once."""
        if data.size >= STORED_ELEMENTS:
            return self.constant("const", "const", data, val=data)
        key = (data.dtype, data.shape, data.tobytes())
        if key not in self._constants:
            self._constants[key] = self.constant("const", "const", data, val=data)
        return self._constants[key]

    def constant(self, kind: str, name: str, like: Array | Var, **attributes: Array) -> Var:
        """Constants stand in the main block, where every inner block can read them."""
        (var,) = self.emit(self.main, kind, name, [(like.shape, like.dtype)], {})
        operation = self.main.operations[-1]
        for key, data in attributes.items():
            self._store(operation.attributes[key], data)
        return var

    def blockwise_constant(self, like: Var, inputs: dict[str, Array], *, in_four_bits: bool) -> Var:
        """Unlike the older constant operators, it has inputs, though they hold their values themselves."""
        var = self.constant("constexpr_blockwise_shift_scale", like.name, like)
        for key, data in inputs.items():
            value = self.main.operations[-1].inputs[key].arguments.add().value
            self._store(value, data, in_four_bits=in_four_bits and data.dtype == np.int8)
        return var

    def _store(self, value: Message, data: Array, *, in_four_bits: bool = False) -> None:
        if not in_four_bits and (data.size < STORED_ELEMENTS or data.dtype.name not in storage.TYPE_CODES):
            set_value(value, data)
            return
        set_type(value.type, data.dtype, data.shape)
        value.blobFileValue.fileName = storage.FILE_NAME
        if in_four_bits:
            value.type.tensorType.dataType = mil.INT4
            value.blobFileValue.offset = self.weights.append_int4(data)
        else:
            value.blobFileValue.offset = self.weights.append(data)

    def rename(self, x: Var, name: str) -> None:
        """Give a claimed name to `x`, which the last operation made."""
        assert self.is_newest(x)
        x.name = self.block.operations[-1].outputs[0].name = name
        self._last = None

    def is_newest(self, x: Var) -> bool:
        return x is self._last

    def as_new_result(self, x: Var, dtype: np.dtype) -> Var:
        """`x` as the result of a new last operation, as a block's outputs must be made in the block."""
        cast = self.cast(x, dtype)
        if cast is not x and self.is_newest(cast):
            del self._derived[x, dtype]  # it may be renamed, so nothing else may take it
            return cast
        return self.emit(self.block, "identity", f"{self.layer}_result", [(x.shape, dtype)], {"x": [cast]})[0]

    @contextmanager
    def inner_block(self, types: Sequence[TensorType] = ()) -> Iterator[tuple[Message, list[Var]]]:
        """A branch or a part of a loop, with inputs of these types."""
        inputs = [Var(self.names.claim(f"{self.layer}_state"), dtype, shape) for shape, dtype in types]
        outer = self.block, self._derived, self.layer, self.float, self.shape
        self.block = mil.Block()
        self._derived = self._derived.new_child()
        self._last = None
        for var in inputs:
            set_type(self.block.inputs.add(name=var.name).type, var.dtype, var.shape)
        yield self.block, inputs
        self.block, self._derived, self.layer, self.float, self.shape = outer
        self._last = None
