"""Resizing, and moving pixels between axes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.builder import Operand
from nbconvert_kit.hub.tensorflow.analysis.facts import Dim, Free
from nbconvert_kit.hub.tensorflow.to_onnx.elementwise import Formula
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.layers import with_rank
from nbconvert_kit.hub.tensorflow.to_onnx.table import Entry, Laid, Tensor, channels_first, kernel

Coordinates = Literal["align_corners", "half_pixel", "asymmetric"]
"""ONNX's names for the ways to place a new pixel among the old ones."""

FLOAT = np.dtype(np.float32)
_MODES = {"ResizeBilinear": "linear", "ResizeNearestNeighbor": "nearest", "ResizeBicubic": "cubic"}
_NEAREST_TYPES = tuple(map(np.dtype, ("float32", "float16", "int32", "int8", "uint8")))
"""Those for which onnxruntime has a Resize."""
_CUBIC_STEPS = 1024
_EXACT_CUBIC_FACTORS = {2**power for power in range(10)}
"""These put each sample on one of the steps."""


@kernel(" ".join(_MODES))
def resize(
    builder: Emitter,
    x: Tensor,
    size: Tensor,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Laid:
    mode = _MODES[builder.kind]
    coordinates: Coordinates = "half_pixel" if half_pixel_centers else "asymmetric"
    if align_corners:
        coordinates = "align_corners"
    x = with_rank(x, 4)
    old_sizes, new_sizes = x.shape[1:3], builder.result.shape[1:3]
    factors = [_whole_factor(old, new) for old, new in zip(old_sizes, new_sizes, strict=True)]
    if mode == "nearest":
        axes_agree = (
            _picks_alike(old, new, coordinates) for old, new in zip(old_sizes, new_sizes, strict=True)
        )
        if x.dtype not in _NEAREST_TYPES or not all(axes_agree):
            return _nearest_by_gathers(builder, x, size, coordinates)

    layout = channels_first(4)
    image = builder.laid(x, layout)
    if x.dtype != builder.result.dtype:
        image = builder.cast(image, builder.result.dtype)
    if mode == "cubic" and (align_corners or not _EXACT_CUBIC_FACTORS.issuperset(factors)):
        for axis, old, new in zip((2, 3), builder.shape_entries(x)[1:3], builder.entries(size), strict=True):
            image = _cubic_along(builder, image, axis, old, new, coordinates)
        return Laid(image, layout)

    target: list[Operand]
    if all(factors):
        target = [np.array([1, 1, *factors], FLOAT)]
    else:
        batch, _, _, channels = builder.shape_entries(x)
        target = [None, builder.vector([batch, channels, *builder.entries(size)])]
    [resized] = builder.add_many(
        "Resize", image, None, *target, outputs=1, **_resize_options(mode, coordinates)
    )
    return Laid(resized, layout)


def _resize_options(mode: str, coordinates: Coordinates) -> dict[str, Operand]:
    options: dict[str, Operand] = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        options["nearest_mode"] = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    elif mode == "cubic" and coordinates == "half_pixel":
        options |= {"cubic_coeff_a": -0.5, "exclude_outside": 1}
    return options


def _whole_factor(old: Dim, new: Dim) -> int | None:
    """The integer by which the size is multiplied, if there is one."""
    if isinstance(old, Free) and isinstance(new, Free) and old.factor:
        factor = new.factor // old.factor
    elif isinstance(old, int) and isinstance(new, int) and old:
        factor = new // old
    else:
        return None
    return factor if old * factor == new else None


# Nearest neighbours. Where a new pixel falls exactly between two old ones, float32 rounding decides, and
# each runtime rounds in its own way. Resize is used only where none of that can matter.


def _picks_alike(old: Dim, new: Dim, coordinates: Coordinates) -> bool:
    """Whether TensorFlow and ONNX's Resize take the same pixels along an axis."""
    factor = _whole_factor(old, new)
    if factor == 1:
        return True
    if factor and coordinates == "half_pixel":  # no pixel falls on an edge
        return True
    if factor and coordinates == "asymmetric" and Fraction(float(np.float32(1 / factor))) * factor >= 1:
        return True  # TensorFlow's scale errs upwards, so a pixel on an edge stays beyond it
    if isinstance(old, Free) or isinstance(new, Free) or not old or not new:
        return False
    picked = _tensorflow_pixels(old, new, coordinates)
    in_each_type = (_onnx_pixels(old, new, coordinates, real) for real in (np.float32, np.float64))
    return all(np.array_equal(picked, pixels) for pixels in in_each_type)


def _tensorflow_pixels(old: int, new: int, coordinates: Coordinates) -> Array:
    index, half = np.arange(new, dtype=FLOAT), np.float32(0.5)
    place: Array
    if coordinates == "align_corners":
        scale = np.float32(old - 1) / np.float32(max(new - 1, 1))
        place = (index * scale).astype(np.float64) + 0.5
    else:
        place = (index + half if coordinates == "half_pixel" else index) * (np.float32(old) / np.float32(new))
    return np.minimum(np.floor(place), old - 1).astype(np.int64)


def _onnx_pixels(old: int, new: int, coordinates: Coordinates, real: type[np.floating]) -> Array:
    """By the operator's own formulas, as a runtime that computes in `real` has them."""
    index, scale, half = np.arange(new, dtype=real), real(new) / real(old), real(0.5)
    if coordinates == "asymmetric":
        place = index / scale
    elif coordinates == "half_pixel":
        place = ((index + half) / scale - half).astype(np.float64) + 0.5
    else:
        place = (index * real(old - 1) / real(max(new - 1, 1))).astype(np.float64) + 0.5
    return np.clip(np.floor(place), 0, old - 1).astype(np.int64)


def _nearest_by_gathers(builder: Emitter, x: Tensor, size: Tensor, coordinates: Coordinates) -> Laid:
    image = builder.held(x)
    for axis, old, new in zip((1, 2), builder.shape_entries(x)[1:3], builder.entries(size), strict=True):
        if isinstance(old, int) and isinstance(new, int):
            pixels: Operand = _tensorflow_pixels(old, new, coordinates)
        else:
            pixels = _computed_pixels(builder, old, new, coordinates)
        image = builder.add("Gather", image, pixels, axis=x.axis(axis))
    return Laid(image, x.permutation)


def _computed_pixels(builder: Emitter, old: Entry, new: Entry, coordinates: Coordinates) -> Operand:
    """`_tensorflow_pixels` for sizes that only a run tells."""
    f = Formula(builder, FLOAT)
    index, scale, last = grid(f, old, new, coordinates)
    place = f.Mul(f.Add(index, 0.5) if coordinates == "half_pixel" else index, scale)
    pixel = f.Floor(place)
    if coordinates == "align_corners":  # adding a half first would round once more
        pixel = f.Add(pixel, f.Floor(f.Mul(f.Sub(place, pixel), 2)))
    return builder.cast(f.Min(pixel, last), np.int64)


def grid(f: Formula, old: Entry, new: Entry, coordinates: Coordinates) -> tuple[str, str, str]:
    """As floats: the new pixels' indices, the distance between two of them, and the last old pixel."""
    builder = f.builder
    length, count = (builder.cast(builder.scalar(size), FLOAT) for size in (old, new))
    index = builder.cast(builder.add("Range", 0, builder.scalar(new), 1), FLOAT)
    last = f.Sub(length, 1)
    if coordinates == "align_corners":
        return index, f.Div(last, f.Max(f.Sub(count, 1), 1)), last
    return index, f.Div(length, count), last


def _cubic_along(
    builder: Emitter, image: str, axis: int, old: Entry, new: Entry, coordinates: Coordinates
) -> str:
    """TensorFlow rounds each sample's place between two pixels to a step of its table, and ONNX doesn't."""
    f = Formula(builder, FLOAT)
    is_centred = coordinates == "half_pixel"
    index, scale, last = grid(f, old, new, coordinates)
    place = f.Sub(f.Mul(f.Add(index, 0.5), scale), 0.5) if is_centred else f.Mul(index, scale)
    place = f.Unsqueeze(place, [1])
    below = f.Floor(place)
    fraction = f.Div(f.Round(f.Mul(f.Sub(place, below), _CUBIC_STEPS)), _CUBIC_STEPS)
    taps = np.arange(-1, 3, dtype=FLOAT)
    shares = _cubic_kernel(f, f.Abs(f.Sub(fraction, taps)), a=-0.5 if is_centred else -0.75)
    wanted = f.Add(below, taps)
    pixels = f.Min(f.Max(wanted, 0), last)
    if is_centred:  # pixels outside the image don't count
        shares = f.Where(f.Equal(pixels, wanted), shares, 0)
        shares = f.Div(shares, f.ReduceSum(shares, [1]))
    picked = builder.add("Gather", image, builder.cast(pixels, np.int64), axis=axis)
    weighted = f.Mul(picked, f.Unsqueeze(shares, [2]) if axis == 2 else shares)
    return f.ReduceSum(weighted, [axis + 1], keepdims=0)


def _cubic_kernel(f: Formula, d: str, a: float) -> str:
    """Keys's weight for a pixel at the distance d, which is at most 2."""
    near = f.Add(f.Mul(f.Mul(f.Sub(f.Mul(d, a + 2), a + 3), d), d), 1)
    far = f.Mul(f.Sub(f.Mul(f.Add(f.Mul(f.Sub(d, 5), d), 8), d), 4), a)
    return f.Where(f.Less(d, 1), near, far)


@kernel("DepthToSpace SpaceToDepth")
def shuffle_pixels(builder: Emitter, x: Tensor, *, block_size: int, data_format: str = "NHWC") -> Laid:
    layout = channels_first(4, data_format)
    return Laid(builder.add(builder.kind, builder.laid(x, layout), blocksize=block_size), layout)


def _interleaved(first: Sequence[Entry], second: Sequence[Entry]) -> list[Entry]:
    return [entry for pair in zip(first, second, strict=True) for entry in pair]


@kernel("SpaceToBatchND")
def space_to_batch(builder: Emitter, x: Tensor, block_shape: Tensor, paddings: Tensor) -> str:
    """[batch, cells * block, ..., rest] becomes [blocks * batch, cells, ..., rest]."""
    blocks = block_shape.value.tolist()
    count = len(blocks)
    batch, *sizes = builder.shape_entries(x)
    rest = sizes[count:]
    pads = builder.entries(paddings)
    before, after = pads[0::2], pads[1::2]
    unpadded = [0] * len(rest)
    padded = builder.add("Pad", x, builder.vector([0, *before, *unpadded, 0, *after, *unpadded]))
    cells = []
    for size, first, last, block in zip(sizes, before, after, blocks, strict=False):
        whole = builder.compute("Add", size, builder.compute("Add", first, last))
        cells.append(builder.compute("Div", whole, block))
    split = builder.reshaped(padded, [batch, *_interleaved(cells, blocks), *rest])
    cell_axes, block_axes = range(1, 2 * count, 2), range(2, 2 * count + 1, 2)
    order = [*block_axes, 0, *cell_axes, *range(2 * count + 1, x.rank + count)]
    moved = builder.add("Transpose", split, perm=order)
    return builder.reshaped(moved, [builder.compute("Mul", batch, math.prod(blocks)), *cells, *rest])


@kernel("BatchToSpaceND")
def batch_to_space(builder: Emitter, x: Tensor, block_shape: Tensor, crops: Tensor) -> str:
    """The inverse of SpaceToBatchND."""
    blocks = block_shape.value.tolist()
    count = len(blocks)
    samples, *sizes = builder.shape_entries(x)
    batch = builder.compute("Div", samples, math.prod(blocks))
    split = builder.reshaped(x, [*blocks, batch, *sizes])
    cell_axes, block_axes = range(count + 1, 2 * count + 1), range(count)
    order = [count, *_interleaved(cell_axes, block_axes), *range(2 * count + 1, x.rank + count)]
    wholes = [builder.compute("Mul", cells, block) for cells, block in zip(sizes, blocks, strict=False)]
    joined = builder.reshaped(builder.add("Transpose", split, perm=order), [batch, *wholes, *sizes[count:]])
    cropped = builder.entries(crops)
    ends = [builder.compute("Sub", whole, last) for whole, last in zip(wholes, cropped[1::2], strict=True)]
    axes = list(range(1, count + 1))
    return builder.add("Slice", joined, builder.vector(cropped[0::2]), builder.vector(ends), axes)
