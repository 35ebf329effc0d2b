"""Operators that work on each element by itself."""

import math
from functools import partial

import numpy as np

from nbconvert_kit.formats.torch.direct.builder import BOOL, FLOAT, Symbol, TorchBuilder, require
from nbconvert_kit.formats.torch.direct.table import translates

Amount = Symbol | float
_ON_BOOLS = {"Add": "Or", "Max": "Or", "Min": "And", "Mul": "And"}


def _on_floats(op: str, builder: TorchBuilder, x: Symbol) -> str:
    require(builder.result.dtype.kind == "f")
    return builder.add(op, builder.typed(x))


def _on_numbers(op: str, builder: TorchBuilder, *operands: Amount) -> str:
    if builder.result.dtype == BOOL:
        require(op in _ON_BOOLS)
        op = _ON_BOOLS[op]
    return builder.add(op, *map(builder.typed, operands))


def _on_bools(op: str, builder: TorchBuilder, *operands: Symbol) -> str:
    require(builder.result.dtype.kind == "b")
    return builder.add(op, *map(builder.typed, operands))


def _comparison(op: str, builder: TorchBuilder, x: Symbol, other: Amount) -> str:
    dtype = _compared_type(x, other)
    require(op == "Equal" or dtype != BOOL)
    return builder.add(op, builder.typed(x, dtype), builder.typed(other, dtype))


def _compared_type(x: Symbol, other: Amount) -> np.dtype:
    other_type = other.dtype if isinstance(other, Symbol) else np.asarray(other).dtype
    if "f" in (x.dtype.kind, other_type.kind):
        return FLOAT
    if isinstance(other, Symbol):
        return np.promote_types(x.dtype, other.dtype)
    require(np.asarray(other).astype(x.dtype) == other)
    return x.dtype


for _op in ("Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Reciprocal", "Round", "Sin", "Sqrt"):
    translates(_op.lower())(partial(_on_floats, _op))
for _op in ("HardSwish", "Relu", "Sigmoid", "Tan", "Tanh"):
    translates(_op.lower())(partial(_on_floats, _op))
translates("mul.Tensor mul.Scalar")(partial(_on_numbers, "Mul"))
translates("div.Tensor div.Scalar")(partial(_on_numbers, "Div"))
for _name, _op in {"abs": "Abs", "neg": "Neg", "sign": "Sign", "maximum": "Max", "minimum": "Min"}.items():
    translates(_name)(partial(_on_numbers, _op))
translates("bitwise_and.Tensor logical_and")(partial(_on_bools, "And"))
translates("bitwise_or.Tensor logical_or")(partial(_on_bools, "Or"))
translates("bitwise_xor.Tensor logical_xor")(partial(_on_bools, "Xor"))
translates("bitwise_not logical_not")(partial(_on_bools, "Not"))
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
for _name, _op in _COMPARISONS.items():
    translates(f"{_name}.Tensor {_name}.Scalar")(partial(_comparison, _op))


def _test(op: str, builder: TorchBuilder, x: Symbol) -> str:
    return builder.add(op, builder.typed(x, FLOAT))


translates("isnan")(partial(_test, "IsNaN"))
translates("isinf")(partial(_test, "IsInf"))


@translates("ne.Tensor ne.Scalar")
def not_equal(builder: TorchBuilder, x: Symbol, other: Amount) -> str:
    return builder.add("Not", _comparison("Equal", builder, x, other))


def _scaled(builder: TorchBuilder, amount: Amount, factor: float) -> Amount:
    if factor == 1:
        return amount
    if not isinstance(amount, Symbol):
        return amount * factor
    return Symbol(_on_numbers("Mul", builder, amount, factor), builder.result.dtype, amount.shape)


@translates("add.Tensor add.Scalar")
def add(builder: TorchBuilder, x: Symbol, other: Amount, alpha: float = 1) -> str:
    return _on_numbers("Add", builder, x, _scaled(builder, other, alpha))


