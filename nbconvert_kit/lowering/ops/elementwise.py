"""Operators on each element.

In a node, operands share one dtype, and each has the result's rank or is a scalar.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from nbconvert_kit.core.specs import Array
from nbconvert_kit.lowering.graph import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    Attribute,
    Dim,
    Dtype,
    Number,
    Operand,
    ShapeError,
    Value,
    constant,
    core,
    make,
)
from nbconvert_kit.lowering.ops.folding import OnArrays, fold, per_element
from nbconvert_kit.lowering.ops.movement import expand, reshape, with_rank
from nbconvert_kit.lowering.sizes import is_size, same

__all__ = [
    "ELEMENTWISE", "absolute", "add", "atan", "broadcast_shape", "cast", "ceil", "clip", "cos", "elu",
    "equal", "erf", "exp", "floor", "gelu", "hard_swish", "leaky_relu", "log", "maximum", "minimum",
    "multiply", "number", "prelu", "relu", "round_even", "rounded", "rounded_as_it_runs", "rsqrt",
    "sigmoid", "sign", "sin", "softplus", "sqrt", "tanh", "where",
]  # fmt: skip

ELEMENTWISE: set[str] = {"Cast", "RoundedAsItRuns", "Where"}
_COMMUTATIVE = ("Add", "Mul", "Max", "Min", "Equal", "And", "Or")
_erf = np.vectorize(math.erf, otypes=[np.float64])


def number(value: Operand) -> Number:
    """The number in a constant of one element, or else None."""
    data = value.data if type(value) is Value else None
    return data.item() if data is not None and data.size == 1 else None


def broadcast_shape(*shapes: Sequence[Dim]) -> tuple[Dim | None, ...]:
    """None where free sizes meet, since either may turn out to be 1."""
    sizes_from_last = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(map(_broadcast_size, sizes_from_last))[::-1]


def _broadcast_size(sizes: Sequence[Dim]) -> Dim | None:
    known = 1
    free: list[Dim] = []
    for size in sizes:
        if type(size) is not int:
            free.append(size)
        elif known == 1:
            known = size
        elif size not in (1, known):
            raise ShapeError(f"can't broadcast sizes {sorted([known, size])} together")
    if known != 1 or not free:
        return known
    return free[0] if all(same(free[0], size) for size in free[1:]) else None


def _as_values(left: Operand, right: Operand) -> tuple[Value, Value]:
    """A Python number takes the type of the Value beside it."""
    if type(left) is Value:
        return left, (right if type(right) is Value else constant(right, left.dtype))
    if type(right) is Value:
        return constant(left, right.dtype), right
    return constant(left), constant(right)


def _apply(
    op: str, function: OnArrays, inputs: Sequence[Value], dtype: Dtype, **attributes: Attribute
) -> Value:
    shape = inputs[0].shape if len(inputs) == 1 else broadcast_shape(*[value.shape for value in inputs])
    known = fold(functools.partial(function, **attributes), inputs, dtype, shape)
    if known is None:
        known = per_element(op, inputs, shape, **attributes)
    if known is not None:
        return known
    return make(op, _aligned(inputs, len(shape)), dtype, shape, **attributes)


def _aligned(inputs: Sequence[Value], rank: int) -> list[Value]:
    """Each with the result's rank, or as a scalar. One number is a scalar if another input gives the rank."""
    aligned = [with_rank(value, rank) if value.rank else value for value in inputs]
    for position, value in enumerate(aligned):
        is_one_number = value.rank and number(value) is not None
        if is_one_number and any(other.rank and not other.is_constant for other in aligned):
            aligned[position] = reshape(value, ())
    return aligned


def _unary(op: str, function: OnArrays) -> Callable[..., Value]:
    def build(x: Value, **attributes: Attribute) -> Value:
        return _apply(op, function, [x], x.dtype, **attributes)

    ELEMENTWISE.add(op)
    return core(op)(build)


def _binary(
    op: str, function: OnArrays, dtype: Dtype | None = None, neutral: int | None = None
) -> Callable[[Operand, Operand], Value]:
    """`dtype` is the result's, if not the operands'. A right operand of `neutral` changes nothing."""

    def build(left: Operand, right: Operand) -> Value:
        left, right = _as_values(left, right)
        if op in _COMMUTATIVE and left.is_constant and not right.is_constant:
            left, right = right, left  # patterns then find a constant on the right
        if left.dtype != right.dtype:
            raise ShapeError(f"mixes {left.dtype} with {right.dtype}")
        if neutral is not None and right.rank <= left.rank and number(right) == neutral:
            return left
        if op == "Equal" and _is_negative_scalar(right) and is_size(left):
            return constant(False)  # exporters look for -1 in shapes
        return _apply(op, function, [left, right], left.dtype if dtype is None else dtype)

    ELEMENTWISE.add(op)
    return core(op)(build)


