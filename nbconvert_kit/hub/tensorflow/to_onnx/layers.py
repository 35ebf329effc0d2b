"""Convolutions, pools, norms and products. A layer may have its bias as one more input."""

import math
import string
from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.hub import windows
from nbconvert_kit.hub.builder import Operand
from nbconvert_kit.hub.composites import END
from nbconvert_kit.hub.tensorflow.analysis.facts import Fact, Free
from nbconvert_kit.hub.tensorflow.analysis.geometry import Window, channel_axis, einsum_terms, spatial
from nbconvert_kit.hub.tensorflow.graph import Attributes
from nbconvert_kit.hub.tensorflow.to_onnx.elementwise import Formula
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import (
    Entry,
    Laid,
    Permutation,
    Result,
    Tensor,
    channels_first,
    constant,
    kernel,
)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """If the tensor's rank isn't known, it is the one that its operator needs."""
    if x.fact.shape:
        return x
    return Tensor(Fact(x.dtype, tuple(Free() for _ in range(rank))), x.name)


def _layout(window: Window) -> Permutation:
    return channels_first(window.rank, window.data_format)


def _window_attributes(window: Window, x: Tensor) -> dict[str, Operand]:
    attributes: dict[str, Operand] = {"kernel_shape": window.sizes, "strides": window.strides}
    if max(window.dilations) > 1:
        attributes["dilations"] = window.dilations
    pads = window.pads_for(x.shape)
    if pads is None:
        attributes["auto_pad"] = "SAME_UPPER"
    else:
        attributes["pads"] = windows.as_pads(pads)
    return attributes


def _filters(builder: Emitter, weights: Tensor) -> str:
    """From [*window, inputs, outputs] to [outputs, inputs, *window]."""
    return builder.laid(weights, (weights.rank - 1, weights.rank - 2, *range(weights.rank - 2)))


def _window_sizes(weights: Tensor) -> tuple[int, ...]:
    return Tensor(Fact(shape=weights.shape[:-2]), "").fixed_shape


@kernel("Conv2D Conv3D")
def convolution(
    builder: Emitter, x: Tensor, weights: Tensor, bias: Tensor | None = None, *, attrs: Attributes
) -> Laid:
    """TensorFlow has no attribute `group`. It is for callers that know more than the input's shape."""
    window = Window(_window_sizes(weights), attrs)
    x = with_rank(x, window.rank)
    channels, channels_per_group = x.shape[channel_axis(x.rank, window.data_format)], weights.shape[-2]
    group = attrs.get("group")
    if isinstance(channels, int) and isinstance(channels_per_group, int):
        group = channels // channels_per_group
    if not group:
        group = 1
        builder.place.scope.record.ungrouped.append(builder.scope)
    inputs = builder.laid(x, _layout(window)), _filters(builder, weights), bias
    return Laid(builder.add("Conv", *inputs, group=group, **_window_attributes(window, x)), _layout(window))


@kernel("DepthwiseConv2dNative")
def depthwise(
    builder: Emitter, x: Tensor, weights: Tensor, bias: Tensor | None = None, *, attrs: Attributes
) -> Laid:
    height, width, channels, multiplier = weights.fixed_shape
    shape = (height, width, 1, channels * multiplier)
    if weights.fact.is_constant:
        weights = constant(weights.value.reshape(shape), weights.name)
    else:
        weights = Tensor(Fact(weights.dtype, shape), builder.reshaped(weights, shape))
    return convolution(builder, x, weights, bias, attrs={**attrs, "group": channels})


@kernel("ExtractImagePatches")
def patches(
    builder: Emitter, x: Tensor, *, ksizes: Sequence[int], rates: Sequence[int], attrs: Attributes
) -> Laid:
    """A convolution in which each filter picks one element of the patch."""
    channels = x.shape[3]
    if isinstance(channels, Free):
        raise UnsupportedError("has a free number of channels")
    patch = (*ksizes[1:3], channels)
    filters = np.eye(math.prod(patch), dtype=x.dtype).reshape(*patch, -1)
    return convolution(builder, x, constant(filters), attrs={**attrs, "dilations": rates})


