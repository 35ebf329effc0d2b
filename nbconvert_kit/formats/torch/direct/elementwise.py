"""Operators that work on each element by itself."""

from functools import partial

import numpy as np

from nbconvert_kit.formats.torch.direct.builder import Symbol, TorchBuilder, require
from nbconvert_kit.formats.torch.direct.table import translates

Amount = Symbol | float


def _on_floats(op: str, builder: TorchBuilder, x: Symbol) -> str:
    require(builder.result.dtype.kind == "f")
    return builder.add(op, builder.typed(x))


def _on_numbers(op: str, builder: TorchBuilder, *operands: Amount) -> str:
    require(builder.result.dtype.kind != "b")
    return builder.add(op, *map(builder.typed, operands))


def _on_bools(op: str, builder: TorchBuilder, *operands: Symbol) -> str:
    require(builder.result.dtype.kind == "b")
    return builder.add(op, *map(builder.typed, operands))


def _comparison(op: str, builder: TorchBuilder, x: Symbol, other: Amount) -> str:
    if isinstance(other, Symbol):
        require(other.dtype == x.dtype)
    else:
        require(x.dtype.kind == "f" or np.asarray(other).astype(x.dtype) == other)
    require(op == "Equal" or x.dtype.kind != "b")
    return builder.add(op, x, builder.typed(other, x.dtype))


for _op in ("Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Reciprocal", "Round", "Sin", "Sqrt"):
    translates(_op.lower())(partial(_on_floats, _op))
for _op in ("HardSwish", "Relu", "Sigmoid", "Tanh"):
    translates(_op.lower())(partial(_on_floats, _op))
translates("mul.Tensor mul.Scalar")(partial(_on_numbers, "Mul"))
translates("div.Tensor div.Scalar")(partial(_on_numbers, "Div"))
for _name, _op in {"abs": "Abs", "neg": "Neg", "sign": "Sign", "maximum": "Max", "minimum": "Min"}.items():
    translates(_name)(partial(_on_numbers, _op))
translates("bitwise_and.Tensor logical_and")(partial(_on_bools, "And"))
translates("bitwise_or.Tensor logical_or")(partial(_on_bools, "Or"))
translates("bitwise_not logical_not")(partial(_on_bools, "Not"))
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
for _name, _op in _COMPARISONS.items():
    translates(f"{_name}.Tensor {_name}.Scalar")(partial(_comparison, _op))


@translates("ne.Tensor ne.Scalar")
def not_equal(builder: TorchBuilder, x: Symbol, other: Amount) -> str:
    return builder.add("Not", _comparison("Equal", builder, x, other))


@translates("add.Tensor add.Scalar")
def add(builder: TorchBuilder, x: Symbol, other: Amount, alpha: float = 1) -> str:
    require(alpha == 1)
    return _on_numbers("Add", builder, x, other)


@translates("sub.Tensor sub.Scalar")
def subtract(builder: TorchBuilder, x: Amount, other: Amount, alpha: float = 1) -> str:
    require(alpha == 1)
    return _on_numbers("Sub", builder, x, other)


@translates("rsub.Tensor rsub.Scalar")
def subtract_from(builder: TorchBuilder, x: Symbol, other: Amount, alpha: float = 1) -> str:
    return subtract(builder, other, x, alpha)


@translates("pow.Tensor_Scalar")
def power(builder: TorchBuilder, x: Symbol, exponent: float) -> str:
    require(builder.result.dtype.kind == "f")
    return _on_numbers("Pow", builder, x, exponent)


@translates("rsqrt")
def reciprocal_root(builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("Reciprocal", _on_floats("Sqrt", builder, x))


@translates("silu")
def silu(builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("Mul", x, builder.add("Sigmoid", x))


@translates("gelu")
def gelu(builder: TorchBuilder, x: Symbol, *, approximate: str = "none") -> str:
    return builder.add("Gelu", x, approximate=approximate)


@translates("leaky_relu")
def leaky_relu(builder: TorchBuilder, x: Symbol, slope: float = 0.01) -> str:
    return builder.add("LeakyRelu", x, alpha=float(slope))


@translates("elu")
def elu(builder: TorchBuilder, x: Symbol, alpha: float = 1) -> str:
    return builder.add("Elu", x, alpha=float(alpha))


@translates("prelu")
def prelu(builder: TorchBuilder, x: Symbol, slopes: Symbol) -> str:
    require(x.rank >= 2)
    return builder.add("PRelu", x, builder.along_channels(slopes, x.rank))


@translates("softplus")
def softplus(builder: TorchBuilder, x: Symbol, beta: float = 1, threshold: float = 20) -> str:
    require(beta == 1 and threshold >= 20)  # from there on, it is `x` in float32 anyway
    return builder.add("Softplus", x)


@translates("hardsigmoid")
def hard_sigmoid(builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@translates("clamp")
def clamp(builder: TorchBuilder, x: Symbol, low: float | None = None, high: float | None = None) -> str:
    bounds = [None if bound is None else builder.typed(bound) for bound in (low, high)]
    return builder.add("Clip", builder.typed(x), *bounds)


@translates("hardtanh")
def hard_tanh(builder: TorchBuilder, x: Symbol, low: float = -1, high: float = 1) -> str:
    return clamp(builder, x, low, high)


@translates("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(builder: TorchBuilder, condition: Symbol, if_true: Amount, if_false: Amount) -> str:
    require(builder.result.dtype.kind != "b")
    return builder.add("Where", condition, builder.typed(if_true), builder.typed(if_false))


@translates("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(builder: TorchBuilder, x: Symbol, mask: Symbol, value: Amount) -> str:
    return where(builder, mask, value, x)


@translates("_to_copy alias clone detach")
def cast(builder: TorchBuilder, x: Symbol, **storage: object) -> str:
    return builder.operand(builder.typed(x))


@translates("copy fill.Scalar fill.Tensor")
def replaced(builder: TorchBuilder, x: Symbol, source: Amount, non_blocking: bool = False) -> str:
    """`source` in the type and shape of `x`."""
    if isinstance(source, Symbol) and source.shape == x.shape:
        return cast(builder, source)
    require(not isinstance(source, Symbol) or source.rank <= x.rank)
    return builder.add("Expand", builder.typed(source), list(x.shape))
