"""Rules for the layers of a network: those with weights, pools, resizing and activations."""

import math
from functools import partial

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.formats.mxnet.table import RULES, NetBuilder, Sizes, rule, sizes_of
from nbconvert_kit.hub import windows
from nbconvert_kit.hub.layered.refusals import WeightsError

_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softrelu": "Softplus",
    "softsign": "Softsign",
}


def _check_window(builder: NetBuilder, x: str, spans: list[int], pads: list[int], layout: str | None) -> None:
    if layout and not str(layout).startswith("NC"):
        raise UnsupportedError(f"has the layout {layout}, and only channels-first ones are translated")
    for size, span, pad in zip(builder.shape(x)[2:], spans, pads, strict=True):
        if isinstance(size, int) and size + 2 * pad < span:
            raise UnsupportedError(f"has a window of {span} for a size of {size}, so the input is too small")


@rule("Convolution", "Convolution_v1")
def convolution(
    builder: NetBuilder,
    x: str,
    weight: str,
    bias: str | None = None,
    *,
    kernel: Sizes,
    num_filter: int,
    stride: Sizes = (),
    dilate: Sizes = (),
    pad: Sizes = (),
    num_group: int = 1,
    layout: str | None = None,
) -> str:
    window = sizes_of(kernel)
    rank, channels = len(window), builder.shape(x)[1]
    strides, dilations, pads = sizes_of(stride, rank, 1), sizes_of(dilate, rank, 1), sizes_of(pad, rank)
    _check_window(builder, x, windows.spans(window, dilations), pads, layout)
    if isinstance(channels, int) and channels % num_group:
        raise WeightsError(f"can't share {channels} channels among {num_group} groups")
    channels_per_group = channels // num_group if isinstance(channels, int) else None
    builder.check_weight(weight, num_filter, channels_per_group, *window)
    builder.check_weight(bias, num_filter)
    return builder.add(
        "Conv", x, weight, bias, strides=strides, dilations=dilations, pads=pads * 2, group=num_group
    )