@kernel("Conv2DBackpropInput Conv3DBackpropInputV2")
def transposed_convolution(
    builder: Emitter,
    shape: Tensor,
    weights: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    attrs: Attributes,
) -> Laid:
    """`shape` is the result's. The windows together cover more or less than that, by the surplus."""
    window = Window(_window_sizes(weights), attrs)
    x = with_rank(x, window.rank)
    inputs = builder.laid(x, _layout(window)), _filters(builder, weights), bias
    options: dict[str, Operand] = {
        "kernel_shape": window.sizes,
        "strides": window.strides,
        "dilations": window.dilations,
    }
    axes = zip(window.of(x.shape), window.of(builder.result.shape), window.strides, window.spans, strict=True)
    surpluses = [(size - 1) * stride + span - wanted for size, wanted, stride, span in axes]
    fixed_surpluses = [surplus for surplus in surpluses if isinstance(surplus, int)]
    if len(fixed_surpluses) == len(surpluses):
        options |= _transposed_padding(window, fixed_surpluses)
        return Laid(builder.add("ConvTranspose", *inputs, **options), _layout(window))
    # Compute the most that could be wanted, and cut the result out of it.
    options["output_padding"] = [stride - 1 for stride in window.strides]
    whole = builder.add("ConvTranspose", *inputs, **options)
    return Laid(_cut_to_size(builder, whole, window, x, window.of(builder.entries(shape))), _layout(window))


