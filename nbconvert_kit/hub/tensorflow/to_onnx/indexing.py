"""Operators that pick elements: slices, reversals, gathers and scatters."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nbconvert_kit.hub.composites import BEFORE_START, END
from nbconvert_kit.hub.tensorflow.analysis.facts import Fact, Free
from nbconvert_kit.hub.tensorflow.analysis.geometry import Cut, cuts
from nbconvert_kit.hub.tensorflow.graph import Attributes
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import (
    Entry,
    Laid,
    Result,
    Tensor,
    kernel,
    simplified,
    without_axes,
)


class Span(NamedTuple):
    """A part of an axis, as ONNX's Slice takes it."""

    start: Entry
    end: Entry
    step: Entry = 1


_WHOLE, _REVERSED = Span(0, END), Span(-1, BEFORE_START, -1)


def sliced(builder: Emitter, x: Tensor, spans: Mapping[int, Span]) -> str:
    """In the layout that it is held in. `spans` are by TensorFlow's axes."""
    spans = {axis: span for axis, span in spans.items() if span != _WHOLE}
    if not spans:
        return builder.held(x)
    starts, ends, steps = map(builder.vector, zip(*spans.values(), strict=True))
    return builder.add("Slice", builder.held(x), starts, ends, list(map(x.axis, spans)), steps)


@kernel("Slice")
def slice_(builder: Emitter, x: Tensor, begin: Tensor, size: Tensor) -> Laid:
    def span(start: Entry, count: Entry) -> Span:
        """A count of -1 takes all the rest."""
        if count == -1:
            return Span(start, END)
        end = builder.compute("Add", start, count)
        if isinstance(count, str):
            end = builder.add("Where", builder.add("Less", count, 0), END, builder.vector([end]))
        return Span(start, end)

    spans = map(span, builder.entries(begin), builder.entries(size))
    return Laid(sliced(builder, x, dict(enumerate(spans))), x.permutation)


@kernel("StridedSlice")
def strided_slice(
    builder: Emitter, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, *, attrs: Attributes
) -> Laid:
    given = list(map(Span, builder.entries(begin), builder.entries(end), strides.value.tolist()))
    all_cuts = cuts(x.rank, len(given), attrs)
    spans, picks = {}, {}
    for cut in all_cuts:
        if cut.axis is None or cut.position is None:
            continue
        if cut.shrinks:
            picks[cut.axis] = given[cut.position].start
        else:
            spans[cut.axis] = _span(builder, given[cut.position], cut, builder.shape_entries(x)[cut.axis])
    name = sliced(builder, x, spans)
    for axis in sorted(picks, key=x.axis, reverse=True):
        name = builder.add("Gather", name, builder.scalar(picks[axis]), axis=x.axis(axis))
    layout = without_axes(x.permutation, list(picks))

    result_cuts = [cut for cut in all_cuts if not cut.shrinks]
    new_axes = [place for place, cut in enumerate(result_cuts) if cut.axis is None]
    if not new_axes:
        return Laid(name, layout)
    sizes = tuple(size for place, size in enumerate(builder.result.shape) if place not in new_axes)
    return Laid(builder.add("Unsqueeze", Tensor(Fact(x.dtype, sizes), name, layout), new_axes), None)


def _span(builder: Emitter, given: Span, cut: Cut, size: Entry) -> Span:
    is_backwards = isinstance(given.step, int) and given.step < 0
    whole = _REVERSED if is_backwards else _WHOLE
    start = whole.start if cut.from_start else given.start
    end = whole.end if cut.to_end else given.end
    is_within = isinstance(start, Free) or (isinstance(start, int) and start >= -1)
    if not is_backwards or is_within:
        return Span(start, end, given.step)
    # Going backwards from before the first element takes nothing, where ONNX would start at that element.
    from_first = builder.compute("Add", start, size)
    if isinstance(from_first, int):
        return Span(start, 0 if from_first < 0 else end, given.step)
    end = builder.add("Where", builder.add("Less", from_first, 0), 0, builder.vector([end]))
    return Span(start, end, given.step)


@kernel("ReverseV2")
def reverse(builder: Emitter, x: Tensor, axes: Tensor) -> Laid:
    return Laid(sliced(builder, x, dict.fromkeys(axes.value.tolist(), _REVERSED)), x.permutation)


