"""Operators that move, pick or repeat elements."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nbconvert_kit.formats.torch.direct.builder import Symbol, TorchBuilder, require
from nbconvert_kit.formats.torch.direct.table import translates

END = np.iinfo(np.int64).max
"""Where a Slice ends that goes to the end of its axis."""


@translates("view reshape _unsafe_view")
def reshape(builder: TorchBuilder, x: Symbol, shape: Sequence[int]) -> str:
    """A -1 stays, so that the batch can still be freed later."""
    return x.name if x.shape == builder.result.shape else builder.move("Reshape", x, list(shape))


@translates("unsqueeze")
def unsqueeze(builder: TorchBuilder, x: Symbol, axis: int) -> str:
    return builder.move("Unsqueeze", x, [axis])


@translates("squeeze squeeze.dim squeeze.dims")
def squeeze(builder: TorchBuilder, x: Symbol, axes: int | Sequence[int] | None = None) -> str:
    if x.shape == builder.result.shape:
        return x.name
    named = range(x.rank) if axes is None else np.ravel(axes).tolist()
    return builder.add("Squeeze", x, [axis for axis in named if x.shape[axis] == 1])


@translates("permute")
def permute(builder: TorchBuilder, x: Symbol, axes: Sequence[int]) -> str:
    return builder.add("Transpose", x, perm=[axis % x.rank for axis in axes])


@translates("transpose.int t")
def transpose(builder: TorchBuilder, x: Symbol, first: int = 0, second: int = -1) -> str:
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    swaps_last_two = axes[-2:] == [x.rank - 1, x.rank - 2]
    return builder.move("Transpose", x, perm=axes) if swaps_last_two else permute(builder, x, axes)


@translates("expand")
def expand(builder: TorchBuilder, x: Symbol, sizes: Sequence[int], *, implicit: bool = False) -> str:
    if x.shape == builder.result.shape:
        return x.name
    return builder.move("Expand", x, [max(size, 1) for size in sizes])


@translates("repeat")
def repeat(builder: TorchBuilder, x: Symbol, counts: Sequence[int]) -> str:
    require(len(counts) == x.rank)
    return x.name if x.shape == builder.result.shape else builder.add("Tile", x, list(counts))


@translates("slice.Tensor")
def slice_axis(
    builder: TorchBuilder,
    x: Symbol,
    axis: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> str:
    if x.shape == builder.result.shape:
        return x.name
    return builder.add("Slice", x, [start or 0], [END if end is None else end], [axis], [step])


@translates("flip")
def flip(builder: TorchBuilder, x: Symbol, axes: Sequence[int]) -> str:
    require(axes)
    minus_ones = [-1] * len(axes)
    return builder.add("Slice", x, minus_ones, [-END] * len(axes), list(axes), minus_ones)


@translates("roll")
def roll(builder: TorchBuilder, x: Symbol, shifts: Sequence[int], axes: Sequence[int]) -> str:
    rolled = x.name
    for shift, axis in zip(shifts, axes, strict=True):
        if cut := -shift % x.shape[axis]:
            tail = builder.add("Slice", rolled, [cut], [END], [axis])
            head = builder.add("Slice", rolled, [0], [cut], [axis])
            rolled = builder.add("Concat", tail, head, axis=axis)
    return rolled


@translates("select.int")
def select(builder: TorchBuilder, x: Symbol, axis: int, position: int | Symbol) -> str:
    return builder.add("Gather", x, position, axis=axis)


@translates("index_select")
def index_select(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol) -> str:
    require(positions.rank == 1)
    return select(builder, x, axis, positions)


@translates("embedding")
def embedding(builder: TorchBuilder, table: Symbol, ids: Symbol, *for_training: object) -> str:
    return select(builder, table, 0, ids)


@translates("index.Tensor")
def index(builder: TorchBuilder, x: Symbol, indices: Sequence[Symbol | None]) -> str:
    """With integers, on one axis or on the first few."""
    given = [positions for positions in indices if positions is not None]
    require(all(positions.dtype.kind == "i" for positions in given))
    if len(given) == 1:
        return select(builder, x, indices.index(given[0]), given[0])
    require(len(given) == len(indices))
    shape = np.broadcast_shapes(*(positions.shape for positions in given))
    columns = []
    for positions in given:
        expanded = builder.add("Expand", builder.typed(positions, np.dtype("int64")), list(shape))
        columns.append(builder.add("Unsqueeze", expanded, [-1]))
    return builder.add("GatherND", x, builder.add("Concat", *columns, axis=-1))


@translates("gather")
def gather(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol) -> str:
    require(x.rank == positions.rank > 0)
    return builder.add("GatherElements", x, positions, axis=axis)


@translates("scatter.src")
def scatter(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol, updates: Symbol) -> str:
    require(x.rank and positions.shape == updates.shape)
    return builder.add("ScatterElements", x, positions, updates, axis=axis)


@translates("cat")
def concatenate(builder: TorchBuilder, parts: Sequence[Symbol], axis: int = 0) -> str:
    return builder.add("Concat", *map(builder.typed, parts), axis=axis)


@translates("stack")
def stack(builder: TorchBuilder, parts: Sequence[Symbol], axis: int = 0) -> str:
    rows = [builder.add("Unsqueeze", builder.typed(part), [axis]) for part in parts]
    return builder.add("Concat", *rows, axis=axis)


@translates("split_with_sizes split.Tensor")
def split(builder: TorchBuilder, x: Symbol, sizes: int | Sequence[int], axis: int = 0) -> list[str]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[axis] - start) for start in range(0, x.shape[axis], sizes)]
    return builder.add_many("Split", x, list(sizes), outputs=len(sizes), axis=axis)


@translates("unbind.int")
def unbind(builder: TorchBuilder, x: Symbol, axis: int = 0) -> list[str]:
    return [select(builder, x, axis, position) for position in range(x.shape[axis])]


def _pad(mode: str, builder: TorchBuilder, x: Symbol, amounts: Sequence[int], value: float = 0) -> str:
    """PyTorch lists the amounts in pairs, from the last axis to the first."""
    require(min(amounts) >= 0)
    pairs = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    return builder.add("Pad", x, [*pairs[-2::-2], *pairs[::-2]], builder.typed(value), mode=mode)


translates("constant_pad_nd")(partial(_pad, "constant"))
translates("reflection_pad1d reflection_pad2d")(partial(_pad, "reflect"))
translates("replication_pad1d replication_pad2d")(partial(_pad, "edge"))