@translates("sub.Tensor sub.Scalar")
def subtract(builder: TorchBuilder, x: Amount, other: Amount, alpha: float = 1) -> str:
    return _on_numbers("Sub", builder, x, _scaled(builder, other, alpha))


@translates("rsub.Tensor rsub.Scalar")
def subtract_from(builder: TorchBuilder, x: Symbol, other: Amount, alpha: float = 1) -> str:
    return subtract(builder, other, x, alpha)


@translates("remainder.Tensor remainder.Scalar")
def remainder(builder: TorchBuilder, x: Symbol, divisor: Amount) -> str:
    require(builder.result.dtype.kind == "i")
    return _on_numbers("Mod", builder, x, divisor)


@translates("floor_divide floor_divide.Scalar div.Tensor_mode div.Scalar_mode")
def whole_quotient(builder: TorchBuilder, x: Symbol, divisor: Amount, *, rounding_mode: str = "floor") -> str:
    """ONNX's Div rounds integers towards zero."""
    require(builder.result.dtype.kind == "i")
    dividend = builder.typed(x)
    if rounding_mode == "floor":
        dividend = builder.add("Sub", dividend, remainder(builder, x, divisor))
    return builder.add("Div", dividend, builder.typed(divisor))


@translates("lerp.Scalar lerp.Tensor")
def interpolate(builder: TorchBuilder, start: Symbol, end: Symbol, share: Amount) -> str:
    step = builder.add("Mul", builder.add("Sub", end, start), builder.typed(share))
    return builder.add("Add", start, step)


def _logarithm(base: float, builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("Div", _on_floats("Log", builder, x), math.log(base))


translates("log2")(partial(_logarithm, 2))
translates("log10")(partial(_logarithm, 10))


@translates("log1p")
def logarithm_of_one_plus(builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("Log", _on_numbers("Add", builder, x, 1))


@translates("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(builder: TorchBuilder, x: Amount, exponent: Amount) -> str:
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
def elu(builder: TorchBuilder, x: Symbol, alpha: float = 1, scale: float = 1) -> str:
    if scale == 1:
        return builder.add("Elu", x, alpha=float(alpha))
    return builder.add("Selu", x, alpha=float(alpha), gamma=float(scale))


@translates("celu")
def celu(builder: TorchBuilder, x: Symbol, alpha: float = 1) -> str:
    require(alpha > 0)
    return builder.add("Celu", x, alpha=float(alpha))


@translates("log_sigmoid")
def log_sigmoid(builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("Neg", builder.add("Softplus", builder.add("Neg", x)))


@translates("prelu")
def prelu(builder: TorchBuilder, x: Symbol, slopes: Symbol) -> str:
    require(x.rank >= 2)
    return builder.add("PRelu", x, builder.along_channels(slopes, x.rank))


@translates("softplus")
def softplus(builder: TorchBuilder, x: Symbol, beta: float = 1, threshold: float = 20) -> str:
    require(threshold >= 20)  # from there on, it is `x` in float32 anyway
    if beta == 1:
        return builder.add("Softplus", x)
    return builder.add("Div", builder.add("Softplus", builder.add("Mul", x, float(beta))), float(beta))


@translates("hardsigmoid")
def hard_sigmoid(builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@translates("clamp")
def clamp(builder: TorchBuilder, x: Symbol, low: float | None = None, high: float | None = None) -> str:
    bounds = [None if bound is None else builder.typed(bound) for bound in (low, high)]
    return builder.add("Clip", builder.typed(x), *bounds)


@translates("clamp.Tensor")
def clamp_between(
    builder: TorchBuilder, x: Symbol, low: Symbol | None = None, high: Symbol | None = None
) -> str:
    require(builder.result.dtype != BOOL)
    result = builder.typed(x)
    for op, bound in (("Max", low), ("Min", high)):
        if bound is not None:
            result = builder.add(op, result, builder.typed(bound))
    return builder.operand(result)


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
