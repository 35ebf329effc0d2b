"""Elementwise operators, norms and running totals from simpler ones."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import INT, Value
from nbconvert_kit.lowering.sizes import fixed, is_size

# Fitted by weighted least squares: erf(x) = tanh(x P(x²)) up to |x| = 4, and atan(x) = x Q(x²) up to 1.
_ERF = (1.12837924, 0.102769309, -1.92363775e-4, -6.19357562e-4, 8.74877111e-5, -5.64563055e-6, 1.40624594e-7)
_ATAN = (
    0.999999984,
    -0.333330666,
    0.199924808,
    -0.142025521,
    0.106366886,
    -0.0749531401,
    0.0425861096,
    -0.0160041275,
    0.00283384076,
)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def erf(x: Value) -> Value:
    x = ops.clip(x, low=-4.0, high=4.0)
    return ops.tanh(x * polynomial(x * x, _ERF))


def atan(x: Value) -> Value:
    """Beyond 1, it is the complement of the angle of the reciprocal."""
    size = ops.absolute(x)
    small = ops.minimum(size, 1) / ops.maximum(size, 1)
    angle = small * polynomial(small * small, _ATAN)
    return ops.where(size > 1, math.pi / 2 - angle, angle) * ops.sign(x)


def log1p(x: Value) -> Value:
    series = x * polynomial(x, [1, -1 / 2, 1 / 3, -1 / 4, 1 / 5])
    return ops.where(ops.absolute(x) > 0.04, ops.log(x + 1), series)


def expm1(x: Value) -> Value:
    series = x * polynomial(x, [1, 1 / 2, 1 / 6, 1 / 24, 1 / 120])
    return ops.where(ops.absolute(x) > 0.1, ops.exp(x) - 1, series)


def _half_exp(x: Value) -> Value:
    """Halved first, since exp(x) overflows before its half does."""
    return ops.exp(x - math.log(2))


def cosh(x: Value) -> Value:
    return _half_exp(x) + _half_exp(-x)


def sinh(x: Value) -> Value:
    series = x * polynomial(x * x, [1, 1 / 6, 1 / 120, 1 / 5040])
    return ops.where(ops.absolute(x) > 0.5, _half_exp(x) - _half_exp(-x), series)


def _log_of_sum(x: Value, root: Value) -> Value:
    """log(x + root), where `root` is the square root of x² ± 1. For a large x, that overflows."""
    return ops.where(x > 2**12, ops.log(x) + math.log(2), ops.log(x + root))


def acosh(x: Value) -> Value:
    return _log_of_sum(x, ops.sqrt((x - 1) * (x + 1)))


def asinh(x: Value) -> Value:
    size = ops.absolute(x)
    series = x * polynomial(x * x, [1, -1 / 6, 3 / 40])
    return ops.where(size < 0.1, series, ops.sign(x) * _log_of_sum(size, ops.sqrt(x * x + 1)))


def negative_part(x: Value) -> Value:
    return ops.clip(x, low=-math.inf, high=0.0)


def in_reverse_order(x: Value) -> Value:
    """Maps the least value to the greatest, and is its own inverse. The least integer can't be negated."""
    if x.dtype.kind == "f":
        return -x
    return (-1 if x.dtype.kind == "i" else ops.extreme(x.dtype, 1)) - x


def argmax(x: Value, *, axis: int) -> Value:
    """The least of the positions that hold the maximum."""
    size = x.shape[axis]
    is_below = x < ops.reduce_max(x, [axis])
    positions = ops.along(ops.arange(size), axis, x.rank)
    return ops.reduce_min(ops.cast(is_below, INT) * size + positions, [axis])


def divide(dividend: Value, divisor: Value) -> Value | None:
    """Only by a constant."""
    return dividend * (1 / divisor) if divisor.is_constant else None


def prelu(x: Value, slope: Value) -> Value:
    if slope.data is not None and np.isfinite(slope.data).all():
        return ops.maximum(x, 0) + ops.minimum(x, 0) * slope
    return ops.where(x > 0, x, x * slope)


