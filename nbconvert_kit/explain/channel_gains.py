"""Quantizers scale up a tensor's small channels, and undo that in the next layer's weights.

A saved file doesn't say by how much, so the factors are estimated from the values.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.metrics import errors
from nbconvert_kit.core.specs import Array
from nbconvert_kit.explain.error_patterns import FEWEST_VALUES, is_even
from nbconvert_kit.explain.matches import CLOSE, Match, MatchedTraces

LARGEST_REMAINDER = 0.5
"""Of a tensor's error, what may be left once its channels are scaled back."""
SAME_SIGNS = 0.8


def with_channel_gains(traces: MatchedTraces) -> dict[str, Match]:
    """The matches with their gains. One that may have gains, and too few values to tell, is left out."""
    matches = {}
    for name, match in traces.matches.items():
        expected, actual = traces.values(name)
        error = errors(expected, actual)[1]
        if match.alignment is None or not CLOSE < error < np.inf:
            matches[name] = match
            continue
        options = _gains_by_axis(expected, actual)
        remainders = {axis: errors(expected, actual / gains)[1] for axis, gains in options.items()}
        axis = min(remainders, key=remainders.__getitem__, default=None)
        if axis is not None and remainders[axis] < LARGEST_REMAINDER * error and not is_even(options[axis]):
            matches[name] = replace(match, alignment=replace(match.alignment, channel_gains=options[axis]))
        elif options or np.mean(np.sign(expected) == np.sign(actual)) < SAME_SIGNS:
            matches[name] = match
    return matches


def _gains_by_axis(expected: Array, actual: Array) -> Mapping[int, Array]:
    """For each axis that may hold the channels, the positive factors that best give `actual`."""
    options = {}
    for axis in {1, expected.ndim - 1} if expected.ndim > 1 else ():
        if 1 < expected.shape[axis] <= expected.size / FEWEST_VALUES:
            others = tuple(other for other in range(expected.ndim) if other != axis)
            products = (expected * actual).sum(others, np.float64, keepdims=True)
            squares = np.square(expected).sum(others, np.float64, keepdims=True)
            options[axis] = np.divide(products, squares, out=np.ones_like(products), where=products > 0)
    return options
