"""Elementwise ONNX operators."""

import functools
import math
from collections.abc import Callable

import numpy as np

from nbconvert_kit.hub.values import PLAIN_DTYPES
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas import arithmetic as formulas
from nbconvert_kit.lowering.from_onnx.registry import RULES, Setting, rule, single_number
from nbconvert_kit.lowering.graph import BOOL, BUILDERS, FLOAT, INT, UnsupportedError, Value, constant

_DIRECT = "Neg Sqrt Exp Log Sin Cos Atan Tanh Erf Sigmoid Softplus HardSwish Not Floor Ceil Round Where"
RULES.update({name: BUILDERS[name] for name in _DIRECT.split()})
RULES.update(
    Abs=ops.absolute,
    Sign=ops.sign,
    Reciprocal=lambda x: 1 / x,
    Log1p=formulas.log1p,
    Expm1=formulas.expm1,
    Tan=lambda x: ops.sin(x) / ops.cos(x),
    Asin=lambda x: ops.atan(x / ops.sqrt((1 - x) * (1 + x))),
    Acos=lambda x: 2 * ops.atan(ops.sqrt((1 - x) / (1 + x))),
    Sinh=formulas.sinh,
    Cosh=formulas.cosh,
    Asinh=formulas.asinh,
    Acosh=formulas.acosh,
    Atanh=lambda x: (formulas.log1p(x) - formulas.log1p(-x)) * 0.5,
    IsNaN=lambda x: ~ops.equal(x, x),
    Softsign=lambda x: x / (ops.absolute(x) + 1),
    Mish=lambda x: x * ops.tanh(ops.softplus(x)),
    PRelu=ops.prelu,
    Sum=lambda *terms: functools.reduce(ops.add, terms),
    Mean=lambda *terms: functools.reduce(ops.add, terms) / len(terms),
    Max=lambda *terms: functools.reduce(ops.maximum, terms),
    Min=lambda *terms: functools.reduce(ops.minimum, terms),
    BitwiseNot=formulas.in_reverse_order,
)


def _xor(a: Value, b: Value) -> Value:
    return (a | b) & ~(a & b)


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    if a.op == "Pack" and a.rank == 1 and ops.number(b) is not None:  # one by one, so that sizes stay sizes
        return ops.stack([formulas.truncated_divide(size, ops.reshape(b, ())) for size in a.operands("Pack")])
    return formulas.truncated_divide(a, b)


def _power(base: Value, exponent: Value) -> Value:
    """The usual exponents have faster operators."""
    number = ops.number(exponent) if exponent.rank <= base.rank else None
    if number in (2, 3):
        return base * base if number == 2 else base * base * base
    if base.dtype != FLOAT and exponent.dtype != FLOAT:
        return base ** ops.cast(exponent, base.dtype)
    if base.dtype == FLOAT and number in (0.5, -1):
        return ops.sqrt(base) if number == 0.5 else 1 / base
    if base.dtype == FLOAT and number == -0.5 and _is_mean_plus_epsilon(base):
        return ops.rsqrt(base)
    return ops.cast(ops.cast(base, FLOAT) ** ops.cast(exponent, FLOAT), base.dtype)


def _is_mean_plus_epsilon(x: Value) -> bool:
    """As in a norm. Elsewhere `x` may be -inf, whose power is 0 and whose root is NaN."""
    return any(term.op == "ReduceMean" for term in x.operands("Add"))


def _broadcasting(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def apply(a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
        if broadcast and axis is not None:  # before opset 7
            b = ops.reshape(b, b.shape + (1,) * (a.rank - axis % a.rank - b.rank))
        return function(a, b)

    return apply


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **{name: BUILDERS[name] for name in ("Add", "Sub", "Mul", "And", "Or", "Less", "LessOrEqual")},
    "Div": _divide,
    "Pow": _power,
    "Xor": _xor,
    "Equal": lambda a, b: ~_xor(a, b) if a.dtype == BOOL else ops.equal(a, b),
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
}
RULES.update({name: _broadcasting(function) for name, function in _BINARY.items()})


def convert_to(x: Value, element_type: int) -> Value:
    """float16 is held as float32, but a cast to it still rounds."""
    if element_type not in PLAIN_DTYPES or PLAIN_DTYPES[element_type].kind == "c":
        raise UnsupportedError("uses a string, complex or packed type")
    dtype = PLAIN_DTYPES[element_type]
    if dtype == np.float16:
        return ops.cast(ops.cast(x, dtype), FLOAT)
    return ops.cast(x, dtype)


@rule("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert_to(x, to)


@rule("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(x, like.dtype)


@rule("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return formulas.truncated_modulo(a, b) if fmod else a % b


@rule("Clip")
def clip(x: Value, min: Setting = None, max: Setting = None) -> Value:
    are_known = all(bound.is_constant for bound in (min, max) if isinstance(bound, Value))
    if x.dtype == FLOAT and are_known:
        low, high = _bound(min, -math.inf), _bound(max, math.inf)
        if (low, high) == (-math.inf, math.inf):
            return x
        if low <= high:
            return ops.clip(x, low=low, high=high)
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)


def _bound(setting: Setting, infinity: float) -> float:
    """Exporters write the largest float for "no bound"."""
    if setting is None or single_number(setting) * math.copysign(1, infinity) >= np.finfo(FLOAT).max:
        return infinity
    return float(single_number(setting))


@rule("Relu")
def relu(x: Value) -> Value:
    return clip(x, 0)


@rule("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    largest = np.finfo(FLOAT).max
    upper = largest if detect_positive else math.inf
    lower = -largest if detect_negative else -math.inf
    return (x > upper) | (x < lower)


@rule("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(x, alpha=alpha)


@rule("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.elu(x) if alpha == 1 else ops.relu(x) + ops.elu(clip(x, None, 0)) * alpha


@rule("Selu")
def selu(x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return elu(x, alpha=alpha) * gamma


@rule("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.relu(x) + clip(ops.elu(x / alpha) * alpha, None, 0)


@rule("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu(x, approximate=approximate == "tanh")


@rule("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)


@rule("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * ops.sigmoid(x * alpha)


@rule("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@rule("BitShift")
def bit_shift(x: Value, bits: Value, *, direction: str) -> Value:
    width = x.dtype.itemsize * 8
    powers = constant(np.left_shift(1, np.arange(width - 1)), x.dtype)
    inside = (bits >= 0) & (bits < width)
    amount = ops.cast(ops.where(inside, bits, 0), INT)
    # In two halves, because a signed type can't hold its own highest power of two.
    first, second = (ops.gather(powers, part, axis=0) for part in (amount // 2, amount - amount // 2))
    if direction == "LEFT":
        return ops.where(inside, x * first * second, 0)
    return ops.where(inside, x // first // second, -ops.cast(x < 0, x.dtype))