def _is_negative_scalar(value: Value) -> bool:
    return value.is_constant and not value.rank and value.item() < 0


def _gelu(x: Array, approximate: bool) -> Array:
    curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate else _erf(x / math.sqrt(2))
    return 0.5 * x * (1 + curve)


_absolute = _unary("Abs", np.abs)
negative = _unary("Neg", np.negative)
logical_not = _unary("Not", np.logical_not)
_sign = _unary("Sign", np.sign)
floor = _unary("Floor", np.floor)
ceil = _unary("Ceil", np.ceil)
round_even = _unary("Round", np.rint)
sqrt = _unary("Sqrt", np.sqrt)
rsqrt = _unary("Rsqrt", lambda x: 1 / np.sqrt(x))
exp = _unary("Exp", np.exp)
log = _unary("Log", np.log)
sin = _unary("Sin", np.sin)
cos = _unary("Cos", np.cos)
atan = _unary("Atan", np.arctan)
tanh = _unary("Tanh", np.tanh)
erf = _unary("Erf", _erf)
sigmoid = _unary("Sigmoid", lambda x: 1 / (1 + np.exp(-x)))
softplus = _unary("Softplus", lambda x: np.logaddexp(x, 0))
elu = _unary("Elu", lambda x: np.where(x > 0, x, np.expm1(x)))
hard_swish = _unary("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1))
gelu = _unary("Gelu", _gelu)
leaky_relu = _unary("LeakyRelu", lambda x, alpha: np.where(x > 0, x, alpha * x))
clip = _unary("Clip", lambda x, low, high: np.clip(x, low, high))
"""On floats. `low` and `high` are Python floats and may be infinite: ReLU is Clip(0, inf)."""
rounded = _unary(
    "Rounded", lambda x, scale, low, high: np.rint(x / np.float32(scale)).clip(low, high) * scale
)
"""To the nearest multiple of `scale` from `low` to `high` times it: what quantized integers can stand for."""


@core("RoundedAsItRuns")
def rounded_as_it_runs(x: Value) -> Value:
    """Dynamic quantization, to 256 steps that span its values. Kept only by a target whose layers do it."""
    return make("RoundedAsItRuns", [x], x.dtype, x.shape)


add = _binary("Add", np.add, neutral=0)
subtract = _binary("Sub", np.subtract, neutral=0)
multiply = _binary("Mul", np.multiply, neutral=1)
divide = _binary("Div", np.divide, neutral=1)
"""On floats."""
floor_divide = _binary("FloorDiv", np.floor_divide, neutral=1)
"""On integers."""
modulo = _binary("Mod", np.mod)
"""With the sign of the divisor, as in Python."""
power = _binary("Pow", np.power, neutral=1)
maximum = _binary("Max", np.maximum)
minimum = _binary("Min", np.minimum)
prelu = _binary("PRelu", lambda x, slope: np.where(x > 0, x, slope * x))
equal = _binary("Equal", np.equal, BOOL)
less = _binary("Less", np.less, BOOL)
less_or_equal = _binary("LessOrEqual", np.less_equal, BOOL)
logical_and = _binary("And", np.logical_and, neutral=True)
logical_or = _binary("Or", np.logical_or, neutral=False)


# Abs and Sign nodes are never unsigned, so a target may build them by negating.
def absolute(x: Value) -> Value:
    return x if x.dtype.kind == "u" else _absolute(x)


def sign(x: Value) -> Value:
    return cast(x > 0, x.dtype) if x.dtype.kind == "u" else _sign(x)


def relu(x: Value) -> Value:
    return clip(x, low=0.0, high=math.inf)


@core("Cast")
def cast(x: Operand, to: DTypeLike) -> Value:
    """Floats become integers by dropping the fraction."""
    dtype = np.dtype(to)
    if type(x) is not Value:
        return constant(x, dtype)
    if x.dtype == dtype:
        return x
    for earlier in x.operands("Cast"):
        rounds_further = (x.dtype, dtype) == (DOUBLE, FLOAT)
        if rounds_further or _casts_exactly(earlier, x.dtype):
            return cast(earlier, dtype)
    return _apply("Cast", lambda array, to: array.astype(to), [x], dtype, to=dtype)


def _casts_exactly(x: Value, dtype: Dtype) -> bool:
    if x.dtype == INT and dtype.kind == "f":  # NumPy calls this safe
        return False
    return np.can_cast(x.dtype, dtype) or (dtype == np.int32 and is_size(x))


@core("Where")
def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    if_true, if_false = _as_values(if_true, if_false)
    if condition.data is not None and (condition.data.all() or not condition.data.any()):
        shape = broadcast_shape(condition.shape, if_true.shape, if_false.shape)
        if None not in shape:
            return expand(if_true if condition.data.all() else if_false, shape)
    return _apply("Where", np.where, [condition, if_true, if_false], if_true.dtype)
