"""Operators that combine the elements along some axes."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from nbconvert_kit.formats.torch.direct.builder import BOOL, FLOAT, Symbol, TorchBuilder, require
from nbconvert_kit.formats.torch.direct.table import translates


def _reduction(
    op: str,
    builder: TorchBuilder,
    x: Symbol,
    axes: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> str:
    require(x.rank and builder.result.dtype.kind != "b")
    return builder.add(op, builder.typed(x), list(axes or range(x.rank)), keepdims=keepdim)


translates("mean mean.dim")(partial(_reduction, "ReduceMean"))
translates("sum sum.dim_IntList")(partial(_reduction, "ReduceSum"))
translates("amax max")(partial(_reduction, "ReduceMax"))
translates("amin min")(partial(_reduction, "ReduceMin"))
translates("logsumexp")(partial(_reduction, "ReduceLogSumExp"))


def _truth(op: str, builder: TorchBuilder, x: Symbol, axis: int | None = None, keepdim: bool = False) -> str:
    """On floats, since runtimes reduce no bools."""
    require(x.rank and builder.result.dtype == BOOL)
    ones = builder.add("Cast", builder.typed(x), to=FLOAT)
    axes = list(range(x.rank)) if axis is None else [axis]
    return builder.add("Greater", builder.add(op, ones, axes, keepdims=keepdim), 0.0)


translates("any any.dim")(partial(_truth, "ReduceMax"))
translates("all all.dim")(partial(_truth, "ReduceMin"))


@translates("prod.dim_int")
def product(builder: TorchBuilder, x: Symbol, axis: int, keepdim: bool = False) -> str:
    require(x.dtype == FLOAT)
    return _reduction("ReduceProd", builder, x, [axis], keepdim)


@translates("linalg_vector_norm")
def vector_norm(
    builder: TorchBuilder,
    x: Symbol,
    order: float = 2,
    axes: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> str:
    require(order in (1, 2))
    return _reduction(f"ReduceL{order:.0f}", builder, x, axes, keepdim)


@translates("var.correction")
def variance(
    builder: TorchBuilder,
    x: Symbol,
    axes: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> str:
    axes = list(axes or range(x.rank))
    count = math.prod(x.shape[axis] for axis in axes)
    centred = builder.add("Sub", x, _reduction("ReduceMean", builder, x, axes, keepdim=True))
    mean_square = builder.add("ReduceMean", builder.add("Mul", centred, centred), axes, keepdims=keepdim)
    if correction == 0:
        return mean_square
    return builder.add("Mul", mean_square, count / (count - (correction or 1)))


@translates("var_mean.correction")
def variance_and_mean(
    builder: TorchBuilder,
    x: Symbol,
    axes: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[str]:
    mean = _reduction("ReduceMean", builder, x, axes, keepdim)
    return [variance(builder, x, axes, correction=correction, keepdim=keepdim), mean]


def _position(
    op: str, builder: TorchBuilder, x: Symbol, axis: int | None = None, keepdim: bool = False
) -> str:
    require(x.rank and x.dtype.kind != "b")
    if axis is None:
        require(not keepdim)
        return builder.add(op, builder.reshape(x, [-1]), axis=0, keepdims=False)
    return builder.add(op, x, axis=axis, keepdims=keepdim)


def _value_and_position(
    which: str, builder: TorchBuilder, x: Symbol, axis: int, keepdim: bool = False
) -> list[str]:
    value = _reduction(f"Reduce{which}", builder, x, [axis], keepdim)
    return [value, _position(f"Arg{which}", builder, x, axis, keepdim)]


translates("argmax")(partial(_position, "ArgMax"))
translates("argmin")(partial(_position, "ArgMin"))
translates("max.dim")(partial(_value_and_position, "Max"))
translates("min.dim")(partial(_value_and_position, "Min"))


@translates("topk")
def top_k(builder: TorchBuilder, x: Symbol, count: int, axis: int = -1, largest: bool = True) -> list[str]:
    require(x.rank and x.dtype != BOOL)
    return builder.add_many("TopK", x, [count], outputs=2, axis=axis, largest=largest)


@translates("sort")
def sort(builder: TorchBuilder, x: Symbol, axis: int = -1, descending: bool = False) -> list[str]:
    return top_k(builder, x, x.shape[axis], axis, descending)


@translates("cumsum")
def cumulative_sum(builder: TorchBuilder, x: Symbol, axis: int, *, dtype: torch.dtype | None = None) -> str:
    require(x.rank)
    return builder.add("CumSum", builder.typed(x), axis)


def _softmax(op: str, builder: TorchBuilder, x: Symbol, axis: int, dtype: torch.dtype | None = None) -> str:
    require(x.rank)
    return builder.add(op, builder.typed(x), axis=axis)


translates("softmax.int")(partial(_softmax, "Softmax"))
translates("log_softmax.int")(partial(_softmax, "LogSoftmax"))
