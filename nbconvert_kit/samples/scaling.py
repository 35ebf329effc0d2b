"""How pixels become the values that a model takes, and what a model says about that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.samples.fitting import SampleError

if TYPE_CHECKING:
    from PIL.Image import Image

WHITE = 255


@dataclass(frozen=True)
class Scaling:
    """`(pixel * scale - mean) / std`, each with one number, or one for each channel in the model's order."""

    scale: Sequence[float] = (1.0,)
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)

    def apply(self, pixels: Array) -> Array:
        channels = pixels.shape[-1]
        for name, numbers in vars(self).items():
            if len(numbers) not in (1, channels):
                raise SampleError(
                    f"`{name}` has {len(numbers)} numbers, for photos with {channels} channels."
                )
        return np.asarray((pixels * self.scale - self.mean) / self.std, np.float32)


UNIT_RANGE = Scaling(scale=(1 / WHITE,))


@dataclass(frozen=True)
class Statement:
    """What a model says of the photos that it takes."""

    origin: str = ""
    """Where it says so, as a phrase; empty if it says nothing."""
    scaling: Scaling | None = None
    color: str | None = None
    processor: Callable[[Image], Feeds] | None = None
    """Does all the work, from a whole photo in RGB."""
    quantization: Mapping[str, Quantization] = field(default_factory=dict)
