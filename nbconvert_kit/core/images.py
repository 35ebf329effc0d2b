"""Inputs that are images, and the option `images` that says so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import listed

COLOR_CHANNELS = {"RGB": 3, "BGR": 3, "GRAYSCALE": 1}
IMAGE_KEYS = ("scale", "bias", "color", "channels_last")


@dataclass(frozen=True)
class Image:
    """The input is `pixels * scale + bias`, with channels in the order of `color`."""

    scale: list[float]
    bias: list[float]
    color: str
    channels_last: bool

    @property
    def is_uniform(self) -> bool:
        """Whether all channels are scaled alike."""
        return len(set(self.scale)) == len(set(self.bias)) == 1

    @property
    def permutation(self) -> tuple[int, ...]:
        """From the input's axes to channels first."""
        return (0, 3, 1, 2) if self.channels_last else (0, 1, 2, 3)


def by_input(option: str, given: object, inputs: Sequence[TensorSpec]) -> list[tuple[TensorSpec, object]]:
    if not isinstance(given, Mapping):
        raise ModelError(f"`{option}` is a dictionary by input name. The model takes {listed(inputs)}.")
    specs = {spec.name: spec for spec in inputs}
    for name in given:
        if name not in specs:
            raise ModelError(
                f"`{option}` names {name!r}, which is no input. The model takes {listed(inputs)}."
            )
    return [(specs[name], choice) for name, choice in given.items()]


def images_of(given: object, inputs: Sequence[TensorSpec]) -> dict[str, Image]:
    """`given` is the option `images`: None, a name, a list of names, or a description for each name."""
    if given is None:
        return {}
    if isinstance(given, np.ndarray) and given.dtype.kind == "U":
        given = given.tolist()
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list | tuple) and all(isinstance(name, str) for name in given):
        given = {str(name): {} for name in given}
    if not isinstance(given, Mapping):
        example = {spec.name: {"scale": 0.5} for spec in inputs[:1]}
        raise ModelError(
            f"`images` says which inputs are images, as in images={example}. Pictures go in `samples=`."
        )
    return {spec.name: _image(spec, choice) for spec, choice in by_input("images", given, inputs)}


def _image(spec: TensorSpec, choice: object) -> Image:
    if not isinstance(choice, Mapping) or set(choice) - set(IMAGE_KEYS):
        raise ModelError(
            f"The image {spec.name!r} is described by a dictionary with any of {listed(IMAGE_KEYS)}."
        )
    channels_last, channels = _image_layout(spec, choice.get("channels_last"))
    color = str(choice.get("color", "RGB" if channels == 3 else "GRAYSCALE")).upper()
    if COLOR_CHANNELS.get(color) != channels:
        raise ModelError(
            f"{spec} can't be {color!r}. Three channels are 'RGB' or 'BGR', and one is 'GRAYSCALE'."
        )
    try:
        scale = np.broadcast_to(np.float64(choice.get("scale", 1)), channels)
        bias = np.broadcast_to(np.float64(choice.get("bias", 0)), channels)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"The scale and bias of {spec.name!r} are numbers, or lists of {channels}."
        ) from error
    if not scale.all() or not np.isfinite([scale, bias]).all():
        raise ModelError(f"The scale and bias of {spec.name!r} must be finite, and the scale not zero.")
    return Image(scale.tolist(), bias.tolist(), color, channels_last)


def _image_layout(spec: TensorSpec, asked_last: object) -> tuple[bool, int]:
    """Whether the channels come last, and how many there are."""
    if not isinstance(asked_last, bool | np.bool_ | None):
        raise ModelError(f"For {spec.name!r}, 'channels_last' is True or False.")
    sizes = [size if isinstance(size, int) else None for size in spec.shape or ()]
    layouts = []
    if len(sizes) == 4 and sizes[0] in (None, 1):
        for is_last, channels in ((False, sizes[1]), (True, sizes[3])):
            if channels in (1, 3) and asked_last in (None, is_last):
                layouts.append((is_last, int(channels)))
    if not layouts:
        raise ModelError(f"{spec} can't be an image, which has four axes, a batch of 1, and 1 or 3 channels.")
    if len(layouts) > 1:
        raise ModelError(
            f"Either axis of {spec} could hold the channels. Add 'channels_last': True or False."
        )
    return layouts[0]
