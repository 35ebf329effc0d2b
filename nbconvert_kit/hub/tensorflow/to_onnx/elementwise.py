"""Operators that work on each element alone, and so in any layout."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.hub import composites
from nbconvert_kit.hub.builder import Operand
from nbconvert_kit.hub.tensorflow.analysis.facts import Fact, Free
from nbconvert_kit.hub.tensorflow.analysis.geometry import channel_axis
from nbconvert_kit.hub.tensorflow.dtypes import DType
from nbconvert_kit.hub.tensorflow.graph import Attributes
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import Laid, Permutation, Result, Tensor, constant, kernel

_LARGEST_MULTIPLIED_POWER = 64


def shared_layout(*operands: Tensor) -> Permutation:
    """The layout in which the operands can meet with the fewest moves."""
    if any(x.fact.shape is None for x in operands):
        return None
    rank = max(x.rank for x in operands)
    return next((x.permutation for x in operands if x.permutation and x.rank == rank), None)


class Formula:
    """`f.Add(x, 1)` makes a node, in which a Python number has the type `dtype`."""

    def __init__(self, builder: Emitter, dtype: DType, attrs: Attributes | None = None) -> None:
        self.builder, self.dtype, self.attrs = builder, dtype, attrs or {}

    def __getattr__(self, op: str) -> Callable[..., str]:
        def add(*inputs: Operand, **attributes: object) -> str:
            typed = (np.array(x, self.dtype) if isinstance(x, int | float) else x for x in inputs)
            [result] = self.builder.add_many(op, *typed, outputs=1, name=None, **attributes)
            return result

        return add

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"


def formula(kinds: str, compute: Callable[..., str]) -> None:
    """Enter a kernel that is `compute(f, *inputs)`, where `f` has the type of the last input."""

    @kernel(kinds)
    def translate(builder: Emitter, *operands: Tensor, attrs: Attributes) -> Laid:
        return computed(Formula(builder, operands[-1].dtype, attrs), compute, *operands)


def computed(f: Formula, compute: Callable[..., str], *operands: Tensor) -> Laid:
    layout = shared_layout(*operands)
    return Laid(compute(f, *(f.builder.laid(x, layout) for x in operands)), layout)


def _one_node(op: str, **attributes: int) -> Callable[..., str]:
    return lambda f, *operands: getattr(f, op)(*operands, **attributes)


_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Div
Elu Equal Erf Exp Floor Greater IsInf Less Log Mul Neg Reciprocal Selu Sigmoid Sign Sin Sinh Softsign Sqrt
Sub Tan Tanh"""
_OTHER_NAME = {
    "AddV2": "Add",
    "RealDiv": "Div",
    "Maximum": "Max",
    "Minimum": "Min",
    "Inv": "Reciprocal",
    "IsNan": "IsNaN",
    "Invert": "BitwiseNot",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
    "LogicalNot": "Not",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
}
for _kind in _SAME_NAME.split():
    formula(_kind, _one_node(_kind))
for _kind, _op in _OTHER_NAME.items():
    formula(_kind, _one_node(_op))


def _composite(build: Callable[..., str]) -> Callable[..., str]:
    return lambda f, *operands: build(f.builder, *operands, f.dtype)


def _truncate_divide(f: Formula, x: str, y: str) -> str:
    quotient = f.Div(x, y)
    if not f.is_float:
        return quotient
    return f.Where(f.Less(quotient, 0), f.Ceil(quotient), f.Floor(quotient))


def atan2(f: Formula, y: str, x: str) -> str:
    def is_negative(z: str) -> str:
        return f.Less(f.Add(z, f.Reciprocal(z)), 0)  # true of -0.0 too

    # 0 / 0 and inf / inf have the slope that their signs give.
    slope = f.Where(f.Equal(f.Abs(x), f.Abs(y)), f.Mul(f.Sign(x), f.Sign(y)), f.Div(y, x))
    half_turn = f.Where(is_negative(x), f.Where(is_negative(y), -math.pi, math.pi), 0)
    return f.Add(f.Atan(slope), half_turn)


def _log1p(f: Formula, x: str) -> str:
    # Dividing by what 1 + x really added makes up for its rounding, which is all of a tiny x.
    total = f.Add(x, 1)
    added = f.Sub(total, 1)
    correction = f.Where(f.Equal(added, x), 1, f.Div(x, added))
    return f.Where(f.Equal(added, 0), x, f.Mul(f.Log(total), correction))


def _softplus(f: Formula, x: str) -> str:
    if f.dtype != np.float64:
        return f.Softplus(x)
    # onnxruntime has only log(1 + exp(x)) for this type, which overflows.
    return f.Add(f.Max(x, 0), _log1p(f, f.Exp(f.Neg(f.Abs(x)))))


def _squared_difference(f: Formula, x: str, y: str) -> str:
    difference = f.Sub(x, y)
    return f.Mul(difference, difference)


def _add_all(f: Formula, *terms: str) -> str:
    return f.Sum(*terms) if f.is_float else functools.reduce(f.Add, terms)


