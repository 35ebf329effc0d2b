"""Reads a photo as pixels: upright, without transparency, and resized."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.samples.fitting import SampleError
from nbconvert_kit.samples.scaling import WHITE

if TYPE_CHECKING:
    from PIL import Image

Sides = tuple[int, int]
"""Height and width."""

_WHITE_IN_16_BITS = 65535
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Framing:
    """The photo is resized to `resized`, and `sides` are cut from its centre."""

    sides: Sides
    resized: Sides | int | None
    """One number is the shorter side. None just covers `sides`, in the photo's proportions."""

    def box(self, height: int, width: int) -> tuple[float, float, float, float]:
        """The part of the photo that is kept: left, top, right and bottom."""
        if isinstance(self.resized, tuple):
            whole_height, whole_width = self.resized
        else:
            shorter = min(height, width)
            covering = max(self.sides[0] * shorter / height, self.sides[1] * shorter / width)
            side = max(self.resized or 0, covering)
            whole_height = max(int(side * height / shorter), self.sides[0])
            whole_width = max(int(side * width / shorter), self.sides[1])
        top, left = round((whole_height - self.sides[0]) / 2), round((whole_width - self.sides[1]) / 2)
        return (
            width * left / whole_width,
            height * top / whole_height,
            width * (left + self.sides[1]) / whole_width,
            height * (top + self.sides[0]) / whole_height,
        )

    def __str__(self) -> str:
        sides = f"{self.sides[0]} × {self.sides[1]}"
        if self.resized == self.sides:
            return f"resized to {sides}"
        if isinstance(self.resized, tuple):
            return f"resized to {self.resized[0]} × {self.resized[1]}, cropped to the central {sides}"
        shorter_side = f" to {self.resized} on the shorter side" if self.resized else ""
        return f"resized{shorter_side}, cropped to the central {sides}"


def read_pixels(file: Path, channels: int, framing: Framing | None) -> Array:
    """Floats from 0 to 255, as [height, width, channel]. With no framing, in the photo's own size."""
    from PIL import Image, ImageOps  # every conversion imports this module, and few read photos

    try:
        with Image.open(file) as opened:
            white = _white_of(opened, file)
            photo = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SampleError(f"{file} can't be read as an image: {error}") from error
    if white != WHITE:  # Pillow's own conversion would clip these values, and not scale them
        grey = _framed(Image.fromarray(np.asarray(photo, np.float32)), framing) * np.float32(WHITE / white)
        opaque = np.full_like(grey, WHITE)
        return np.stack([grey, grey, grey, opaque][:channels], axis=-1)
    mode = _MODES[channels]
    if photo.has_transparency_data and mode != "RGBA":
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return np.atleast_3d(_framed(photo.convert(mode), framing))


def read_rgb(file: Path, framing: Framing | None) -> Image.Image:
    from PIL import Image

    return Image.fromarray(np.rint(read_pixels(file, 3, framing)).astype(np.uint8))


def _framed(photo: Image.Image, framing: Framing | None) -> Array:
    from PIL import Image

    if framing:
        height, width = framing.sides
        box = framing.box(photo.height, photo.width)
        photo = photo.resize((width, height), Image.Resampling.BILINEAR, box)
    return np.asarray(photo, np.float32)


def _white_of(photo: Image.Image, file: Path) -> int:
    """The value that stands for white. Measurements, such as depths or densities, have none."""
    if photo.mode.startswith("I;16") or (photo.mode == "I" and photo.format != "TIFF"):
        return _WHITE_IN_16_BITS
    if photo.mode not in ("F", "I"):
        return WHITE
    values = np.asarray(photo)
    if photo.mode == "F" and 0 <= values.min() <= values.max() <= 1:
        return 1
    raise SampleError(
        f"{file} holds {values.dtype} values from {values.min():g} to {values.max():g}, and only you know "
        "how the model wants them scaled. Pass them as arrays, or as .npy files."
    )
