"""Convolution, pooling, resizing and whatever else works on the last axes of an image."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nbconvert_kit.formats.coreml.reading.graph import Graph, Unsupported, Value
from nbconvert_kit.formats.coreml.reading.table import OPERATORS, reads

Ints = Sequence[int]
COORDINATES = {
    "DEFAULT": "asymmetric",
    "UNALIGN_CORNERS": "half_pixel",
    "STRICT_ALIGN_CORNERS": "align_corners",
    "ALIGN_CORNERS": "align_corners",
}


def _extents(g: Graph, weight: Value, dilations: Ints) -> list[int]:
    return [(int(size or 0) - 1) * gap + 1 for size, gap in zip(g.shape(weight)[2:], dilations, strict=True)]


def _padding(g: Graph, x: Value, kind: str, pad: Ints, extents: Ints, strides: Ints) -> dict[str, Any]:
    """ONNX's attributes for Core ML's `pad_type` and `pad`."""
    if kind.lower() in ("valid", "custom"):
        return {"pads": [*pad[::2], *pad[1::2]] if kind.lower() == "custom" and pad else None}
    lower = {"same": False, "same_lower": True}[kind.lower()]
    totals = []
    for size, extent, stride in zip(g.shape(x)[-len(extents) :], extents, strides, strict=True):
        if not isinstance(size, int) and stride > 1:
            return {"auto_pad": "SAME_LOWER" if lower else "SAME_UPPER"}
        totals.append(max(extent - ((size % stride if isinstance(size, int) else 0) or stride), 0))
    return {"pads": [(t + lower) // 2 for t in totals] + [(t + 1 - lower) // 2 for t in totals]}


@reads("conv")
def conv(
    g: Graph,
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
) -> Value:
    ones = [1] * (g.rank(weight) - 2)
    strides, dilations = strides or ones, dilations or ones
    padding = _padding(g, x, pad_type, pad, _extents(g, weight, dilations), strides)
    return g.add("Conv", x, weight, bias, strides=strides, dilations=dilations, group=groups, **padding)


@reads("conv_transpose")
def conv_transpose(
    g: Graph,
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    strides: Ints = (),
    pad_type: str = "valid",
    pad: Ints = (),
    output_shape: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
) -> Value:
    rank = g.rank(weight) - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    starts, ends = [], []
    for axis, (extent, stride) in enumerate(zip(_extents(g, weight, dilations), strides, strict=True)):
        start, end = pad[2 * axis : 2 * axis + 2] if pad_type == "custom" else (0, 0)
        cropped = extent - stride if pad_type == "same" else start + end
        if output_shape and isinstance(size := g.shape(x)[axis - rank], int):
            cropped = (size - 1) * stride + extent - output_shape[axis - rank]
        starts.append(max(cropped, 0) // 2 if pad_type == "same" else start)
        ends.append(cropped - starts[-1])
    options: dict[str, Any] = {
        "pads": starts + [max(e, 0) for e in ends],
        "output_padding": [max(-e, 0) for e in ends],
    }
    return g.add(
        "ConvTranspose", x, weight, bias, strides=strides, dilations=dilations, group=groups, **options
    )


def pool(
    op: str,
    g: Graph,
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
    options: dict[str, Any] = _padding(g, x, pad_type, pad, kernel_sizes, strides)
    if op == "AveragePool":
        options["count_include_pad"] = not exclude_padding_from_average
    return g.add(op, x, kernel_shape=kernel_sizes, strides=strides, ceil_mode=ceil_mode, **options)


OPERATORS["max_pool"] = partial(pool, "MaxPool")
OPERATORS["avg_pool"] = partial(pool, "AveragePool")
OPERATORS["l2_pool"] = partial(pool, "LpPool")


def _sampling(mode: str, coordinates: str) -> dict[str, str]:
    # With half-pixel centres, rounding a tie upward picks the pixel that the centre lies in.
    rounding = "round_prefer_ceil" if coordinates == "half_pixel" else "floor"
    options: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": coordinates}
    return options | {"nearest_mode": rounding} if mode == "nearest" else options


def _resized(g: Graph, x: Value, sizes: Value, count: int, region: Value = None, **sampling: str) -> Value:
    """`sizes` are those of the last `count` axes."""
    if isinstance(kept := g.sizes(x, 0, -count), np.ndarray) and isinstance(sizes, np.ndarray):
        return g.add("Resize", x, region, None, np.concatenate([kept, sizes]), **sampling)
    return g.add("Resize", x, region, None, g.add("Concat", kept, sizes, axis=0), **sampling)


def _scaled(g: Graph, x: Value, factors: Sequence[float], **sampling: str) -> Value:
    if all(factor == int(factor) for factor in factors):
        return g.add("Resize", x, None, np.array([1] * (g.rank(x) - 2) + [*factors], np.float32), **sampling)
    # Core ML samples by the ratio of the sizes, not by the factor that led to them.
    sizes = g.fold("Mul", g.cast(g.sizes(x, -2), np.float32), np.array(factors, np.float32))
    return _resized(g, x, g.cast(sizes, np.int64), 2, **sampling)


@reads("upsample_nearest_neighbor")
def upsample_nearest(
    g: Graph, x: Value, *, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Value:
    return _scaled(g, x, (scale_factor_height, scale_factor_width), **_sampling("nearest", "asymmetric"))


@reads("upsample_bilinear")
def upsample_bilinear(
    g: Graph,
    x: Value,
    *,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool = True,
) -> Value:
    coordinates = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return _scaled(g, x, (scale_factor_height, scale_factor_width), **_sampling("linear", coordinates))


@reads("resize_nearest_neighbor")
def resize_nearest(g: Graph, x: Value, *, target_size_height: int, target_size_width: int) -> Value:
    sizes = np.array([target_size_height, target_size_width])
    return _resized(g, x, sizes, 2, **_sampling("nearest", "half_pixel"))


@reads("resize_bilinear")
def resize_bilinear(
    g: Graph,
    x: Value,
    *,
    target_size_height: int = 1,
    target_size_width: int = 1,
    sampling_mode: str = "DEFAULT",
) -> Value:
    sizes = np.array([target_size_height, target_size_width])
    if sampling_mode != "OFFSET_CORNERS" and (sampling_mode != "ALIGN_CORNERS" or 1 not in sizes):
        return _resized(g, x, sizes, 2, **_sampling("linear", COORDINATES[sampling_mode]))
    margins = np.pad(0.5 / sizes if sampling_mode == "OFFSET_CORNERS" else [0, 0], (g.rank(x) - 2, 0))
    region = np.concatenate([margins, 1 - margins]).astype(np.float32)
    return _resized(g, x, sizes, 2, region, **_sampling("linear", "tf_crop_and_resize"))


@reads("resize")
def resize(
    g: Graph,
    x: Value,
    shape: Value,
    *,
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Value:
    nearest = interpolation_mode == "NEAREST_NEIGHBOR"
    if sampling_mode not in (("DEFAULT",) if nearest else COORDINATES):
        raise Unsupported(f"with {interpolation_mode} and {sampling_mode} can't be read")
    sampling = (
        _sampling("nearest", "half_pixel") if nearest else _sampling("linear", COORDINATES[sampling_mode])
    )
    sizes = g.fold("Gather", g.cast(shape, np.int64), np.arange(-resized_dims, 0))
    sizes = g.fold("Where", g.fold("Equal", sizes, 0), g.sizes(x, -resized_dims), sizes)
    return _resized(g, x, sizes, resized_dims, **sampling)


@reads("resample")
def resample(
    g: Graph,
    x: Value,
    coordinates: Value,
    *,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Value:
    grid = g.cast(coordinates, np.float32)
    if coordinates_mode == "unnormalized":
        sizes = g.cast(g.fold("Gather", g.sizes(x, 2), [1, 0]), np.float32)
        grid, align_corners = g.add("Div", g.add("Add", grid, 0.5), sizes), False
    if coordinates_mode != "normalized_minus_one_to_one":
        grid = g.add("Sub", g.add("Mul", grid, 2.0), 1.0)
    # ONNX reflects about the corners that it aligns; Core ML names the two reflections apart.
    reflection = "reflection" if align_corners else "symmetric"
    padding = {"constant": "zeros", "border": "border", reflection: "reflection"}.get(padding_mode)
    if padding is None or (padding == "zeros" and padding_value):
        raise Unsupported(f"with {padding_mode} padding of {padding_value} can't be read")
    mode = {"bilinear": "linear", "nearest": "nearest"}[sampling_mode]
    return g.add("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)


@reads("crop")
def crop(g: Graph, x: Value, *, crop_height: Ints, crop_width: Ints) -> Value:
    starts, ends = zip(crop_height, crop_width, strict=True)
    return g.add("Slice", x, starts, [-end or np.iinfo(np.int64).max for end in ends], [-2, -1])


@reads("depth_to_space")
def depth_to_space(g: Graph, x: Value, *, block_size: int) -> Value:
    return g.add("DepthToSpace", x, blocksize=block_size, mode="DCR")


@reads("pixel_shuffle")
def pixel_shuffle(g: Graph, x: Value, *, upscale_factor: int) -> Value:
    return g.add("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")


@reads("space_to_depth")
def space_to_depth(g: Graph, x: Value, *, block_size: int) -> Value:
    return g.add("SpaceToDepth", x, blocksize=block_size)


@reads("pixel_unshuffle")
def pixel_unshuffle(g: Graph, x: Value, *, downscale_factor: int) -> Value:
    order = np.arange(g.sizes(x, 1, 2)[0] * downscale_factor**2).reshape(downscale_factor**2, -1).T.ravel()
    return g.add("Gather", space_to_depth(g, x, block_size=downscale_factor), order, axis=1)


@reads("space_to_batch")
def space_to_batch(g: Graph, x: Value, *, block_shape: Ints, paddings: Sequence[Ints]) -> Value:
    (top, bottom), (left, right) = paddings
    padded = g.add("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
    blocks = [
        g.add("Slice", padded, start, [np.iinfo(np.int64).max] * 2, [2, 3], block_shape)
        for start in np.ndindex(*block_shape)
    ]
    return g.add("Concat", *blocks, axis=0)


@reads("batch_to_space")
def batch_to_space(g: Graph, x: Value, *, block_shape: Ints, crops: Sequence[Ints]) -> Value:
    blocks = g.add("Transpose", g.reshape(x, [*block_shape, -1], g.sizes(x, 1)), perm=[2, 3, 4, 0, 5, 1])
    whole = g.reshape(blocks, [-1], g.fold("Mul", g.sizes(x, 1), [1, *block_shape]))
    return crop(g, whole, crop_height=crops[0], crop_width=crops[1])


@reads("linear")
def linear(g: Graph, x: Value, weight: Value, bias: Value = None) -> Value:
    if g.spec(x).dtype != np.float32:
        product = g.add("MatMul", x, g.add("Transpose", weight))
        return product if bias is None else g.add("Add", product, bias)
    if g.rank(x) == 2:
        return g.add("Gemm", x, weight, bias, transB=1)
    # Gemm reads the weight as it is stored, where MatMul would need a transposed copy.
    rows = g.add("Gemm", g.reshape(x, [-1], g.sizes(weight, 1)), weight, bias, transB=1)
    return g.reshape(rows, g.sizes(x, 0, -1), g.sizes(weight, 0, 1))


def _swapped(g: Graph, x: Value) -> Value:
    rank = g.rank(x)
    return g.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


@reads("matmul")
def matmul(g: Graph, x: Value, y: Value, *, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    return g.add("MatMul", _swapped(g, x) if transpose_x else x, _swapped(g, y) if transpose_y else y)


@reads("einsum")
def einsum(g: Graph, values: Sequence[Value], *, equation: str) -> Value:
    return g.add("Einsum", *values, equation=equation)


@reads("scaled_dot_product_attention")
def attention(g: Graph, query: Value, key: Value, value: Value, attn_mask: Value = None) -> Value:
    scores = g.add("Mul", matmul(g, query, key, transpose_y=True), 1 / math.sqrt(g.sizes(query, -1)[0]))
    if attn_mask is not None and g.spec(attn_mask).dtype == bool:
        scores = g.add("Where", attn_mask, scores, -np.inf)
    elif attn_mask is not None:
        scores = g.add("Add", scores, attn_mask)
    return g.add("MatMul", g.add("Softmax", scores, axis=-1), value)
