"""Matrix products and attention."""

import math
from collections.abc import Sequence

import numpy as np

from nbconvert_kit.formats.coreml.to_onnx.builder import Builder, Value
from nbconvert_kit.formats.coreml.to_onnx.table import reads


@reads("linear")
def linear(builder: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if builder.spec(x).dtype != np.float32:
        product = builder.add("MatMul", x, builder.add("Transpose", weight))
        return product if bias is None else builder.add("Add", product, bias)
    if builder.rank(x) == 2:
        return builder.add("Gemm", x, weight, bias, transB=1)
    # Gemm reads the weight as it is stored, where MatMul would need a transposed copy.
    rows = builder.add("Gemm", builder.reshape(x, [-1], builder.sizes(weight, 1)), weight, bias, transB=1)
    return builder.reshape(rows, builder.sizes(x, 0, -1), builder.sizes(weight, 0, 1))


def _transposed(builder: Builder, x: Value) -> Value:
    rank = builder.rank(x)
    return builder.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


@reads("matmul")
def matmul(
    builder: Builder, x: Value, y: Value, *, transpose_x: bool = False, transpose_y: bool = False
) -> Value:
    left = _transposed(builder, x) if transpose_x else x
    right = _transposed(builder, y) if transpose_y else y
    return builder.add("MatMul", left, right)


@reads("einsum")
def einsum(builder: Builder, values: Sequence[Value], *, equation: str) -> Value:
    return builder.add("Einsum", *values, equation=equation)


@reads("scaled_dot_product_attention")
def attention(
    builder: Builder, query: Value, key: Value, value: Value, attn_mask: Value | None = None
) -> Value:
    (width,) = builder.fixed_sizes(query, -1)
    scores = builder.add("Mul", matmul(builder, query, key, transpose_y=True), 1 / math.sqrt(width))
    if attn_mask is not None and builder.spec(attn_mask).dtype == bool:
        scores = builder.add("Where", attn_mask, scores, -np.inf)
    elif attn_mask is not None:
        scores = builder.add("Add", scores, attn_mask)
    return builder.add("MatMul", builder.add("Softmax", scores, axis=-1), value)
