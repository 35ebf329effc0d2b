"""The graph that lowering works on: typed values that point at the nodes that make them.

Nothing is edited in place. A rule builds new values with `lowering.ops`, and whatever the outputs
no longer reach is gone. A free size is itself a value, an int64 scalar, so shape arithmetic is
ordinary arithmetic and costs nothing unless an operator uses it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.refusals import UnsupportedError as UnsupportedError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.table import Table
from nbconvert_kit.core.translation import Origin

Dim: TypeAlias = Any
"""An int, or a Value for a free size. The two share their arithmetic."""
Shape: TypeAlias = tuple[Dim, ...]
Dtype: TypeAlias = np.dtype[Any]
Operand: TypeAlias = Any
"""A Value, or a Python number that takes the type of the Value beside it."""
NodeInput: TypeAlias = Any
"""A Value, or None for an optional input that is left out. The operator's builder says which."""
Attribute: TypeAlias = Any
"""A number, a string, a dtype, a Graph, or a tuple of sizes. The operator's builder says which."""
Number: TypeAlias = Any
"""A Python bool, int or float, as fits the dtype of the tensor that it comes from."""

FLOAT, DOUBLE, INT, BOOL = (np.dtype(name) for name in ("float32", "float64", "int64", "bool"))
INT32_MAX = 2**31 - 1
_ONLY_INT = frozenset({int})

BUILDERS = Table()
"""The builder of each core operator: inputs are positional, and attributes are keywords."""
core = BUILDERS.entry
current_layer: ContextVar[str] = ContextVar("layer", default="")
"""The name that new nodes get."""
serials = itertools.count()
"""Numbers values and nodes as they are made, which is an order that they can run in."""


class FreeSizeError(UnsupportedError):
    """A rule needs a number that is known only at run time."""

    code = "free-size"

    def __init__(self, reason: str = "needs a size or a setting that is only known at run time") -> None:
        super().__init__(reason)


class ShapeError(UnsupportedError):
    """The operands don't fit each other, so the source can't run at these sizes either."""

    code = "shape-mismatch"


def are_fixed(*sizes: Dim | None) -> bool:
    return _ONLY_INT.issuperset(map(type, sizes))


