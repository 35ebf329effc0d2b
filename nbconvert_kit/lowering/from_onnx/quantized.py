"""ONNX's quantized operators, as float32 layers on values that lie on the source's steps.

A weight becomes real numbers that remember their steps. An activation that is quantized and dequantized
becomes one Rounded node, which `passes/rounding.py` fits to the target.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.hub.proto import TensorProto
from nbconvert_kit.hub.values import PLAIN_DTYPES
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas.rounding import steps_that_span
from nbconvert_kit.lowering.from_onnx.products import matmul
from nbconvert_kit.lowering.from_onnx.registry import Setting, rule
from nbconvert_kit.lowering.from_onnx.windows import conv
from nbconvert_kit.lowering.graph import (
    FLOAT,
    Dtype,
    Operand,
    ShapeError,
    UnsupportedError,
    Value,
    core,
    make,
)
from nbconvert_kit.lowering.quantized_weights import real_weight
from nbconvert_kit.lowering.rebuild import build
from nbconvert_kit.lowering.sizes import are_fixed

_LARGEST_CENTRED = 255
"""The largest magnitude of a byte less its zero point."""
_EXACT_IN_FLOAT32 = 2**24
_MOVING = {
    *("Cast", "Concat", "Expand", "Gather", "MaxPool", "Pad"),
    *("Reshape", "Reverse", "Slice", "Tile", "Transpose"),
}
"""They do the same to integers as to the real numbers that those stand for."""


@core("Integers")
def _integers(integers: Value, real: Value | None, scale: Value, zero: Value | None) -> Value:
    """`integers` as they are, with a record that this scale and zero point make `real` of them."""
    return make("Integers", [integers, real, scale, zero], integers.dtype, integers.shape)


def _spread(parameter: Value | None, x: Value, axis: int, block_size: int = 0) -> Operand:
    """A scale or zero point as floats that broadcast against `x`."""
    if parameter is None:
        return 0
    parameter = ops.cast(parameter, FLOAT)
    if block_size:
        return ops.gather(parameter, ops.arange(x.shape[axis]) // block_size, axis=axis % x.rank)
    if parameter.shape in ((), (1,)):
        return ops.reshape(parameter, ())
    return ops.along(parameter, axis, x.rank) if parameter.rank == 1 else parameter


def _centred(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    return ops.cast(x, FLOAT) - _spread(zero, x, axis, block_size)


@rule("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    dtype = PLAIN_DTYPES.get(output_dtype or TensorProto.UINT8) if zero is None else zero.dtype
    if dtype is None or dtype.kind not in "iu":
        raise UnsupportedError("makes a type narrower than a byte, or a small float")
    x, real = ops.cast(x, FLOAT), None
    step, zero_point = ops.number(scale), 0 if zero is None else ops.number(zero)
    if not x.is_constant and step and 0 < step < math.inf and zero_point is not None:
        limits = np.iinfo(dtype)
        x = real = ops.rounded(x, scale=step, low=limits.min - zero_point, high=limits.max - zero_point)
    integers = _quantized(x, _spread(scale, x, axis, block_size), _spread(zero, x, axis, block_size), dtype)
    return integers if integers.is_constant else _integers(integers, real, scale, zero)


def _quantized(x: Value, scale: Operand, zero: Operand, dtype: Dtype) -> Value:
    limits = np.iinfo(dtype)
    shifted = ops.round_even(x / scale) + zero
    return ops.cast(ops.clip(shifted, low=float(limits.min), high=float(limits.max)), dtype)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> list[Value]:
    scale, zero = steps_that_span(x)
    integers = _quantized(x, scale, zero, np.dtype(np.uint8))
    zero = ops.cast(zero, np.uint8)
    if not integers.is_constant:
        integers = _integers(integers, ops.rounded_as_it_runs(x), scale, zero)
    return [integers, scale, zero]


@rule("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    if x.is_constant and scale.is_constant and (zero is None or zero.is_constant):
        return _stored_weight(x, scale, zero, axis, block_size)
    is_per_tensor = all(value is None or value.shape in ((), (1,)) for value in (scale, zero))
    real = _real_numbers(x, scale, zero, x.dtype) if is_per_tensor else None
    if real is not None:
        return real
    return _centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)


def _stored_weight(x: Value, scale: Value, zero: Value | None, axis: int, block_size: int) -> Value:
    assert x.data is not None and scale.data is not None
    zeros = np.int8(0) if zero is None or zero.data is None else zero.data
    scales, zero_points = np.broadcast_arrays(scale.data, zeros)
    if scales.size == 1 or not block_size:
        scales, zero_points, block_size = scales.ravel(), zero_points.ravel(), 0
    axis = axis % x.rank if scales.size > 1 else 0
    if not block_size and scales.size > 1 and scales.size != x.shape[axis]:
        raise ShapeError(f"has {scales.size} scales for an axis of size {x.shape[axis]}")
    return real_weight(x.data, Quantization(scales, zero_points, axis, block_size), x.weight)


def _real_numbers(x: Value, scale: Value, zero: Value | None, dtype: Dtype) -> Value | None:
    """What the integers stand for, if they were only moved since they were quantized with these steps."""
    node, step, zero_point = x.node, ops.number(scale), 0 if zero is None else ops.number(zero)
    are_steps_fixed = step is not None and step > 0 and zero_point is not None
    if x.is_constant:
        return _stored_weight(x, scale, zero, 0, 0) if are_steps_fixed else None
    if node is None or x.dtype not in (dtype, FLOAT):
        return None
    if node.op == "Integers":
        _, real, own_scale, own_zero = node.inputs
        return real if _is_same(scale, own_scale) and _is_same(zero, own_zero) else None
    is_nearest = node.op == "Resize" and node["mode"] == "nearest"
    if not are_steps_fixed or not (node.op in _MOVING or node.op == "Clip" or is_nearest):
        return None
    count = len(node.inputs) if node.op == "Concat" else 1
    if any(part.dtype == FLOAT and part.is_constant for part in node.inputs[:count]):
        return None
    parts = [_real_numbers(part, scale, zero, dtype) for part in node.inputs[:count]]
    if any(part is None for part in parts):
        return None
    if node.op == "Cast":
        return parts[0]
    levels = {key: node[key] for key in ("value", "low", "high") if key in node.attributes}
    settings = {key: (level - zero_point) * step for key, level in levels.items()}
    return build(node, [*parts, *node.inputs[count:]], **settings)


def _is_same(first: Value | None, second: Value | None) -> bool:
    """For two scales or two zero points. One that is left out is 0."""
    numbers = [0 if value is None else ops.number(value) for value in (first, second)]
    return first is second or (numbers[0] is not None and numbers[0] == numbers[1])


@rule("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    weight = _centred(b, b_zero, -1)
    gain = _largest_gain(weight, [max(weight.rank - 2, 0)])
    return _exact_sums(lambda digits: matmul(digits, weight), _centred(a, a_zero, -2), gain)


@rule("ConvInteger")
def conv_integer(
    x: Value, weight: Value, zero: Value | None = None, weight_zero: Value | None = None, **geometry: Setting
) -> Value:
    kernel = _centred(weight, weight_zero, 0)
    gain = _largest_gain(kernel, range(1, kernel.rank))
    return _exact_sums(lambda digits: conv(digits, kernel, **geometry), _centred(x, zero, 1), gain)


def _largest_gain(weight: Value, summed_axes: Sequence[int]) -> float:
    """The most that a sum can reach on inputs of magnitude 1."""
    if weight.data is not None:
        return float(np.abs(weight.data).sum(tuple(summed_axes), np.float64).max(initial=0))
    sizes = [weight.shape[axis] for axis in summed_axes]
    return _LARGEST_CENTRED * math.prod(sizes) if are_fixed(*sizes) else math.inf


def _exact_sums(
    layer: Callable[[Value], Value], x: Value, gain: float, largest: int = _LARGEST_CENTRED
) -> Value:
    """A linear layer's int32 results, for whole numbers `x` up to `largest` in magnitude.

    Where its float32 sums could be rounded, it is applied to each digit of `x` in a smaller base.
    """
    if largest * gain <= _EXACT_IN_FLOAT32 or largest == 1:
        return ops.cast(layer(x), np.int32)
    base = 2 ** int(math.log2(max(_EXACT_IN_FLOAT32 / gain, 2)))
    higher_digits = ops.floor(x / base)
    last_digit = x - higher_digits * base
    higher_sums = _exact_sums(layer, higher_digits, gain, math.ceil(largest / base))
    return higher_sums * base + ops.cast(layer(last_digit), np.int32)


@rule("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    product = matmul(dequantize(a, a_scale, a_zero, axis=-2), dequantize(b, b_scale, b_zero, axis=-1))
    return quantize(product, scale, zero, axis=-2)


@rule("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **geometry: Setting,
) -> Value:
    shift = None if bias is None else dequantize(bias, x_scale * weight_scale, axis=0)
    kernel = dequantize(weight, weight_scale, weight_zero, axis=0)
    y = conv(dequantize(x, x_scale, x_zero), kernel, shift, **geometry)
    return quantize(y, scale, zero)
