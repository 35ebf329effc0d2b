"""The scales of 4-bit weights, one for each block of neighbours along the axis that a layer sums over."""

from functools import partial

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.by_rows import fill_by_rows

BLOCK = 32
INT4_LIMITS = (-8, 7)
SHARES = np.linspace(0.8, 1.12, 9, dtype=np.float32)
"""The scales to try, as shares of the finest that clips nothing."""
SMALLEST_SCALE = float(np.finfo(np.float16).smallest_normal)


def block_scales(matrix: Array, importance: Array | None = None) -> Array:
    """For a matrix of (results, inputs), the scales of (results, blocks) with the least squared error.

    `importance` weighs the errors of each input.
    """
    results, inputs = matrix.shape
    weighting = np.ones(inputs, np.float32) if importance is None else importance
    scales = np.empty((results, inputs // BLOCK), np.float32)
    fill_by_rows(scales, partial(_best_scales, weighting), matrix)
    return scales


def block_steps(scales: Array, axis: int) -> Quantization:
    """What `block_scales` gave, for a stored matrix whose inputs lie along `axis`."""
    stored = np.ascontiguousarray(np.moveaxis(scales, 1, axis))
    return Quantization(stored, np.zeros(stored.shape, np.int8), axis, BLOCK)


def _best_scales(importance: Array, rows: Array) -> Array:
    low, high = INT4_LIMITS
    # As (blocks, inputs, rows), since NumPy is slow to reduce a short last axis.
    blocks = np.ascontiguousarray(rows.T).reshape(-1, BLOCK, len(rows))
    weighting = importance.reshape(-1, 1, BLOCK)
    unclipped = np.maximum(blocks.max(1, keepdims=True) / high, blocks.min(1, keepdims=True) / low)
    candidates = _storable(np.multiply.outer(SHARES, unclipped))
    errors = np.empty_like(candidates)
    exact, rounded = np.empty_like(blocks), np.empty_like(blocks)
    for scale, error in zip(candidates, errors, strict=True):
        np.divide(blocks, scale, out=exact)
        exact -= np.rint(exact, out=rounded).clip(low, high, out=rounded)
        error[:] = weighting @ np.square(exact, out=exact)
    errors *= np.square(candidates)
    best = np.take_along_axis(candidates, errors.argmin(0)[None], 0)
    return best.reshape(-1, len(rows)).T


def _storable(scales: Array) -> Array:
    """Files hold float16, which XNNPACK rounds to bfloat16: the upper half of a float32's bits."""
    bits = np.maximum(scales, SMALLEST_SCALE).view(np.uint32)
    return np.asarray((bits + 0x8000) & 0xFFFF0000, np.uint32).view(np.float32)
