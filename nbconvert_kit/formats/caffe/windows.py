"""Caffe's convolutions and pooling in ONNX."""

import math

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.hub.layered.refusals import InvalidLayerError
from nbconvert_kit.hub.layered.step import Step, Tensor, image_shape
from nbconvert_kit.hub.windows import spans


def convolution(step: Step, x: Tensor) -> Tensor:
    batch, channels, *sizes = image_shape(x)
    is_transposed = step.layer.kind == "Deconvolution"
    filters, groups = step.integer("num_output"), step.integer("group", 1)
    step.require("axis", "1")
    if groups < 1 or channels % groups or filters % groups:
        raise InvalidLayerError(f"can't split {channels} channels and {filters} outputs into {groups} groups")
    window, strides, pads = _window(step)
    dilations = _pair(step, "dilation", "dilation", default=1)
    new_sizes = []
    for size, span, stride, pad in zip(sizes, spans(window, dilations), strides, pads, strict=True):
        if is_transposed:
            new_sizes.append((size - 1) * stride + span - 2 * pad)
        else:
            new_sizes.append((size + 2 * pad - span) // stride + 1)
    if is_transposed:
        kernel_shape = (channels, filters // groups, *window)
    else:
        kernel_shape = (filters, channels // groups, *window)
    kernel = step.weight("kernel", *kernel_shape)
    bias = step.weight("bias", filters) if step.flag("bias_term", True) else None
    step.multiply_adds = batch * math.prod(kernel_shape) * math.prod(sizes if is_transposed else new_sizes)
    return step.add(
        "ConvTranspose" if is_transposed else "Conv",
        x,
        kernel,
        bias,
        strides=strides,
        pads=pads * 2,
        dilations=dilations,
        group=groups,
        shape=(batch, filters, *new_sizes),
    )


def pooling(step: Step, x: Tensor) -> Tensor:
    """Caffe rounds the number of windows up, so the last one may hang over the end of the padding."""
    batch, channels, *sizes = image_shape(x)
    method = {"MAX": "Max", "0": "Max", "AVE": "Average", "1": "Average"}.get(step.text("pool", "MAX"))
    if method is None:
        raise UnsupportedError("pools by neither MAX nor AVE")
    ceil_mode, round_mode = step.flag("ceil_mode", True), step.text("round_mode", "CEIL")  # forks have either
    rounds_up = ceil_mode and round_mode == "CEIL"
    if step.flag("global_pooling"):
        step.require("stride", "1")
        step.require("pad", "0")
        return step.add(f"Global{method}Pool", x, shape=(batch, channels, 1, 1))

    window, strides, pads = _window(step)
    counts, end_pads = [], []
    for size, length, stride, pad in zip(sizes, window, strides, pads, strict=True):
        count = (size + 2 * pad - length + (stride - 1 if rounds_up else 0)) // stride + 1
        if any(pads) and (count - 1) * stride >= size + pad:
            count -= 1
        end_pad = max(0, (count - 1) * stride + length - size - pad)
        if max(pad, end_pad) >= length:
            raise UnsupportedError("has a window that lies wholly outside its input")
        counts.append(count)
        end_pads.append(end_pad)
    if method == "Average" and any(pads):  # the padding counts towards the mean, and the overhang doesn't
        padded = (batch, channels, *(size + 2 * pad for size, pad in zip(sizes, pads, strict=True)))
        x = step.add("Pad", x, [0, 0, *pads] * 2, shape=padded)
        end_pads = [max(0, end_pad - pad) for end_pad, pad in zip(end_pads, pads, strict=True)]
        pads = [0, 0]
    shape = (batch, channels, *counts)
    return step.add(
        f"{method}Pool", x, kernel_shape=window, strides=strides, pads=pads + end_pads, shape=shape
    )


def _window(step: Step) -> tuple[list[int], list[int], list[int]]:
    """Its size, strides and padding."""
    size = _pair(step, "kernel_size", "kernel", default=0)
    strides = _pair(step, "stride", "stride", default=1)
    pads = _pair(step, "pad", "pad", default=0)
    if min(*size, *strides) < 1 or min(pads) < 0:
        raise InvalidLayerError(f"has the kernel size {size}, strides {strides} and padding {pads}")
    return size, strides, pads


def _pair(step: Step, key: str, stem: str, *, default: int) -> list[int]:
    """For the height and the width: `key` once or twice, or `stem` with _h and with _w."""
    values = step.integers(key) or [default]
    if len(values) > 2:
        raise InvalidLayerError(f"has {len(values)} values of {key} for an image")
    return [step.integer(f"{stem}_h", values[0]), step.integer(f"{stem}_w", values[-1])]
