"""Decides, value by value, whether a difference beyond the tolerance is rounding.

Every excuse is proved on the reference, covers only the values that it was proved for, and has a bound:

- A tie or an edge: the reference gives that very value once its rounding falls otherwise.
- A sensitive value: the reference moves a tenth as far when its inputs are rounded, or its means are made
  precise. Up to 1% of the largest.
- A source that rounds to int8 or float16: it moves a third as far, in RMS. Up to that precision's limit,
  and not if the result as a whole is scaled. Behind integer kernels, one step of int8 needs no proof.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nbconvert_kit.core.metrics import energy, numbers, peak, ratio
from nbconvert_kit.core.specs import Array
from nbconvert_kit.verify import tolerances
from nbconvert_kit.verify.loss import GAP
from nbconvert_kit.verify.witnesses import COARSE_ROUNDING, ROUNDING, ROUNDS, Witness, Witnesses

NOISE_FACTOR = 10
SMALL_VALUE_NOISE_FACTOR = 30
"""For a difference that is within the limit for the whole tensor."""
RMS_NOISE_FACTOR = 3
GAIN_NOISE_FACTOR = 5
LARGEST_ROUNDING_GAIN = 4e-3
"""Integer kernels hold a change of scale in as few as 8 bits."""
ONE_STEP_RMS = 0.02
"""About what one step of int8 in every value comes to."""
FEW_FLIPS = 3e-4
"""Moved by this share of themselves, about one in 200 of an int8 input's values reach another step."""
JUMP = 1e-2
"""A move of this share of the largest magnitude is a flipped decision, not rounding."""
MAX_FLIPPED = 0.25
"""A reference in which more values flip with the last bits of its inputs proves nothing."""
PEERS = 30
"""Values up to this many times as large share their rounding with a small value."""

TIES = "They lie on ties or edges: the reference gives the same once its rounding falls otherwise"
SENSITIVE = "They are sensitive to rounding: the reference itself moves at least a tenth as far"
LONG_MEANS = "They follow long means: the rounding of those moves the reference at least a tenth as far"
ONE_STEP = "They are within one step of int8 of the reference"
QUANTIZED = "They round to other steps: the reference itself moves at least a third as far"


@dataclass(frozen=True)
class Question:
    """One tensor of both models on one sample, all finite."""

    name: str
    expected: Array
    actual: Array
    allowed: Array
    is_exact: bool
    """True for integers and booleans."""
    arithmetic: str
    """The coarsest precision that the reference itself rounds this tensor's ancestors to."""
    rounds_in_every_layer: bool
    is_edge: bool

    def other_result(self, result: Array) -> Array | None:
        """Another result of the reference as numbers; None if it has another shape. NaN counts as no move."""
        value = numbers(result)
        if value.shape != self.expected.shape:
            return None
        return np.where(np.isfinite(value), value, self.expected)


@dataclass(frozen=True)
class Answer:
    wrong: Array
    """The values that have no excuse."""
    excuse: str = ""
    is_unstable: bool = False
    """The reference jumps about as much as the wrong values differ, so the sample shows nothing."""


def examine(question: Question, witnesses: Witnesses, replays: Callable[[], list[Array]]) -> Answer:
    difference = np.abs(question.actual - question.expected)
    wrong = difference > question.allowed
    seen: list[Witness] = []
    excuse = ""
    for round in range(0 if question.rounds_in_every_layer else len(ROUNDS)):
        seen += witnesses.of(question.name, ROUNDING, round)
        movement = _Movement(question, seen)
        if not question.is_exact:
            wrong &= difference > movement.explained()
            excuse = excuse or SENSITIVE
        if not wrong.any():
            return Answer(wrong, excuse)

        others = [] if movement.is_chaotic else [witness.value for witness in seen]
        if round == 0:
            others += replays()
        witnessed = wrong & _given_by_any(question, others)
        if witnessed.any():
            wrong &= ~witnessed
            excuse = TIES
        if not wrong.any():
            return Answer(wrong, excuse)

    if question.arithmetic != "float32":
        return _examine_quantized(question, witnesses, seen, wrong)
    precise = [] if question.is_exact else witnesses.with_precise_means(question.name, question.expected)
    if precise:
        wrong &= difference > _Movement(question, precise).explained()
        if not wrong.any():
            return Answer(wrong, LONG_MEANS)
    # Saturated scores tie by the dozen, in more orders than can be tried. What feeds them is judged instead.
    if question.is_edge and any(_has_jumped(question, replay) for replay in replays()):
        return Answer(wrong, excuse, is_unstable=True)
    return Answer(wrong, excuse, _Movement(question, seen).could_cause(difference, wrong))