def _transposed_padding(window: Window, surpluses: Sequence[int]) -> dict[str, list[int]]:
    if window.is_same:
        before = [max(surplus, 0) // 2 for surplus in surpluses]
    else:
        before = [first for first, _ in window.explicit_pads]
    return windows.transposed_padding(surpluses, before)


def _cut_to_size(builder: Emitter, whole: str, window: Window, x: Tensor, wanted: Sequence[Entry]) -> str:
    starts: list[Entry] = [first for first, _ in window.explicit_pads]
    if window.is_same:
        for axis, size in enumerate(window.of(builder.shape_entries(x))):
            stride, span = window.strides[axis], window.spans[axis]
            covered = builder.compute("Add", builder.compute("Mul", size, stride), span - stride)
            surplus = builder.compute("Max", builder.compute("Sub", covered, wanted[axis]), 0)
            starts[axis] = builder.compute("Div", surplus, 2)
    ends = [builder.compute("Add", start, size) for start, size in zip(starts, wanted, strict=True)]
    return builder.add(
        "Slice", whole, builder.vector(starts), builder.vector(ends), list(range(2, window.rank))
    )


@kernel("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D")
def pool(builder: Emitter, x: Tensor, *settings: Tensor, attrs: Attributes) -> Laid:
    """MaxPoolV2 has its window and strides as inputs."""
    if settings:
        attrs = {**attrs, "ksize": settings[0].value.tolist(), "strides": settings[1].value.tolist()}
    window = Window(spatial(attrs["ksize"], attrs.get("data_format", "NHWC")), attrs)
    if math.prod(window.sizes) != math.prod(attrs["ksize"]):
        raise UnsupportedError("pools over channels or over the batch")
    op = "MaxPool" if builder.kind.startswith("Max") else "AveragePool"
    x = with_rank(x, window.rank)
    skips_pixels = any(stride > size for stride, size in zip(window.strides, window.sizes, strict=True))
    if skips_pixels and window.pads_for(x.shape) is None:
        return Laid(_pool_everywhere_and_pick(builder, op, window, x), _layout(window))
    pooled = builder.add(op, builder.laid(x, _layout(window)), **_window_attributes(window, x))
    return Laid(pooled, _layout(window))


def _pool_everywhere_and_pick(builder: Emitter, op: str, window: Window, x: Tensor) -> str:
    """ONNX's automatic padding comes out negative where the stride is longer than the window."""
    dense_window = Window(window.sizes, {"padding": "SAME", "data_format": window.data_format})
    dense = builder.add(op, builder.laid(x, _layout(window)), **_window_attributes(dense_window, x))
    starts = []
    sizes = window.of(builder.shape_entries(x))
    for size, width, stride in zip(sizes, window.sizes, window.strides, strict=True):
        past_last_start = builder.compute("Mod", builder.compute("Sub", size, 1), stride)
        padding = builder.compute("Max", builder.compute("Sub", width - 1, past_last_start), 0)
        starts.append(builder.compute("Sub", (width - 1) // 2, builder.compute("Div", padding, 2)))
    axes = list(range(2, window.rank))
    return builder.add("Slice", dense, builder.vector(starts), [END] * len(axes), axes, window.strides)


@kernel("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def batch_norm(
    builder: Emitter,
    x: Tensor,
    *weights: Tensor,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> list[Result]:
    rank = len(data_format)
    layout = channels_first(rank, data_format)
    name = builder.laid(x, layout)
    scale, shift, mean, variance = (builder.cast(weight, x.dtype) for weight in weights)
    if not is_training:
        normal = builder.add("BatchNormalization", name, scale, shift, mean, variance, epsilon=epsilon)
        return [Laid(normal, layout), *weights[2:]]
    if builder.place.is_read(1) or builder.place.is_read(2):
        raise UnsupportedError("in training mode has its statistics read by other nodes")
    f = Formula(builder, x.dtype)
    averaged_axes, trailing_axes = [0, *range(2, rank)], list(range(1, rank - 1))
    centred = f.Sub(name, f.ReduceMean(name, averaged_axes))
    deviation = f.Sqrt(f.Add(f.ReduceMean(f.Mul(centred, centred), averaged_axes), epsilon))
    scaled = f.Mul(f.Div(centred, deviation), f.Unsqueeze(scale, trailing_axes))
    return [Laid(f.Add(scaled, f.Unsqueeze(shift, trailing_axes)), layout)]


@kernel("BatchNormWithGlobalNormalization")
def first_batch_norm(
    builder: Emitter, x: Tensor, *weights: Tensor, variance_epsilon: float, scale_after_normalization: bool
) -> Result:
    """The operator of graphs from 2015, such as the first Inception v3."""
    mean, variance, shift, scale = weights
    if not scale_after_normalization:
        scale = constant(np.ones_like(scale.value))
    results = batch_norm(
        builder, x, scale, shift, mean, variance, epsilon=variance_epsilon, is_training=False
    )
    return results[0]


@kernel("LRN")
def local_response_norm(
    builder: Emitter,
    x: Tensor,
    *,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
) -> Laid:
    layout = channels_first(4)
    size = 2 * depth_radius + 1  # ONNX divides alpha by it
    normal = builder.add("LRN", builder.laid(x, layout), size=size, alpha=alpha * size, beta=beta, bias=bias)
    return Laid(normal, layout)


@kernel("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(builder: Emitter, a: Tensor, b: Tensor, bias: Tensor | None = None, *, attrs: Attributes) -> str:
    left = _transposed(builder, a) if attrs.get("transpose_a") or attrs.get("adj_x") else builder.operand(a)
    right = _transposed(builder, b) if attrs.get("transpose_b") or attrs.get("adj_y") else builder.operand(b)
    return builder.add("MatMul", left, right) if bias is None else builder.add("Gemm", left, right, bias)


def _transposed(builder: Emitter, matrices: Tensor) -> str:
    rank = matrices.rank
    return builder.laid(matrices, (*range(rank - 2), rank - 1, rank - 2))


@kernel("Einsum")
def einsum(builder: Emitter, *operands: Tensor, equation: str) -> str:
    terms, result = einsum_terms(equation, [x.rank for x in operands])
    explicit = f"{','.join(terms)}->{result}"
    # Some runtimes take lower-case letters only.
    letters = dict(zip(dict.fromkeys(filter(str.isalpha, explicit)), string.ascii_lowercase, strict=False))
    return builder.add("Einsum", *operands, equation="".join(letters.get(sign, sign) for sign in explicit))
