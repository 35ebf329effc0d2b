"""Operators that read, write or find elements by position."""

from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.coreml.to_onnx.builder import Builder, Value
from nbconvert_kit.formats.coreml.to_onnx.table import reads
from nbconvert_kit.formats.coreml.values import DTYPE_NAMES

ONE = np.array(1, np.int32)


@reads("gather")
def gather(builder: Builder, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    if batch_dims == 0:
        if builder.spec(indices).dtype != np.int32:
            indices = builder.cast(indices, np.int64)
        return builder.add("Gather", x, indices, axis=axis)
    if axis % builder.rank(x) != batch_dims:
        raise UnsupportedError("with axes between the batch axes and its own can't be read")
    coordinates = builder.add("Unsqueeze", builder.cast(indices, np.int64), [-1])
    return builder.add("GatherND", x, coordinates, batch_dims=batch_dims)


@reads("gather_along_axis")
def gather_along_axis(builder: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return builder.add("GatherElements", x, builder.cast(indices, np.int64), axis=axis)


@reads("gather_nd")
def gather_nd(builder: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return builder.add("GatherND", x, builder.cast(indices, np.int64), batch_dims=batch_dims)


def _scattered(
    builder: Builder, op: str, data: Value, indices: Value, updates: Value, mode: str, axis: int | None = None
) -> Value:
    if mode == "sub":
        mode, updates = "add", builder.add("Neg", updates)
    elif mode == "div":
        mode, updates = "mul", builder.add("Reciprocal", updates)
    reduction = "none" if mode == "update" else mode
    return builder.add(op, data, builder.cast(indices, np.int64), updates, reduction=reduction, axis=axis)


@reads("scatter_nd")
def scatter_nd(builder: Builder, data: Value, indices: Value, updates: Value, *, mode: str = "add") -> Value:
    return _scattered(builder, "ScatterND", data, indices, updates, mode)


@reads("scatter_along_axis")
def scatter_along_axis(
    builder: Builder, data: Value, indices: Value, updates: Value, *, axis: int = 0, mode: str = "add"
) -> Value:
    return _scattered(builder, "ScatterElements", data, indices, updates, mode, axis=axis)


@reads("scatter")
def scatter(
    builder: Builder, data: Value, indices: Value, updates: Value, *, axis: int = 0, mode: str = "add"
) -> Value:
    rank = builder.rank(data)
    axis %= rank
    rows = builder.reshape(updates, builder.sizes(data, 0, axis), [-1], builder.sizes(data, axis + 1))
    along_axis = builder.reshape(indices, [-1] + [1] * (rank - axis - 1))
    places = builder.add("Expand", along_axis, builder.add("Shape", rows))
    return _scattered(builder, "ScatterElements", data, places, rows, mode, axis=axis)


@reads("one_hot")
def one_hot(
    builder: Builder,
    indices: Value,
    one_hot_vector_size: Value,
    on_value: Value | None = None,
    off_value: Value | None = None,
    *,
    axis: int = -1,
) -> Value:
    rank = builder.rank(indices) + 1
    classes = builder.add("Range", 0, builder.reshape(builder.cast(one_hot_vector_size, np.int64), []), 1)
    along_axis = builder.reshape(classes, [-1] + [1] * (rank - axis % rank - 1))
    wanted = builder.add("Unsqueeze", builder.cast(indices, np.int64), [axis])
    chosen = builder.add("Equal", wanted, along_axis)
    if on_value is None:
        return builder.add("Cast", chosen, to=np.dtype(np.int32))
    return builder.add("Where", chosen, on_value, off_value)


@reads("non_zero")
def non_zero(builder: Builder, x: Value) -> Value:
    return builder.cast(builder.add("Transpose", builder.add("NonZero", x), perm=[1, 0]), np.int32)


@reads("topk")
def topk(
    builder: Builder,
    x: Value,
    k: Value = ONE,
    *,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
) -> list[Value]:
    k = builder.cast(k, np.int64)
    count = builder.reshape(k, [1]) if isinstance(k, str) else k.reshape(1)
    values, indices = builder.add_many("TopK", x, count, outputs=2, axis=axis, largest=not ascending)
    return [values, builder.cast(indices, np.int32)] if return_indices else [values]


@reads("argsort")
def argsort(builder: Builder, x: Value, *, axis: int = -1, ascending: bool = False) -> Value:
    axis %= builder.rank(x)
    return topk(builder, x, builder.sizes(x, axis, axis + 1), axis=axis, ascending=ascending)[1]


@reads("classify")
def classify(builder: Builder, probabilities: Value, classes: Array) -> list[Value]:
    return [classes[:1].reshape(()), probabilities]  # the winning label is no output of the graph


# A list is its elements, stacked along a new first axis.


@reads("make_list")
def make_list(
    builder: Builder,
    elem_shape: Sequence[Array],
    init_length: Value = ONE,
    *,
    dynamic_length: bool = True,
    dtype: str = "fp32",
) -> Value:
    # A free size is given by name. It starts at 1, and grows at the first write.
    sizes = [int(size) if size.dtype.kind == "i" else 1 for size in elem_shape]
    length = builder.reshape(builder.cast(init_length, np.int64), [1])
    return builder.full(builder.join(length, sizes), np.zeros((), DTYPE_NAMES[dtype]))


@reads("list_length")
def list_length(builder: Builder, ls: Value) -> Value:
    return builder.cast(builder.add("Gather", builder.add("Shape", ls), 0), np.int32)


@reads("list_read")
def list_read(builder: Builder, ls: Value, index: Value) -> Value:
    return builder.add("Gather", ls, index)


@reads("list_gather")
def list_gather(builder: Builder, ls: Value, indices: Value) -> Value:
    return builder.add("Gather", ls, indices)


@reads("list_scatter")
def list_scatter(builder: Builder, ls: Value, indices: Value, value: Value) -> Value:
    places = builder.reshape(builder.cast(indices, np.int64), [-1, 1])
    length = builder.add("Add", builder.add("ReduceMax", places, [0], keepdims=0), 1)
    needed = builder.add("Concat", length, builder.add("Shape", value, start=1), axis=0)
    growth = builder.add("Max", builder.add("Sub", needed, builder.add("Shape", ls)), 0)
    grown = builder.add("Pad", ls, builder.add("Concat", [0] * builder.rank(ls), growth, axis=0))
    return builder.add("ScatterND", grown, places, value)


@reads("list_write")
def list_write(builder: Builder, ls: Value, index: Value, value: Value) -> Value:
    return list_scatter(builder, ls, index, builder.add("Unsqueeze", value, [0]))
