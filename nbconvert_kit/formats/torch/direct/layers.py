"""Products, norms and recurrent layers."""

from collections.abc import Sequence

import numpy as np

from nbconvert_kit.formats.torch.direct.builder import Symbol, TorchBuilder, require
from nbconvert_kit.formats.torch.direct.grouped_heads import product_by_groups
from nbconvert_kit.formats.torch.direct.table import translates


@translates("matmul mm bmm")
def matmul(builder: TorchBuilder, left: Symbol, right: Symbol) -> str:
    return product_by_groups(builder, left, right) or builder.add("MatMul", left, right)


@translates("addmm")
def add_product(builder: TorchBuilder, bias: Symbol, left: Symbol, right: Symbol) -> str:
    require(left.dtype.kind == "f")
    return builder.add("Gemm", left, right, bias)


@translates("linear")
def linear(builder: TorchBuilder, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> str:
    require(x.dtype.kind == "f" and weight.rank == 2)
    if x.rank == 2:
        return builder.add("Gemm", x, weight, bias, transB=1)
    if builder.are_sizes_final:  # onnxruntime opens this three times as fast, since it moves no weights
        rows = builder.add("Flatten", x, axis=x.rank - 1)
        return builder.reshape(builder.add("Gemm", rows, weight, bias, transB=1), builder.result.shape)
    product = builder.add("MatMul", x, builder.add("Transpose", weight, perm=[1, 0]))
    return product if bias is None else builder.add("Add", product, bias)


@translates("batch_norm")
def batch_norm(
    builder: TorchBuilder,
    x: Symbol,
    scale: Symbol | None,
    bias: Symbol | None,
    mean: Symbol | None,
    variance: Symbol | None,
    is_training: bool,
    momentum: float,
    epsilon: float,
    uses_cudnn: bool,
) -> str:
    """Instance norms and standardised weights arrive here too, as a batch of one without statistics."""
    channels = x.shape[1]
    affine = scale or np.ones(channels, np.float32), bias or np.zeros(channels, np.float32)
    if not is_training:
        return builder.add("BatchNormalization", x, *affine, mean, variance, epsilon=float(epsilon))
    require(mean is None and x.shape[0] == 1 and x.rank > 2)
    return builder.add("InstanceNormalization", x, *affine, epsilon=float(epsilon))


@translates("layer_norm")
def layer_norm(
    builder: TorchBuilder,
    x: Symbol,
    shape: Sequence[int],
    scale: Symbol | None = None,
    bias: Symbol | None = None,
    epsilon: float = 1e-5,
    uses_cudnn: bool = True,
) -> str:
    scale_or_ones = scale or np.ones(shape, np.float32)
    return builder.add("LayerNormalization", x, scale_or_ones, bias, axis=-len(shape), epsilon=float(epsilon))


@translates("group_norm")
def group_norm(
    builder: TorchBuilder,
    x: Symbol,
    groups: int,
    scale: Symbol | None = None,
    bias: Symbol | None = None,
    epsilon: float = 1e-5,
    uses_cudnn: bool = True,
) -> str:
    """ONNX's own operator for this has a scale for each channel only from opset 21."""
    ones, zeros = np.ones(groups, np.float32), np.zeros(groups, np.float32)
    by_group = builder.reshape(x, [0, groups, -1])
    normalized = builder.add("InstanceNormalization", by_group, ones, zeros, epsilon=float(epsilon))
    result = builder.reshape(normalized, builder.add("Shape", x))
    for op, weight in (("Mul", scale), ("Add", bias)):
        if weight:
            result = builder.add(op, result, builder.along_channels(weight, x.rank))
    return result


@translates("onnx_symbolic::_symbolic_multi_out")
def onnx_operator(
    builder: TorchBuilder,
    inputs: Sequence[Symbol | None],
    op: str,
    result_types: Sequence[int],
    **settings: object,
) -> list[str]:
    """What a substitute has written with `torch.onnx.ops.symbolic_multi_out`, such as an LSTM."""
    from torch.onnx.ops._symbolic_impl import EncodedAttrs

    require(not settings.get("domain"))
    encoded = {name: value for name, value in settings.items() if name.startswith("attr_")}
    return builder.add_many(op, *inputs, outputs=len(result_types), **EncodedAttrs(**encoded).to_dict())
