"""Operators that work along axes: sums, extremes, softmax and searches."""

from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.hub.builder import Operand
from nbconvert_kit.hub.tensorflow.analysis.facts import Free
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import Entry, Laid, Result, Tensor, kernel, without_axes

_REDUCTIONS = {
    "Sum": "ReduceSum",
    "Mean": "ReduceMean",
    "Max": "ReduceMax",
    "Min": "ReduceMin",
    "Prod": "ReduceProd",
    "EuclideanNorm": "ReduceL2",
    "All": "ReduceMin",
    "Any": "ReduceMax",
}


@kernel(" ".join(_REDUCTIONS))
def reduce(builder: Emitter, x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Result:
    if builder.kind == "EuclideanNorm" and x.dtype.kind in "iu" and x.dtype not in (np.int32, np.int64):
        raise UnsupportedError(f"works on {x.dtype} numbers, whose squares wrap around")
    if not axes.fact.is_constant:
        flat_axes = builder.add("Reshape", builder.cast(axes, np.int64), [-1])
        return _reduced(builder, builder.operand(x), flat_axes, keepdims=keep_dims, noop_with_empty_axes=1)
    chosen = axes.value.ravel().tolist()
    if not chosen:
        return x
    held_axes = sorted(map(x.axis, chosen))
    layout = x.permutation if keep_dims else without_axes(x.permutation, chosen)
    if builder.kind == "Mean" and x.dtype.kind == "f" and x.fact.shape is not None:
        if x.permutation and held_axes == list(range(2, x.rank)):
            pooled = builder.add("GlobalAveragePool", builder.held(x))
            return Laid(pooled if keep_dims else builder.add("Flatten", pooled), layout)
        if _may_average_nothing(x, chosen):
            return Laid(_sum_over_count(builder, x, chosen, keep_dims), layout)
    return Laid(_reduced(builder, builder.held(x), held_axes, keepdims=keep_dims), layout)


def _reduced(builder: Emitter, name: str, axes: Operand, **attributes: int) -> str:
    op = _REDUCTIONS[builder.kind]
    if builder.kind not in ("All", "Any"):
        return builder.add_many(op, name, axes, outputs=1, name=None, **attributes)[0]
    [extreme] = builder.add_many(op, builder.cast(name, np.int32), axes, outputs=1, name=None, **attributes)
    return builder.add("Greater", extreme, np.int32(0))  # the maximum of nothing is negative


def _may_average_nothing(x: Tensor, axes: Sequence[int]) -> bool:
    """The height and width of an image count as never 0, so that its mean stays one operator."""
    sizes = [x.shape[axis] for axis in axes]
    return 0 in sizes or (x.rank < 4 and any(isinstance(size, Free) for size in sizes))


def _sum_over_count(builder: Emitter, x: Tensor, axes: Sequence[int], keep_dims: bool) -> str:
    """The mean of nothing is NaN, where ReduceMean leaves it undefined."""
    sizes = builder.shape_entries(x)
    count: Entry = sizes[axes[0]]
    for axis in axes[1:]:
        count = builder.compute("Mul", count, sizes[axis])
    summed = np.float32 if x.dtype == np.float16 else x.dtype  # whose range a sum soon leaves
    terms = builder.held(x) if x.dtype == summed else builder.cast(builder.held(x), summed)
    total = builder.add("ReduceSum", terms, sorted(map(x.axis, axes)), keepdims=keep_dims)
    mean = builder.add("Div", total, builder.cast(builder.scalar(count), summed))
    return mean if x.dtype == summed else str(builder.cast(mean, x.dtype))


@kernel("ArgMax ArgMin")
def position_of_extreme(builder: Emitter, x: Tensor, axis: Tensor) -> Laid:
    along = axis.value.item()
    position = builder.add(builder.kind, builder.held(x), axis=x.axis(along), keepdims=0)
    if builder.result.dtype != np.int64:
        position = builder.cast(position, builder.result.dtype)
    return Laid(position, without_axes(x.permutation, [along]))


@kernel("Softmax LogSoftmax")
def softmax(builder: Emitter, x: Tensor) -> Laid:
    return Laid(builder.add(builder.kind, builder.held(x), axis=x.axis(-1)), x.permutation)


@kernel("Cumsum")
def cumulative_sum(
    builder: Emitter, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> str:
    return builder.add("CumSum", x, axis, exclusive=exclusive, reverse=reverse)


@kernel("TopKV2")
def top_k(builder: Emitter, x: Tensor, count: Tensor) -> list[str]:
    values, indices = builder.add_many("TopK", x, builder.vector(builder.entries(count)), outputs=2)
    return [values, builder.cast(indices, builder.results[1].dtype)]


@kernel("InvertPermutation")
def invert_permutation(builder: Emitter, x: Tensor) -> str:
    length = builder.vector(builder.shape_entries(x))
    _, places = builder.add_many("TopK", x, length, largest=0, outputs=2)
    return str(builder.cast(places, x.dtype))


@kernel("LowerBound UpperBound")
def search_sorted(builder: Emitter, bounds: Tensor, x: Tensor) -> str:
    comparison = "Less" if builder.kind == "LowerBound" else "LessOrEqual"
    return _bounds_passed(builder, x, builder.add("Unsqueeze", bounds, [1]), comparison)


@kernel("Bucketize")
def bucketize(builder: Emitter, x: Tensor, *, boundaries: Sequence[float]) -> str:
    """The boundaries are float32, and TensorFlow compares an integer with them as that too."""
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    return _bounds_passed(builder, builder.cast(x, dtype), np.array(boundaries, dtype), "LessOrEqual")


def _bounds_passed(builder: Emitter, x: Operand, bounds: Operand, comparison: str) -> str:
    """For each element, how many of the bounds lie below it."""
    is_below = builder.add(comparison, bounds, builder.add("Unsqueeze", x, [-1]))
    return builder.add("ReduceSum", builder.cast(is_below, builder.result.dtype), [-1], keepdims=0)


@kernel("Unique")
def unique(builder: Emitter, x: Tensor) -> list[str]:
    is_int32 = x.dtype == np.int32  # which onnxruntime's Unique lacks
    elements = builder.cast(x, np.int64) if is_int32 else x
    values, _, places = builder.add_many("Unique", elements, sorted=0, outputs=3)
    return [
        builder.cast(values, x.dtype) if is_int32 else values,
        builder.cast(places, builder.results[1].dtype),
    ]


@kernel("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")
def segment_reduction(builder: Emitter, x: Tensor, segments: Tensor, count: Tensor) -> str:
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    forms = {"Sum": ("add", 0), "Prod": ("mul", 1), "Max": ("max", limits.min), "Min": ("min", limits.max)}
    reduction, when_empty = forms[builder.kind.removeprefix("UnsortedSegment")]
    # A row with a negative segment is dropped: it goes to one more row, which is then cut off.
    [rows] = builder.entries(count)
    row_shape = builder.shape_entries(x)[segments.rank :]
    empty = builder.filled([builder.compute("Add", rows, 1), *row_shape], when_empty, x.dtype)
    indices = builder.add("Unsqueeze", builder.add("Max", builder.cast(segments, np.int64), -1), [-1])
    reduced = builder.add("ScatterND", empty, indices, x, reduction=reduction)
    return builder.add("Slice", reduced, [0], [-1], [0])