def gelu(x: Value, *, approximate: bool) -> Value:
    if approximate:
        return x * ops.sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * (ops.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def softplus(x: Value) -> Value:
    return ops.relu(x) + log1p(ops.exp(-ops.absolute(x)))


def clip(x: Value, *, low: float, high: float) -> Value:
    x = x if low == -math.inf else ops.maximum(x, low)
    return x if high == math.inf else ops.minimum(x, high)


def round_even(x: Value) -> Value:
    below = ops.floor(x)
    fraction = x - below
    is_odd = ops.floor(below * 0.5) * 2 < below
    goes_up = (fraction > 0.5) | (is_odd & (fraction >= 0.5))
    return below + ops.cast(goes_up, x.dtype)


def truncated_divide(a: Value, b: Value) -> Value:
    """Integer division that rounds towards zero."""
    if a.dtype.kind == "u" or (is_size(a) and is_size(b)):
        return a // b
    floored = a // b
    was_rounded_down = (floored < 0) & ~ops.equal(a % b, 0)
    return floored + ops.cast(was_rounded_down, a.dtype)


def truncated_modulo(a: Value, b: Value) -> Value:
    """The remainder with the sign of the dividend, as C's fmod."""
    if a.dtype.kind == "f":
        return ops.absolute(a) % ops.absolute(b) * ops.sign(a)
    floored = a % b
    if a.dtype.kind == "u":
        return floored
    return ops.where(_have_opposite_signs(floored, a), floored - b, floored)


def _have_opposite_signs(a: Value, b: Value) -> Value:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


def modulo(a: Value, b: Value) -> Value:
    """For floats, `a - floor(a / b) * b` rounds twice, and makes 1 % 0.1 come out as 0 and not 0.1."""
    if a.dtype.kind != "f":
        return a - a // b * b
    if b.data is not None and (np.abs(np.frexp(b.data)[0]) == 0.5).all():  # powers of two never round
        return a - ops.floor(a / b) * b
    dividend, divisor = ops.absolute(a), ops.absolute(b)
    rest = dividend
    for _ in range(2):  # each takes 23 bits off the quotient
        rest = _minus_product(rest, ops.floor(rest / divisor), divisor)
    rest = ops.where(rest < 0, rest + divisor, rest)
    rest = ops.where(dividend < divisor, dividend, rest) * ops.sign(a)  # the divisor may be infinite
    return ops.where(_have_opposite_signs(rest, b), rest + b, rest)


def _minus_product(x: Value, a: Value, b: Value) -> Value:
    """`x - a * b` without rounding, where the two nearly cancel. This is Dekker's product."""
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    product = a * b
    rounding_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return x - product - rounding_error


def _halves(x: Value) -> tuple[Value, Value]:
    """Two float32 numbers of 12 bits each that add up to `x`, so that their products are exact."""
    small = x * 2**-13  # so that nothing overflows, in float16 either
    scaled = small * (2**12 + 1)
    high = (scaled - (scaled - small)) * 2**13
    return high, x - high


def softmax(x: Value, *, axis: int) -> Value:
    powers = ops.exp(x - ops.reduce_max(x, [axis]))
    return powers / ops.reduce_sum(powers, [axis])


def dense(x: Value, weight: Value, bias: Value | None = None) -> Value:
    y = ops.matmul(x, ops.with_rank(weight, x.rank), transpose_b=True)
    return y if bias is None else y + bias


def standardised(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    centred = x - ops.reduce_mean(x, axes)
    return centred * ops.rsqrt(ops.reduce_mean(centred * centred, axes) + epsilon)


def layer_norm(x: Value, scale: Value | None, bias: Value | None, *, axis: int, epsilon: float) -> Value:
    y = standardised(x, [axis], epsilon)
    y = y if scale is None else y * ops.along(scale, axis, x.rank)
    return y if bias is None else y + ops.along(bias, axis, x.rank)


def batch_norm_terms(
    scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float
) -> tuple[Value, Value]:
    """The factor and the shift that a batch norm amounts to."""
    factor = scale / ops.sqrt(variance + epsilon)
    return factor, bias - mean * factor


def batch_norm(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, axis: int, epsilon: float
) -> Value:
    factor, shift = batch_norm_terms(scale, bias, mean, variance, epsilon)
    return x * ops.along(factor, axis, x.rank) + ops.along(shift, axis, x.rank)


def running(combine: Callable[[Value, Value], Value], x: Value, axis: int, neutral: int) -> Value:
    """A running total in log2(size) steps, each of which reaches twice as far back."""
    size, reach = fixed(x.shape[axis]), 1
    while reach < size:
        x = combine(x, ops.pad_axis(ops.slice_axis(x, axis, 0, size - reach), axis, reach, 0, neutral))
        reach *= 2
    return x
