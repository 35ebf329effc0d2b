"""ONNX operators that reduce or accumulate along axes."""

import math
from collections.abc import Callable, Sequence

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas.arithmetic import running, truncated_divide
from nbconvert_kit.lowering.from_onnx.registry import RULES, Setting, axes_of, numbers, rule, single_number
from nbconvert_kit.lowering.graph import BOOL, FLOAT, INT, UnsupportedError, Value

Reduce = Callable[[Value, Sequence[int]], Value]


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    peak = ops.reduce_max(x, axes)
    peak = ops.where(ops.absolute(peak) < math.inf, peak, 0)
    return ops.log(ops.reduce_sum(ops.exp(x - peak), axes)) + peak


def _in_float(reduce: Reduce) -> Reduce:
    return lambda x, axes: ops.cast(reduce(ops.cast(x, FLOAT), axes), x.dtype)


def _also_on_bool(reduce: Reduce) -> Reduce:
    def apply(x: Value, axes: Sequence[int]) -> Value:
        if x.dtype == BOOL and 0 not in x.shape:
            return reduce(ops.cast(x, FLOAT), axes) > 0
        return reduce(x, axes)

    return apply


def _mean(x: Value, axes: Sequence[int]) -> Value:
    if x.dtype.kind == "f" or 0 in x.shape:
        return ops.reduce_mean(x, axes)
    count = ops.scalar(math.prod(x.shape[axis] for axis in axes))
    return ops.cast(truncated_divide(ops.reduce_sum(ops.cast(x, INT), axes), count), x.dtype)


def _reduction(reduce: Reduce) -> Callable[..., Value]:
    def apply(x: Value, axes: Setting = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        has_no_axes = axes is None or not numbers(axes)
        chosen = [] if has_no_axes and noop_with_empty_axes else axes_of(x, axes)
        y = reduce(x, chosen)
        return y if keepdims else ops.squeeze(y, *chosen)

    return apply


_REDUCTIONS: dict[str, Reduce] = {
    "Sum": ops.reduce_sum,
    "Mean": _mean,
    "Prod": ops.reduce_prod,
    "Max": _also_on_bool(ops.reduce_max),
    "Min": _also_on_bool(ops.reduce_min),
    "L1": lambda x, axes: ops.reduce_sum(ops.absolute(x), axes),
    "L2": _in_float(lambda x, axes: ops.sqrt(ops.reduce_sum(x * x, axes))),
    "SumSquare": lambda x, axes: ops.reduce_sum(x * x, axes),
    "LogSum": _in_float(lambda x, axes: ops.log(ops.reduce_sum(x, axes))),
    "LogSumExp": _in_float(_log_sum_exp),
}
RULES.update({f"Reduce{name}": _reduction(reduce) for name, reduce in _REDUCTIONS.items()})


def _position(find: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def apply(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis %= x.rank
        if select_last_index:
            found = x.shape[axis] - 1 - find(ops.reverse(x, axes=[axis]), axis)
        else:
            found = find(x, axis)
        return found if keepdims else ops.squeeze(found, axis)

    return apply


def _accumulation(accumulate: Callable[[Value, int], Value], neutral: int) -> Callable[..., Value]:
    def apply(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        along = single_number(axis) % x.rank
        reversed_axes = [along] if reverse else []
        x = ops.reverse(x, axes=reversed_axes)
        if exclusive:
            x = ops.slice_axis(ops.pad_axis(x, along, 1, 0, neutral), along, 0, -1)
        return ops.reverse(accumulate(x, along), axes=reversed_axes)

    return apply


def _over_classes(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def apply(x: Value, *, axis: int | None = None, opset: int) -> Value:
        if axis is None:
            axis = -1 if opset >= 13 else 1
        axis %= x.rank
        if opset >= 13:
            return function(x, axis)
        return ops.reshape(function(ops.flatten(x, axis), axis), x.shape)  # all later axes together

    return apply


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = x - ops.reduce_max(x, [axis])
    return shifted - ops.log(ops.reduce_sum(ops.exp(shifted), [axis]))


def _hardmax(x: Value, axis: int) -> Value:
    positions = ops.along(ops.arange(x.shape[axis]), axis, x.rank)
    return ops.cast(ops.equal(ops.argmax(x, axis), positions), x.dtype)


RULES.update(
    ArgMax=_position(ops.argmax),
    ArgMin=_position(ops.argmin),
    CumSum=_accumulation(ops.cumsum, 0),
    CumProd=_accumulation(lambda x, axis: running(ops.multiply, x, axis, 1), 1),
    Softmax=_over_classes(ops.softmax),
    LogSoftmax=_over_classes(_log_softmax),
    Hardmax=_over_classes(_hardmax),
    GlobalAveragePool=lambda x: ops.reduce_mean(x, range(2, x.rank)),
    GlobalMaxPool=lambda x: ops.reduce_max(x, range(2, x.rank)),
)


@rule("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return ops.reduce_sum(ops.absolute(x) ** p, range(2, x.rank)) ** (1 / p)


@rule("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = _REDUCTIONS[f"L{p}"](x, [axis])
    return x / ops.where(norm > 0, norm, 1)


@rule("Det")
def determinant(x: Value) -> Value:
    size = int(x.shape[-1])
    if size > 4:
        raise UnsupportedError("is larger than 4 by 4")

    def minor(row: int, columns: list[int]) -> Value:
        """Of these columns, from this row down, by expanding along the row."""
        terms = []
        for place, column in enumerate(columns):
            term = ops.take(ops.take(x, -1, column), -1, row)
            others = [other for other in columns if other != column]
            terms.append(term * minor(row + 1, others) * (-1) ** place if others else term)
        return RULES["Sum"](*terms)

    return minor(0, list(range(size)))
