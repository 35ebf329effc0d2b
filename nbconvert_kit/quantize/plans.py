"""What the search asks of a target: its layers, and a file with a precision for each."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.quantization import Range
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.core.translation import Origin, Translation

FLOAT16_MAX = float(np.finfo(np.float16).max)
WIDEST_JOIN = 16
"""Tensors whose ranges differ more, such as boxes and scores, are not joined under one int8 scale."""


class Level(Enum):
    """How one layer is stored and computed. The values are for messages."""

    DYNAMIC_INT4 = "int4 weights with activations quantized as it runs"
    STORED_INT4 = "int4 weights with float arithmetic"
    INT8 = "int8"
    DYNAMIC_INT8 = "int8 weights with activations quantized as it runs"
    STORED_INT8 = "int8 weights with float arithmetic"
    FLOAT16 = "float16"
    STORED_FLOAT16 = "float16 weights with float32 arithmetic"
    FLOAT32 = "float32"

    @property
    def weight_bytes(self) -> float:
        if self is Level.FLOAT32:
            return 4
        if self in (Level.DYNAMIC_INT4, Level.STORED_INT4):
            return 0.5
        return 2 if self in (Level.FLOAT16, Level.STORED_FLOAT16) else 1

    @property
    def has_integer_weights(self) -> bool:
        return self.weight_bytes <= 1

    @property
    def has_int4_weights(self) -> bool:
        return self.weight_bytes < 1

    @property
    def quantizes_inputs(self) -> bool:
        """Whether a layer may round its input to int8: by calibrated steps, or as it runs."""
        return self in (Level.INT8, Level.DYNAMIC_INT8, Level.DYNAMIC_INT4)


Plan = Mapping[str, Level]
"""The level of each layer, by name."""


@dataclass(frozen=True)
class Layer:
    name: str
    sources: tuple[str, ...]
    """The names by which a user may know it: its own, and its tensors in the ONNX graph."""
    weights: int
    """How many numbers it stores."""
    work: int
    """Its multiply-adds, or a stand-in for them above 0."""


class Shrinker(ABC):
    """Writes one model at many mixes of precision, doing the slow parts once."""

    ladders: Mapping[str, Sequence[Level]]
    """For each precision, the levels that a layer may climb, the smallest and fastest first."""

    @property
    @abstractmethod
    def layers(self) -> Sequence[Layer]:
        """In the order in which they run."""

    @abstractmethod
    def write(self, plan: Plan) -> Translation[ModelFile]:
        """A layer that can't take its level takes the nearest one above."""

    @abstractmethod
    def in_float32(self) -> Translation[ModelFile]:
        """The same graph with no layer lowered, and with the source's own inputs and outputs.

        Where that is `Request.in_float32`, it is the same object, which then needs no second check.
        """

    def overflowing(self) -> set[str]:
        """The layers whose arithmetic float16 can't do."""
        return set()


def feeds_for(written: Translation[ModelFile], samples: Sequence[Feeds]) -> list[Feeds]:
    """The samples under the names and types of a written file, which a target may have had to change."""

    def value_for(spec: TensorSpec, sample: Feeds) -> Array:
        return as_input(sample[written.origins.get(spec.name, Origin(spec.name)).tensor], spec)

    return [{spec.name: value_for(spec, sample) for spec in written.file.inputs} for sample in samples]


def as_input(value: Array, spec: TensorSpec) -> Array:
    """In the type that a target takes. One without scalars takes a vector of one."""
    value = np.asarray(value, spec.dtype)
    return value.reshape(1) if value.ndim == 0 and spec.shape == (1,) else value


def is_moderate(span: Range) -> bool:
    """False for NaN, and for masks and the like, which no 8 or 16 bits can hold beside other values."""
    low, high = span
    return low >= -FLOAT16_MAX and high <= FLOAT16_MAX


def are_alike(spans: Sequence[Range]) -> bool:
    widths = [high - low for low, high in spans if high > low]
    return not widths or max(widths) <= WIDEST_JOIN * min(widths)
