"""Convolutions, pools and resizes."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nbconvert_kit.formats.torch.direct.builder import Symbol, TorchBuilder, require
from nbconvert_kit.formats.torch.direct.table import translates
from nbconvert_kit.formats.torch.substitutes.pooling import per_axis
from nbconvert_kit.hub.values import AttributeValue


@translates("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def convolution(
    builder: TorchBuilder,
    x: Symbol,
    weight: Symbol,
    bias: Symbol | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> str:
    require(x.dtype.kind == "f" and x.rank == weight.rank)
    rank = x.rank - 2
    if isinstance(padding, str):  # "same" or "valid"
        totals = np.subtract(weight.shape[2:], 1) * dilation * (padding == "same")
        pads = np.concatenate([totals // 2, totals - totals // 2]).tolist()
    else:
        pads = per_axis(padding, rank) * 2
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    return builder.add("Conv", x, weight, bias, group=groups, strides=strides, dilations=dilations, pads=pads)


@translates("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def transposed_convolution(
    builder: TorchBuilder,
    x: Symbol,
    weight: Symbol,
    bias: Symbol | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> str:
    require(x.dtype.kind == "f" and x.rank == weight.rank)
    rank = x.rank - 2
    return builder.add(
        "ConvTranspose",
        x,
        weight,
        bias,
        group=groups,
        strides=per_axis(stride, rank),
        dilations=per_axis(dilation, rank),
        pads=per_axis(padding, rank) * 2,
        output_padding=per_axis(output_padding, rank),
    )


def _pool(
    op: str,
    rank: int,
    builder: TorchBuilder,
    x: Symbol,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    **attributes: AttributeValue,
) -> str:
    require(x.dtype.kind == "f" and x.rank == rank + 2)
    sides, strides, pads = per_axis(kernel, rank), per_axis(stride or kernel, rank), per_axis(padding, rank)
    if attributes["ceil_mode"]:
        # PyTorch drops a last window that would start past the image, and ONNX's runtimes disagree on that.
        steps = (np.array(x.shape[2:]) + 2 * np.array(pads) - sides) / strides
        require(np.array_equal(np.ceil(steps) + 1, builder.result.shape[2:]))
    return builder.add(op, x, kernel_shape=sides, strides=strides, pads=pads * 2, **attributes)


def _max_pool(
    rank: int,
    builder: TorchBuilder,
    x: Symbol,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> str:
    require(max(dilation) == 1 or not ceil_mode)
    dilations = per_axis(dilation, rank)
    return _pool(
        "MaxPool", rank, builder, x, kernel, stride, padding, ceil_mode=ceil_mode, dilations=dilations
    )


def _average_pool(
    rank: int,
    builder: TorchBuilder,
    x: Symbol,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
) -> str:
    counts_padding = counts_padding and any(padding)
    require(not (ceil_mode and counts_padding))  # runtimes disagree on the divisor of the last window
    attributes = {"ceil_mode": ceil_mode, "count_include_pad": counts_padding}
    return _pool("AveragePool", rank, builder, x, kernel, stride, padding, **attributes)


for _rank in (1, 2, 3):
    translates(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    translates(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@translates("upsample_nearest1d.vec upsample_nearest2d.vec")
def repeat_pixels(
    builder: TorchBuilder, x: Symbol, size: Sequence[int] | None, scales: Sequence[float] | None
) -> str:
    """Only by whole factors, where no rounding decides which pixel is the nearest."""
    factors = np.divide(builder.result.shape, x.shape, dtype=np.float32)
    require(x.dtype.kind == "f" and all(float(factor).is_integer() for factor in (*factors, *(scales or ()))))
    placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return builder.add("Resize", x, None, factors, mode="nearest", **placing)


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


translates("upsample_linear1d.vec upsample_bilinear2d.vec")(partial(_resize, "linear"))
translates("upsample_bicubic2d.vec")(partial(_resize, "cubic"))
