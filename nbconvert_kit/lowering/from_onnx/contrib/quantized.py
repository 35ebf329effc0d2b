"""onnxruntime's own quantized operators. Each dequantizes, computes in float32, and rounds as it does."""

from collections.abc import Callable

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.from_onnx.arithmetic import leaky_relu
from nbconvert_kit.lowering.from_onnx.products import gemm, matmul
from nbconvert_kit.lowering.from_onnx.quantized import dequantize, dynamic_quantize, quantize
from nbconvert_kit.lowering.from_onnx.registry import RULES, Setting, rule
from nbconvert_kit.lowering.from_onnx.windows import average_pool
from nbconvert_kit.lowering.graph import FLOAT, UnsupportedError, Value, constant
from nbconvert_kit.lowering.quantized_weights import real_weight

RULES["com.microsoft:QuantizeLinear"] = quantize
RULES["com.microsoft:DequantizeLinear"] = dequantize


def _like(x: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    """`y` quantized to the type of `x`."""
    return quantize(y, scale, constant(0, x.dtype) if zero is None else zero)


def _unary(function: Callable[..., Value]) -> Callable[..., Value]:
    def apply(
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
        *,
        channels_last: int = 0,
        **settings: Setting,
    ) -> Value:
        real = dequantize(x, x_scale, x_zero)
        if channels_last:
            y = ops.move_axis(function(ops.move_axis(real, -1, 1), **settings), 1, -1)
        else:
            y = function(real, **settings)
        return _like(x, y, scale, zero)

    return apply


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def apply(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        return _like(a, function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)), scale, zero)

    return apply


RULES.update(
    {
        "com.microsoft:QLinearAdd": _binary(ops.add),
        "com.microsoft:QLinearMul": _binary(ops.multiply),
        "com.microsoft:QLinearSigmoid": _unary(ops.sigmoid),
        "com.microsoft:QLinearLeakyRelu": _unary(leaky_relu),
        "com.microsoft:QLinearAveragePool": _unary(average_pool),
        "com.microsoft:QLinearGlobalAveragePool": _unary(lambda x: ops.reduce_mean(x, range(2, x.rank))),
    }
)


@rule("com.microsoft:QLinearSoftmax")
def quantized_softmax(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, **settings: Setting
) -> Value:
    """`settings` are the `axis` and the `opset` of the Softmax that was quantized."""
    y = RULES["Softmax"](dequantize(x, x_scale, x_zero), **{"axis": -1, **settings})
    levels = ops.floor(1 / scale)  # onnxruntime takes a whole number of them
    return quantize(y, 1 / levels, zero)


@rule("com.microsoft:QLinearWhere")
def quantized_where(condition: Value, *operands: Value) -> Value:
    return _binary(lambda if_true, if_false: ops.where(condition, if_true, if_false))(*operands)


@rule("com.microsoft:QLinearConcat")
def quantized_concat(scale: Value, zero: Value, *operands: Value, axis: int) -> Value:
    """Each part is followed by its scale and its zero point."""
    parts = [dequantize(*operands[start : start + 3]) for start in range(0, len(operands), 3)]
    return quantize(ops.concat(*parts, axis=axis % parts[0].rank), scale, zero)


@rule("com.microsoft:QGemm")
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """Without an output scale, the result is float32."""
    left, right = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero, axis=0 if transB else 1)
    shift = None if bias is None else ops.cast(bias, FLOAT) * a_scale * b_scale
    y = gemm(left, right, shift, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else _like(a, y, scale, zero)


@rule("com.microsoft:MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = matmul(dequantize(a, a_scale, a_zero, axis=-1), dequantize(b, b_scale, b_zero, axis=-1))
    return y if bias is None else y + bias


@rule("com.microsoft:DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    integers, scale, zero = dynamic_quantize(a)
    return matmul_integer_to_float(integers, b, scale, b_scale, zero, b_zero, bias)


@rule("com.microsoft:MatMulNBits")
def matmul_n_bits(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    bits: int = 4,
    block_size: int,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`N` rows of `K` weights."""
    if groups is not None or weight_prepacked or bits not in (2, 4, 8):
        raise UnsupportedError("has reordered or prepacked weights, or other than 2, 4 or 8 bits")
    weight = _in_blocks(packed, scales, zeros, (N, K), bits, block_size)
    y = matmul(x, ops.transpose(weight, (1, 0)))
    return y if bias is None else y + bias


@rule("com.microsoft:GatherBlockQuantized")
def gather_in_blocks(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """A uint8 table is packed as for MatMulNBits. Any other holds one 4-bit number in each element."""
    if table.dtype != np.uint8:
        rows = dequantize(table, scales, zeros, axis=quantize_axis, block_size=block_size)
    elif table.rank == 2 and quantize_axis % 2 == 1:
        rows = _in_blocks(
            table, scales, zeros, (table.shape[0], table.shape[1] * 8 // bits), bits, block_size
        )
    else:
        raise UnsupportedError("has a packed table that is no matrix")
    return RULES["Gather"](rows, indices, axis=gather_axis)


def _in_blocks(
    packed: Value, scales: Value, zeros: Value | None, shape: tuple[int, int], bits: int, block_size: int
) -> Value:
    """A matrix whose rows are blocks that each have a scale and a zero point."""
    rows, columns = shape
    blocks = -(-columns // block_size)
    if zeros is None:
        zero_points = np.full((rows, blocks), 2 ** (bits - 1), np.uint8)
    elif zeros.dtype == np.uint8:
        zero_points = _unpacked(_stored(zeros).reshape(rows, -1), bits)[:, :blocks]
    else:
        zero_points = _stored(zeros).reshape(rows, blocks)
    integers = _unpacked(_stored(packed).reshape(rows, -1), bits)[:, :columns]
    steps = Quantization(_stored(scales).reshape(rows, blocks), zero_points, 1, block_size)
    return real_weight(integers, steps)


def _stored(value: Value) -> Array:
    if value.data is None:
        raise UnsupportedError("has packed weights that are computed")
    return value.data


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers in each byte along the last axis, lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    numbers = (packed[..., None] >> shifts) & np.uint8(2**bits - 1)
    return numbers.reshape(*packed.shape[:-1], -1)
