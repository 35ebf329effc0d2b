"""A target's float32 graph, as calibration sees it. Axes count from the end, so the last one is -1."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypedDict

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.choices import Operand
from nbconvert_kit.quantize.weight import Weight

Sizes = tuple[int | None, ...]
Curve = Literal["relu", "relu6", "clip", "hard swish", "gelu", "sigmoid", "tanh"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """An operation that calibration knows nothing more about. The subclasses are those that it knows."""

    inputs: tuple[str, ...]
    """An omitted one is ""."""
    outputs: tuple[str, ...]
    curve: Curve | None = None
    """The function that it applies to each value of its input."""
    is_capped: bool = False
    """Whether it ends in a ReLU6."""

    @property
    def name(self) -> str:
        return self.outputs[0]


class Common(TypedDict):
    """The fields of every Operation."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    curve: Curve | None
    is_capped: bool


@dataclass(frozen=True)
class Window:
    """Where a convolution reads, along each of the spatial axes."""

    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] | None = ()
    """Before and after, or None for as much as keeps the size."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Operation):
    """A dense or convolution layer. Its weight is the constant at position 1."""

    weight_axes: tuple[int, ...]
    """The order that makes the weight (results, *window, inputs of a group)."""
    data_position: int = 0
    bias_position: int | None = None
    axis: int = -1
    """Of the channels, in its data and in its result."""
    groups: int = 1
    window: Window | None = Window()
    """None if its weight is not to be rounded by the samples, as in a transposed convolution."""
    weight_reader: Operand | None = None
    """Where the graph really reads the weight, if that is through an operation that is left out here."""

    @property
    def data(self) -> str:
        return self.inputs[self.data_position]

    @property
    def is_dense(self) -> bool:
        return len(self.weight_axes) == 2

    @property
    def weight(self) -> Operand:
        return self.weight_reader or Operand(self.name, 1)

    @property
    def bias(self) -> Operand | None:
        return None if self.bias_position is None else Operand(self.name, self.bias_position)

    def as_matrices(self, weight: Array) -> Array:
        """As (groups, results of a group, places in the window, inputs of a group)."""
        ordered = weight.transpose(self.weight_axes)
        return ordered.reshape(self.groups, len(ordered) // self.groups, -1, ordered.shape[-1])

    def as_stored(self, matrices: Array, shape: Sequence[int]) -> Array:
        """Undoes `as_matrices`, for a weight of that shape."""
        ordered = matrices.reshape([shape[axis] for axis in self.weight_axes])
        return np.ascontiguousarray(ordered.transpose(np.argsort(self.weight_axes)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Operation):
    """Picks rows of the constant at position 0."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Passage(Operation):
    """Scaling a channel of its first input scales that channel of its result: ReLU, a pool, a transpose."""

    axes: Mapping[int, int]
    """The axes whose indices it keeps apart, and where each ends up."""
    slices: Mapping[int, slice] | None = None
    """The axes of which it keeps only a part."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Concatenation(Operation):
    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Sum(Operation):
    """Of two operands, or their difference."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Multiplication(Operation):
    """Of two operands, value by value."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalization(Operation):
    """Ends with a factor and perhaps a term for each channel, the constants at positions 1 and 2."""

    axis: int
    has_learned_mean: bool = False
    """As in a batch norm. It is the constant at position 3."""


@dataclass(frozen=True)
class Network:
    """The main graph. What branches and loops read counts among the inputs of their operation."""

    operations: Sequence[Operation]
    """In the order in which they run."""
    activations: Mapping[str, Sizes | None]
    """The shape of each float32 input and result."""
    constants: Mapping[str, Weight]
    """The float32 ones. Those that are stored once are one Weight."""
    inputs: Sequence[str]
    outputs: Sequence[str]

    @cached_property
    def products(self) -> list[Product]:
        return [operation for operation in self.operations if isinstance(operation, Product)]

    @cached_property
    def readers(self) -> dict[str, list[Operation]]:
        found: dict[str, list[Operation]] = {}
        for operation in self.operations:
            for name in operation.inputs:
                found.setdefault(name, []).append(operation)
        return found

    @cached_property
    def users(self) -> dict[Weight, list[Operation]]:
        found: dict[Weight, list[Operation]] = {}
        for name, weight in self.constants.items():
            found.setdefault(weight, []).extend(self.readers.get(name, ()))
        return found

    @cached_property
    def operands(self) -> dict[Operand, Weight]:
        found = {product.weight: self.weight(product) for product in self.products}
        for operation in self.operations:
            for position, name in enumerate(operation.inputs):
                if name in self.constants:
                    found[Operand(operation.name, position)] = self.constants[name]
        return found

    def weight(self, product: Product) -> Weight:
        return self.constants[product.inputs[1]]

    def size(self, tensor: str, axis: int) -> int | None:
        """1 for an axis that the tensor lacks, as in broadcasting."""
        constant = self.constants.get(tensor)
        shape = constant.values.shape if constant else self.activations.get(tensor)
        if shape is None:
            return None
        return shape[axis] if -axis <= len(shape) else 1


def known_sizes(shape: Iterable[object]) -> Sizes:
    return tuple(size if isinstance(size, int) else None for size in shape)


def clip_curve(low: float | None, high: float | None) -> Curve:
    if low != 0 or high not in (6, math.inf):
        return "clip"
    return "relu6" if high == 6 else "relu"


def from_end(axis: int, rank: int) -> int:
    return axis % rank - rank


def same_axes(rank: int, but: Iterable[int] = ()) -> dict[int, int]:
    left_out = {from_end(axis, rank) for axis in but}
    return {axis: axis for axis in range(-rank, 0) if axis not in left_out}


def unchanged_axes(before: Sizes, after: Sizes) -> dict[int, int]:
    """Those that keep their size, where padding, cutting or resizing changes others."""
    return {axis: axis for axis in range(-len(before), 0) if before[axis] and before[axis] == after[axis]}


def transposed_axes(permutation: Sequence[int]) -> dict[int, int]:
    rank = len(permutation)
    return {from_end(old, rank): new - rank for new, old in enumerate(permutation)}


def reduced_axes(rank: int, reduced: Sequence[int], *, keeps_rank: bool) -> dict[int, int]:
    kept = same_axes(rank, but=reduced)
    return kept if keeps_rank else dict(zip(kept, range(-len(kept), 0), strict=True))


def reshaped_axes(before: Sizes, after: Sizes) -> dict[int, int]:
    """An axis survives if one of its size has as many values after it."""

    def by_extent(shape: Sizes) -> dict[tuple[int, int], int]:
        found, stride = {}, 1
        for axis in range(-1, -len(shape) - 1, -1):
            size = shape[axis]
            if size is None:
                break
            found[size, stride] = axis
            stride *= size
        return found

    new_axes = by_extent(after)
    return {axis: new_axes[extent] for extent, axis in by_extent(before).items() if extent in new_axes}
