"""The scales of 4-bit weights, one for each block of neighbours along the axis that a layer sums over."""

import numpy as np

from nbconvert_kit.core.quantization import BLOCK_VALUES
from nbconvert_kit.core.specs import Array

BLOCK = 32
INT4_LIMITS = (-8, 7)
SHARES = np.linspace(0.8, 1.12, 9, dtype=np.float32)
"""The scales to try, as shares of the finest that clips nothing."""
SMALLEST_SCALE = float(np.finfo(np.float16).smallest_normal)


def block_scales(matrix: Array, importance: Array | None = None) -> Array:
    """For a matrix of (results, inputs), the scales of (results, blocks) with the least squared error.

    `importance` weighs the errors of each input.
    """
    inputs = matrix.shape[1]
    weighting = np.ones(inputs, np.float32) if importance is None else importance
    step = BLOCK_VALUES // inputs + 1
    parts = [_best_scales(matrix[start : start + step], weighting) for start in range(0, len(matrix), step)]
    return np.concatenate(parts)


def _best_scales(rows: Array, importance: Array) -> Array:
    low, high = INT4_LIMITS
    # As (blocks, inputs, rows), since NumPy is slow to reduce a short last axis.
    blocks = np.ascontiguousarray(rows.T).reshape(-1, BLOCK, len(rows))
    weighting = importance.reshape(-1, 1, BLOCK)
    unclipped = np.maximum(blocks.max(1, keepdims=True) / high, blocks.min(1, keepdims=True) / low)
    candidates = _storable(np.multiply.outer(SHARES, unclipped))
    errors = np.empty_like(candidates)
    for scale, error in zip(candidates, errors, strict=True):
        exact = blocks / scale
        exact -= np.rint(exact).clip(low, high)
        error[:] = weighting @ np.square(exact, out=exact) * scale**2
    best = np.take_along_axis(candidates, errors.argmin(0)[None], 0)
    return best.reshape(-1, len(rows)).T


def _storable(scales: Array) -> Array:
    """With 8 significant bits. Files hold float16, which XNNPACK rounds to bfloat16 as it loads them."""
    fractions, exponents = np.frexp(np.maximum(scales, SMALLEST_SCALE))
    return np.asarray(np.ldexp(np.rint(fractions * 256) / 256, exponents), np.float32)
