"""Samples as pictures, and pictures as addresses that a page can hold."""

import base64

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.samples.pixels import channel_axis


def as_picture(value: Array) -> Array | None:
    """As float32 [height, width, 3], with the channels in the order that they are fed; None for no image."""
    axis = channel_axis(value.shape)
    if axis is None or value.dtype.kind not in "fiu" or not value.size:
        return None
    channels = np.moveaxis(value, axis, 0)
    shown = channels[:3] if len(channels) >= 3 else [channels[0]] * 3
    picture = np.stack([middle_plane(channel) for channel in shown], axis=-1)
    return np.nan_to_num(picture.astype(np.float32))


def middle_plane(value: Array) -> Array:
    """Of a batch, a video or a volume."""
    while value.ndim > 2:
        value = value[len(value) // 2]
    return np.atleast_2d(value)


def png_address(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