formula("Relu", lambda f, x: f.Identity(x) if f.dtype.kind == "u" else f.Relu(x))
formula("Relu6", lambda f, x: f.Clip(x, 0, 6))
formula("LeakyRelu", lambda f, x: f.LeakyRelu(x, alpha=float(f.attrs.get("alpha", 0.2))))
formula("Softplus", _softplus)
formula("Round Rint", lambda f, x: f.Round(x) if f.is_float else f.Identity(x))
formula("Square", lambda f, x: f.Mul(x, x))
formula("Rsqrt", lambda f, x: f.Reciprocal(f.Sqrt(x)))
formula("Erfc", lambda f, x: f.Sub(1, f.Erf(x)))
formula("Expm1", lambda f, x: f.Mul(f.Tanh(f.Mul(x, 0.5)), f.Add(f.Exp(x), 1)))
formula("Log1p", _log1p)
formula("IsFinite", lambda f, x: f.Not(f.Or(f.IsInf(x), f.IsNaN(x))))
formula("NotEqual", lambda f, x, y: f.Not(f.Equal(x, y)))
formula("SquaredDifference", _squared_difference)
formula("TruncateDiv", _truncate_divide)
formula("FloorMod", _composite(composites.floor_mod))
formula("Mod TruncateMod", _one_node("Mod", fmod=1))
formula("DivNoNan", lambda f, x, y: f.Where(f.Equal(y, 0), 0, f.Div(x, y)))
formula("MulNoNan", lambda f, x, y: f.Where(f.Equal(y, 0), 0, f.Mul(x, y)))
formula("Xdivy", lambda f, x, y: f.Where(f.Equal(x, 0), 0, f.Div(x, y)))
formula("Xlogy", lambda f, x, y: f.Where(f.Equal(x, 0), 0, f.Mul(x, f.Log(y))))
formula("ClipByValue", lambda f, x, low, high: f.Max(f.Min(x, high), low))
formula("Atan2", atan2)
formula("AddN", _add_all)
formula("SelectV2", _composite(composites.where))


@kernel("FloorDiv")
def floor_divide(builder: Emitter, x: Tensor, y: Tensor) -> Laid:
    rounds_down_anyway = _is_natural(x) and _is_natural(y)
    divide = _one_node("Div") if rounds_down_anyway else _composite(composites.floor_divide)
    return computed(Formula(builder, y.dtype), divide, x, y)


def _is_natural(x: Tensor) -> bool:
    """Whether it is known to hold integers that aren't negative, as sizes do."""
    if x.dtype.kind != "i" or x.fact.value is None:
        return x.dtype.kind == "u"
    if x.fact.is_constant:
        return bool((x.value >= 0).all())
    return all(number.is_size if isinstance(number, Free) else number >= 0 for number in x.fact.value.flat)


@kernel("Pow")
def power(builder: Emitter, x: Tensor, exponent: Tensor) -> Laid:
    f = Formula(builder, x.dtype)
    is_one_number = exponent.fact.is_constant and exponent.shape == ()
    if f.is_float or not is_one_number or not 1 < exponent.value.item() <= _LARGEST_MULTIPLIED_POWER:
        return computed(f, _one_node("Pow"), x, exponent)
    # Runtimes raise integers as floats, which rounds large results.
    factors = [builder.held(x)] * exponent.value.item()
    return Laid(functools.reduce(f.Mul, factors), x.permutation)


@kernel("Select")
def select(builder: Emitter, condition: Tensor, x: Tensor, y: Tensor) -> Laid:
    chooses_rows = len(condition.fact.shape or ()) == 1 and x.rank > 1
    if chooses_rows:
        rows = builder.add("Unsqueeze", condition, list(range(1, x.rank)))
        condition = Tensor(Fact(condition.dtype, condition.shape + (1,) * (x.rank - 1)), rows)
    return computed(Formula(builder, y.dtype), _composite(composites.where), condition, x, y)


@kernel("Cast")
def cast(builder: Emitter, x: Tensor) -> Result:
    dtype = builder.result.dtype
    if x.fact.is_constant:  # weights that are stored in half precision
        return replace(x, fact=Fact(dtype, x.shape, x.value.astype(dtype)))
    if x.dtype == dtype:
        return x
    return Laid(builder.cast(x.name, dtype), x.permutation)


@kernel("BiasAdd BiasAddV1")
def bias_add(builder: Emitter, x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Laid:
    if data_format[1] == "C" and x.rank > 2:
        trailing_axes = x.rank - 1 - channel_axis(x.rank, data_format)
        shape = bias.shape + (1,) * trailing_axes
        if bias.fact.is_constant:
            bias = constant(bias.value.reshape(-1, *[1] * trailing_axes), bias.name)
        else:
            bias = Tensor(Fact(bias.dtype, shape), builder.reshaped(bias, shape))
    return computed(Formula(builder, bias.dtype), _one_node("Add"), x, bias)


@kernel("RandomUniform RandomStandardNormal StatelessRandomUniformV2 StatelessRandomNormalV2")
def random(builder: Emitter, shape: Tensor, *seeds: Tensor) -> str:
    if seeds and all(seed.fact.is_constant for seed in seeds):
        raise UnsupportedError(
            "gives the same numbers on every run, which only TensorFlow's generator can do"
        )
    op = "RandomUniformLike" if "Uniform" in builder.kind else "RandomNormalLike"
    return builder.add(op, builder.filled(shape, 0, builder.result.dtype))