def are_ties(question: Question, answer: Answer, candidate_replays: Sequence[Array]) -> bool:
    """Whether the wrong values are few, and all change when the candidate breaks its own ties otherwise.

    That excuses nothing. It only lets an edge sample, on which scores saturate, be passed over.
    """
    is_tied = np.zeros_like(answer.wrong)
    for value in map(question.other_result, candidate_replays):
        if value is not None:
            is_tied |= np.abs(value - question.actual) > question.allowed
    return bool(is_tied[answer.wrong].all()) and _are_few(int(answer.wrong.sum()), answer.wrong.size)


def _are_few(flipped: int, size: int) -> bool:
    return flipped <= max(MAX_FLIPPED * size, 4)


def is_size_unstable(
    name: str, expected: Array, actual: Array, witnesses: Witnesses, replays: Callable[[], list[Array]]
) -> bool:
    """Whether rounding alone gives the reference the candidate's shape, as a score on a threshold does."""
    if expected.ndim != actual.ndim:
        return False
    others = [witness.value for witness in witnesses.of(name, ROUNDING, 0)] + replays()
    shapes = [expected.shape, *(other.shape for other in others if other.ndim == actual.ndim)]
    return bool(((np.min(shapes, 0) <= actual.shape) & (actual.shape <= np.max(shapes, 0))).all())


def _has_jumped(question: Question, other: Array) -> bool:
    value = question.other_result(other)
    jump = 0 if question.is_exact else JUMP * peak(question.expected)
    return value is None or peak(value - question.expected) > jump


def _given_by_any(question: Question, others: Sequence[Array]) -> Array:
    """Where one of the reference's other results has the candidate's value."""
    found = np.zeros(question.expected.shape, bool)
    for other in others:
        value = question.other_result(other)
        if value is not None:
            allowed = 0 if question.is_exact else np.maximum(question.allowed, tolerances.allowance(value))
            found |= np.abs(question.actual - value) <= allowed
    return found


class _Movement:
    """How far each value of the reference moved among the witnesses."""

    def __init__(self, question: Question, witnesses: Sequence[Witness]) -> None:
        self._magnitudes = np.abs(question.expected)
        self._largest = peak(question.expected)
        self._jump = 0 if question.is_exact else JUMP * self._largest
        self._farthest = np.zeros(question.expected.shape)
        self._noise = np.zeros(question.expected.shape)
        self._flipped = 0
        for witness in witnesses:
            value = question.other_result(witness.value)
            if value is None:
                continue
            move = np.abs(value - question.expected)
            self._farthest = np.maximum(self._farthest, move)
            self._flipped = max(self._flipped, int((move > self._jump).sum()))
            smooth = np.where(move > self._jump, 0, move)
            self._noise = np.maximum(self._noise, smooth / witness.strength)

    @property
    def is_chaotic(self) -> bool:
        return not _are_few(self._flipped, self._magnitudes.size)

    def explained(self) -> Array:
        """The difference that rounding explains in each value."""
        shared = np.minimum(tolerances.slice_peaks(self._noise), self._noise_of_peers())
        # One value's few runs can be still by chance. Its neighbours' speak for it up to the usual limit,
        # and beyond that only as far as the typical value moves.
        within_limit = np.minimum(SMALL_VALUE_NOISE_FACTOR * shared, tolerances.FLOAT32 * self._largest)
        own = np.maximum(self._noise, np.minimum(shared, np.median(self._noise)))
        return np.maximum(within_limit, np.minimum(NOISE_FACTOR * own, self._jump))

    def _noise_of_peers(self) -> Array:
        """The most that any value moved which is not far larger than this one."""
        magnitudes = self._magnitudes.ravel()
        order = np.argsort(magnitudes)
        most_so_far = np.maximum.accumulate(self._noise.ravel()[order])
        ascending = magnitudes[order]
        # A ReLU's zeros stand for small values.
        smallest = ascending[min(int((ascending == 0).sum()), ascending.size - 1)]
        peers = np.searchsorted(ascending, PEERS * np.maximum(magnitudes, smallest), "right")
        return most_so_far[peers - 1].reshape(self._magnitudes.shape)

    def could_cause(self, difference: Array, wrong: Array) -> bool:
        """Whether the wrong values are no more, and no further off, than the reference's own jumps."""
        beyond_own_moves = wrong & (difference > NOISE_FACTOR * self._farthest)
        if self.is_chaotic or not beyond_own_moves.any():
            return self._flipped > 0 and peak(difference * wrong) <= NOISE_FACTOR * peak(self._farthest)
        are_few = beyond_own_moves.sum() <= self._flipped
        return bool(are_few) and peak(difference * beyond_own_moves) <= 2 * peak(self._farthest)


