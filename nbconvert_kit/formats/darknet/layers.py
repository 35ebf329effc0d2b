"""Darknet's layers in ONNX."""

import math

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.layered.refusals import InvalidLayerError
from nbconvert_kit.hub.layered.step import Rule, Step, Tensor, image_shape

INPUT = "data"
EPSILON = 1e-6
"""Of batch norm. Darknet's forks and devices differ in it, and this is OpenCV's."""
BOX_COLUMNS = 5
"""Centre x and y, width, height and objectness. A score for each class follows them."""


def convolutional(step: Step, x: Tensor) -> Tensor:
    batch, channels, *sizes = image_shape(x)
    filters, size, stride = step.integer("filters"), step.integer("size"), step.integer("stride")
    groups = step.integer("groups", 1)
    padding = step.integer("padding", 0)
    if step.integer("pad", 0):
        padding = size // 2
    step.require("dilation", "1")
    if min(size, stride, groups, padding + 1) < 1 or channels % groups or filters % groups:
        raise InvalidLayerError(f"has a size, stride or groups that don't suit {channels} channels")
    kernel = step.weight("kernel", filters, channels // groups, size, size)
    has_bias = not _has_batch_norm(step)
    bias = step.weight("bias", filters) if has_bias else None
    shape = (batch, filters, *((length + 2 * padding - size) // stride + 1 for length in sizes))
    step.multiply_adds = math.prod(shape) * channels // groups * size * size
    return step.add(
        "Conv", x, kernel, bias, strides=[stride] * 2, pads=[padding] * 4, group=groups, shape=shape
    )


def _has_batch_norm(step: Step) -> bool:
    if step.text("batch_normalize", 0) not in ("0", "1"):
        raise UnsupportedError("sets batch_normalize to other than 0 or 1")
    return step.flag("batch_normalize")


def batch_norm(step: Step, x: Tensor) -> Tensor:
    roles = ("bias", "scale", "mean", "variance")
    bias, scale, mean, variance = (step.weight(role, x.shape[1]) for role in roles)
    return step.add("BatchNormalization", x, scale, bias, mean, variance, epsilon=EPSILON)


def connected(step: Step, x: Tensor) -> Tensor:
    step.require("batch_normalize", "0")
    rows = step.reshape(x, x.shape[0], math.prod(x.shape[1:]))
    return step.dense(rows, step.integer("output"), has_bias=True)


def maxpool(step: Step, x: Tensor) -> Tensor:
    """`padding` is that of both sides together."""
    batch, channels, *sizes = image_shape(x)
    size, stride = step.integer("size"), step.integer("stride")
    padding = step.integer("padding", size - 1)
    before, after = padding // 2, padding - padding // 2
    if stride < 1 or not 0 <= after < size:
        raise InvalidLayerError("has a size, stride and padding that don't fit together")
    shape = (batch, channels, *((length + padding - size) // stride + 1 for length in sizes))
    pads = [before, before, after, after]
    return step.add("MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads, shape=shape)


def avgpool(step: Step, x: Tensor) -> Tensor:
    batch, channels, _, _ = image_shape(x)
    return step.add("GlobalAveragePool", x, shape=(batch, channels, 1, 1))


def softmax(step: Step, x: Tensor) -> Tensor:
    """Darknet takes it over all of an image, and OpenCV over each pixel."""
    step.require("groups", "1")
    step.require("temperature", "1")
    if math.prod(x.shape[2:]) > 1:
        raise UnsupportedError("reads more than one pixel")
    return step.add("Softmax", x, axis=1)


def route(step: Step, *inputs: Tensor) -> Tensor:
    """Joins the inputs' channels or, with `groups`, takes one equal share of them."""
    groups, chosen = step.integer("groups", 1), step.integer("group_id", 0)
    if not inputs or inputs[0].shape[1] % groups:
        raise InvalidLayerError("has no `layers`, or `groups` that don't divide their channels")
    if groups == 1:
        return step.concat(inputs, axis=1)
    if len(inputs) > 1:
        raise UnsupportedError("has both `groups` and several `layers`")
    share = inputs[0].shape[1] // groups
    return step.slice(inputs[0], 1, chosen * share, (chosen + 1) * share)


def shortcut(step: Step, x: Tensor, earlier: Tensor) -> Tensor:
    """The result has the channels of `x`. Only those that both inputs have are added."""
    step.require("alpha", "1")
    step.require("beta", "1")
    _, channels, height, width = image_shape(x)
    if earlier.shape[2:] != (height, width):
        raise UnsupportedError(f"adds images of two sizes, {list(x.shape)} and {list(earlier.shape)}")
    missing = channels - earlier.shape[1]
    if missing > 0:
        earlier = step.add("Pad", earlier, [0, 0, 0, 0, 0, missing, 0, 0], shape=x.shape)
    elif missing < 0:
        earlier = step.slice(earlier, 1, 0, channels)
    return step.combine("Add", x, earlier)


def scale_channels(step: Step, scales: Tensor, x: Tensor) -> Tensor:
    step.require("scale_wh", "0")
    if scales.shape != (*x.shape[:2], 1, 1):
        raise InvalidLayerError(f"can't scale the channels of {list(x.shape)} by {list(scales.shape)}")
    return step.add("Mul", x, scales)


def upsample(step: Step, x: Tensor) -> Tensor:
    batch, channels, height, width = image_shape(x)
    stride = step.integer("stride")
    step.require("scale", "1")
    return step.add(
        "Resize",
        x,
        None,
        [1.0, 1.0, float(stride), float(stride)],
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
        shape=(batch, channels, height * stride, width * stride),
    )


def reorg(step: Step, x: Tensor) -> Tensor:
    """Not space-to-depth: Darknet reads the input's memory as if it had fewer channels and larger images."""
    batch, channels, height, width = image_shape(x)
    stride = step.integer("stride")
    if stride < 1 or channels % stride**2 or height % stride or width % stride:
        raise InvalidLayerError(f"has a stride of {stride}, which doesn't divide {list(x.shape)}")
    blocks = step.reshape(x, batch, channels * height // stride**2, stride, width, stride)
    moved = step.transpose(blocks, 0, 2, 4, 1, 3)
    return step.reshape(moved, batch, channels * stride**2, height // stride, width // stride)


def yolo(step: Step, x: Tensor, image: Tensor) -> Tensor:
    """The head of YOLOv3 and later. Its anchors are in pixels."""
    _, _, height, width = image_shape(image)
    anchors = _anchors(step)
    anchors = anchors[step.integers("mask") or slice(None)] / np.array([width, height], np.float32)
    centres, sizes, objectness, classes = _predictions(step, x, len(anchors))
    if step.flag("new_coords"):  # the layer before has applied the sigmoid
        sizes = step.add("Mul", sizes, sizes)
        anchors = anchors * 4
    else:
        centres, objectness, classes = (step.add("Sigmoid", part) for part in (centres, objectness, classes))
        sizes = step.add("Exp", sizes)
    stretch = step.number("scale_x_y", 1)
    if stretch != 1:
        centres = step.add("Add", step.add("Mul", centres, stretch), (1 - stretch) / 2)
    return _decoded(step, x, anchors, centres, sizes, objectness, classes)


def region(step: Step, x: Tensor) -> Tensor:
    """The head of YOLOv2. Its anchors are in cells, and its classes exclude each other."""
    _, _, rows, columns = image_shape(x)
    if not step.flag("softmax"):
        raise UnsupportedError("doesn't set softmax=1")
    step.require("classfix", "0")
    anchors = _anchors(step) / np.array([columns, rows], np.float32)
    centres, sizes, objectness, classes = _predictions(step, x, len(anchors))
    centres, objectness = step.add("Sigmoid", centres), step.add("Sigmoid", objectness)
    sizes, classes = step.add("Exp", sizes), step.add("Softmax", classes, axis=2)
    return _decoded(step, x, anchors, centres, sizes, objectness, classes)


def _anchors(step: Step) -> Array:
    sizes, count = step.numbers("anchors"), step.integer("num")
    if len(sizes) != 2 * count:
        raise InvalidLayerError(f"has {len(sizes)} numbers in `anchors`, but num={count} needs {2 * count}")
    return np.array(sizes, np.float32).reshape(count, 2)


def _predictions(step: Step, x: Tensor, anchor_count: int) -> list[Tensor]:
    """Centres, sizes, objectness and classes, with a row for each anchor of each cell."""
    batch, channels, rows, columns = image_shape(x)
    step.require("coords", "4")
    classes = step.integer("classes")
    width = BOX_COLUMNS + classes
    if channels != anchor_count * width:
        raise InvalidLayerError(
            f"reads {channels} channels, but {anchor_count} anchors and {classes} classes need "
            f"filters={anchor_count * width} in the layer before it"
        )
    table = step.reshape(step.transpose(x, 0, 2, 3, 1), batch, rows * columns * anchor_count, width)
    return [step.slice(table, 2, start, end) for start, end in ((0, 2), (2, 4), (4, 5), (5, width))]


def _decoded(
    step: Step, x: Tensor, anchors: Array, centres: Tensor, sizes: Tensor, objectness: Tensor, classes: Tensor
) -> Tensor:
    """Boxes as fractions of the image, from centres within their cells and sizes relative to `anchors`."""
    _, _, rows, columns = image_shape(x)
    cell_y, cell_x, _ = np.indices((rows, columns, len(anchors)), np.float32)
    cells = np.stack([cell_x.ravel(), cell_y.ravel()], axis=1)
    centres = step.add("Div", step.add("Add", centres, cells), np.array([columns, rows], np.float32))
    sizes = step.add("Mul", sizes, np.tile(anchors, (rows * columns, 1)))
    scores = step.add("Mul", classes, objectness)
    return step.concat([centres, sizes, objectness, scores], axis=2)


ACTIVATIONS: dict[str, Rule] = {
    "leaky": lambda step, x: step.add("LeakyRelu", x, alpha=0.1),
    "relu": lambda step, x: step.add("Relu", x),
    "logistic": lambda step, x: step.add("Sigmoid", x),
    "tanh": lambda step, x: step.add("Tanh", x),
    "swish": lambda step, x: step.add("Mul", x, step.add("Sigmoid", x)),
    "mish": lambda step, x: step.add("Mish", x),
}
RULES: dict[str, Rule] = {
    **ACTIVATIONS,
    "convolutional": convolutional,
    "batch_norm": batch_norm,
    "connected": connected,
    "maxpool": maxpool,
    "avgpool": avgpool,
    "softmax": softmax,
    "route": route,
    "shortcut": shortcut,
    "scale_channels": scale_channels,
    "sam": lambda step, x, earlier: step.combine("Mul", x, earlier),
    "upsample": upsample,
    "reorg": reorg,
    "dropout": lambda step, x: x,
    "cost": lambda step, x: x,
    "yolo": yolo,
    "region": region,
}
