"""Seeded input values that suit each input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from nbconvert_kit.core.errors import ExhaustedError
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.samples.input_hints import Role
from nbconvert_kit.samples.pixels import color_channels
from nbconvert_kit.samples.sizes import Shapes

Style = Literal[
    "signed",
    "normal",
    "unit",
    "cautious",
    "stark",
    "pixels",
    "large",
    "zeros",
    "negative",
    "tiny",
    "huge",
    "other",
]

DESCRIPTIONS: dict[Style, str] = {
    "signed": "values from -2 to 2",
    "normal": "normally distributed values",
    "unit": "values from 0 to 1",
    "cautious": "values from 0.5 to 1",  # no index, root or logarithm can fail on them
    "stark": "values of -1 and 1",
    "pixels": "values from 0 to 255",
    "large": "values up to 255",
    "zeros": "zeros",
    "negative": "negative values",
    "tiny": "values up to 0.001",
    "huge": "values up to 10,000",
    "other": "other settings",
}
SEARCH_STYLES: tuple[Style, ...] = (
    *("normal", "unit", "other", "other", "other", "other", "negative", "cautious"),
    *("stark", "pixels", "tiny", "zeros", "huge"),
)
"""For an output that no sample has moved, or a branch that none has taken. The mildest come first."""

MAX_VALUES = 1 << 28
_RANGES: dict[Style, tuple[float, float]] = {
    "signed": (-2, 2),
    "unit": (0.02, 0.98),
    "cautious": (0.5, 1),
    "stark": (-1, 1),
    "pixels": (0, 255),
    "large": (0, 255),
    "zeros": (0, 0),
    "negative": (-2, -0.02),
    "tiny": (-1e-3, 1e-3),
    "huge": (-1e4, 1e4),
    "other": (-2, 2),
}
_SETTINGS = (0.5, 0.9)
_OTHER_SETTINGS = (0, 1, -1, 100)
_EXTENTS = (24, 40)
"""In pixels. A fraction of one would empty an image, or blow it up as a divisor."""
_UNKNOWN_IDS = 100


@dataclass(frozen=True)
class Generator:
    specs: Sequence[TensorSpec]
    roles: Mapping[str, Role]
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Inputs whose range is known, from their quantization or their pixel scaling."""

    def sample(self, shapes: Shapes, style: Style, seed: int) -> Feeds:
        count = sum(map(math.prod, shapes.values()))
        if count > MAX_VALUES:
            raise ExhaustedError(
                f"Its inputs hold {count:,} values, and at most {MAX_VALUES:,} are generated."
            )
        draw = _Draw(style, seed, np.random.default_rng(seed), self._shortest_free_size(shapes))
        return {spec.name: self._values(spec, shapes[spec.name], draw) for spec in self.specs}

    def is_signal(self, name: str, sample: Feeds) -> bool:
        """Whether the style sets this input's range."""
        value = sample[name]
        is_free = self.roles[name].kind == "signal" and name not in self.ranges
        return is_free and value.dtype.kind == "f" and not _is_setting(value.shape)

    def _shortest_free_size(self, shapes: Shapes) -> int:
        free = []
        for spec in self.specs:
            for size, declared in zip(shapes[spec.name][1:], (spec.shape or ())[1:], strict=False):
                if not isinstance(declared, int):
                    free.append(size)
        return min(free, default=2)

    def _values(self, spec: TensorSpec, shape: tuple[int, ...], draw: "_Draw") -> Array:
        role, dtype = self.roles[spec.name], spec.dtype or np.dtype("float32")
        is_few = math.prod(shape) <= 4
        if dtype.kind in "OSU":
            return np.full(shape, f"sample {draw.seed}", object)
        if role.kind == "choice":
            values = np.full(shape, draw.choice(role.values))
        elif role.kind == "length":
            values = draw.lengths(shape)
        elif role.kind == "mask":
            values = draw.mask(shape)
        elif dtype.kind == "b":
            values = np.full(shape, draw.seed % 2 or draw.style == "cautious")
        elif role.kind == "ids":
            values = draw.ids(shape, int(role.values[0]))
        elif dtype.kind in "iu":
            values = draw.integers(shape, np.iinfo(dtype.name))
        elif role.kind == "extent" and is_few:
            values = draw.random.integers(*_EXTENTS, shape)
        elif role.kind == "threshold" and is_few and draw.style in ("stark", "pixels"):
            values = np.zeros(shape)  # so that a detector finds something
        else:
            values = draw.floats(shape, self.ranges.get(spec.name))
        return np.asarray(values).astype(dtype)


