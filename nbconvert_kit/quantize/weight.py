"""A float32 constant and its smaller forms, each computed once for all the trials of a search."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np

from nbconvert_kit.core.blobs import contiguous, release
from nbconvert_kit.core.quantization import Quantization, Range, Rounded, range_of
from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.block_scales import BLOCK, INT4_LIMITS, block_scales, block_steps
from nbconvert_kit.quantize.by_rows import fill_by_rows
from nbconvert_kit.quantize.plans import Level, is_moderate

FEWEST_WEIGHTS = 256
"""A smaller tensor saves less than the node that would expand it costs."""
FLOAT16_MIN = float(np.finfo(np.float16).smallest_normal)
INT8_LIMITS = (-127, 127)
LARGEST_BIAS_STEPS = 2**30
FINGERPRINT_VALUES = 256


class Weight:
    def __init__(self, values: Array) -> None:
        self.values = values
        self._int8: dict[int, Rounded] = {}
        self._int4: dict[int, Rounded] = {}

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
        if level.has_integer_weights and axis is not None and self.suits_int8:
            return 1
        would_lose_digits = 0 < self.peak < FLOAT16_MIN
        return 4 if would_lose_digits else 2

    @cached_property
    def float16(self) -> Array:
        half = np.empty(self.values.shape, np.float16)
        fill_by_rows(half.reshape(-1), np.asarray, self.values.reshape(-1))  # assigning converts
        release(self.values)
        return half

    def int8(self, axis: int) -> Rounded:
        """With a scale for each index along `axis`."""
        if axis not in self._int8:
            self._int8[axis] = self._in_int8(Quantization.by_channel(self.values, axis))
        return self._int8[axis]

    def int8_beside(self, bias: Array, activation: Quantization, axis: int) -> Rounded:
        """With steps coarse enough for the bias to fit in 32 bits."""
        finest = finest_scales(bias, activation)
        if (self.int8(axis).steps.scale >= finest).all():
            return self.int8(axis)
        return self._in_int8(Quantization.by_channel(self.values, axis, finest))

    def _in_int8(self, steps: Quantization) -> Rounded:
        integers = np.empty(self.values.shape, np.int8)
        channels = np.moveaxis(self.values, steps.axis, 0)
        fill_by_rows(np.moveaxis(integers, steps.axis, 0), _int8_without_bias, channels, steps.scale)
        release(self.values)
        return Rounded(steps, integers)

    def int4(self, axis: int) -> Rounded:
        """Of a matrix, in blocks along `axis`. Each integer takes a byte here."""
        axis %= 2
        if axis not in self._int4:
            rows = np.moveaxis(self.values, axis, 1)
            scales = block_scales(rows)
            integers = np.empty(self.values.shape, np.int8)
            fill_by_rows(np.moveaxis(integers, axis, 1), _nearest_int4, rows, scales)
            release(self.values)
            self._int4[axis] = Rounded(block_steps(scales, axis), integers)
        return self._int4[axis]


def finest_scales(bias: Array, activation: Quantization) -> Array:
    """For each channel, the least scale of the weight with which its bias fits in 32 bits."""
    return np.asarray(abs(bias) / activation.scale / LARGEST_BIAS_STEPS)


def _int8_without_bias(channels: Array, scales: Array) -> Array:
    """If a channel's rounding errors add up to n steps, its n values nearest to a tie go the other way.

    A layer's inputs are mostly positive, so errors that lean one way would shift all of its results.
    """
    exact = contiguous(channels).reshape(len(channels), -1) / scales[:, None]
    rounded = np.rint(exact)
    errors = np.subtract(rounded, exact, out=exact)
    excess = np.rint(errors.sum(1, keepdims=True))
    errors *= np.sign(excess)  # positive where a value adds to the excess
    counts = np.minimum(abs(excess).astype(np.intp), errors.shape[1] - 1)
    # Only each channel's few largest errors need sorting.
    first = -1 - counts.max()
    largest = np.sort(np.partition(errors, first, 1)[:, first:], 1)
    threshold = np.take_along_axis(largest, -1 - counts, 1)
    rounded -= np.multiply(np.sign(excess), errors > threshold, out=errors)
    return rounded.clip(*INT8_LIMITS, out=rounded).reshape(channels.shape)


def _nearest_int4(rows: Array, scales: Array) -> Array:
    exact = rows.reshape(*scales.shape, BLOCK) / scales[:, :, None]
    return np.asarray(np.rint(exact, out=exact).clip(*INT4_LIMITS, out=exact)).reshape(rows.shape)
