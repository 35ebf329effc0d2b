"""The first samples as a model gets them, after all preprocessing."""

import io
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from PIL import Image

from nbconvert_kit.api.model import Model
from nbconvert_kit.api.samples import samples_for
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.display.pictures import as_picture, png_address

SAMPLES_SHOWN = 6
THUMBNAIL_PIXELS = 192


@dataclass(frozen=True)
class Preview:
    first: Feeds = field(default_factory=dict)
    images: tuple[str, ...] = ()
    """Addresses of pictures, in which the least value is black and the greatest white."""
    notes: tuple[str, ...] = ()
    problem: str = ""


def preview(model: Model, source: object) -> Preview:
    try:
        samples = samples_for(model, source)
        feeds = list(islice(samples, SAMPLES_SHOWN))
    except ModelError as error:
        return Preview(problem=str(error))
    pictures = [as_picture(array) for sample in feeds for array in sample.values()]
    images = _images([picture for picture in pictures if picture is not None][:SAMPLES_SHOWN])
    return Preview(feeds[0], images, tuple(samples.notes))


def _images(pictures: list[Array]) -> tuple[str, ...]:
    """All on one scale, so that a dark photo stays dark."""
    low = min((float(picture.min()) for picture in pictures), default=0.0)
    high = max((float(picture.max()) for picture in pictures), default=0.0)
    return tuple(_address((picture - low) / (high - low or 1)) for picture in pictures)


def _address(picture: Array) -> str:
    image = Image.fromarray(np.rint(255 * picture).astype(np.uint8))
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    png = io.BytesIO()
    image.save(png, "png")
    return png_address(png.getvalue())
