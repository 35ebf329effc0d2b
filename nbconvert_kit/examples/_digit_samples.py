"""Pictures of printed digits, drawn from the fonts that matplotlib ships."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nbconvert_kit.core.specs import Array

SIDE = 16
FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSerif-Bold", "STIXGeneral", "cmtt10")


def digit_samples(count: int = 20, seed: int = 1) -> list[dict[str, Array]]:
    """Inputs for the `digits` model. Sample `i` shows the digit `i % 10`."""
    return [{"image": image[None]} for image in draw(count, seed)]


def draw(count: int, seed: int) -> Array:
    """float32[count, 1, SIDE, SIDE] in 0..1, each digit turned, moved and speckled."""
    random = np.random.default_rng(seed)
    glyphs = [[_glyph(digit, font) for digit in range(10)] for font in _fonts()]
    pictures = []
    for index in range(count):
        glyph = glyphs[random.integers(len(glyphs))][index % 10]
        degrees = random.uniform(-20, 20)
        shift = tuple(random.uniform(-3, 3, 2))
        pictures.append(glyph.rotate(degrees, Image.Resampling.BILINEAR, translate=shift).reduce(2))
    clean = np.array(pictures, np.float32).reshape(count, 1, SIDE, SIDE) / 255
    return np.clip(clean + random.normal(0, 0.08, clean.shape), 0, 1).astype(np.float32)


def _fonts() -> list[ImageFont.FreeTypeFont]:
    matplotlib = find_spec("matplotlib")  # importing it would cost more than the training
    assert matplotlib and matplotlib.origin
    folder = Path(matplotlib.origin).parent / "mpl-data/fonts/ttf"
    return [ImageFont.truetype(folder / f"{name}.ttf", 28) for name in FONTS]


def _glyph(digit: int, font: ImageFont.FreeTypeFont) -> Image.Image:
    picture = Image.new("L", (2 * SIDE, 2 * SIDE))
    left, top, right, bottom = font.getbbox(str(digit))
    corner = (SIDE - (left + right) / 2, SIDE - (top + bottom) / 2)
    ImageDraw.Draw(picture).text(corner, str(digit), fill=255, font=font)
    return picture
