"""Convolutions, pools, resizes and sliding windows."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nbconvert_kit.formats.torch.direct.builder import Symbol, TorchBuilder, require
from nbconvert_kit.formats.torch.direct.table import translates
from nbconvert_kit.formats.torch.substitutes.pooling import per_axis
from nbconvert_kit.hub.values import AttributeValue

# By PyTorch's numbers for them.
_SAMPLING_MODES = ("linear", "nearest")
_SAMPLING_PADDINGS = ("zeros", "border", "reflection")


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


def _require_exact_scales(builder: TorchBuilder, x: Symbol, scales: Sequence[float] | None) -> None:
    """The sizes then say the same as the scales. If a size was rounded, PyTorch goes by its scale."""
    require(x.dtype.kind == "f")
    require(not scales or np.array_equal(np.multiply(x.shape[2:], scales), builder.result.shape[2:]))


@translates("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def nearest_pixels(
    builder: TorchBuilder, x: Symbol, size: Sequence[int] | None, scales: Sequence[float] | None
) -> str:
    _require_exact_scales(builder, x, scales)
    factors = np.divide(builder.result.shape, x.shape, dtype=np.float32)
    placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if all(float(factor).is_integer() for factor in factors):
        return builder.add("Resize", x, None, factors, mode="nearest", **placing)
    return builder.add("Resize", x, None, None, list(builder.result.shape), mode="nearest", **placing)


def _resize(
    mode: str,
    builder: TorchBuilder,
    x: Symbol,
    size: Sequence[int] | None,
    align_corners: bool,
    scales: Sequence[float] | None,
) -> str:
    _require_exact_scales(builder, x, scales)
    require(min(builder.result.shape[2:]) > 1)
    transform = "align_corners" if align_corners else "half_pixel"
    sizes = list(builder.result.shape)
    return builder.add("Resize", x, None, None, sizes, mode=mode, coordinate_transformation_mode=transform)


translates("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(
    partial(_resize, "linear")
)
translates("upsample_bicubic2d.vec")(partial(_resize, "cubic"))


@translates("grid_sampler")
def sample_at(
    builder: TorchBuilder, x: Symbol, grid: Symbol, mode: int, padding: int, align_corners: bool
) -> str:
    require(x.rank == 4 and mode < len(_SAMPLING_MODES))
    modes = {"mode": _SAMPLING_MODES[mode], "padding_mode": _SAMPLING_PADDINGS[padding]}
    return builder.add("GridSample", x, grid, align_corners=align_corners, **modes)


@translates("unfold")
def sliding_windows(builder: TorchBuilder, x: Symbol, axis: int, size: int, step: int) -> str:
    """The windows stand in the place of the axis, and their elements along a new last one."""
    axis %= x.rank
    starts = np.arange(builder.result.shape[axis], dtype=np.int64) * step
    windows = builder.add("Gather", x, starts[:, None] + np.arange(size), axis=axis)
    return builder.transposed(windows, [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@translates("im2col")
def patches(
    builder: TorchBuilder,
    x: Symbol,
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> str:
    """[n, c, h, w] -> [n, c, kernel rows, rows, kernel columns, columns] -> [n, c * kernel, places]"""
    require(x.rank == 4)
    gathered = builder.add("Pad", x, [0, 0, *padding] * 2) if any(padding) else x.name
    for side in (1, 0):
        offsets = np.arange(kernel[side], dtype=np.int64) * dilation[side]
        starts = np.arange(0, x.shape[2 + side] + 2 * padding[side] - offsets[-1], stride[side])
        gathered = builder.add("Gather", gathered, offsets[:, None] + starts, axis=2 + side)
    return builder.reshape(builder.transposed(gathered, [0, 1, 2, 4, 3, 5]), [0, *builder.result.shape[1:]])
