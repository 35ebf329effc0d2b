"""Measures the difference between two arrays, and adds it up over samples."""

import math
import zlib
from dataclasses import dataclass, field

import numpy as np

from nbconvert_kit.core.specs import Array

TOLERANCE = 2e-4
"""For float32, of an output's largest magnitude."""
TOP_K = 10
_PRIME_BELOW_53_BITS = 2**53 - 111


def real(value: Array) -> Array:
    """As floats that can be subtracted."""
    if value.dtype.kind == "c":
        return np.stack([value.real, value.imag], -1)
    return value if value.dtype in (np.float32, np.float64) else value.astype(np.float64)


def numbers(value: Array) -> Array:
    """Floats that can be subtracted, and that differ wherever the originals do."""
    if value.dtype.kind in "OSU":
        codes = [zlib.crc32(text.encode()) for text in value.astype(str).ravel()]
        return np.array(codes, float).reshape(value.shape)
    if value.dtype.kind in "iu" and value.dtype.itemsize == 8:
        is_too_long = np.abs(value.astype(float)) > _PRIME_BELOW_53_BITS
        value = np.where(is_too_long, value % value.dtype.type(_PRIME_BELOW_53_BITS), value)
    return real(value)


def finite_parts(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Both arrays, with zeros where they hold the same infinity, as attention masks do."""
    expected, actual = real(expected), real(actual)
    if np.isfinite(expected).all():
        return expected, actual
    same = (expected == actual) & np.isinf(expected)
    return np.where(same, 0, expected), np.where(same, 0, actual)


def peak(value: Array) -> float:
    return abs(float(np.maximum(value.max(initial=0), -value.min(initial=0))))  # never -0.0


def energy(value: Array) -> float:
    """The sum of squares."""
    flat = value.ravel(order="K")
    with np.errstate(all="ignore"):
        total = float(np.einsum("i,i", flat, flat))
        if flat.dtype == np.float32 and not 1e-25 < total < 1e35:
            total = float(np.einsum("i,i", flat, flat, dtype=np.float64))
    return total


def ratio(part: float, whole: float) -> float:
    """Infinite for NaN, so that it sorts as the worst."""
    if not math.isfinite(part) or not math.isfinite(whole):
        return math.inf
    return part / whole if whole else float(part > 0)


def errors(expected: Array, actual: Array) -> tuple[float, float]:
    """The largest difference and the RMS difference, each relative to the reference."""
    if expected.shape != actual.shape or {expected.dtype.kind, actual.dtype.kind} & set("OSU"):
        return math.inf, math.inf
    expected, actual = finite_parts(expected, actual)
    with np.errstate(all="ignore"):
        difference = actual - expected
    return ratio(peak(difference), peak(expected)), math.sqrt(ratio(energy(difference), energy(expected)))


@dataclass
class Tally:
    """Running totals for one output."""

    max_difference: float = 0.0
    max_expected: float = 0.0
    difference_energy: float = 0.0
    expected_energy: float = 0.0
    actual_energy: float = 0.0
    ranks: Array = field(default_factory=lambda: np.zeros(TOP_K + 1, np.int64))

    def add(self, expected: Array, actual: Array) -> None:
        """Both must be finite."""
        difference = actual - expected
        self.max_difference = max(self.max_difference, peak(difference))
        self.max_expected = max(self.max_expected, peak(expected))
        self.difference_energy += energy(difference)
        self.expected_energy += energy(expected)
        self.actual_energy += energy(actual)

    def add_ranks(self, expected: Array, actual: Array) -> None:
        """Count the scores that the candidate puts above the reference's best, ties apart."""
        best = expected >= expected.max(-1, keepdims=True) - 1e-6 * peak(expected)
        chosen = np.where(best, actual, -np.inf).max(-1, keepdims=True)
        self.ranks += np.bincount(np.minimum((actual > chosen).sum(-1), TOP_K).ravel(), minlength=TOP_K + 1)

    @property
    def error(self) -> float:
        return ratio(self.max_difference, self.max_expected)

    @property
    def rms_error(self) -> float:
        return math.sqrt(ratio(self.difference_energy, self.expected_energy))

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.expected_energy * self.actual_energy)
        product = (self.expected_energy + self.actual_energy - self.difference_energy) / 2
        return min(product / norms, 1.0) if norms else float(not self.difference_energy)
