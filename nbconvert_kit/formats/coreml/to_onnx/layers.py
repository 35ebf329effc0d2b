"""The first layers of the neural network format, which see a tensor as [..., channels, height, width].

A layer is a function of its parameters and its inputs, and mostly calls the MIL operator that does the same.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.coreml.network_weights import weight
from nbconvert_kit.formats.coreml.proto import Message, enum_name
from nbconvert_kit.formats.coreml.to_onnx import elementwise, norms, products, resizing, spatial, tensors
from nbconvert_kit.formats.coreml.to_onnx.builder import Builder, Value
from nbconvert_kit.formats.coreml.to_onnx.spatial import Attributes
from nbconvert_kit.formats.coreml.to_onnx.table import LAYERS, OPERATORS, layer

CHANNELS, HEIGHT, WIDTH = -3, -2, -1
ACTIVATIONS = {
    "linear": "linear_activation",
    "ReLU": "relu",
    "leakyReLU": "leaky_relu",
    "ELU": "elu",
    "thresholdedReLU": "thresholded_relu",
    "scaledTanh": "scaled_tanh",
    "sigmoidHard": "sigmoid_hard",
}
SAMPLING_MODES = {
    "STRICT_ALIGN_ENDPOINTS_MODE": "STRICT_ALIGN_CORNERS",
    "ALIGN_ENDPOINTS_MODE": "ALIGN_CORNERS",
    "UPSAMPLE_MODE": "DEFAULT",
    "ROI_ALIGN_MODE": "OFFSET_CORNERS",
}
POOLS = {"MAX": "MaxPool", "AVERAGE": "AveragePool", "L2": "LpPool"}
GLOBAL_POOLS = {"MAX": "ReduceMax", "AVERAGE": "ReduceMean", "L2": "ReduceL2"}
REDUCTIONS = {
    "SUM": "ReduceSum",
    "AVG": "ReduceMean",
    "PROD": "ReduceProd",
    "SUMSQUARE": "ReduceSumSquare",
    "L1": "ReduceL1",
    "L2": "ReduceL2",
    "MAX": "ReduceMax",
    "MIN": "ReduceMin",
}
AXES = {"C": CHANNELS, "H": HEIGHT, "W": WIDTH}


def at_rank_four(function: Callable[..., Value]) -> Callable[..., Value]:
    """For a layer that ONNX has at rank 4 only: the leading axes become one."""

    @functools.wraps(function)
    def rule(builder: Builder, params: Message, x: Value, *others: Value) -> Value:
        if builder.rank(x) == 4:
            return function(builder, params, x, *others)
        images = builder.reshape(x, [-1], builder.sizes(x, CHANNELS))
        y = function(builder, params, images, *others)
        return builder.reshape(y, builder.sizes(x, 0, CHANNELS), builder.sizes(y, 1))

    return rule


def bias_of(params: Message) -> Array | None:
    return weight(params.bias) if params.hasBias else None


def _edges(border: Message) -> list[int]:
    """The amounts at the top, bottom, left and right."""
    sizes = []
    for edge in border.borderAmounts:
        sizes += [edge.startEdgeSize, edge.endEdgeSize]
    return sizes or [0] * 4


def _window(params: Message) -> Attributes:
    strides = list(params.stride) or [1, 1]
    if params.HasField("same"):
        return {"strides": strides, "pad_type": "same_lower" if params.same.asymmetryMode else "same"}
    return {"strides": strides, "pad_type": "custom", "pad": _edges(params.valid.paddingAmounts)}


@layer("convolution")
@at_rank_four
def convolution(builder: Builder, params: Message, x: Value, weights: Value | None = None) -> Value:
    groups, kernel = params.nGroups or 1, list(params.kernelSize) or [3, 3]
    options: Attributes = _window(params) | {"dilations": list(params.dilationFactor), "groups": groups}
    if params.isDeconvolution:
        weights = weight(
            params.weights, params.kernelChannels, params.outputChannels // groups, *kernel, channel_axis=1
        )
        return spatial.conv_transpose(
            builder, x, weights, bias_of(params), output_shape=list(params.outputShape), **options
        )
    if weights is None:
        weights = weight(params.weights, params.outputChannels, params.kernelChannels, *kernel)
    return spatial.conv(builder, x, weights, bias_of(params), **options)


@layer("pooling")
@at_rank_four
def pooling(builder: Builder, params: Message, x: Value) -> Value:
    if params.globalPooling:
        return builder.add(GLOBAL_POOLS[enum_name(params, "type")], x, [HEIGHT, WIDTH])
    options: Attributes = _window(params) | {"kernel_sizes": list(params.kernelSize) or [3, 3]}
    if params.HasField("includeLastPixel"):
        options |= {"ceil_mode": True, "pad": np.repeat(params.includeLastPixel.paddingAmounts, 2).tolist()}
    op = POOLS[enum_name(params, "type")]
    return spatial.pool(op, builder, x, exclude_padding_from_average=params.avgPoolExcludePadding, **options)


@layer("activation")
def activation(builder: Builder, params: Message, x: Value) -> Value:
    kind = params.WhichOneof("NonlinearityType")
    given = getattr(params, kind)
    if kind not in ("PReLU", "parametricSoftplus"):
        numbers = {field.name: getattr(given, field.name) for field in given.DESCRIPTOR.fields}
        return OPERATORS[ACTIVATIONS.get(kind, kind)](builder, x, **numbers)
    alpha = weight(given.alpha).reshape(-1, 1, 1)
    if kind == "PReLU":
        return builder.add("PRelu", x, alpha)
    scaled = builder.add("Mul", x, weight(given.beta).reshape(-1, 1, 1))
    return builder.add("Mul", builder.add("Softplus", scaled), alpha)


@layer("innerProduct")
def inner_product(builder: Builder, params: Message, x: Value) -> Value:
    weights = weight(params.weights, params.outputChannels, params.inputChannels)
    if builder.rank(x) < 4:
        return products.linear(builder, x, weights, bias_of(params))
    y = products.linear(builder, builder.reshape(x, [-1, params.inputChannels]), weights, bias_of(params))
    return builder.reshape(y, builder.sizes(x, 0, CHANNELS), [params.outputChannels, 1, 1])


def embedded(builder: Builder, params: Message, indices: Value, width: int, count: int) -> Value:
    table = weight(params.weights, width, count).T + (weight(params.bias) if params.hasBias else 0)
    return builder.add("Gather", table, builder.cast(indices, np.int32))


@layer("embedding")
def embedding(builder: Builder, params: Message, x: Value) -> Value:
    indices = builder.add("Squeeze", x, [CHANNELS, HEIGHT, WIDTH])
    rows = embedded(builder, params, indices, params.outputChannels, params.inputDim)
    return builder.add("Unsqueeze", rows, [HEIGHT, WIDTH])


@layer("batchnorm")
@at_rank_four
def batchnorm(builder: Builder, params: Message, x: Value) -> Value:
    gamma, beta, epsilon = weight(params.gamma), weight(params.beta), params.epsilon or 1e-5
    if not params.computeMeanVar:
        return norms.batch_norm(
            builder, x, weight(params.mean), weight(params.variance), gamma, beta, epsilon=epsilon
        )
    if params.instanceNormalization:
        return norms.instance_norm(builder, x, gamma, beta, epsilon=epsilon)
    y = norms.layer_norm(builder, x, axes=[0, HEIGHT, WIDTH], epsilon=epsilon)
    return builder.add("Add", builder.add("Mul", y, gamma.reshape(-1, 1, 1)), beta.reshape(-1, 1, 1))


@layer("mvn")
def mean_variance(builder: Builder, params: Message, x: Value) -> Value:
    axes = [CHANNELS, HEIGHT, WIDTH] if params.acrossChannels else [HEIGHT, WIDTH]
    if params.normalizeVariance:
        return norms.layer_norm(builder, x, axes=axes, epsilon=params.epsilon or 1e-6)
    return builder.add("Sub", x, builder.add("ReduceMean", x, axes))


@layer("lrn")
@at_rank_four
def lrn(builder: Builder, params: Message, x: Value) -> Value:
    return norms.local_response_norm(
        builder, x, size=params.localSize, alpha=params.alpha, beta=params.beta, k=params.k or 1.0
    )


@layer("crop")
def crop(builder: Builder, params: Message, x: Value, like: Value | None = None) -> Value:
    if like is None:
        top, bottom, left, right = _edges(params.cropAmounts)
        return spatial.crop(builder, x, crop_height=(top, bottom), crop_width=(left, right))
    offset = np.array(params.offset or [0, 0])
    ends = builder.fold("Add", offset, builder.sizes(like, HEIGHT))
    return builder.add("Slice", x, offset, ends, [HEIGHT, WIDTH])


@layer("padding")
def padding(builder: Builder, params: Message, x: Value) -> Value:
    modes = {"constant": "constant", "reflection": "reflect", "replication": "replicate"}
    mode = modes[params.WhichOneof("PaddingType")]
    return tensors.pad(
        builder, x, np.array(_edges(params.paddingAmounts)), mode=mode, constant_val=params.constant.value
    )


@layer("upsample")
@at_rank_four
def upsample(builder: Builder, params: Message, x: Value) -> Value:
    height, width = params.fractionalScalingFactor or params.scalingFactor or (1, 1)
    options: Attributes = {"scale_factor_height": height, "scale_factor_width": width}
    if enum_name(params, "mode") == "NN":
        return resizing.upsample_nearest(builder, x, **options)
    corners = enum_name(params, "linearUpsampleMode")
    options |= {"align_corners": corners == "ALIGN_CORNERS_TRUE", "half_pixel_centers": corners != "DEFAULT"}
    return resizing.upsample_bilinear(builder, x, **options)


@layer("resizeBilinear")
@at_rank_four
def resize_bilinear(builder: Builder, params: Message, x: Value) -> Value:
    height, width = params.targetSize or (1, 1)
    mode = SAMPLING_MODES[enum_name(params.mode, "samplingMethod")]
    return resizing.resize_bilinear(
        builder, x, target_size_height=height, target_size_width=width, sampling_mode=mode
    )


@layer("unary")
def unary(builder: Builder, params: Message, x: Value) -> Value:
    x = elementwise.linear_activation(builder, x, alpha=params.scale or 1.0, beta=params.shift)
    kind = enum_name(params, "type").lower()
    if kind == "power":
        return builder.add("Pow", x, params.alpha)
    if kind == "threshold":
        return elementwise.threshold(builder, x, alpha=params.alpha)
    options = {"epsilon": params.epsilon or 1e-6} if kind in ("rsqrt", "inverse", "log") else {}
    return OPERATORS[kind](builder, x, **options)


def _combined(op: str, builder: Builder, params: Message, *inputs: Value) -> Value:
    result, *others = inputs
    if not others and hasattr(params, "alpha"):
        return builder.add(op, result, params.alpha)
    for other in others:
        result = builder.add(op, result, other)
    return result


LAYERS.update(
    add=functools.partial(_combined, "Add"),
    multiply=functools.partial(_combined, "Mul"),
    max=functools.partial(_combined, "Max"),
    min=functools.partial(_combined, "Min"),
)


def _broadcast(stored: Message, shape: Sequence[int]) -> Value:
    has_one_for_each_channel = len(shape) == 1 and shape[0] > 1
    return weight(stored, *shape, 1, 1) if has_one_for_each_channel else weight(stored, *shape)


@layer("scale")
def scale(builder: Builder, params: Message, x: Value) -> Value:
    y = builder.add("Mul", x, _broadcast(params.scale, params.shapeScale))
    return builder.add("Add", y, _broadcast(params.bias, params.shapeBias)) if params.hasBias else y


@layer("dot")
def dot(builder: Builder, params: Message, x: Value, y: Value) -> Value:
    if params.cosineSimilarity:
        x, y = (norms.l2_norm(builder, vector, epsilon=0.0) for vector in (x, y))
    return builder.add("ReduceSum", builder.add("Mul", x, y), [CHANNELS])


@layer("reduce")
def reduce(builder: Builder, params: Message, x: Value) -> Value:
    axes = [AXES[letter] for letter in enum_name(params, "axis")]
    kind = enum_name(params, "mode")
    if kind == "ARGMAX":
        (axis,) = axes
        return builder.cast(builder.add("ArgMax", x, axis=axis), np.float32)
    if kind == "LOGSUM":
        return builder.add("ReduceSum", elementwise.log(builder, x, epsilon=params.epsilon or 1e-6), axes)
    return builder.add(REDUCTIONS[kind], x, axes)


@layer("flatten")
@at_rank_four
def flatten(builder: Builder, params: Message, x: Value) -> Value:
    if enum_name(params, "mode") == "CHANNEL_LAST":
        x = builder.add("Transpose", x, perm=[0, 2, 3, 1])
    return builder.reshape(x, [0, -1, 1, 1])


@layer("reshape")
@at_rank_four
def reshape(builder: Builder, params: Message, x: Value) -> Value:
    channels, height, width = params.targetShape[CHANNELS:]
    if enum_name(params, "mode") == "CHANNEL_FIRST":
        return builder.reshape(x, [-1, channels, height, width])
    channels_last = builder.add("Transpose", x, perm=[0, 2, 3, 1])
    reshaped = builder.reshape(channels_last, [-1, height, width, channels])
    return builder.add("Transpose", reshaped, perm=[0, 3, 1, 2])


@layer("permute")
def permute(builder: Builder, params: Message, x: Value) -> Value:
    order = list(params.axis) or [0, 1, 2, 3]
    if builder.rank(x) == 5:  # the batch, at axis 1, stays
        order = [axis + 1 if axis > 0 else 0 for axis in order]
        order.insert(1, 1)
    return builder.add("Transpose", x, perm=order)


@layer("split")
def split(builder: Builder, params: Message, x: Value) -> list[str]:
    return tensors.split(builder, x, axis=CHANNELS, num_splits=params.nOutputs)


@layer("reorganizeData")
@at_rank_four
def reorganize(builder: Builder, params: Message, x: Value) -> Value:
    if enum_name(params, "mode") == "PIXEL_SHUFFLE":
        return spatial.pixel_shuffle(builder, x, upscale_factor=params.blockSize)
    return OPERATORS[enum_name(params, "mode").lower()](builder, x, block_size=params.blockSize)


@layer("average")
def average(builder: Builder, params: Message, *inputs: Value) -> Value:
    return builder.add("Div", _combined("Add", builder, params, *inputs), float(len(inputs)))


@layer("bias")
def bias(builder: Builder, params: Message, x: Value) -> Value:
    return builder.add("Add", x, _broadcast(params.bias, params.shape))


@layer("concat")
def concat(builder: Builder, params: Message, *inputs: Value) -> Value:
    return builder.add("Concat", *inputs, axis=0 if params.sequenceConcat else CHANNELS)


@layer("l2normalize")
def l2_normalize(builder: Builder, params: Message, x: Value) -> Value:
    return norms.l2_norm(builder, x, epsilon=params.epsilon or 1e-6)


@layer("loadConstant")
def load_constant(builder: Builder, params: Message) -> Value:
    leading_sizes = [1] if builder.lacks_batch_axis else [1, 1]
    return weight(params.data, *leading_sizes, *params.shape)


@layer("sequenceRepeat")
def sequence_repeat(builder: Builder, params: Message, x: Value) -> Value:
    return builder.add("Tile", x, [params.nRepetitions or 1] + [1] * (builder.rank(x) - 1))


@layer("slice")
def slice_axis(builder: Builder, params: Message, x: Value) -> Value:
    axis = AXES[enum_name(params, "axis")[0]]
    return builder.add("Slice", x, [params.startIndex], [params.endIndex], [axis], [params.stride or 1])


@layer("softmax")
def softmax(builder: Builder, params: Message, x: Value) -> Value:
    return builder.add("Softmax", x, axis=CHANNELS)