def _operator(op: str, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    if swapped:
        return lambda self, other: BUILDERS[op](other, self)
    return lambda self, other: BUILDERS[op](self, other)


class Value:
    """A tensor of known rank: a constant (`data`), a result (`node`), or else an input of its graph."""

    __slots__ = (
        "data", "dtype", "is_static", "node", "origin", "quantization", "rank", "serial", "shape", "weight",
    )  # fmt: skip
    __array_ufunc__ = None  # makes `array * value` come to us

    def __init__(self, dtype: Dtype, shape: Iterable[Dim | None], node: Node | None = None) -> None:
        """A size given as None is free, and is read from this tensor when it is needed."""
        self.dtype, self.node, self.serial = dtype, node, next(serials)
        self.data: Array | None = None
        self.origin: Origin | None = None
        """The ONNX tensor that this holds."""
        self.weight: str | None = None
        """For a constant, the stored ONNX weight that it comes from."""
        self.quantization: Quantization | None = None
        """For a constant, the steps of the quantized weight that it comes from. See `quantized_weights`."""
        self.shape: Shape = tuple(shape)
        self.rank = len(self.shape)
        self.is_static = are_fixed(*self.shape)
        if not self.is_static:
            self.shape = tuple(
                make("Size", [self], INT, (), axis=axis) if size is None else size
                for axis, size in enumerate(self.shape)
            )

    @property
    def op(self) -> str | None:
        return self.node.op if self.node else None

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    def operands(self, op: str) -> tuple[NodeInput, ...]:
        """The inputs of the node that makes it, if that is an `op`; otherwise none."""
        return self.node.inputs if self.node and self.node.op == op else ()

    @property
    def known_shape(self) -> tuple[int | None, ...]:
        if self.is_static:
            return self.shape
        return tuple(size if type(size) is int else None for size in self.shape)

    __add__, __radd__ = _operator("Add"), _operator("Add", swapped=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("FloorDiv"), _operator("FloorDiv", swapped=True)
    __mod__, __pow__, __matmul__ = _operator("Mod"), _operator("Pow"), _operator("MatMul")
    __lt__, __gt__ = _operator("Less"), _operator("Less", swapped=True)
    __le__, __ge__ = _operator("LessOrEqual"), _operator("LessOrEqual", swapped=True)
    __and__, __or__ = _operator("And"), _operator("Or")

    def __neg__(self) -> Value:
        return BUILDERS["Neg"](self)

    def __invert__(self) -> Value:
        return BUILDERS["Not"](self)

    def item(self) -> Number:
        if self.data is None:
            raise FreeSizeError
        return self.data.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __index__(self) -> int:
        return int(self.item())

    def __repr__(self) -> str:
        kind = "input" if self.data is None else "constant"
        return f"<{self.op or kind} %{self.serial} {self.dtype}{list(self.known_shape)}>"


class Node:
    """One core operator. An omitted optional input is None, and attributes may hold free sizes."""

    __slots__ = ("_reads", "attributes", "bodies", "inputs", "name", "op", "outputs", "serial")

    def __init__(self, op: str, inputs: Sequence[NodeInput], attributes: dict[str, Attribute]) -> None:
        self.serial = next(serials)
        self.outputs: tuple[Value, ...] = ()
        self.name = current_layer.get()
        """The source layer that it stands for; several nodes may share one."""
        self.become(op, inputs, attributes)

    def become(self, op: str, inputs: Sequence[NodeInput], attributes: dict[str, Attribute]) -> None:
        """Only for a writer's last step, to put in an operator of its own that has no builder."""
        self.op, self.attributes = op, attributes
        self.inputs: tuple[NodeInput, ...] = tuple(inputs)
        self.bodies: dict[str, Graph] = {}
        """Its branches or its loop body, by attribute."""
        self._reads = tuple([value for value in inputs if value is not None])
        for key, attribute in attributes.items():
            if type(attribute) is Graph:
                self.bodies[key] = attribute
            elif type(attribute) is tuple and Value in map(type, attribute):
                self._reads += tuple(item for item in attribute if type(item) is Value)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def __getitem__(self, attribute: str) -> Attribute:
        return self.attributes[attribute]

    def reads(self) -> tuple[Value, ...]:
        """Its inputs, and the free sizes in its attributes."""
        return self._reads

    def __repr__(self) -> str:
        return f"{list(self.outputs)} = {self.op}({list(self.inputs)}, {self.attributes})"


class Graph:
    """`nodes` is what the outputs need, in running order. A branch or body reads only its own inputs.

    An output may be a constant, an input, or the same value as another output.
    """

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.nodes = reachable(self.outputs)

    def walk(self) -> Iterator[Node]:
        """Every node, those in branches and bodies too."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.walk()

    def readers(self) -> dict[Value, list[Node | None]]:
        """Who reads each value; None stands for the graph's outputs."""
        found: dict[Value, list[Node | None]] = {value: [None] for value in self.outputs}
        for node in self.nodes:
            for value in node.reads():
                found.setdefault(value, []).append(node)
        return found

    def __reduce__(self) -> tuple[Callable[..., Graph], tuple[object, ...]]:
        """Pickles as flat lists, because pickle would recurse once for each layer."""
        values = {*self.inputs, *self.outputs}
        for node in self.nodes:
            values.update(node.reads(), node.outputs)
        value_records = {
            value.serial: _ValueRecord(value.dtype, value.known_shape, value.data, value.origin, value.weight)
            for value in values
        }
        node_records = [
            _NodeRecord(
                node.op,
                node.name,
                _serials_of(node.inputs),
                _serials_of(node.outputs),
                substituted(node.attributes, lambda size: _FreeSize(size.serial)),
            )
            for node in self.nodes
        ]
        return _unpickled, (value_records, node_records, _serials_of(self.inputs), _serials_of(self.outputs))


def reachable(outputs: Iterable[Value], since: int = 0) -> list[Node]:
    """The nodes that `outputs` need and that were made after serial number `since`, oldest first."""
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop().node
        if node is not None and node.serial >= since and node not in found:
            found.add(node)
            pending += node.reads()
    return sorted(found, key=attrgetter("serial"))


def substituted(
    attributes: dict[str, Attribute], replace: Callable[[Dim], object], kind: type = Value
) -> dict[str, Attribute]:
    """The attributes, with each free size in them passed through `replace`. `kind` is a free size's type."""
    changed = dict(attributes)
    for key, items in attributes.items():
        if type(items) is tuple and kind in map(type, items):
            changed[key] = tuple(replace(item) if type(item) is kind else item for item in items)
    return changed


def make(
    op: str,
    inputs: Sequence[NodeInput],
    dtype: Dtype,
    shape: Iterable[Dim | None],
    /,
    **attributes: Attribute,
) -> Value:
    node = Node(op, inputs, attributes)
    node.outputs = (Value(dtype, shape, node),)
    return node.outputs[0]


def make_many(
    op: str,
    inputs: Sequence[NodeInput],
    types: Iterable[tuple[Dtype, Iterable[Dim | None]]],
    /,
    **attributes: Attribute,
) -> list[Value]:
    node = Node(op, inputs, attributes)
    node.outputs = tuple(Value(dtype, shape, node) for dtype, shape in types)
    return list(node.outputs)


def constant(data: ArrayLike, dtype: DTypeLike | None = None, sources: Iterable[Value] = ()) -> Value:
    """Floats are float32 unless `dtype` says otherwise. `sources` are the constants it was folded from."""
    array = np.asarray(data, dtype)
    if dtype is None and array.dtype.kind == "f":
        array = array.astype(FLOAT, copy=False)
    value = Value(array.dtype, array.shape)
    value.data = array
    weights = [source for source in sources if source.weight or source.quantization]
    if weights:
        largest = max(weights, key=lambda source: math.prod(source.shape))
        value.weight, value.quantization = largest.weight, largest.quantization
    return value


class _ValueRecord(NamedTuple):
    dtype: Dtype
    shape: tuple[int | None, ...]
    data: Array | None
    origin: Origin | None
    weight: str | None


class _NodeRecord(NamedTuple):
    op: str
    name: str
    inputs: list[int | None]
    outputs: list[int | None]
    attributes: dict[str, Attribute]


class _FreeSize(NamedTuple):
    serial: int


def _serials_of(values: Iterable[NodeInput]) -> list[int | None]:
    return [None if value is None else value.serial for value in values]


def _unpickled(
    value_records: dict[int, _ValueRecord],
    node_records: list[_NodeRecord],
    inputs: list[int],
    outputs: list[int],
) -> Graph:
    values: dict[int | None, NodeInput] = {None: None}
    for serial, stored in value_records.items():
        value = values[serial] = Value(stored.dtype, stored.shape)
        value.data, value.origin, value.weight = stored.data, stored.origin, stored.weight
    for record in node_records:
        attributes = substituted(record.attributes, lambda size: values[size.serial], _FreeSize)
        node = Node(record.op, [values[serial] for serial in record.inputs], attributes)
        node.name = record.name
        node.outputs = tuple(values[serial] for serial in record.outputs)
        for value in node.outputs:
            value.node = node
    return Graph([values[serial] for serial in inputs], [values[serial] for serial in outputs])
