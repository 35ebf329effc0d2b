"""Shapes that the difference between two tensors takes when a certain kind of mistake made it."""

import math
from itertools import islice, product

import numpy as np

from nbconvert_kit.core.metrics import energy, errors, peak
from nbconvert_kit.core.specs import Array
from nbconvert_kit.verify.alignment import MAX_PERMUTATIONS, transpositions

EXPLAINED = 0.1
"""A pattern fits if it leaves less than this share of the difference unexplained."""
_SORTED_VALUES = 100_000
FEWEST_VALUES = 8
"""Any pattern fits fewer."""
_FITTED_ROWS = 4096


def fits(residual: Array, difference: Array) -> bool:
    return energy(residual) < EXPLAINED**2 * energy(difference)


def transposition(expected: Array, actual: Array) -> tuple[int, ...] | None:
    """The permutation that turns `expected` into `actual`."""
    for order in islice(transpositions(expected.shape, actual.shape), MAX_PERMUTATIONS):
        if errors(expected.transpose(order).reshape(actual.shape), actual)[1] < 0.01:
            return order
    return None


def shuffled_axis(expected: Array, actual: Array) -> int | None:
    """The axis along which `actual` has the slices of `expected` in another order."""
    for axis, size in enumerate(expected.shape):
        if 1 < size < expected.size and errors(np.sort(expected, axis), np.sort(actual, axis))[1] < 1e-4:
            return axis
    return None


def is_shifted(expected: Array, actual: Array) -> bool:
    """Whether `actual` is `expected` moved by one place along one or two neighbouring axes."""
    moves = [steps for steps in product((-1, 0, 1), repeat=2) if any(steps)]
    for first_axis, steps in product(range(1, expected.ndim - 1), moves):
        moved = {axis: step for axis, step in enumerate(steps, first_axis) if step}
        if any(expected.shape[axis] <= 3 for axis in moved):
            continue
        inside, source = [slice(None)] * expected.ndim, [slice(None)] * expected.ndim
        for axis, step in moved.items():
            inside[axis] = slice(1, -1)
            source[axis] = slice(1 + step, expected.shape[axis] - 1 + step)
        result = actual[tuple(inside)]
        if fits(result - expected[tuple(source)], result - expected[tuple(inside)]):
            return True
    return False


def is_on_borders(difference: Array) -> bool:
    """Whether nearly all of it lies at the ends of one or two neighbouring axes."""
    if difference.ndim <= 2:
        return False
    for axis, count in product(range(1, difference.ndim), (1, 2)):
        sizes = difference.shape[axis : axis + count]
        if len(sizes) < count or min(sizes) <= 3:
            continue
        margins = [min(size // 4, 3) for size in sizes]
        inside = (*[slice(None)] * axis, *(slice(margin, -margin) for margin in margins))
        if fits(difference[inside] * 10, difference):
            return True
    return False


def is_rescaled(expected: Array, actual: Array) -> bool:
    """Whether `actual` is `expected` with another gain and offset in each channel."""
    if expected.shape != actual.shape or expected.ndim < 2:
        return False
    for channel_axis in {1, expected.ndim - 1}:
        other_axes = tuple(axis for axis in range(expected.ndim) if axis != channel_axis)
        if expected.size < FEWEST_VALUES * expected.shape[channel_axis]:
            continue
        with np.errstate(all="ignore"):
            residual = actual - expected * slopes(expected, actual, other_axes)
            if fits(residual - residual.mean(other_axes, keepdims=True), actual - expected):
                return True
    return False


def clipping(expected: Array, actual: Array) -> tuple[float, float] | None:
    """The limits at which `actual` stops following `expected`."""
    low, high = float(actual.min()), float(actual.max())
    residual = actual - np.clip(expected, low, high)
    return (low, high) if low < high and fits(residual, actual - expected) else None


def is_function_of(source: Array, result: Array) -> bool:
    """Whether each value of `result` follows from the one of `source` in its place, by one smooth rule."""
    if source.shape != result.shape or source.size < FEWEST_VALUES:
        return False
    step = source.size // _SORTED_VALUES + 1
    x, y = (part.ravel()[::step].astype(np.float64) for part in (source, result))
    order = np.argsort(x)
    x, y = x[order], y[order]
    # Every other point is predicted from its two neighbours.
    misses = np.abs(y[1::2] - np.interp(x[1::2], x[::2], y[::2]))[:-1]
    spread = np.abs(y - np.median(y)).mean()
    return bool(misses.mean() < EXPLAINED * spread)


def change_of_source(source: Array, expected: Array, actual: Array) -> Array:
    """The change of `source` that would turn `expected`, a function of it, into `actual`; NaN where flat."""
    step = source.size // _SORTED_VALUES + 1
    grid, first = np.unique(source.ravel()[::step], return_index=True)
    curve = expected.ravel()[::step][first].astype(np.float64)
    width = 0.02 * float(source.std()) or 1.0
    left, here, right = (np.interp(source + offset, grid, curve) for offset in (-width, 0, width))
    slope = (right - left) / (2 * width)
    is_straight = np.abs(right - 2 * here + left) < 0.1 * np.abs(right - left)
    is_usable = is_straight & (np.abs(slope) > 0.2 * peak(slope))
    return np.where(is_usable, (actual - expected) / np.where(is_usable, slope, 1), np.nan)


def gains(base: Array, change: Array, shared_axes: tuple[int, ...]) -> Array | None:
    """The factors, one for each slice across `shared_axes`, by which `change` is a multiple of `base`."""
    is_known = ~np.isnan(change)
    base = np.where(is_known, base, 0).astype(np.float64)
    change = np.where(is_known, change, 0)
    norms = (base * base).sum(shared_axes, keepdims=True)
    if is_known.sum() < 2 * np.count_nonzero(norms):
        return None
    found = (base * change).sum(shared_axes, keepdims=True) / np.where(norms, norms, math.inf)
    return found[norms > 0] if fits((change - found * base) * 3, change) else None


def stretches_rows(base: Array, change: Array) -> bool:
    """Whether each row moves by a factor of its own, about one point that all rows share."""
    if base.ndim < 2 or base.shape[-1] < 4:
        return False
    width = base.shape[-1]
    base, change = (part.reshape(-1, width)[:_FITTED_ROWS].astype(np.float64) for part in (base, change))
    is_known = ~np.isnan(change)
    change = np.nan_to_num(change)
    centre = np.zeros(width)
    for _ in range(30):  # alternating least squares
        offsets = (base - centre) * is_known
        lengths = np.maximum((offsets * offsets).sum(1, keepdims=True), 1e-300)
        factors = (offsets * change).sum(1, keepdims=True) / lengths
        weights = factors * is_known
        centre = (weights * (factors * base - change)).sum(0) / np.maximum((weights * weights).sum(0), 1e-300)
    return len(base) > 2 and fits(change - factors * offsets, change) and not is_even(factors)


def is_even(factors: Array) -> bool:
    """Whether most are within 2% of one number."""
    return bool(np.median(np.abs(factors - np.median(factors))) <= 0.02 * abs(np.median(factors)))


def slopes(source: Array, result: Array, shared_axes: tuple[int, ...]) -> Array:
    """How much `result` moves with `source`, in each channel."""
    centred = source - source.mean(shared_axes, keepdims=True, dtype=np.float64)
    spread = (centred * centred).sum(shared_axes, keepdims=True)
    return np.where(spread > 0, (centred * result).sum(shared_axes, keepdims=True) / spread, 1)
