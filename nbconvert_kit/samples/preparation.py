"""Turns a photo into the array that a model takes, as the user or the model itself says."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nbconvert_kit.core import limits
from nbconvert_kit.core.code import reference
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.samples.fitting import SampleError
from nbconvert_kit.samples.photo_files import Framing, Sides, read_pixels, read_rgb
from nbconvert_kit.samples.scaling import UNIT_RANGE, WHITE, Scaling, Statement

FREE_SIDE = 256
"""The height or width to use where the model leaves it free."""
COLOR_CHANNELS = {"rgb": 3, "bgr": 3, "gray": 1, "rgba": 4}
_USUAL_COLORS = {1: "gray", 3: "rgb", 4: "rgba"}
_USUAL_SCALINGS = (
    ("mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)", "ImageNet's, as in torchvision"),
    ("mean=0.5, std=0.5", "from -1 to 1"),
    ("scale=1 / 255", "from 0 to 1"),
    ("scale=1", "from 0 to 255"),
)


@dataclass(frozen=True)
class Settings:
    """What the user says of the photos. What is None is left to the model."""

    size: Sides | int | None = None
    crop: Sides | bool = False
    scaling: Scaling | None = None
    color: str | None = None

    def framing(self, own: Sides) -> Framing:
        """`own` are the sides of the model's input."""
        if isinstance(self.crop, tuple):
            return Framing(self.crop, self.size)
        sides = (self.size, self.size) if isinstance(self.size, int) else self.size or own
        return Framing(sides, None if self.crop else sides)


@dataclass(frozen=True)
class _Geometry:
    channels: int | None
    sides: Sides
    channel_axis: int | None
    """Among the last three axes; None for grey pictures that have none."""


def prepare(
    file: Path, specs: Sequence[TensorSpec], settings: Settings, statement: Statement
) -> tuple[Array | Feeds, str]:
    """The sample, and a sentence that says how it was made."""
    if statement.processor and settings.scaling is None and settings.color is None:
        framing = settings.framing(_geometry(specs[0]).sides) if settings.size or settings.crop else None
        photo = read_rgb(file, framing)
        return statement.processor(photo), f"Photos were prepared by {statement.origin}."
    if len(specs) != 1:
        raise SampleError(
            f"Photos can feed only a model with one input; this has {listed(specs)}. Use .npz files."
        )
    [spec] = specs
    geometry = _geometry(spec)
    color = settings.color or statement.color or _USUAL_COLORS[geometry.channels or 3]
    if geometry.channels not in (None, COLOR_CHANNELS[color]):
        raise SampleError(f"Photos in {color!r} can't feed {spec}. Leave `color` out.")
    framing = settings.framing(geometry.sides)
    scaling = settings.scaling or statement.scaling
    array = _as_input(
        colored_pixels(file, color, framing), spec, scaling, statement.quantization.get(spec.name)
    )
    array = array[..., 0] if geometry.channel_axis is None else np.moveaxis(array, -1, geometry.channel_axis)

    black_and_white = np.repeat([[0.0], [WHITE]], COLOR_CHANNELS[color], 1)
    ends = _as_input(black_and_white, spec, scaling, statement.quantization.get(spec.name))
    note = f"Photos were {framing}, and fed as {color.upper()} from {ends.min():.3g} to {ends.max():.3g}"
    if scaling is None:
        note += ". That is a guess: if the model expects something else, say so with `nk.photos`"
    elif settings.scaling is None:
        note += f", as {statement.origin} states"
    has_batch = spec.shape is None or len(spec.shape) > array.ndim
    return array[None] if has_batch else array, f"{note}."


def colored_pixels(file: Path, color: str, framing: Framing | None) -> Array:
    if framing:
        limits.check_filled("photo", (COLOR_CHANNELS[color], *framing.sides))
    pixels = read_pixels(file, COLOR_CHANNELS[color], framing)
    return pixels[..., ::-1] if color == "bgr" else pixels


def _as_input(
    pixels: Array, spec: TensorSpec, scaling: Scaling | None, quantization: Quantization | None
) -> Array:
    dtype = spec.dtype or np.dtype("float32")
    if dtype.kind == "f":
        return (scaling or UNIT_RANGE).apply(pixels).astype(dtype)
    if scaling and quantization:
        return np.asarray(quantization.quantize(scaling.apply(pixels), dtype))
    if scaling and not np.array_equal(scaling.apply(pixels), pixels):
        raise SampleError(f"{spec} takes whole pixels, which can't be scaled. Leave out scale, mean and std.")
    return (np.rint(pixels) - (128 if dtype == np.int8 else 0)).astype(dtype)


def refuse_a_guess(specs: Sequence[TensorSpec], statement: Statement, source: object) -> None:
    """Ranges that are calibrated on values of another scale ruin a model, and its check would not show it."""
    if statement.origin or len(specs) != 1 or (specs[0].dtype and specs[0].dtype.kind != "f"):
        return
    has_colors = _geometry(specs[0]).channels in (None, 3)
    folder = reference(source, "files")
    lines = [
        f"  samples = nk.photos({folder}, {arguments})  # {meaning}"
        for arguments, meaning in _USUAL_SCALINGS[0 if has_colors else 1 :]
    ]
    raise SampleError(
        f"Nothing in the model says how a photo becomes {specs[0].name!r}, and calibrating on a wrong guess "
        "would ruin it. Prepare the photos as in training, with one of these:\n\n"
        + "\n".join(lines)
        + "\n\n`nk.photos` also takes size=, crop= and color='bgr'."
    )


def _geometry(spec: TensorSpec) -> _Geometry:
    shape = (None, None, None, 3) if spec.shape is None else spec.shape
    sizes = [size if isinstance(size, int) else None for size in shape]
    if len(sizes) not in (3, 4):
        raise SampleError(f"Photos can't feed {spec}, which is no image. Pass arrays, or .npy files.")
    first, middle, last = sizes[-3:]
    if last in _USUAL_COLORS and not (first in _USUAL_COLORS and last == middle):
        return _Geometry(last, (first or FREE_SIDE, middle or FREE_SIDE), -1)
    if first in _USUAL_COLORS or (first is None and len(sizes) == 4):
        return _Geometry(first, (middle or FREE_SIDE, last or FREE_SIDE), 0)
    if len(sizes) == 3:
        return _Geometry(1, (middle or FREE_SIDE, last or FREE_SIDE), None)
    raise SampleError(f"Photos can't feed {spec}, which has no axis of 1, 3 or 4 channels. Pass arrays.")