def _examine_quantized(question: Question, witnesses: Witnesses, seen: list[Witness], wrong: Array) -> Answer:
    """One flipped step changes what every later layer rounds, so only the whole can be compared.

    Flips go both ways. A wrong scale makes the results larger or smaller as a whole, which has no excuse.
    """
    error, limit = _rms_error(question, question.actual), tolerances.RMS[question.arithmetic]
    is_every_layer_int8 = question.rounds_in_every_layer and question.arithmetic == "int8"
    if is_every_layer_int8 and not question.is_exact and _is_within_one_step(question):
        return Answer(np.zeros_like(wrong), ONE_STEP)
    gain = _gain_error(question, question.actual)
    noise, gain_noise, is_scaled = 0.0, 0.0, False
    for others in _other_roundings(question, witnesses, seen):
        values = [value for value in map(question.other_result, others) if value is not None]
        noise = max([noise, *(_rms_error(question, value) for value in values)])
        gain_noise = max([gain_noise, *(_gain_error(question, value) for value in values)])
        is_scaled = noise > 0 and gain > GAIN_NOISE_FACTOR * gain_noise + LARGEST_ROUNDING_GAIN
        if error <= min(RMS_NOISE_FACTOR * noise, limit) and not is_scaled:
            return Answer(np.zeros_like(wrong), QUANTIZED)
    is_plausible = error <= RMS_NOISE_FACTOR * noise or (question.rounds_in_every_layer and error <= limit)
    # An edge sample's inputs may all saturate. Nothing then moves the ties inside, as in a linear resize.
    has_untried_ties = (
        question.is_edge and question.arithmetic == "int8" and not noise and error <= ONE_STEP_RMS
    )
    return Answer(wrong, is_unstable=(is_plausible or has_untried_ties) and not is_scaled)


def _is_within_one_step(question: Question) -> bool:
    """Channels that are far smaller than the others, as scores beside boxes, have steps of their own."""
    magnitudes = np.abs(question.expected)
    finest_step = np.minimum(peak(magnitudes), GAP * tolerances.slice_peaks(magnitudes)) / 254
    return bool((np.abs(question.actual - question.expected) <= finest_step).all())


def _other_roundings(question: Question, witnesses: Witnesses, seen: list[Witness]) -> Iterator[list[Array]]:
    """Results of the reference that round otherwise, the cheapest first."""
    yield [witness.value for witness in seen]
    if question.rounds_in_every_layer:
        yield from _moved_by(question, witnesses, COARSE_ROUNDING[question.arithmetic])
    elif question.arithmetic == "int8":
        # Inputs that are rounded at once stay on their steps, and would leave every inner edge untried.
        yield from _moved_by(question, witnesses, FEW_FLIPS)
    yield witnesses.as_users_run_it(question.name)


def _moved_by(question: Question, witnesses: Witnesses, size: float) -> Iterator[list[Array]]:
    for round in range(1, len(ROUNDS)):
        moved = witnesses.of(question.name, size, round)
        yield [witness.value for witness in moved if witness.strength == 1]


def _gain_error(question: Question, value: Array) -> float:
    """How far from 1 the factor is that best turns the reference's result into this one."""
    if question.is_exact:
        return 0.0
    products = np.multiply(value - question.expected, question.expected, dtype=np.float64)
    return ratio(abs(float(products.sum())), energy(question.expected))


def _rms_error(question: Question, value: Array) -> float:
    if question.is_exact:
        return float((value != question.expected).mean())
    return math.sqrt(ratio(energy(value - question.expected), energy(question.expected)))
