"""How far a value may be from the reference before it needs an excuse."""

import numpy as np

from nbconvert_kit.core.metrics import TOLERANCE, peak
from nbconvert_kit.core.specs import Array

FLOAT32 = TOLERANCE
"""2e-4 of the largest magnitude in a tensor."""
LOCAL = 1e-3
"""Of the largest magnitude in a value's own row or channel, and of the value itself."""
RESIDUE = 1e-5
"""Of the median magnitude. A smaller value is a zero but for rounding, as some terms of a transform are."""
LARGEST_RESIDUE = 1e-3
"""A larger value may be a probability, however large the others are."""
SQUASH_ERROR = 5e-7
"""Runtimes approximate sigmoid and its kin to this absolute error, however small the result."""
SCALED_SQUASH_ERROR = 2e-5
"""The same on an edge sample, of what a value reaches on ordinary ones."""
UNDERFLOW = 1e-30
"""Some runtimes flush smaller numbers to zero."""

RMS = {"float16": 0.02, "int8": 0.15, "int4": 0.35}
"""Four bits are about 10% off in every weight, even by blocks, and that adds up over the layers."""
SMALL_VALUES_RMS = {"float16": 0.1, "int8": 0.5, "int4": 0.5}
UNCALIBRATED_RMS = {"float16": 0.0, "int8": 0.6, "int4": 0.7}
"""An int8 model is calibrated for real inputs, and may be this far off on generated ones."""
SCORE_ERROR = {"float16": 0.1, "int8": np.inf, "int4": np.inf}
"""For one value in a list of scores, where two swapped classes are lost in the RMS."""
CHANGED_ANSWERS = 0.05
"""The share of classes, tokens or mask pixels that may change, near-ties aside."""
CHANGED_FOREGROUND = 0.2
"""The same among the pixels, anchors or tokens that are not background, which may be very few of all."""
FEWEST_IN_FOREGROUND = 3
"""Fewer changes make no share."""
CHANGED_WITH_TIES = 0.15
"""Where this share changes with the near-ties counted, the samples are too close to call."""
NEAR_TIE = 0.25
"""Between two logits. The runner-up then has about 80% of the best class's probability."""
NEAR_TIE_OF_SPREAD = 0.03, 0.1
"""The least and the most that it is of the way from the median to the best, for scores of another scale."""

MASK = -9e3
"""Attention masks are -1e4 or lower."""
THICK_SLICE = 16
"""A row or channel with fewer values says too little about their scale."""
LARGE_TENSOR = 16_384
WIDE_RANGE = 1e3
"""In a large tensor whose values span less than this, rows and channels say enough about their scale."""
_VALUES_FOR_QUANTILES = 4096


def allowance(expected: Array, largest_residue: float = LARGEST_RESIDUE) -> Array:
    """The difference that each float32 value may have. Large values elsewhere don't add to it."""
    magnitudes = np.abs(expected)
    small, typical = _usual_magnitudes(expected)
    allowed = slice_allowance(magnitudes)
    is_map = magnitudes.size >= LARGE_TENSOR and magnitudes.size >= THICK_SLICE * max(magnitudes.shape)
    if not is_map or peak(magnitudes) > WIDE_RANGE * small:
        # A value near zero is usually what is left of larger ones, and carries their rounding.
        allowed = np.minimum(allowed, LOCAL * (magnitudes + small))
    residue = min(RESIDUE * typical, largest_residue)
    return np.where(magnitudes <= residue, np.maximum(allowed, residue), allowed)


def slice_allowance(magnitudes: Array) -> Array:
    return np.minimum(FLOAT32 * peak(magnitudes), LOCAL * slice_peaks(magnitudes))


def slice_peaks(magnitudes: Array) -> Array:
    """For each value, the smallest peak among the rows, columns and channels through it."""
    peaks = np.asarray(magnitudes.max(initial=0))
    for axis, size in enumerate(magnitudes.shape):
        if size > 1 and magnitudes.size // size >= THICK_SLICE:
            other_axes = tuple(other for other in range(magnitudes.ndim) if other != axis)
            peaks = np.minimum(peaks, magnitudes.max(other_axes, keepdims=True))
    return peaks


def _usual_magnitudes(expected: Array) -> tuple[float, float]:
    """The lowest tenth and the median, which neither masks nor a few large values inflate."""
    flat = expected.ravel()
    if flat.size > _VALUES_FOR_QUANTILES:
        flat = flat[np.random.default_rng(0).integers(0, flat.size, _VALUES_FOR_QUANTILES)]
    unmasked = flat[flat > MASK]
    ascending = np.sort(np.abs(unmasked))
    distinct = ascending[np.diff(ascending, prepend=0) > 0]  # without zeros
    if not distinct.size:
        return 0.0, 0.0
    return float(distinct[distinct.size // 10]), float(distinct[(distinct.size - 1) // 2])


def near_tie(logits: Array) -> Array:
    """For each list of logits, how far below the best a class may be and still nearly tie with it."""
    if logits.shape[-1] == 2:  # their spread would be the very gap that is to be judged
        return np.asarray(NEAR_TIE)
    spread = logits.max(-1) - np.median(np.where(logits > MASK, logits, logits.max(-1, keepdims=True)), -1)
    least, most = NEAR_TIE_OF_SPREAD
    return np.clip(NEAR_TIE, least * spread, most * spread)


def without_masks(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Both arrays, with zeros where both hold a mask, whichever low number each uses for it."""
    is_masked = (expected <= MASK) & (actual <= MASK)
    # Values that are merely large lie on both sides of zero, or close to the others.
    others = peak(expected[~is_masked]) if is_masked.any() else np.inf
    if not 0 < others < -MASK / 10:
        return expected, actual
    return np.where(is_masked, 0, expected), np.where(is_masked, 0, actual)