@rule("Deconvolution")
def deconvolution(
    builder: NetBuilder,
    x: str,
    weight: str,
    bias: str | None = None,
    *,
    kernel: Sizes,
    num_filter: int,
    stride: Sizes = (),
    dilate: Sizes = (),
    pad: Sizes = (),
    adj: Sizes = (),
    target_shape: Sizes = (),
    num_group: int = 1,
    layout: str | None = None,
) -> str:
    if any(sizes_of(target_shape)):
        raise UnsupportedError("has a target_shape, and only pad and adj are translated")
    window = sizes_of(kernel)
    rank = len(window)
    _check_window(builder, x, [1] * rank, [0] * rank, layout)
    builder.check_weight(weight, builder.shape(x)[1], num_filter // num_group, *window)
    builder.check_weight(bias, num_filter)
    return builder.add(
        "ConvTranspose",
        *(x, weight, bias),
        strides=sizes_of(stride, rank, 1),
        dilations=sizes_of(dilate, rank, 1),
        pads=sizes_of(pad, rank) * 2,
        output_padding=sizes_of(adj, rank),
        group=num_group,
    )


@rule("FullyConnected")
def fully_connected(
    builder: NetBuilder,
    x: str,
    weight: str,
    bias: str | None = None,
    *,
    num_hidden: int,
    flatten: bool = True,
) -> str:
    if flatten and builder.rank(x) != 2:
        x = builder.add("Flatten", x)
    width, wanted = builder.shape(x)[-1], builder.shape(weight)[-1]
    if isinstance(wanted, int):
        builder.dense_widths.append((width, wanted))
    builder.check_weight(weight, num_hidden, width)
    builder.check_weight(bias, num_hidden)
    if builder.rank(x) == 2:
        return builder.add("Gemm", x, weight, bias, transB=1)
    product = builder.add("MatMul", x, builder.add("Transpose", weight))
    return builder.add("Add", product, bias) if bias else product


@rule("Embedding")
def embedding(
    builder: NetBuilder, x: str, weight: str, *, input_dim: int, output_dim: int, dtype: str = "float32"
) -> str:
    builder.check_weight(weight, input_dim, output_dim)
    indices = builder.add("Clip", builder.cast(x, np.int64), 0, input_dim - 1)
    return builder.add("Gather", weight, indices)


@rule("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm")
def batch_norm(
    builder: NetBuilder,
    x: str,
    gamma: str,
    beta: str,
    mean: str,
    variance: str,
    *,
    eps: float = 1e-3,
    fix_gamma: bool = True,
    axis: int = 1,
) -> str:
    for weight in (gamma, beta, mean, variance):
        builder.check_weight(weight, builder.shape(x)[axis])
    if fix_gamma:  # whatever the file holds
        gamma = builder.constant(np.ones_like(builder.constants[gamma]))
    x = swapped(builder, x, 1, axis)
    normalized = builder.add("BatchNormalization", x, gamma, beta, mean, variance, epsilon=float(eps))
    return swapped(builder, normalized, 1, axis)


@rule("SwapAxis")
def swapped(builder: NetBuilder, x: str, /, dim1: int = 0, dim2: int = 0) -> str:
    order = list(range(builder.rank(x)))
    order[dim1], order[dim2] = order[dim2], order[dim1]
    return x if order == sorted(order) else builder.add("Transpose", x, perm=order)


@rule("InstanceNorm")
def instance_norm(builder: NetBuilder, x: str, gamma: str, beta: str, *, eps: float = 1e-3) -> str:
    for weight in (gamma, beta):
        builder.check_weight(weight, builder.shape(x)[1])
    return builder.add("InstanceNormalization", x, gamma, beta, epsilon=float(eps))


@rule("LayerNorm")
def layer_norm(
    builder: NetBuilder, x: str, gamma: str, beta: str, *, axis: int = -1, eps: float = 1e-5
) -> str:
    for weight in (gamma, beta):
        builder.check_weight(weight, builder.shape(x)[axis])
    normalized = builder.add(
        "LayerNormalization", swapped(builder, x, axis, -1), gamma, beta, epsilon=float(eps)
    )
    return swapped(builder, normalized, axis, -1)


@rule("L2Normalization")
def l2_normalization(builder: NetBuilder, x: str, *, eps: float = 1e-10, mode: str = "instance") -> str:
    rank = builder.rank(x)
    axes = {"instance": range(1, rank), "channel": [1], "spatial": range(2, rank)}[mode]
    energy = builder.add("ReduceSum", builder.add("Mul", x, x), list(axes))
    return builder.add("Div", x, builder.add("Sqrt", builder.add("Add", energy, builder.like(x, eps))))


@rule("LRN")
def lrn(
    builder: NetBuilder, x: str, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2
) -> str:
    return builder.add("LRN", x, size=nsize, alpha=float(alpha), beta=float(beta), bias=float(knorm))


@rule("Pooling")
def pooling(
    builder: NetBuilder,
    x: str,
    *,
    kernel: Sizes = (),
    pool_type: str = "max",
    global_pool: bool = False,
    stride: Sizes = (),
    pad: Sizes = (),
    pooling_convention: str = "valid",
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> str:
    if pool_type not in ("max", "avg", "sum") or pooling_convention not in ("valid", "full"):
        raise UnsupportedError(f"of the kind {pool_type}, {pooling_convention} is not translated")
    rank = builder.rank(x) - 2
    if global_pool:
        _check_window(builder, x, [1] * rank, [0] * rank, layout)
        if pool_type == "sum":
            return builder.add("ReduceSum", x, list(range(2, 2 + rank)))
        return builder.add("GlobalMaxPool" if pool_type == "max" else "GlobalAveragePool", x)

    window, strides, pads = sizes_of(kernel), sizes_of(stride, rank, 1), sizes_of(pad, rank)
    _check_window(builder, x, window, pads, layout)
    overhangs = _overhangs(builder, x, window, strides, pads) if pooling_convention == "full" else [0] * rank
    averages_pads = pool_type == "avg" and count_include_pad in (None, True)
    if averages_pads and any(pads) and any(overhangs):
        x = builder.add("Pad", x, [0, 0, *pads] * 2)  # an average counts the padding, but not the overhang
        pads = [0] * rank
    ends = [pad + overhang for pad, overhang in zip(pads, overhangs, strict=True)]
    if any(end >= size for end, size in zip(ends, window, strict=True)):
        raise UnsupportedError(
            "may have a window that holds only padding; other fixed input sizes may avoid it"
        )
    if pool_type == "max":
        return builder.add("MaxPool", x, kernel_shape=window, strides=strides, pads=pads + ends)
    counts_all = pool_type == "sum" or (averages_pads and any(pads))
    mean = builder.add(
        "AveragePool",
        x,
        kernel_shape=window,
        strides=strides,
        pads=pads + ends,
        count_include_pad=int(counts_all),
    )
    return mean if pool_type == "avg" else builder.add("Mul", mean, builder.like(x, math.prod(window)))


def _overhangs(
    builder: NetBuilder, x: str, window: list[int], strides: list[int], pads: list[int]
) -> list[int]:
    """How far the last window may reach past the padding, where the number of windows is rounded up."""
    return [
        -(size + 2 * pad - span) % stride if isinstance(size, int) else stride - 1
        for size, span, stride, pad in zip(builder.shape(x)[2:], window, strides, pads, strict=True)
    ]


@rule("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(builder: NetBuilder, x: str, *, output_size: Sizes = ()) -> str:
    counts = (sizes_of(output_size, 2, 1) * 2)[:2]
    if counts == [1, 1]:
        return builder.add("GlobalAveragePool", x)
    window = []
    for size, count in zip(builder.shape(x)[2:], counts, strict=True):
        if not isinstance(size, int) or size % count:
            raise UnsupportedError("needs fixed sizes that are multiples of its output_size")
        window.append(size // count)
    return builder.add("AveragePool", x, kernel_shape=window, strides=window)


@rule("UpSampling")
def up_sampling(
    builder: NetBuilder,
    x: str,
    *others: str,
    scale: int,
    sample_type: str,
    num_filter: int = 0,
    multi_input_mode: str = "concat",
) -> str:
    if sample_type == "bilinear":  # a deconvolution, with the weights that were stored for it
        [weight] = others
        kernel, pad = (2 * scale - scale % 2,) * 2, (scale // 2,) * 2
        return deconvolution(
            builder,
            x,
            weight,
            kernel=kernel,
            stride=(scale, scale),
            pad=pad,
            num_filter=num_filter,
            num_group=num_filter,
        )
    if others:
        raise UnsupportedError("of several inputs is not translated")
    scales = np.array([1, 1, scale, scale], np.float32)
    return builder.add(
        "Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


@rule("_contrib_BilinearResize2D")
def bilinear_resize(
    builder: NetBuilder,
    x: str,
    like: str | None = None,
    *,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> str:
    if mode not in ("size", "like") or (scale_height is None) != (scale_width is None):
        raise UnsupportedError("is translated only for a size, two scales or another tensor's size")
    if like:
        sizes = builder.sizes(like, 2)
    elif scale_height is None:
        sizes = np.array([height, width], np.int64)
    else:
        scales = np.array([scale_height, scale_width], np.float32)
        old_sizes = builder.cast(builder.sizes(x, 2), np.float32)
        sizes = builder.cast(builder.fold("Mul", old_sizes, scales), np.int64)
    # Like PyTorch, MXNet takes the first pixel for a size of 1, and not the middle.
    coordinates = "align_corners" if align_corners else "pytorch_half_pixel"
    shape = builder.join(builder.sizes(x, 0, 2), sizes)
    resized = builder.add(
        "Resize", x, None, None, shape, mode="linear", coordinate_transformation_mode=coordinates
    )
    known_sizes = [None, None] if isinstance(sizes, str) else sizes.tolist()
    builder.declare_shape(resized, x, [*builder.shape(x)[:2], *known_sizes])
    return resized


@rule("Activation")
def activation(builder: NetBuilder, x: str, *, act_type: str) -> str:
    if act_type not in _ACTIVATIONS:
        raise UnsupportedError(f"of the kind {act_type} is not translated")
    return builder.add(_ACTIVATIONS[act_type], x)


@rule("LeakyReLU")
def leaky_relu(
    builder: NetBuilder,
    x: str,
    gamma: str | None = None,
    *,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> str:
    match act_type:
        case "prelu" if gamma:
            if builder.shape(gamma) != (1,):
                builder.check_weight(gamma, builder.shape(x)[1])
            slopes = builder.constants[gamma].reshape(-1, *[1] * (builder.rank(x) - 2))
            return builder.add("PRelu", x, slopes)
        case "leaky":
            return builder.add("LeakyRelu", x, alpha=float(slope))
        case "elu":
            return builder.add("Elu", x, alpha=float(slope))
        case "selu" | "gelu":
            return builder.add(act_type.title(), x)
    raise UnsupportedError(f"of the kind {act_type} is not translated")


@rule("hard_sigmoid")
def hard_sigmoid(builder: NetBuilder, x: str, *, alpha: float = 0.2, beta: float = 0.5) -> str:
    return builder.add("HardSigmoid", x, alpha=float(alpha), beta=float(beta))


def _softmax(
    onnx_op: str,
    builder: NetBuilder,
    x: str,
    *,
    axis: int = -1,
    temperature: float | None = None,
    use_length: bool = False,
) -> str:
    if temperature is not None:
        x = builder.add("Div", x, builder.like(x, temperature))
    return builder.add(onnx_op, x, axis=axis)


RULES.update(softmax=partial(_softmax, "Softmax"), log_softmax=partial(_softmax, "LogSoftmax"))


@rule("SoftmaxActivation")
def softmax_activation(builder: NetBuilder, x: str, *, mode: str = "instance") -> str:
    return builder.add("Softmax", x, axis={"instance": -1, "channel": 1}[mode])


@rule("SoftmaxOutput", "Softmax")
def softmax_output(
    builder: NetBuilder, x: str, *, multi_output: bool = False, preserve_shape: bool = False
) -> str:
    if multi_output or builder.rank(x) == 2:
        return builder.add("Softmax", x, axis=1)
    if preserve_shape:
        return builder.add("Softmax", x, axis=-1)
    scores = builder.reshape(builder.add("Softmax", builder.add("Flatten", x)), builder.sizes(x))
    builder.declare(scores, builder.spec(x))
    return scores


@rule("Dropout")
def dropout(builder: NetBuilder, x: str, *, p: float = 0.5, mode: str = "training", axes: Sizes = ()) -> str:
    if mode == "always" and p:
        raise UnsupportedError("is on at inference too, so its results are random")
    return builder.add("Identity", x)
