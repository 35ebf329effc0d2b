"""The first samples as a model gets them, after all preprocessing."""

import base64
import io
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from PIL import Image

from nbconvert_kit.api.model import Model
from nbconvert_kit.api.samples import samples_for
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.samples.pixels import channel_axis

SAMPLES_SHOWN = 6
THUMBNAIL_PIXELS = 192


@dataclass(frozen=True)
class Preview:
    first: Feeds = field(default_factory=dict)
    images: tuple[str, ...] = ()
    """Addresses of pictures, in which the least value is black and the greatest white."""
    notes: tuple[str, ...] = ()
    trouble: str = ""


def preview(model: Model, source: object) -> Preview:
    try:
        samples = samples_for(model, source)
        feeds = list(islice(samples, SAMPLES_SHOWN))
    except ModelError as error:
        return Preview(trouble=str(error))
    pictures = [_as_picture(array) for sample in feeds for array in sample.values()]
    images = _images([picture for picture in pictures if picture is not None][:SAMPLES_SHOWN])
    return Preview(feeds[0], images, tuple(samples.notes))


def _as_picture(array: Array) -> Array | None:
    """The first of a batch as [height, width, channel], with the channels in the order that they are fed."""
    axis = channel_axis(array.shape)
    if axis is None or array.ndim > 4 or array.dtype.kind not in "fiu" or not array.size:
        return None
    picture = np.moveaxis(array, axis, -1)[..., :3]
    return np.nan_to_num((picture[0] if picture.ndim == 4 else picture).astype(np.float32))


def _images(pictures: list[Array]) -> tuple[str, ...]:
    """All on one scale, so that a dark photo stays dark."""
    low = min((float(picture.min()) for picture in pictures), default=0.0)
    high = max((float(picture.max()) for picture in pictures), default=0.0)
    return tuple(_address((picture - low) / (high - low or 1)) for picture in pictures)


def _address(picture: Array) -> str:
    pixels = np.broadcast_to(np.rint(255 * picture), (*picture.shape[:2], 3)).astype(np.uint8)
    image, png = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.save(png, "png")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
