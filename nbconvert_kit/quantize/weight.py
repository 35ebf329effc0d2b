"""A float32 constant and its smaller forms, each computed once for all the trials of a search."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np

from nbconvert_kit.core.blobs import release
from nbconvert_kit.core.quantization import Quantization, Range, range_of
from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.block_scales import BLOCK, INT4_LIMITS, block_scales
from nbconvert_kit.quantize.plans import Level, is_moderate

FEWEST_WEIGHTS = 256
"""A smaller tensor saves less than the node that would expand it costs."""
FLOAT16_MIN = float(np.finfo(np.float16).smallest_normal)
LARGEST_BIAS_STEPS = 2**30
FINGERPRINT_VALUES = 256


class Weight:
    def __init__(self, values: Array) -> None:
        self.values = values
        self._int8: dict[int, tuple[Quantization, Array]] = {}
        self._int4: dict[int, tuple[Quantization, Array]] = {}

    @cached_property
    def range(self) -> Range:
        found = range_of(self.values)
        release(self.values)
        return found

    @property
    def fingerprint(self) -> Hashable:
        """The same for equal weights, and hardly ever for others. It reads only a few values."""
        found = self.values.flat[:: self.values.size // FINGERPRINT_VALUES + 1].tobytes()
        release(self.values)
        return self.values.shape, found

    @property
    def peak(self) -> float:
        low, high = self.range
        return max(-low, high)

    @property
    def is_large(self) -> bool:
        return self.values.size >= FEWEST_WEIGHTS

    @property
    def is_moderate(self) -> bool:
        return is_moderate(self.range)

    @property
    def suits_int8(self) -> bool:
        return self.values.ndim > 1 and self.is_moderate

    def suits_int4(self, axis: int) -> bool:
        """Whether it is a matrix of whole blocks along `axis`, the one that its layer sums over."""
        is_matrix = self.values.ndim == 2 and self.values.shape[axis] % BLOCK == 0
        return is_matrix and self.is_large and self.suits_int8

    def stored_bytes(self, level: Level, axis: int | None) -> int:
        """Bytes for each value under float arithmetic. `axis` is None unless it is a learned matrix."""
        if level is Level.FLOAT32 or not self.is_large or not self.is_moderate:
            return 4
        if level.weight_bytes <= 1 and axis is not None and self.suits_int8:
            return 1
        would_lose_digits = 0 < self.peak < FLOAT16_MIN
        return 4 if would_lose_digits else 2

    @cached_property
    def float16(self) -> Array:
        half = self.values.astype(np.float16)
        release(self.values)
        return half

    def int8(self, axis: int) -> tuple[Quantization, Array]:
        if axis not in self._int8:
            steps = Quantization.by_channel(self.values, axis)
            self._int8[axis] = steps, steps.balanced(self.values)
            release(self.values)
        return self._int8[axis]

    def int4(self, axis: int) -> tuple[Quantization, Array]:
        """In blocks along `axis`. Each integer takes a byte here."""
        axis %= 2
        if axis not in self._int4:
            scale = np.moveaxis(block_scales(np.moveaxis(self.values, axis, 1)), 1, axis)
            steps = Quantization(np.ascontiguousarray(scale), np.zeros(scale.shape, np.int8), axis, BLOCK)
            self._int4[axis] = steps, steps.quantize(self.values).clip(*INT4_LIMITS)
            release(self.values)
        return self._int4[axis]

    def int8_beside(self, bias: Array, activation: Quantization, axis: int) -> tuple[Quantization, Array]:
        """With steps coarse enough for the bias to fit in 32 bits."""
        finest = abs(bias) / activation.scale / LARGEST_BIAS_STEPS
        if (self.int8(axis)[0].scale >= finest).all():
            return self.int8(axis)
        steps = Quantization.by_channel(self.values, axis, finest)
        return steps, steps.balanced(self.values)
