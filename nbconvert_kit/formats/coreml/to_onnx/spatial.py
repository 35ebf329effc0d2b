"""Convolution, pooling, and moves between the axes of an image."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nbconvert_kit.formats.coreml.to_onnx.builder import Builder, Value
from nbconvert_kit.formats.coreml.to_onnx.table import OPERATORS, reads
from nbconvert_kit.hub import windows
from nbconvert_kit.hub.composites import END

Ints = Sequence[int]
Attributes = dict[str, Any]
"""Keywords to pass on, which differ in type."""


def _padding(builder: Builder, x: Value, pad_type: str, pad: Ints, spans: Ints, strides: Ints) -> Attributes:
    """ONNX's attributes for Core ML's `pad_type` and `pad`."""
    pad_type = pad_type.lower()
    if pad_type == "valid":
        return {}
    if pad_type == "custom":
        return {"pads": [*pad[::2], *pad[1::2]] or None}
    is_lower = {"same": False, "same_lower": True}[pad_type]
    paddings = windows.same_padding(builder.shape(x)[-len(spans) :], spans, strides)
    if paddings is None:
        return {"auto_pad": "SAME_LOWER" if is_lower else "SAME_UPPER"}
    if is_lower:
        paddings = [(larger, smaller) for smaller, larger in paddings]
    return {"pads": windows.as_pads(paddings)}


@reads("conv")
def conv(
    builder: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
) -> Value:
    ones = [1] * (builder.rank(weight) - 2)
    strides, dilations = strides or ones, dilations or ones
    spans = windows.spans(builder.fixed_sizes(weight, 2), dilations)
    padding = _padding(builder, x, pad_type, pad, spans, strides)
    return builder.add("Conv", x, weight, bias, strides=strides, dilations=dilations, group=groups, **padding)


@reads("conv_transpose")
def conv_transpose(
    builder: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Ints = (),
    output_shape: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
) -> Value:
    rank = builder.rank(weight) - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    spans = windows.spans(builder.fixed_sizes(weight, 2), dilations)
    is_same = pad_type in ("same", "same_lower")
    surpluses, before = [], []
    for axis, (span, stride) in enumerate(zip(spans, strides, strict=True)):
        start, end = pad[2 * axis : 2 * axis + 2] if pad_type == "custom" else (0, 0)
        surplus = span - stride if is_same else start + end
        size = builder.shape(x)[axis - rank]
        if output_shape and isinstance(size, int):
            surplus = (size - 1) * stride + span - output_shape[axis - rank]
        if is_same and surplus > 0:
            start = (surplus + 1) // 2 if pad_type == "same_lower" else surplus // 2
        surpluses.append(surplus)
        before.append(start)
    options: Attributes = windows.transposed_padding(surpluses, before)
    return builder.add(
        "ConvTranspose", x, weight, bias, strides=strides, dilations=dilations, group=groups, **options
    )


def pool(
    op: str,
    builder: Builder,
    x: Value,
    *,
    kernel_sizes: Ints,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Ints = (),
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Value:
    strides = strides or [1] * len(kernel_sizes)
    options = _padding(builder, x, pad_type, pad, kernel_sizes, strides)
    if op == "AveragePool":
        options["count_include_pad"] = not exclude_padding_from_average
    return builder.add(op, x, kernel_shape=kernel_sizes, strides=strides, ceil_mode=ceil_mode, **options)


OPERATORS["max_pool"] = partial(pool, "MaxPool")
OPERATORS["avg_pool"] = partial(pool, "AveragePool")
OPERATORS["l2_pool"] = partial(pool, "LpPool")


@reads("crop")
def crop(builder: Builder, x: Value, *, crop_height: Ints, crop_width: Ints) -> Value:
    starts, ends = zip(crop_height, crop_width, strict=True)
    return builder.add("Slice", x, starts, [-end or END for end in ends], [-2, -1])


@reads("depth_to_space")
def depth_to_space(builder: Builder, x: Value, *, block_size: int) -> Value:
    return builder.add("DepthToSpace", x, blocksize=block_size, mode="DCR")


@reads("pixel_shuffle")
def pixel_shuffle(builder: Builder, x: Value, *, upscale_factor: int) -> Value:
    return builder.add("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")


@reads("space_to_depth")
def space_to_depth(builder: Builder, x: Value, *, block_size: int) -> Value:
    return builder.add("SpaceToDepth", x, blocksize=block_size)


@reads("pixel_unshuffle")
def pixel_unshuffle(builder: Builder, x: Value, *, downscale_factor: int) -> Value:
    """Like `space_to_depth`, but the pixels of one channel's block stay together."""
    (channels,) = builder.fixed_sizes(x, 1, 2)
    order = np.arange(channels * downscale_factor**2).reshape(-1, channels).T.ravel()
    return builder.add("Gather", space_to_depth(builder, x, block_size=downscale_factor), order, axis=1)


@reads("space_to_batch")
def space_to_batch(builder: Builder, x: Value, *, block_shape: Ints, paddings: Sequence[Ints]) -> Value:
    (top, bottom), (left, right) = paddings
    padded = builder.add("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
    blocks = [
        builder.add("Slice", padded, start, [END] * 2, [2, 3], block_shape)
        for start in np.ndindex(*block_shape)
    ]
    return builder.add("Concat", *blocks, axis=0)


@reads("batch_to_space")
def batch_to_space(builder: Builder, x: Value, *, block_shape: Ints, crops: Sequence[Ints]) -> Value:
    by_offset = builder.reshape(x, [*block_shape, -1], builder.sizes(x, 1))
    blocks = builder.add("Transpose", by_offset, perm=[2, 3, 4, 0, 5, 1])
    whole = builder.reshape(blocks, [-1], builder.fold("Mul", builder.sizes(x, 1), [1, *block_shape]))
    return crop(builder, whole, crop_height=crops[0], crop_width=crops[1])
