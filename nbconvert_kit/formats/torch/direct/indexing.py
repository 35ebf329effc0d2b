"""Operators that read or write the elements at given positions."""

from collections.abc import Sequence

import numpy as np

from nbconvert_kit.formats.torch.direct.builder import INT64, Symbol, TorchBuilder, require
from nbconvert_kit.formats.torch.direct.elementwise import Amount, masked_fill
from nbconvert_kit.formats.torch.direct.movement import select
from nbconvert_kit.formats.torch.direct.table import translates

Indices = Sequence[Symbol | None]
"""For each of the first axes: its positions, a mask, or None for all of it."""


@translates("index_select")
def index_select(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol) -> str:
    require(positions.rank == 1)
    return select(builder, x, axis, positions)


@translates("embedding")
def embedding(builder: TorchBuilder, table: Symbol, ids: Symbol, *for_training: object) -> str:
    return select(builder, table, 0, ids)


def _by_axis(indices: Indices) -> dict[int, Symbol]:
    return {axis: positions for axis, positions in enumerate(indices) if positions is not None}


@translates("index.Tensor _unsafe_index.Tensor")
def index(builder: TorchBuilder, x: Symbol, indices: Indices) -> str:
    """With integers. Their axes stand in the place of adjacent indexed axes, and else in front."""
    given = _by_axis(indices)
    require(all(positions.dtype.kind == "i" for positions in given.values()))
    first, last = min(given), max(given)
    if first == last:
        return select(builder, x, first, given[first])
    shape = np.broadcast_shapes(*(positions.shape for positions in given.values()))
    columns = []
    for positions in given.values():
        expanded = builder.add("Expand", builder.typed(positions, INT64), list(shape))
        columns.append(builder.add("Unsqueeze", expanded, [-1]))
    others = [axis for axis in range(x.rank) if axis not in given]
    indexed_first = builder.transposed(x, [*given, *others])
    picked = builder.add("GatherND", indexed_first, builder.add("Concat", *columns, axis=-1))
    if last - first >= len(given):
        return picked
    count = len(shape)
    leading, trailing = range(count, count + first), range(count + first, builder.result.rank)
    return builder.transposed(picked, [*leading, *range(count), *trailing])


@translates("index_put")
def index_put(builder: TorchBuilder, x: Symbol, indices: Indices, values: Symbol, adds: bool = False) -> str:
    """One number wherever a mask is true, or values at a list of positions along one axis."""
    given = _by_axis(indices)
    require(len(given) == 1 and not adds)
    [(axis, positions)] = given.items()
    trailing_ones = [1] * (x.rank - axis - positions.rank)
    aligned = Symbol(
        builder.reshape(positions, [*positions.shape, *trailing_ones]) if trailing_ones else positions.name,
        positions.dtype,
        (*positions.shape, *trailing_ones),
    )
    if positions.dtype.kind == "b":
        require(values.rank == 0)
        return masked_fill(builder, x, aligned, values)
    require(positions.dtype.kind == "i" and positions.rank == 1 and values.rank <= x.rank)
    shape = list(x.shape)
    shape[axis] = positions.shape[0]
    places, updates = builder.add("Expand", aligned, shape), builder.add("Expand", values, shape)
    return builder.add("ScatterElements", x, places, updates, axis=axis)


@translates("gather")
def gather(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol) -> str:
    require(x.rank == positions.rank > 0)
    return builder.add("GatherElements", x, positions, axis=axis)


@translates("scatter.src")
def scatter(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol, updates: Symbol) -> str:
    require(x.rank and positions.shape == updates.shape)
    return builder.add("ScatterElements", x, positions, updates, axis=axis)


@translates("scatter.value")
def scatter_number(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol, number: Amount) -> str:
    require(x.rank and positions.rank)
    updates = builder.add("Expand", builder.typed(number), builder.add("Shape", positions))
    return builder.add("ScatterElements", x, positions, updates, axis=axis)


@translates("scatter_add")
def scatter_add(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol, updates: Symbol) -> str:
    require(x.rank and positions.shape == updates.shape and x.dtype.kind != "b")
    return builder.add("ScatterElements", x, positions, updates, axis=axis, reduction="add")


@translates("one_hot")
def one_hot(builder: TorchBuilder, ids: Symbol, count: int) -> str:
    require(count > 0)  # or it is one more than the largest id
    is_class = builder.add("Equal", builder.add("Unsqueeze", ids, [-1]), np.arange(count, dtype=INT64))
    return builder.add("Cast", is_class, to=INT64)
