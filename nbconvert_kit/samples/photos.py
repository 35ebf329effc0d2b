"""`nk.photos`: image files as samples, prepared as in production."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from pathlib import Path

import numpy as np

from nbconvert_kit.core.arguments import as_list, check_arguments, check_type
from nbconvert_kit.core.code import Spelled, keyword, reference
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.samples.folders import PHOTO_FILES, files_in, local_path
from nbconvert_kit.samples.photo_files import Sides
from nbconvert_kit.samples.preparation import COLOR_CHANNELS, FREE_SIDE, Settings, colored_pixels
from nbconvert_kit.samples.scaling import UNIT_RANGE, WHITE, Scaling

Location = str | PathLike[str]
PerChannel = float | Sequence[float]


@dataclass(frozen=True, repr=False)
class Photos(Spelled):
    """Image files, which are read when a model needs them, in that model's layout."""

    files: tuple[Path, ...]
    """In the order of the samples."""
    settings: Settings
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[Array]:
        """With no model to go by, each is float32[height, width, channels]."""
        settings = self.settings
        framing = settings.framing((FREE_SIDE, FREE_SIDE)) if settings.size or settings.crop else None
        for file in self.files:
            pixels = colored_pixels(file, settings.color or "rgb", framing)
            yield (settings.scaling or UNIT_RANGE).apply(pixels)

    def __repr__(self) -> str:
        return f"{counted(len(self), 'photo')}: {self.code}"


@public_call()
def photos(
    folder: Location | Iterable[Location],
    *,
    size: int | Sequence[int] | None = None,
    crop: bool | int | Sequence[int] | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    scale: PerChannel | None = None,
    color: str | None = None,
) -> Photos:
    """The photos in a folder, or in a list of files, as `samples=` for any model with an image input.

    Each is resized to `size`: one number or (height, width), and by default the model's own. With
    `crop=224`, the shorter side is resized to `size` and the centre is cut out; `crop=True` fills `size`
    without stretching. Values are `(pixel * scale - mean) / std`, where `scale` is 1 / 255 by default.
    With none of the three, they are as the model states. `color` is "rgb", "bgr" or "gray".
    """
    given = {"size": size, "crop": crop, "mean": mean, "std": std, "scale": scale, "color": color}
    check_arguments(photos, folder=folder, **given)
    settings = Settings(*_framing(size, crop), _scaling(scale, mean, std), _color(color))
    files, notes = [], []
    locations: list[Location] = as_list(folder)
    for location in locations:
        check_type("folder", location, str | PathLike)
        found, passed_over = files_in(local_path(location), PHOTO_FILES)
        files += found
        notes += passed_over
    if not files:
        raise ModelError("`folder` is an empty list. Give a folder, or the paths of some photos.")
    keywords = [keyword(name, value) for name, value in given.items() if value is not None]
    code = f"nk.photos({', '.join([reference(folder, 'files'), *keywords])})"
    return Photos(code, tuple(files), settings, tuple(notes))


def _framing(size: object, crop: object) -> tuple[Sides | int | None, Sides | bool]:
    resized = None if size is None else _sides("size", size)
    cut = bool(crop) if crop is None or isinstance(crop, bool | np.bool_) else _sides("crop", crop)
    if resized and isinstance(cut, tuple) and (cut[0] > resized[0] or cut[1] > resized[1]):
        raise ModelError(f"`crop` is cut from the resized photo, so {crop} is too large for `size={size}`.")
    return int(size) if isinstance(size, Integral) else resized, cut


def _sides(name: str, given: object) -> Sides:
    sides = as_list(given)
    whole = [int(side) for side in sides if isinstance(side, Integral)]
    if len(sides) not in (1, 2) or len(whole) < len(sides) or min(whole) < 1:
        raise ModelError(f"`{name}` is a number of pixels, or (height, width), not {given!r}.")
    return whole[0], whole[-1]


def _scaling(scale: object, mean: object, std: object) -> Scaling | None:
    if scale is None and mean is None and std is None:
        return None
    scaling = Scaling(_numbers("scale", scale, 1 / WHITE), _numbers("mean", mean, 0), _numbers("std", std, 1))
    if not all(scaling.scale) or not all(scaling.std):
        raise ModelError("`scale` and `std` can't be 0: values are (pixel * scale - mean) / std.")
    if scale is None and max(*scaling.mean, *scaling.std) > 1:
        raise ModelError(
            "`mean` or `std` is above 1, and pixels are first scaled to run from 0 to 1. "
            "If these are for pixels from 0 to 255, add `scale=1`."
        )
    return scaling


def _numbers(name: str, given: object, default: float) -> tuple[float, ...]:
    problem = ModelError(f"`{name}` is one finite number, or one for each channel, not {given!r}.")
    try:
        numbers = np.asarray(default if given is None else given, np.float64).ravel()
    except (TypeError, ValueError):
        raise problem from None
    if numbers.size not in COLOR_CHANNELS.values() or not np.isfinite(numbers).all():
        raise problem
    return tuple(numbers.tolist())


def _color(given: str | None) -> str | None:
    if given is None:
        return None
    color = given.lower().replace("grey", "gray").removesuffix("scale")
    if color not in COLOR_CHANNELS:
        raise ModelError(f"`color` is one of {listed(map(repr, COLOR_CHANNELS))}, not {given!r}.")
    return color