@dataclass(frozen=True)
class _Draw:
    """The values of one sample, for each kind of input."""

    style: Style
    seed: int
    random: np.random.Generator
    length: int
    """The shortest free size, which a length must not exceed."""

    def choice(self, constants: Sequence[float]) -> float:
        if self.style == "cautious":
            return constants[0]
        constant = constants[self.seed % len(constants)]
        if self.style == "other":  # what an else branch stands for, such as half the sample rate
            return (constant // 2, constant + 1, constant * 2, abs(constant - 1))[self.seed % 4]
        return constant

    def lengths(self, shape: tuple[int, ...]) -> Array:
        """The first row is full, and the others are padded."""
        lengths = np.full(shape, self.length)
        if self.style != "cautious":
            lengths.ravel()[1:] = max(self.length * 2 // 3, 1)
        return lengths

    def mask(self, shape: tuple[int, ...]) -> Array:
        mask = np.ones(shape, bool)
        if self.style == "other":
            return np.asarray(self.random.random(shape) < 0.5)
        if self.seed % 2 == 0 and self.style != "cautious":
            mask[_padding(shape)] = False
        return mask

    def ids(self, shape: tuple[int, ...], rows: int) -> Array:
        ids = self.random.integers(0, min(rows, 2) if self.style == "cautious" else rows, shape)
        if self.style == "zeros":
            ids[_padding(shape)] = 0
        if self.style == "large":
            ids[_padding(shape)] = rows - 1
        return ids

    def integers(self, shape: tuple[int, ...], limits: np.iinfo) -> Array:
        if _is_setting(shape):
            if self.style == "other":
                return np.full(shape, max(_OTHER_SETTINGS[self.seed % 4], limits.min))
            return np.ones(shape) if self.style == "cautious" else self.random.integers(2, 5, shape)
        if self.style == "cautious":
            return self.random.integers(0, 2, shape)
        if limits.bits > 8:
            return self.ids(shape, _UNKNOWN_IDS)
        if self.style == "zeros":
            return np.zeros(shape)
        return limits.min + 255.99 * self._texture(shape)

    def floats(self, shape: tuple[int, ...], known_range: tuple[float, float] | None) -> Array:
        if _is_setting(shape) and self.style == "other":
            return np.full(shape, _OTHER_SETTINGS[self.seed % 4])
        texture = self._texture(shape)
        if known_range or _is_setting(shape):
            low, high = known_range or _SETTINGS
        elif self.style == "normal":
            return self.random.standard_normal(shape, np.float32)
        elif self.style == "large" and not (len(shape) == 4 and color_channels(shape) in (1, 3)):
            return 255 * (2 * self.random.random(shape, np.float32) - 1) ** 5  # both signs, and every scale
        else:
            low, high = _RANGES[self.style]
        return low + (high - low) * (texture > 0.35 if self.style == "stark" else texture)

    def _texture(self, shape: tuple[int, ...]) -> Array:
        """Values in [0, 1) with patches and edges at several scales.

        Pooling averages plain noise away, which leaves the deep layers of an image model idle.
        """
        total = self.random.random(shape, np.float32)
        if len(shape) < 3 or max(shape[1:]) < 16:
            return np.asarray(total)
        total *= 0.2
        for patch in (4, 16):
            steps = [patch if axis and size >= 16 else 1 for axis, size in enumerate(shape)]
            counts = [math.ceil(size / step) for size, step in zip(shape, steps, strict=True)]
            coarse = self.random.random(counts, np.float32)
            for axis, step in enumerate(steps):
                if step > 1:
                    coarse = coarse.repeat(step, axis)
            total += 0.4 * coarse[tuple(map(slice, shape))]
        return total


def _is_setting(shape: tuple[int, ...]) -> bool:
    """A scalar or a few values: a count, a size, a threshold or a factor."""
    return math.prod(shape) <= 4 and len(shape) < 2


def _padding(shape: tuple[int, ...]) -> Array:
    """The last quarter of the last axis."""
    padding = np.zeros(shape, bool)
    if shape and shape[-1] > 3:
        padding[..., -(shape[-1] // 4) :] = True
    return padding


def altered(value: Array, factor: float) -> Array:
    """Other values that the model is likely to take as well."""
    mirrored = np.roll(np.flip(value), 1) if value.ndim else value
    return np.asarray(mirrored * factor + 0.25 if value.dtype.kind == "f" else mirrored, value.dtype)