@kernel("ReverseSequence")
def reverse_sequence(
    builder: Emitter, x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int = 0
) -> Laid:
    leading = sorted((seq_dim, batch_dim))  # ONNX wants them as the first two axes
    layout = simplified([*leading, *(axis for axis in range(x.rank) if axis not in leading)])
    name = builder.add(
        "ReverseSequence",
        builder.laid(x, layout),
        builder.cast(lengths, np.int64),
        batch_axis=leading.index(batch_dim),
        time_axis=leading.index(seq_dim),
    )
    return Laid(name, layout)


@kernel("Roll")
def roll(builder: Emitter, x: Tensor, shifts: Tensor, axes: Tensor) -> Laid:
    name = builder.held(x)
    for shift, axis in zip(builder.entries(shifts), axes.value.ravel().tolist(), strict=True):
        period = builder.compute("Max", builder.shape_entries(x)[axis], 1)
        new_first = builder.vector([builder.compute("Mod", builder.compute("Sub", 0, shift), period)])
        head = builder.add("Slice", name, new_first, [END], [x.axis(axis)])
        tail = builder.add("Slice", name, [0], new_first, [x.axis(axis)])
        name = builder.add("Concat", head, tail, axis=x.axis(axis))
    return Laid(name, x.permutation)


@kernel("Gather GatherV2 ResourceGather")
def gather(
    builder: Emitter, x: Tensor, indices: Tensor, axis: Tensor | None = None, *, batch_dims: int = 0
) -> Result:
    if batch_dims < 0:
        batch_dims += indices.rank
    along = batch_dims if axis is None else axis.value.item()
    if batch_dims:
        return _gather_in_batches(builder, x, indices, along % x.rank, batch_dims)
    picks = indices if indices.dtype in (np.int32, np.int64) else builder.cast(indices, np.int64)
    keeps_rank = indices.fact.shape is not None and indices.rank == 1
    if x.permutation and keeps_rank:
        return Laid(builder.add("Gather", x.name, picks, axis=x.axis(along)), x.permutation)
    return builder.add("Gather", x, picks, axis=along)


def _gather_in_batches(builder: Emitter, x: Tensor, indices: Tensor, axis: int, batch_dims: int) -> Laid:
    """GatherND picks along the axis that follows the batch's, so `axis` moves there."""
    batch_axes, between = range(batch_dims), range(batch_dims, axis)
    moved = builder.laid(x, simplified([*batch_axes, axis, *between, *range(axis + 1, x.rank)]))
    picks = builder.add("Unsqueeze", builder.cast(indices, np.int64), [-1])
    name = builder.add("GatherND", moved, picks, batch_dims=batch_dims)
    picked_axes = range(axis, axis + indices.rank - batch_dims)
    later_axes = range(picked_axes.stop, builder.result.rank)
    return Laid(name, simplified([*batch_axes, *picked_axes, *between, *later_axes]))


@kernel("GatherNd ResourceGatherNd")
def gather_by_coordinates(builder: Emitter, x: Tensor, indices: Tensor) -> str:
    return builder.add("GatherND", x, builder.cast(indices, np.int64))


_SCATTER_REDUCTIONS = {
    "TensorScatterUpdate": None,
    "TensorScatterAdd": "add",
    "TensorScatterSub": "add",
    "TensorScatterMax": "max",
    "TensorScatterMin": "min",
}


@kernel(" ".join(_SCATTER_REDUCTIONS))
def scatter(builder: Emitter, x: Tensor, indices: Tensor, updates: Tensor) -> str:
    values = builder.add("Neg", updates) if builder.kind == "TensorScatterSub" else updates
    reduction = _SCATTER_REDUCTIONS[builder.kind]
    return builder.add("ScatterND", x, builder.cast(indices, np.int64), values, reduction=reduction)


@kernel("ScatterNd")
def scatter_into_zeros(builder: Emitter, indices: Tensor, updates: Tensor, shape: Tensor) -> str:
    zeros = builder.filled(shape, 0, updates.dtype)
    return builder.add("ScatterND", zeros, builder.cast(indices, np.int64), updates, reduction="add")
