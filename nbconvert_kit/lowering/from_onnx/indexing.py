"""ONNX operators that gather, scatter, select and sort."""

import math

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas.arithmetic import in_reverse_order
from nbconvert_kit.lowering.formulas.slice_updates import as_slice_update
from nbconvert_kit.lowering.from_onnx.registry import Setting, rule
from nbconvert_kit.lowering.graph import BOOL, FLOAT, INT, UnsupportedError, Value, constant
from nbconvert_kit.lowering.sizes import dim, fixed


@rule("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, ops.from_end(indices, x.shape[axis]), axis=axis % x.rank)


@rule("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather_along(x, ops.from_end(indices, x.shape[axis]), axis % x.rank)


def _rows(x: Value, indices: Value, batch_dims: int) -> tuple[Value, Value]:
    """`x` with its indexed axes merged into one, and the positions on that axis."""
    depth = batch_dims + fixed(indices.shape[-1])
    batch = [ops.along(ops.arange(x.shape[axis]), axis, indices.rank - 1) for axis in range(batch_dims)]
    given = [
        ops.from_end(ops.take(indices, -1, column), size)
        for column, size in enumerate(x.shape[batch_dims:depth])
    ]
    return ops.flatten(x, 0, depth), ops.flat_index(batch + given, x.shape[:depth])


@rule("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather(*_rows(x, indices, batch_dims), axis=0)


def _scatter(x: Value, positions: Value, updates: Value, reduction: str) -> Value:
    if reduction in ("none", "add", "mul", "max", "min"):
        return ops.scatter(x, positions, updates, reduction=reduction)
    if reduction != "mean" or x.dtype != FLOAT:
        raise UnsupportedError(f"has the reduction {reduction!r} on {x.dtype}")
    counts = _scatter(ops.full(x.shape[:1], 1, FLOAT), positions, ops.full(positions.shape, 1, FLOAT), "add")
    return _scatter(x, positions, updates, "add") / ops.along(counts, 0, x.rank)


@rule("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    rows, positions = _rows(x, indices, 0)
    updates = ops.reshape(updates, (math.prod(positions.shape), *rows.shape[1:]))
    return ops.reshape(_scatter(rows, ops.flatten(positions), updates, reduction), x.shape)


@rule("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    if reduction == "none" and (updated := as_slice_update(x, indices, updates, axis % x.rank)) is not None:
        return updated
    positions = ops.positions_along(x, ops.from_end(indices, x.shape[axis]), axis % x.rank)
    flat = _scatter(ops.flatten(x), ops.flatten(positions), ops.flatten(updates), reduction)
    return ops.reshape(flat, x.shape)


@rule("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    positions = ops.along(ops.arange(update.shape[axis]), axis, cache.rank)
    if starts is not None:
        positions = positions + ops.along(starts, 0, cache.rank)
    if mode == "circular":
        positions = positions % cache.shape[axis]
    return scatter_elements(cache, ops.expand(positions, update.shape), update, axis=axis)


@rule("NonZero")
def non_zero(x: Value) -> Value:
    flat = ops.non_zero(ops.flatten(ops.cast(x, BOOL)))
    coordinates = [flat // math.prod(x.shape[1:])]
    for axis in range(1, x.rank):
        coordinates.append(flat // math.prod(x.shape[axis + 1 :]) % x.shape[axis])
    return ops.stack(coordinates)


@rule("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if axis is None:
        x, axis = ops.flatten(x), 0
    if condition.is_static:  # it may be longer than a free axis turns out to be
        condition = ops.slice_axis(condition, 0, 0, x.shape[axis])
    return ops.gather(x, ops.non_zero(condition), axis=axis % x.rank)


@rule("TopK")
def top_k(x: Value, k: Setting, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    rows = ops.move_axis(x, axis, -1)
    values, positions = ops.top_k(rows if largest else in_reverse_order(rows), dim(k))
    values = values if largest else in_reverse_order(values)
    return [ops.move_axis(values, -1, axis), ops.move_axis(positions, -1, axis)]


@rule("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    """Sorts the elements, so that equal ones form runs."""
    if axis is not None and x.rank > 1:
        raise UnsupportedError("compares whole slices along an axis")
    x = ops.flatten(x)
    count = x.shape[0]
    ordered, order = top_k(x, count, largest=0)
    differs = ~ops.equal(ops.slice_axis(ordered, 0, 1), ops.slice_axis(ordered, 0, 0, -1))
    begins_run = ops.concat(ops.full([1], 1, INT), ops.cast(differs, INT), axis=0)
    begins_run = ops.slice_axis(begins_run, 0, 0, count)  # an empty input has no first run
    starts = ops.non_zero(begins_run > 0)
    ends = ops.slice_axis(ops.concat(starts, ops.vector([count]), axis=0), 0, 1)
    counts = ends - starts
    firsts = ops.gather(order, starts, axis=0)
    runs = ops.gather(ops.cumsum(begins_run, 0) - 1, _argsort(order), axis=0)
    if not sorted:
        by_appearance = _argsort(firsts)
        firsts, counts = (ops.gather(value, by_appearance, axis=0) for value in (firsts, counts))
        runs = ops.gather(_argsort(by_appearance), runs, axis=0)
    return [ops.gather(x, firsts, axis=0), firsts, runs, counts]


def _argsort(keys: Value) -> Value:
    return top_k(keys, keys.shape[0], largest=0)[1]


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: int = 0,
    unrolled_steps: int,
) -> Value:
    """Rows of image, class and box. Each image and class is suppressed by itself."""
    corners = _corners(boxes, is_centred=bool(center_point_box))
    most = ops.minimum(ops.scalar(0 if limit is None else dim(limit)), boxes.shape[1])
    most_overlap = constant(0.0) if overlap is None else ops.reshape(overlap, ())
    least_score = constant(-math.inf) if threshold is None else ops.reshape(threshold, ())
    images, classes = scores.shape[:2]

    def select(index: Value, found: list[Value], inner_steps: int) -> ops.StepResult:
        image, label = index // classes, index % classes
        candidates = ops.gather(ops.flatten(scores, 0, 2), index, axis=0)
        kept = ops.suppress(ops.gather(corners, image, axis=0), candidates, most, most_overlap, least_score)
        rows = ops.stack([ops.expand(image, kept.shape), ops.expand(label, kept.shape), kept], 1)
        return constant(True), [ops.concat(found[0], rows, axis=0)], []

    (found,), _ = ops.scan(
        select, [ops.full((0, 3), 0, INT)], images * classes, unrolled_steps=unrolled_steps
    )
    return found


def _corners(boxes: Value, *, is_centred: bool) -> Value:
    """The low corner, then the high one, from a centre and a size or from any two opposite corners."""
    first, second = ops.split(boxes, 2, 2)
    if is_centred:
        return ops.concat(first - second * 0.5, first + second * 0.5, axis=2)
    return ops.concat(ops.minimum(first, second), ops.maximum(first, second), axis=2)
