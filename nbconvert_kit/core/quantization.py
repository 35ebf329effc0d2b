"""Integers that stand for real numbers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nbconvert_kit.core.specs import Array

Range = tuple[float, float]
"""The least and the greatest value of a tensor, widened to hold zero."""

SMALLEST_SCALE = 1e-9


@dataclass(frozen=True, eq=False)
class Quantization:
    """`real = (stored - zero_point) * scale`, with one of each or one for every index along `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0
    block: int = 0
    """If not 0, so many neighbours along `axis` share one, and both arrays have the tensor's rank."""

    @classmethod
    def of(cls, scale: ArrayLike, zero_point: int = 0, axis: int = 0) -> Quantization:
        scales = np.maximum(scale, SMALLEST_SCALE).astype(np.float32).reshape(-1)
        return cls(scales, np.full(scales.shape, zero_point, np.int64), axis)

    @classmethod
    def spanning(cls, span: Range) -> Quantization:
        """The finest int8 steps that cover `span` and hit zero exactly."""
        low, high = span
        scale = max((high - low) / 255, SMALLEST_SCALE)
        return cls.of(scale, round(-128 - low / scale))

    @classmethod
    def symmetric(cls, span: Range) -> Quantization:
        """The finest int8 steps that cover `span` with a zero point of 0."""
        low, high = span
        return cls.of(max(-low, high) / 127)

    @classmethod
    def by_channel(cls, weight: Array, axis: int, at_least: ArrayLike = 0.0) -> Quantization:
        """Symmetric int8 steps for each index along `axis`."""
        axis %= weight.ndim
        others = tuple(other for other in range(weight.ndim) if other != axis)
        peaks = np.maximum(weight.max(others), -weight.min(others))
        return cls.of(np.maximum(peaks / 127, at_least), 0, axis)

    def for_bias(self, kernel: Quantization) -> Quantization:
        """The steps of the sums that an input with these steps makes with `kernel`."""
        return Quantization(self.scale * kernel.scale, np.zeros(kernel.scale.shape, np.int64))

    def aligned(self, values: Array, rank: int) -> Array:
        """`scale` or `zero_point` as floats that broadcast against a tensor of that rank."""
        shape = [-1] + [1] * (rank - self.axis - 1) if values.size > 1 else []
        return values.astype(np.float32).reshape(shape)

    def spread(self, values: Array, shape: tuple[int, ...]) -> Array:
        """Like `aligned`, for blocks too. The last block may be cut short."""
        if not self.block or values.size == 1:
            return self.aligned(values, len(shape))
        return values.astype(np.float32).take(np.arange(shape[self.axis]) // self.block, self.axis)

    def dequantize(self, stored: Array) -> Array:
        steps = stored.astype(np.float32)
        if self.zero_point.any():
            steps -= self.spread(self.zero_point, stored.shape)
        steps *= self.spread(self.scale, stored.shape)
        return steps

    def quantize(self, real: Array, dtype: DTypeLike | None = np.int8) -> Array:
        limits = np.iinfo(np.dtype(dtype).name)
        steps = np.rint(real / self.spread(self.scale, real.shape))
        steps += self.spread(self.zero_point, real.shape)
        return np.asarray(steps.clip(limits.min, limits.max), dtype)

    def stored_as(self, dtype: DTypeLike) -> Quantization:
        """These int8 steps for int8 or uint8, whose integers are 128 higher."""
        return replace(self, zero_point=self.zero_point + 128) if dtype == np.uint8 else self

    def centred(self) -> Quantization:
        """The same scales, with every zero point at 0."""
        return replace(self, zero_point=np.zeros_like(self.zero_point))

    def transposed(self) -> Quantization:
        """For the transpose of a matrix."""
        return Quantization(self.scale.T, self.zero_point.T, 1 - self.axis, self.block)

    def is_same(self, other: Quantization) -> bool:
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)


class Rounded(NamedTuple):
    """A weight as integers. Layers that get the same `integers` object share one stored copy."""

    steps: Quantization
    integers: Array
    """int8, in the weight's own shape; from -8 to 7 for four bits."""


def packed_int4(integers: Array) -> Array:
    """The bytes that every format stores 4-bit integers in: two in each, the first in its low half."""
    halves = np.ravel(integers).view(np.uint8) & 0x0F
    packed = halves[::2].copy()
    packed[: halves.size // 2] |= halves[1::2] << 4
    return packed


def range_of(values: Array) -> Range:
    return float(values.min(initial=0)), float(values.max(initial=0))


def ranges_over(runs: Iterable[Iterable[tuple[str, Array]]]) -> dict[str, Range]:
    """Takes one tensor at a time, so memory doesn't grow with the number of runs. A NaN is kept."""
    found: dict[str, Range] = {}
    for tensors in runs:
        for name, values in tensors:
            found[name] = range_of(np.array([*range_of(values), *found.get(name, ())]))
    return found
