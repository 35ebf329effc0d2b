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
    return builder.transposed(x, [axis % x.rank for axis in axes])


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
    if x.shape == builder.result.shape:
        return x.name
    new_axes = list(range(len(counts) - x.rank))
    return builder.add("Tile", builder.add("Unsqueeze", x, new_axes) if new_axes else x, list(counts))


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


@translates("cat")
def concatenate(builder: TorchBuilder, parts: Sequence[Symbol], axis: int = 0) -> str:
    return builder.add("Concat", *map(builder.typed, parts), axis=axis)


@translates("stack")
def stack(builder: TorchBuilder, parts: Sequence[Symbol], axis: int = 0) -> str:
    rows = [builder.add("Unsqueeze", builder.typed(part), [axis]) for part in parts]
    return builder.add("Concat", *rows, axis=axis)


@translates("split_with_sizes split.Tensor unsafe_split.Tensor")
def split(builder: TorchBuilder, x: Symbol, sizes: int | Sequence[int], axis: int = 0) -> list[str]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[axis] - start) for start in range(0, x.shape[axis], sizes)]
    return builder.add_many("Split", x, list(sizes), outputs=len(sizes), axis=axis)


@translates("unbind.int")
def unbind(builder: TorchBuilder, x: Symbol, axis: int = 0) -> list[str]:
    return [select(builder, x, axis, position) for position in range(x.shape[axis])]


def _pad(mode: str, builder: TorchBuilder, x: Symbol, amounts: Sequence[int], value: float = 0) -> str:
    """PyTorch lists the amounts in pairs, from the last axis to the first."""
    pairs = np.array([*amounts, *[0] * (2 * x.rank - len(amounts))])
    before, after = pairs[-2::-2], pairs[::-2]
    cropped = x.name
    if min(amounts) < 0:
        require(mode == "constant")
        starts, ends = np.maximum(-before, 0), np.where(after < 0, after, END)
        require(all(starts + np.maximum(-after, 0) < x.shape))
        cropped = builder.add("Slice", x, starts.tolist(), ends.tolist(), list(range(x.rank)))
    pads = np.maximum([*before, *after], 0).tolist()
    return builder.add("Pad", cropped, pads, builder.typed(value), mode=mode) if any(pads) else cropped


translates("constant_pad_nd")(partial(_pad, "constant"))
translates("reflection_pad1d reflection_pad2d")(partial(_pad, "reflect"))
translates("replication_pad1d replication_pad2d")(partial(_pad, "edge"))
