"""What the workers are told to open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.hub.tensorflow.dtypes import DType

Lifetime = Literal["one call", "these calls", "kept"]
"""How long `tf.saved_model.load`'s result serves. Loading again is the way to reset state."""


class NotLoadedError(ModelError):
    """TensorFlow's loader refuses a SavedModel as a whole, or leaves part of it unrestored."""


class MappedWeight(NamedTuple):
    """A constant that is fed from its file, so that it needn't be copied into the graph."""

    path: Path
    offset: int
    dtype: DType
    shape: tuple[int, ...]

    def read(self) -> Array:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape)


class Setup(NamedTuple):
    """Operators that run for their effect, and the tensors that they must be fed."""

    targets: Sequence[str]
    feeds: Feeds


@dataclass(frozen=True)
class Plan:
    """All names are the file's own, and those of tensors end in their index, as in "input:0"."""

    path: Path
    """A GraphDef or, if there are `tags`, a SavedModel's folder."""
    optimizes: bool
    tags: Sequence[str] | None = None
    weights: Mapping[str, MappedWeight] = field(default_factory=dict)
    setups: Sequence[Setup] = ()
    """These run once, in order."""
    reset: Setup | None = None
    """This runs between calls, and puts back the variables that a call changes."""
