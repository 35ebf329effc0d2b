"""Arithmetic, activations and reductions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.coreml.op_names import BINARY, REDUCTIONS, UNARY
from nbconvert_kit.formats.coreml.to_onnx.builder import Builder, Value, widened
from nbconvert_kit.formats.coreml.to_onnx.table import OPERATORS, reads
from nbconvert_kit.formats.coreml.values import DTYPE_NAMES
from nbconvert_kit.hub import composites


def _same_operator(op: str) -> Callable[..., Value]:
    def rule(builder: Builder, x: Value, y: Value | None = None) -> Value:
        return builder.add(op, x, y)

    return rule


def _reduction(op: str) -> Callable[..., Value]:
    def rule(
        builder: Builder, x: Value, *, axes: Sequence[int] | None = None, keep_dims: bool = False
    ) -> Value:
        return builder.add(op, x, axes, keepdims=keep_dims)

    return rule


def _arg_reduction(op: str) -> Callable[..., Value]:
    def rule(builder: Builder, x: Value, *, axis: int = -1, keep_dims: bool = False) -> Value:
        return builder.cast(builder.add(op, x, axis=axis, keepdims=keep_dims), np.int32)

    return rule


OPERATORS.update({name: _same_operator(op) for op, name in (UNARY | BINARY).items()})
OPERATORS.update({name: _reduction(op) for op, name in REDUCTIONS.items()})
OPERATORS.update(reduce_argmax=_arg_reduction("ArgMax"), reduce_argmin=_arg_reduction("ArgMin"))


def _per_channel(builder: Builder, x: Value, values: Array) -> Array:
    return values.reshape(-1, *[1] * (builder.rank(x) - 2))


def _shifted(builder: Builder, x: Value, amount: float) -> Value:
    return builder.add("Add", x, builder.like(x, amount)) if amount else x


@reads("cast")
def cast(builder: Builder, x: Value, *, dtype: str) -> Value:
    declared = DTYPE_NAMES[dtype]
    if declared.kind in "iu" and declared != widened(declared):
        x = builder.cast(x, declared)  # so that it wraps around at 16 bits
        return builder.cast(x, widened(declared))
    return x if builder.spec(x).dtype == widened(declared) else builder.cast(x, widened(declared))


@reads("not_equal")
def not_equal(builder: Builder, x: Value, y: Value) -> Value:
    return builder.add("Not", builder.add("Equal", x, y))


@reads("floor_div")
def floor_div(builder: Builder, x: Value, y: Value) -> Value:
    return composites.floor_divide(builder, x, y, builder.dtype(x))


@reads("mod")
def mod(builder: Builder, x: Value, y: Value) -> Value:
    return composites.floor_mod(builder, x, y, builder.dtype(x))


@reads("select")
def select(builder: Builder, cond: Value, a: Value, b: Value) -> Value:
    return composites.where(builder, cond, a, b, builder.dtype(a))


@reads("square")
def square(builder: Builder, x: Value) -> Value:
    return builder.add("Mul", x, x)


@reads("exp2")
def exp2(builder: Builder, x: Value) -> Value:
    return builder.add("Pow", builder.like(x, 2), x)


@reads("inverse")
def inverse(builder: Builder, x: Value, *, epsilon: float = 1e-4) -> Value:
    return builder.add("Reciprocal", _shifted(builder, x, epsilon))


@reads("log")
def log(builder: Builder, x: Value, *, epsilon: float = 1e-45) -> Value:
    if not 0 < epsilon < np.finfo(np.float32).tiny:
        return builder.add("Log", _shifted(builder, x, epsilon))
    # The default is a subnormal number. It matters only at zero, and many runtimes would flush it.
    return builder.add("Where", builder.add("Equal", x, 0.0), math.log(epsilon), builder.add("Log", x))


@reads("rsqrt")
def rsqrt(builder: Builder, x: Value, *, epsilon: float = 1e-12) -> Value:
    return builder.add("Reciprocal", builder.add("Sqrt", _shifted(builder, x, epsilon)))


@reads("clip")
def clip(builder: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return builder.add("Clip", x, builder.like(x, alpha), builder.like(x, beta))


@reads("threshold")
def threshold(builder: Builder, x: Value, *, alpha: float) -> Value:
    return builder.add("Clip", x, builder.like(x, alpha))


@reads("relu6")
def relu6(builder: Builder, x: Value) -> Value:
    return clip(builder, x, alpha=0, beta=6)


@reads("leaky_relu")
def leaky_relu(builder: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return builder.add("LeakyRelu", x, alpha=alpha)


@reads("clamped_relu")
def clamped_relu(builder: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return builder.add("Min", leaky_relu(builder, x, alpha=alpha), beta)


@reads("thresholded_relu")
def thresholded_relu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return builder.add("Where", builder.add("Less", x, alpha), 0.0, x)


@reads("prelu")
def prelu(builder: Builder, x: Value, alpha: Array) -> Value:
    return builder.add("PRelu", x, _per_channel(builder, x, alpha))


@reads("elu")
def elu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return builder.add("Elu", x, alpha=alpha)


@reads("gelu")
def gelu(builder: Builder, x: Value, *, mode: str = "EXACT") -> Value:
    if mode == "SIGMOID_APPROXIMATION":
        return builder.add("Mul", x, builder.add("Sigmoid", builder.add("Mul", x, 1.702)))
    return builder.add("Gelu", x, approximate={"EXACT": "none", "TANH_APPROXIMATION": "tanh"}[mode])


@reads("silu")
def silu(builder: Builder, x: Value) -> Value:
    return builder.add("Mul", x, builder.add("Sigmoid", x))


@reads("sigmoid_hard")
def sigmoid_hard(builder: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return builder.add("HardSigmoid", x, alpha=alpha, beta=beta)


@reads("linear_activation")
def linear_activation(builder: Builder, x: Value, *, alpha: float, beta: float = 0.0) -> Value:
    scaled = x if alpha == 1 else builder.add("Mul", x, alpha)
    return builder.add("Add", scaled, beta) if beta else scaled


@reads("scaled_tanh")
def scaled_tanh(builder: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return builder.add("Mul", builder.add("Tanh", builder.add("Mul", x, beta)), alpha)


@reads("softplus_parametric")
def softplus_parametric(builder: Builder, x: Value, alpha: Array, beta: Array) -> Value:
    scaled = builder.add("Mul", x, _per_channel(builder, x, beta))
    return builder.add("Mul", builder.add("Softplus", scaled), _per_channel(builder, x, alpha))


@reads("softmax")
def softmax(builder: Builder, x: Value, *, axis: int = -1) -> Value:
    return builder.add("Softmax", x, axis=axis)


@reads("cumsum")
def cumsum(
    builder: Builder, x: Value, *, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> Value:
    return builder.add("CumSum", x, axis, exclusive=exclusive, reverse=reverse)


@reads("quantize")
def quantize(
    builder: Builder,
    input: Value,
    scale: Array,
    zero_point: Value | None = None,
    *,
    output_dtype: str,
    axis: int | None = None,
) -> Value:
    zero = np.zeros(scale.shape, DTYPE_NAMES[output_dtype]) if zero_point is None else zero_point
    return builder.add("QuantizeLinear", input, scale, zero, axis=axis)


@reads("dequantize")
def dequantize(
    builder: Builder, input: Value, scale: Array, zero_point: Value | None = None, *, axis: int | None = None
) -> Value:
    return builder.add("DequantizeLinear", input, scale, zero_point, axis=axis)
