"""Totals for an output at a lower precision, where single values say little."""

import math
from collections import defaultdict

import numpy as np

from nbconvert_kit.core.metrics import Tally, energy, ratio
from nbconvert_kit.core.specs import Array
from nbconvert_kit.verify.tolerances import THICK_SLICE

GAP = 8
"""Channels that are this many times smaller than all the others are judged by themselves."""
NEGLIGIBLE = 0.01
"""Channels that stay below this may round to nothing."""
MAX_CHANNELS = 4096
FEW_CHANNELS = 16
"""So few are each a quantity of their own, such as a coordinate, a size or a score."""
COLLAPSE_COSINE = 0.2


def is_list_of_scores(value: Array) -> bool:
    long_axes = sum(size > 1 for size in value.shape[1:])
    return value.size > 0 and value.shape[-1:] > (1,) and long_axes <= 1


class Loss:
    def __init__(self, is_softmax: bool) -> None:
        self._is_softmax = is_softmax
        self._channels: dict[tuple[int, int], list[Array]] = defaultdict(list)
        """For each axis and its size: every channel's peak, its energy and the energy of its difference."""
        self._count = 0
        self._mean = 0.0
        self._spread = 0.0
        """The sum of squares about the mean."""
        self._difference = 0.0

    def add(self, expected: Array, actual: Array) -> None:
        if self._is_softmax or not expected.size:  # probabilities are of one kind, however far apart
            return
        wide = expected.astype(np.float64)
        squared_errors = np.square(actual - wide)
        self._add_channels(np.abs(expected), np.square(wide), squared_errors)
        self._add_spread(wide)
        self._difference += float(squared_errors.sum())

    def _add_spread(self, expected: Array) -> None:
        mean, count = float(expected.mean()), self._count + expected.size
        shift = mean - self._mean
        self._spread += energy(expected - mean) + shift**2 * self._count * expected.size / count
        self._mean += shift * expected.size / count
        self._count = count

    def _add_channels(self, magnitudes: Array, squares: Array, squared_errors: Array) -> None:
        for axis, size in enumerate(magnitudes.shape):
            is_batch = axis == 0 and magnitudes.ndim > 1
            if is_batch or not 1 < size <= MAX_CHANNELS:
                continue
            others = tuple(other for other in range(magnitudes.ndim) if other != axis)
            peaks = magnitudes.max(others).astype(np.float64)
            energies, differences = squares.sum(others), squared_errors.sum(others)
            totals = self._channels[axis, size]
            if totals:
                peaks = np.maximum(peaks, totals[0])
                energies, differences = energies + totals[1], differences + totals[2]
            totals[:] = peaks, energies, differences

    @property
    def small_values_error(self) -> float:
        """The worst RMS error of what large values would drown out.

        That is a group of channels that a gap in size sets apart, one small channel among a few,
        or a small signal on a large offset.
        """
        has_offset = self._count >= THICK_SLICE and 0 < GAP**2 * self._spread < self._count * self._mean**2
        worst = math.sqrt(self._difference / self._spread) if has_offset and abs(self._mean) > GAP else 0.0
        for peaks, energies, differences in self._channels.values():
            order = np.argsort(-peaks)
            descending = peaks[order]
            gaps = np.flatnonzero(descending[:-1] > GAP * descending[1:]) + 1
            groups = np.split(order, gaps)[1:]
            if len(peaks) <= FEW_CHANNELS:
                groups += list(np.argwhere(GAP * peaks < descending[0]))
            for group in groups:
                if peaks[group[0]] > NEGLIGIBLE and descending[0] > GAP:  # scores alone are of one kind
                    worst = max(worst, math.sqrt(ratio(differences[group].sum(), energies[group].sum())))
        return worst


def collapse(
    tally: Tally, first: tuple[Array, Array], reference_move: float, has_candidate_moved: bool
) -> str:
    """`first` is both models' result for the first sample. A move is from there to a later one."""
    expected, actual = first
    substantial = 0.1 * tally.max_expected
    if reference_move > substantial and not has_candidate_moved:
        return "has collapsed: it is the same for every sample"
    if expected.size > 2 and np.ptp(expected) > substantial and not np.ptp(actual):
        return "has collapsed: all its values are equal"
    if tally.cosine < COLLAPSE_COSINE and tally.max_expected > NEGLIGIBLE:
        return f"has collapsed: it is unrelated to the reference (cosine {tally.cosine:.2f})"
    return ""
