"""Which inputs may be images, and raw pixels for them."""

from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.samples.scaling import WHITE


def channel_axis(shape: Sequence[int]) -> int | None:
    """For a shape that may be an image's or a video's; None for any other."""
    if len(shape) < 3:
        return None
    # Without a batch axis, one plane is more often a sequence or a spectrogram.
    axes, counts = ((0, -1), (3,)) if len(shape) == 3 else ((1, -1), (3, 1, 4))
    for count in counts:
        for axis in axes:
            if shape[axis] == count:
                return axis
    return None


def color_channels(shape: Sequence[int]) -> int:
    """0 for a shape that is no image's."""
    axis = channel_axis(shape)
    return 0 if axis is None else shape[axis]


def with_pixels(generated: Sequence[Feeds]) -> list[Feeds]:
    """The samples and, if an input may be an image, one more of raw pixels, which many models take.

    They are for the search for float16 overflows, when the user has given no samples.
    """
    first = generated[0] if generated else {}
    floats = {name: value for name, value in first.items() if value.dtype.kind == "f"}
    images = [name for name, value in floats.items() if color_channels(value.shape)]
    if not images:
        return list(generated)
    random = np.random.default_rng(0)
    return [*generated, {**first, **{name: _pixels(first[name], random) for name in images}}]


def _pixels(like: Array, random: np.random.Generator) -> Array:
    """Noise on one half and white on the other: a variance is largest on the one, and a sum on the other."""
    pixels = random.integers(0, WHITE, like.shape, np.uint8, endpoint=True)
    rows = np.moveaxis(pixels, -2, 0)
    rows[: len(rows) // 2] = WHITE
    return pixels.astype(like.dtype)
