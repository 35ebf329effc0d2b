"""Caffe's layers in ONNX."""

import math
from itertools import pairwise

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.caffe import ssd, windows
from nbconvert_kit.hub.layered.refusals import InvalidLayerError
from nbconvert_kit.hub.layered.step import Rule, Step, Tensor, image_shape

# Layers with weights


def inner_product(step: Step, x: Tensor) -> Tensor:
    axis, units = _axis(step, x), step.integer("num_output")
    step.require("transpose", "false")
    rows = step.reshape(x, math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    product = step.dense(rows, units, has_bias=step.flag("bias_term", True))
    return step.reshape(product, *x.shape[:axis], units)


def batch_norm(step: Step, x: Tensor) -> Tensor:
    """It has no scale or bias. Its mean and variance are running sums, to be divided by a third weight."""
    if not step.flag("use_global_stats", True):
        raise UnsupportedError(
            "uses each batch's statistics (delete `use_global_stats: false` to use the learned ones)"
        )
    channels = x.shape[1]
    sums = step.array("mean", channels), step.array("variance", channels)
    [count] = step.array("count", 1)
    with np.errstate(all="ignore"):
        mean, variance = (total / count if count else np.zeros_like(total) for total in sums)
    ones, zeros = np.ones_like(mean), np.zeros_like(mean)
    return step.add("BatchNormalization", x, ones, zeros, mean, variance, epsilon=step.number("eps", 1e-5))


def scale(step: Step, x: Tensor, factors: Tensor | None = None) -> Tensor:
    """The factors, a weight or a second input, match the axes of `x` from `axis` on."""
    axis, axis_count = _axis(step, x), step.integer("num_axes", 1)
    if factors is None:
        shape = x.shape[axis:] if axis_count == -1 else x.shape[axis : axis + axis_count]
        scaled = step.add("Mul", x, _from_axis(step.array("scale", *shape), axis, x))
    else:
        shape = factors.shape
        if shape != x.shape[axis : axis + len(shape)]:
            raise InvalidLayerError(f"can't scale {list(x.shape)} by {list(shape)} from axis {axis}")
        trailing = (1,) * (len(x.shape) - axis - len(shape))
        scaled = step.add("Mul", x, step.reshape(factors, *shape, *trailing))
    if not step.flag("bias_term"):
        return scaled
    return step.add("Add", scaled, _from_axis(step.array("bias", *shape), axis, x))


def prelu(step: Step, x: Tensor) -> Tensor:
    slopes = step.array("slopes", 1 if step.flag("channel_shared") else x.shape[1])
    return step.add("PRelu", x, _from_axis(slopes, 1, x))


def _from_axis(weight: Array, axis: int, x: Tensor) -> Array:
    """Caffe lines a weight up with `x` from `axis`, and ONNX from the last axis."""
    return weight.reshape(weight.shape + (1,) * (len(x.shape) - axis - weight.ndim))


# Arithmetic


def relu(step: Step, x: Tensor) -> Tensor:
    slope = step.number("negative_slope", 0)
    return step.add("LeakyRelu", x, alpha=slope) if slope else step.add("Relu", x)


def power(step: Step, x: Tensor) -> Tensor:
    exponent = step.number("power", 1)
    base = _scaled_and_shifted(step, x)
    return base if exponent == 1 else step.add("Pow", base, exponent)


def exp(step: Step, x: Tensor) -> Tensor:
    base = step.number("base", -1)  # -1 stands for e
    exponent = _scaled_and_shifted(step, x)
    return step.add("Exp", exponent if base == -1 else step.add("Mul", exponent, math.log(base)))


def _scaled_and_shifted(step: Step, x: Tensor) -> Tensor:
    factor, shift = step.number("scale", 1), step.number("shift", 0)
    scaled = x if factor == 1 else step.add("Mul", x, factor)
    return scaled if shift == 0 else step.add("Add", scaled, shift)


def eltwise(step: Step, *inputs: Tensor) -> Tensor:
    ops = {"PROD": "Mul", "0": "Mul", "SUM": "Add", "1": "Add", "MAX": "Max", "2": "Max"}
    op = ops[step.text("operation", "SUM")]
    factors = step.numbers("coeff") or [1.0] * len(inputs)
    terms = []
    for x, factor in zip(inputs, factors, strict=True):
        terms.append(step.add("Mul", x, factor) if op == "Add" and factor != 1 else x)
    result = terms[0]
    for term in terms[1:]:
        result = step.combine(op, result, term)
    return result


def lrn(step: Step, x: Tensor) -> Tensor:
    image_shape(x)
    size, alpha, beta = step.integer("local_size", 5), step.number("alpha", 1), step.number("beta", 0.75)
    bias = step.number("k", 1)
    if size < 1 or size % 2 == 0:
        raise InvalidLayerError(f"has a local_size of {size}, which must be odd")
    if step.text("norm_region", "ACROSS_CHANNELS") in ("ACROSS_CHANNELS", "0"):
        return step.add("LRN", x, size=size, alpha=alpha, beta=beta, bias=bias)
    squares = step.add("Mul", x, x)
    means = step.add(
        "AveragePool", squares, kernel_shape=[size] * 2, pads=[size // 2] * 4, count_include_pad=1
    )
    base = step.add("Add", step.add("Mul", means, alpha), 1.0)  # within a channel, Caffe ignores k
    return step.add("Mul", x, step.add("Pow", base, -beta))


# Layers that move values


def concat(step: Step, *inputs: Tensor) -> Tensor:
    return step.concat(inputs, _axis(step, inputs[0], default=step.integer("concat_dim", 1)))


def slice_(step: Step, x: Tensor) -> list[Tensor]:
    axis = _axis(step, x, default=step.integer("slice_dim", 1))
    size, count = x.shape[axis], len(step.layer.outputs)
    points = step.integers("slice_point")
    if not points and size % count:
        raise InvalidLayerError(f"can't cut {size} into {count} equal parts")
    bounds = [0, *points, size] if points else range(0, size + 1, size // count)
    return [step.slice(x, axis, start, end) for start, end in pairwise(bounds)]


def crop(step: Step, x: Tensor, reference: Tensor) -> Tensor:
    axes = range(_axis(step, x, default=2), len(x.shape))
    offsets = step.integers("offset") or [0]
    if len(offsets) == 1:
        offsets *= len(axes)
    for axis, offset in zip(axes, offsets, strict=True):
        x = step.slice(x, axis, offset, offset + reference.shape[axis])
    return x


def flatten(step: Step, x: Tensor) -> Tensor:
    start, end = _axis(step, x), _axis(step, x, "end_axis", default=-1) + 1
    return step.reshape(x, *x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


def reshape(step: Step, x: Tensor) -> Tensor:
    """Replaces `num_axes` axes from `axis` on. A size of 0 copies the old one, and -1 takes what is left."""
    start, axis_count = step.integer("axis", 0), step.integer("num_axes", -1)
    if start < 0:
        start += len(x.shape) + 1
    end = len(x.shape) if axis_count == -1 else start + axis_count
    sizes = [size or x.shape[start + index] for index, size in enumerate(step.integers("shape.dim"))]
    shape = [*x.shape[:start], *sizes, *x.shape[end:]]
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = math.prod(x.shape) // -math.prod(shape)
    return step.reshape(x, *shape)


def permute(step: Step, x: Tensor) -> Tensor:
    order = step.integers("order")
    others = [axis for axis in range(len(x.shape)) if axis not in order]
    return step.transpose(x, *order, *others)


def shuffle_channel(step: Step, x: Tensor) -> Tensor:
    batch, channels, height, width = image_shape(x)
    groups = step.integer("group", 1)
    grouped = step.reshape(x, batch, groups, channels // groups, height * width)
    return step.reshape(step.transpose(grouped, 0, 2, 1, 3), *x.shape)


def _axis(step: Step, x: Tensor, key: str = "axis", *, default: int = 1) -> int:
    axis, rank = step.integer(key, default), len(x.shape)
    if not -rank <= axis < rank:
        raise InvalidLayerError(f"works on axis {axis}, which {list(x.shape)} lacks")
    return axis % rank


RULES: dict[str, Rule] = {
    "Convolution": windows.convolution,
    "Deconvolution": windows.convolution,
    "Pooling": windows.pooling,
    "InnerProduct": inner_product,
    "BatchNorm": batch_norm,
    "Scale": scale,
    "PReLU": prelu,
    "ReLU": relu,
    "ReLU6": lambda step, x: step.add("Clip", x, 0.0, 6.0),
    "ELU": lambda step, x: step.add("Elu", x, alpha=step.number("alpha", 1)),
    "Sigmoid": lambda step, x: step.add("Sigmoid", x),
    "TanH": lambda step, x: step.add("Tanh", x),
    "AbsVal": lambda step, x: step.add("Abs", x),
    "BNLL": lambda step, x: step.add("Softplus", x),
    "Softmax": lambda step, x: step.add("Softmax", x, axis=_axis(step, x)),
    "Power": power,
    "Exp": exp,
    "Eltwise": eltwise,
    "LRN": lrn,
    "Concat": concat,
    "Slice": slice_,
    "Crop": crop,
    "Flatten": flatten,
    "Reshape": reshape,
    "Permute": permute,
    "ShuffleChannel": shuffle_channel,
    "Split": lambda step, x: [x] * len(step.layer.outputs),
    "Dropout": lambda step, x: x,
    "Normalize": ssd.normalize,
    "PriorBox": ssd.prior_box,
    "DetectionOutput": ssd.detection_output,
}
