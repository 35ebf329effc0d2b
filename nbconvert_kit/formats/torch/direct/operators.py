"""The operators of ordinary convolutional networks and transformers, as ONNX, for fixed sizes.

A translation takes the operator's own arguments, and returns the name of its result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from nbconvert_kit.formats.torch.direct.builder import Symbol, TorchBuilder, require
from nbconvert_kit.formats.torch.direct.grouped_heads import product_by_groups
from nbconvert_kit.hub.values import AttributeValue

aten = torch.ops.aten
Translation = Callable[..., str | list[str]]
Function = TypeVar("Function", bound=Translation)
Amount = Symbol | float

TRANSLATIONS: dict[object, Translation] = {}
CONSTANT_RESULTS = {
    aten.full_like,
    aten.new_full,
    aten.new_ones,
    aten.new_zeros,
    aten.ones_like,
    aten.zeros_like,
}
"""These read only the shape and the type of their tensor."""


def translates(overloads: str) -> Callable[[Function], Function]:
    """Such as "add.Tensor add_.Tensor relu". A bare name is the default overload."""

    def register(translation: Function) -> Function:
        for overload in overloads.split():
            name, _, variant = overload.partition(".")
            TRANSLATIONS[getattr(getattr(aten, name), variant or "default")] = translation
        return translation

    return register


# Elementwise


def _on_floats(op: str, builder: TorchBuilder, x: Symbol) -> str:
    require(builder.result.dtype.kind == "f")
    return builder.add(op, builder.typed(x))


def _on_numbers(op: str, builder: TorchBuilder, *operands: Amount) -> str:
    require(builder.result.dtype.kind != "b")
    return builder.add(op, *map(builder.typed, operands))


def _on_bools(op: str, builder: TorchBuilder, *operands: Symbol) -> str:
    require(builder.result.dtype.kind == "b")
    return builder.add(op, *map(builder.typed, operands))


def _comparison(op: str, builder: TorchBuilder, x: Symbol, other: Amount) -> str:
    if isinstance(other, Symbol):
        require(other.dtype == x.dtype)
    else:
        require(x.dtype.kind == "f" or np.asarray(other).astype(x.dtype) == other)
    require(op == "Equal" or x.dtype.kind != "b")
    return builder.add(op, x, builder.typed(other, x.dtype))


for _op in ("Cos", "Erf", "Exp", "Log", "Sin", "Sqrt"):
    translates(_op.lower())(partial(_on_floats, _op))
for _op in ("Relu", "Sigmoid", "Tanh", "HardSwish"):
    translates(f"{_op.lower()} {_op.lower()}_")(partial(_on_floats, _op))
for _op in ("Mul", "Div"):
    translates(f"{_op.lower()}.Tensor {_op.lower()}.Scalar {_op.lower()}_.Tensor")(partial(_on_numbers, _op))
for _name, _op in {"abs": "Abs", "neg": "Neg", "maximum": "Max", "minimum": "Min"}.items():
    translates(_name)(partial(_on_numbers, _op))
translates("bitwise_and.Tensor logical_and")(partial(_on_bools, "And"))
translates("bitwise_or.Tensor logical_or")(partial(_on_bools, "Or"))
translates("bitwise_not logical_not")(partial(_on_bools, "Not"))
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
for _name, _op in _COMPARISONS.items():
    translates(f"{_name}.Tensor {_name}.Scalar")(partial(_comparison, _op))


@translates("ne.Tensor ne.Scalar")
def not_equal(builder: TorchBuilder, x: Symbol, other: Amount) -> str:
    return builder.add("Not", _comparison("Equal", builder, x, other))


@translates("add.Tensor add.Scalar add_.Tensor")
def add(builder: TorchBuilder, x: Symbol, other: Amount, alpha: float = 1) -> str:
    require(alpha == 1)
    return _on_numbers("Add", builder, x, other)


@translates("sub.Tensor sub.Scalar sub_.Tensor")
def subtract(builder: TorchBuilder, x: Amount, other: Amount, alpha: float = 1) -> str:
    require(alpha == 1)
    return _on_numbers("Sub", builder, x, other)


@translates("rsub.Tensor rsub.Scalar")
def subtract_from(builder: TorchBuilder, x: Symbol, other: Amount, alpha: float = 1) -> str:
    return subtract(builder, other, x, alpha)


@translates("pow.Tensor_Scalar")
def power(builder: TorchBuilder, x: Symbol, exponent: float) -> str:
    require(builder.result.dtype.kind == "f")
    return _on_numbers("Pow", builder, x, exponent)


@translates("rsqrt")
def reciprocal_root(builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("Reciprocal", _on_floats("Sqrt", builder, x))


@translates("silu silu_")
def silu(builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("Mul", x, builder.add("Sigmoid", x))


@translates("gelu")
def gelu(builder: TorchBuilder, x: Symbol, *, approximate: str = "none") -> str:
    return builder.add("Gelu", x, approximate=approximate)


@translates("leaky_relu leaky_relu_")
def leaky_relu(builder: TorchBuilder, x: Symbol, slope: float = 0.01) -> str:
    return builder.add("LeakyRelu", x, alpha=float(slope))


@translates("hardsigmoid hardsigmoid_")
def hard_sigmoid(builder: TorchBuilder, x: Symbol) -> str:
    return builder.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@translates("clamp clamp_")
def clamp(builder: TorchBuilder, x: Symbol, low: float | None = None, high: float | None = None) -> str:
    bounds = [None if bound is None else builder.typed(bound) for bound in (low, high)]
    return builder.add("Clip", builder.typed(x), *bounds)


@translates("hardtanh hardtanh_")
def hard_tanh(builder: TorchBuilder, x: Symbol, low: float = -1, high: float = 1) -> str:
    return clamp(builder, x, low, high)


@translates("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(builder: TorchBuilder, condition: Symbol, if_true: Amount, if_false: Amount) -> str:
    require(builder.result.dtype.kind != "b")
    return builder.add("Where", condition, builder.typed(if_true), builder.typed(if_false))


@translates("masked_fill.Scalar masked_fill.Tensor masked_fill_.Scalar")
def masked_fill(builder: TorchBuilder, x: Symbol, mask: Symbol, value: Amount) -> str:
    return where(builder, mask, value, x)


@translates("_to_copy alias clone detach")
def cast(builder: TorchBuilder, x: Symbol, **storage: object) -> str:
    return builder.operand(builder.typed(x))


# Moving values


@translates("view reshape _unsafe_view")
def reshape(builder: TorchBuilder, x: Symbol, shape: Sequence[int]) -> str:
    """A -1 stays, so that the batch can still be freed later."""
    return x.name if x.shape == builder.result.shape else builder.move("Reshape", x, list(shape))


@translates("unsqueeze")
def unsqueeze(builder: TorchBuilder, x: Symbol, axis: int) -> str:
    return builder.move("Unsqueeze", x, [axis])


@translates("squeeze.dim")
def squeeze(builder: TorchBuilder, x: Symbol, axis: int) -> str:
    return x.name if x.shape == builder.result.shape else builder.add("Squeeze", x, [axis])


@translates("permute")
def permute(builder: TorchBuilder, x: Symbol, axes: Sequence[int]) -> str:
    return builder.add("Transpose", x, perm=[axis % x.rank for axis in axes])


@translates("transpose.int t")
def transpose(builder: TorchBuilder, x: Symbol, first: int = 0, second: int = -1) -> str:
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    swaps_last_two = axes[-2:] == [x.rank - 1, x.rank - 2]
    return builder.move("Transpose", x, perm=axes) if swaps_last_two else permute(builder, x, axes)


@translates("expand")
def expand(builder: TorchBuilder, x: Symbol, sizes: Sequence[int], *, implicit: bool = False) -> str:
    if x.shape == builder.result.shape:
        return x.name
    return builder.move("Expand", x, [max(size, 1) for size in sizes])


@translates("repeat")
def repeat(builder: TorchBuilder, x: Symbol, counts: Sequence[int]) -> str:
    require(len(counts) == x.rank)
    return x.name if x.shape == builder.result.shape else builder.add("Tile", x, list(counts))


@translates("slice.Tensor")
def slice_axis(
    builder: TorchBuilder,
    x: Symbol,
    axis: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> str:
    if x.shape == builder.result.shape:
        return x.name
    end = np.iinfo(np.int64).max if end is None else end
    return builder.add("Slice", x, [start or 0], [end], [axis], [step])


@translates("select.int")
def select(builder: TorchBuilder, x: Symbol, axis: int, position: int | Symbol) -> str:
    return builder.add("Gather", x, position, axis=axis)


@translates("index_select")
def index_select(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol) -> str:
    require(positions.rank == 1)
    return select(builder, x, axis, positions)


@translates("embedding")
def embedding(builder: TorchBuilder, table: Symbol, ids: Symbol, *for_training: object) -> str:
    return select(builder, table, 0, ids)


@translates("index.Tensor")
def index(builder: TorchBuilder, x: Symbol, indices: Sequence[Symbol | None]) -> str:
    """With integers, on one axis or on the first few."""
    given = [positions for positions in indices if positions is not None]
    require(all(positions.dtype.kind == "i" for positions in given))
    if len(given) == 1:
        return select(builder, x, indices.index(given[0]), given[0])
    require(len(given) == len(indices))
    shape = np.broadcast_shapes(*(positions.shape for positions in given))
    columns = []
    for positions in given:
        expanded = builder.add("Expand", builder.typed(positions, np.dtype("int64")), list(shape))
        columns.append(builder.add("Unsqueeze", expanded, [-1]))
    return builder.add("GatherND", x, builder.add("Concat", *columns, axis=-1))


@translates("gather")
def gather(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol) -> str:
    require(x.rank == positions.rank > 0)
    return builder.add("GatherElements", x, positions, axis=axis)


@translates("scatter.src")
def scatter(builder: TorchBuilder, x: Symbol, axis: int, positions: Symbol, updates: Symbol) -> str:
    require(x.rank and positions.shape == updates.shape)
    return builder.add("ScatterElements", x, positions, updates, axis=axis)


@translates("cat")
def concatenate(builder: TorchBuilder, parts: Sequence[Symbol], axis: int = 0) -> str:
    return builder.add("Concat", *map(builder.typed, parts), axis=axis)


@translates("stack")
def stack(builder: TorchBuilder, parts: Sequence[Symbol], axis: int = 0) -> str:
    rows = [builder.add("Unsqueeze", builder.typed(part), [axis]) for part in parts]
    return builder.add("Concat", *rows, axis=axis)


@translates("split_with_sizes split.Tensor")
def split(builder: TorchBuilder, x: Symbol, sizes: int | Sequence[int], axis: int = 0) -> list[str]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[axis] - start) for start in range(0, x.shape[axis], sizes)]
    return builder.add_many("Split", x, list(sizes), outputs=len(sizes), axis=axis)


@translates("unbind.int")
def unbind(builder: TorchBuilder, x: Symbol, axis: int = 0) -> list[str]:
    return [select(builder, x, axis, position) for position in range(x.shape[axis])]


@translates("constant_pad_nd")
def pad(builder: TorchBuilder, x: Symbol, amounts: Sequence[int], value: float = 0) -> str:
    """PyTorch lists the amounts in pairs, from the last axis to the first."""
    require(min(amounts) >= 0)
    pairs = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    return builder.add("Pad", x, [*pairs[-2::-2], *pairs[::-2]], builder.typed(value))


# Reductions


def _reduction(
    op: str,
    builder: TorchBuilder,
    x: Symbol,
    axes: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> str:
    require(x.rank and builder.result.dtype.kind != "b")
    return builder.add(op, builder.typed(x), list(axes or range(x.rank)), keepdims=keepdim)


translates("mean mean.dim")(partial(_reduction, "ReduceMean"))
translates("sum sum.dim_IntList")(partial(_reduction, "ReduceSum"))
translates("amax")(partial(_reduction, "ReduceMax"))


@translates("cumsum")
def cumulative_sum(builder: TorchBuilder, x: Symbol, axis: int, *, dtype: torch.dtype | None = None) -> str:
    require(x.rank)
    return builder.add("CumSum", builder.typed(x), axis)


@translates("softmax.int")
def softmax(builder: TorchBuilder, x: Symbol, axis: int, dtype: torch.dtype | None = None) -> str:
    require(x.rank)
    return builder.add("Softmax", builder.typed(x), axis=axis)


# Layers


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


def _each(setting: Sequence[int], count: int) -> list[int]:
    return list(setting) * count if len(setting) == 1 else list(setting)


@translates("conv1d conv2d conv3d")
def convolution(
    builder: TorchBuilder,
    x: Symbol,
    weight: Symbol,
    bias: Symbol | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> str:
    require(x.dtype.kind == "f" and x.rank == weight.rank)
    axes = x.rank - 2
    strides, dilations, pads = _each(stride, axes), _each(dilation, axes), _each(padding, axes) * 2
    return builder.add("Conv", x, weight, bias, group=groups, strides=strides, dilations=dilations, pads=pads)


@translates("conv1d.padding conv2d.padding conv3d.padding")
def convolution_with_named_padding(
    builder: TorchBuilder,
    x: Symbol,
    weight: Symbol,
    bias: Symbol | None = None,
    stride: Sequence[int] = (1,),
    padding: str = "valid",
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> str:
    reach = np.subtract(weight.shape[2:], 1) * dilation * (padding == "same")
    require(not (reach % 2).any())
    return convolution(builder, x, weight, bias, stride, (reach // 2).tolist(), dilation, groups)


def _pool(
    op: str,
    builder: TorchBuilder,
    x: Symbol,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    **own: AttributeValue,
) -> str:
    require(x.dtype.kind == "f" and x.rank == 4)
    sides, strides, pads = _each(kernel, 2), _each(stride or kernel, 2), _each(padding, 2) * 2
    return builder.add(op, x, kernel_shape=sides, strides=strides, pads=pads, **own)


@translates("max_pool2d")
def max_pool(
    builder: TorchBuilder,
    x: Symbol,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> str:
    require(not ceil_mode)
    return _pool("MaxPool", builder, x, kernel, stride, padding, dilations=_each(dilation, 2))


@translates("avg_pool2d")
def average_pool(
    builder: TorchBuilder,
    x: Symbol,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
) -> str:
    require(not ceil_mode)
    return _pool("AveragePool", builder, x, kernel, stride, padding, count_include_pad=counts_padding)


def _resize(
    mode: str,
    builder: TorchBuilder,
    x: Symbol,
    size: Sequence[int] | None,
    align_corners: bool,
    scales: Sequence[float] | None,
) -> str:
    """Where the scales are whole numbers, the sizes say the same."""
    require(x.dtype.kind == "f" and all(float(scale).is_integer() for scale in scales or ()))
    require(min(builder.result.shape[2:]) > 1)
    transform = "align_corners" if align_corners else "half_pixel"
    sizes = list(builder.result.shape)
    return builder.add("Resize", x, None, None, sizes, mode=mode, coordinate_transformation_mode=transform)


translates("upsample_bilinear2d.vec")(partial(_resize, "linear"))
translates("upsample_bicubic2d.vec")(partial(_resize, "cubic"))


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
    require(scale and bias and not is_training)
    return builder.add("BatchNormalization", x, scale, bias, mean, variance, epsilon=float(epsilon))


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
            result = builder.add(op, result, builder.reshape(weight, [-1, *[1] * (x.rank - 2)]))
    return result
