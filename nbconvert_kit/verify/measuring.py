"""Measures one tensor of both models, sample by sample, and keeps only totals."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.metrics import Tally, finite_parts, numbers, peak, ratio
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.core.text import counted
from nbconvert_kit.samples.stacks import without_filling
from nbconvert_kit.verify import excuses, tolerances
from nbconvert_kit.verify.answers import Head, Task, task_of, with_answers_added
from nbconvert_kit.verify.loss import Loss, collapse, is_list_of_scores
from nbconvert_kit.verify.observations import Answers, Deviation, Measurement
from nbconvert_kit.verify.verdict import percent
from nbconvert_kit.verify.witnesses import Witnesses

_EXACT_KINDS = "biuOSU"


@dataclass(frozen=True)
class Traits:
    """What the request and a tensor's own ancestors say of how to measure it."""

    precision: str = "float32"
    """The lower precision that one of the models adds."""
    arithmetic: str = "float32"
    """The lower precision that a source has itself, and that its conversion must repeat."""
    tolerance: float = tolerances.FLOAT32
    rounds_in_every_layer: bool = False
    is_random: bool = False
    may_be_random: bool = False
    is_squashed: bool = False
    head: Head = field(default_factory=Head)

    @property
    def is_coarse(self) -> bool:
        """Its ranges were chosen for ordinary inputs, so it isn't judged on others."""
        return self.precision != "float32" or self.rounds_in_every_layer


@dataclass(frozen=True)
class Occasion:
    """One sample, and the further runs that can be made on it."""

    sample: Feeds
    witnesses: Witnesses
    is_edge: bool = False
    """Whether the sample probes an edge, where the reference itself need not be sound."""
    label: str = ""
    """For all but an ordinary sample, a phrase that names it."""
    replays: Callable[[str], list[Array]] = lambda output: []
    candidate_replays: Callable[[str], list[Array]] = lambda output: []
    """These two are the methods of `Feeders`, for this sample."""


class Outcome(NamedTuple):
    """What one sample showed of one tensor."""

    is_wrong: bool
    error: float


class Meter(ABC):
    """What holds at any precision: shapes, NaN, and whether the samples move the tensor at all."""

    def __init__(self, name: str, traits: Traits) -> None:
        self.name = name
        self.traits = traits
        self.tally = Tally()
        self.shape: tuple[int, ...] = ()
        self._found = Measurement(name, traits.precision, traits.tolerance, is_random=traits.is_random)
        self._first: tuple[Array, Array] | None = None
        """Both models' results on the first sample."""
        self._reference_move = 0.0
        self._has_candidate_moved = False
        self._task: Task | None = None
        self._has_looked_for_task = False

    def add(self, expected: Array, actual: Array, occasion: Occasion) -> Outcome | None:
        """None if the sample shows nothing, either way."""
        self.shape = self.shape or expected.shape
        if occasion.is_edge and self.traits.is_coarse:
            self._note_move_of_reference_alone(expected)
            return None
        if self._found.is_random:
            adds_nan = _has_nan(actual) and not _has_nan(expected)
            return self._add_defect(_non_finite(expected, actual), occasion) if adds_nan else None
        if expected.shape != actual.shape:
            return self._add_other_shape(expected, actual, occasion)

        dtype = expected.dtype
        expected, actual = _comparable(expected, actual)
        is_finite = np.isfinite(expected).all()
        if occasion.is_edge and not is_finite:
            return None  # where an overflow sets in is a matter of rounding
        if not (is_finite and np.isfinite(actual).all()):
            both_nan = np.isnan(expected) & np.isnan(actual)
            expected, actual = np.where(both_nan, 0, expected), np.where(both_nan, 0, actual)
            defect = _non_finite(expected, actual)
            if defect:
                return self._add_defect(defect, occasion)
            self._note(has_nan=True)
        if not occasion.label:
            self._count_answers(expected, actual, dtype, occasion.sample)
        return self._add_finite(expected, actual, dtype, occasion)

    def _count_answers(self, expected: Array, actual: Array, dtype: np.dtype, sample: Feeds) -> None:
        if not expected.size or (_holds_labels(dtype) and self.traits.head.last_step != "argmax"):
            return
        if not self._has_looked_for_task:
            self._task = task_of(self.traits.head, expected, sample)
            self._has_looked_for_task = True
        if self._task and self._task.can_read(expected):
            counts = self._found.answers or Answers(self._task.unit)
            expected, actual = without_filling(sample, expected), without_filling(sample, actual)
            self._note(answers=with_answers_added(counts, self._task, expected, actual))

    @abstractmethod
    def _add_finite(
        self, expected: Array, actual: Array, dtype: np.dtype, occasion: Occasion
    ) -> Outcome | None:
        """Both are floats of one shape. `dtype` is what the reference gave."""

    def _add_other_shape(self, expected: Array, actual: Array, occasion: Occasion) -> Outcome | None:
        if self._is_random(occasion):
            return None
        replays = partial(occasion.replays, self.name)
        if not excuses.is_size_unstable(self.name, expected, actual, occasion.witnesses, replays):
            return self._add_defect(f"has shape {list(actual.shape)}, not {list(expected.shape)}", occasion)
        if not occasion.is_edge and not any(_is_same(actual, replay) for replay in replays()):
            self._note(is_unstable=True)
        return None

    def _add_defect(self, defect: str, occasion: Occasion) -> Outcome:
        if not self._found.defect:
            self._note(defect=defect + _when(occasion))
        return Outcome(True, math.inf)

    def _add_to_totals(self, expected: Array, actual: Array, dtype: np.dtype) -> None:
        self.tally.add(expected, actual)
        if not _holds_labels(dtype) and is_list_of_scores(expected):
            self.tally.add_ranks(expected, actual)

    def _count_integers(self, count: int, changed: int) -> None:
        found = self._found
        self._note(integers=found.integers + count, changed_integers=found.changed_integers + changed)

    def _is_random(self, occasion: Occasion) -> bool:
        if self.traits.may_be_random:
            runs = occasion.witnesses.repeated(self.name)
            self._note(is_random=bool(runs) and not _is_same(*runs))
        return self._found.is_random

    def _note_moves(self, expected: Array, actual: Array) -> None:
        if self._first is None:
            self._first = expected, actual
            return
        self._reference_move = max(self._reference_move, _distance(self._first[0], expected))
        self._has_candidate_moved = self._has_candidate_moved or _distance(self._first[1], actual) > 0

    def _note_move_of_reference_alone(self, expected: Array) -> None:
        """It shows that the values which were compared depend on the input, unless they were all zeros."""
        if self._first is not None and self._first[0].any():
            self._reference_move = max(self._reference_move, _distance(self._first[0], expected))
            self._has_candidate_moved = True  # it wasn't looked at, and must not seem to stand still

    def _note(self, **facts: object) -> None:
        self._found = replace(self._found, **facts)  # type: ignore[arg-type]

    @property
    def _least_move(self) -> float:
        return 0.0

    @property
    def has_moved(self) -> bool:
        return self._reference_move > self._least_move

    def would_move(self, expected: Array) -> bool:
        """Whether this result of the reference would show that the tensor depends on the input."""
        if self._first is None:
            return True
        return not _has_nan(expected) and _distance(self._first[0], expected) > self._least_move

    @property
    def notes(self) -> list[str]:
        return []

    def measurement(self) -> Measurement:
        if self._found.defect:
            return replace(self._found, error=math.inf, rms_error=math.inf)
        error = max(self._found.error, self.tally.error)
        return replace(self._found, error=error, rms_error=self.tally.rms_error, has_moved=self.has_moved)


def meter_for(name: str, traits: Traits) -> Meter:
    return _ValueMeter(name, traits) if traits.precision == "float32" else LossMeter(name, traits)


class _ValueMeter(Meter):
    """For float32: each value is held to its own allowance."""

    def __init__(self, name: str, traits: Traits) -> None:
        super().__init__(name, traits)
        self._usual_allowance = 0.0
        self._usual_magnitudes: Array = np.zeros(())
        self._excuses: dict[tuple[str, str], tuple[int, float]] = {}
        """For each excuse and kind of sample: how many values it covers, and their largest error."""

    def _add_finite(
        self, expected: Array, actual: Array, dtype: np.dtype, occasion: Occasion
    ) -> Outcome | None:
        # Behind int8 arithmetic, bytes are amounts that may round to the next step.
        is_exact = _holds_labels(dtype) if self.traits.arithmetic == "int8" else dtype.kind in _EXACT_KINDS
        difference = np.abs(actual - expected)
        allowed = np.zeros(()) if is_exact else self._allowance(expected, difference, occasion)
        wrong = difference > allowed
        is_known_to_differ = self._found.deviation or self._found.changed_integers
        if wrong.any() and not is_known_to_differ:
            traits = self.traits
            question = excuses.Question(
                self.name,
                expected,
                actual,
                allowed,
                is_exact,
                traits.arithmetic,
                traits.rounds_in_every_layer,
                occasion.is_edge,
            )
            unexcused = self._unexcused(question, difference, occasion)
            if unexcused is None:
                return None
            wrong = unexcused

        largest_difference, largest = peak(difference), peak(expected)
        outcome = Outcome(bool(wrong.any()), ratio(largest_difference, largest))
        if is_exact:
            if outcome.is_wrong and not is_known_to_differ:
                self._note(when=_when(occasion))
            self._count_integers(expected.size, int(wrong.sum()))
        elif outcome.is_wrong:
            self._note_deviation(expected, difference * wrong, allowed, occasion)
        elif not occasion.is_edge:
            # A sigmoid that stays near zero is measured against what runtimes can resolve.
            scale = max(largest, peak(allowed) / self.traits.tolerance)
            self._note(sample_error=max(self._found.sample_error, ratio(largest_difference, scale)))

        self._note_moves(expected, actual)
        # The large values of an edge sample would drown the totals.
        if not occasion.label:
            self._add_to_totals(expected, actual, dtype)
        elif outcome.is_wrong and not is_known_to_differ:
            self._note(error=max(self._found.error, outcome.error))
        return outcome

    def _allowance(self, expected: Array, difference: Array, occasion: Occasion) -> Array:
        least = tolerances.SQUASH_ERROR if self._is_approximated else tolerances.UNDERFLOW
        if occasion.is_edge:  # on zeros, a model may give nothing but rounding errors
            least = max(least, self._usual_allowance)
        if self._is_approximated and not occasion.is_edge:
            self._note_magnitudes(expected)
        if self._first is not None and peak(difference) <= least:
            return np.asarray(least)  # which spares working out the rest
        largest_residue = math.inf if occasion.is_edge else tolerances.LARGEST_RESIDUE
        widening = self.traits.tolerance / tolerances.FLOAT32
        allowed = np.maximum(widening * tolerances.allowance(expected, largest_residue), least)
        if not occasion.is_edge and allowed.size:
            self._usual_allowance = self._usual_allowance or float(allowed.min())
        # A saturated sigmoid's error is scaled with it, as in boxes. Ordinary samples show by how much.
        if occasion.is_edge and self._usual_magnitudes.shape[1:] == expected.shape[1:]:
            allowed = np.maximum(allowed, tolerances.SCALED_SQUASH_ERROR * self._usual_magnitudes)
        return allowed

    def _note_magnitudes(self, expected: Array) -> None:
        magnitudes = np.abs(expected).max(0, keepdims=True, initial=0) if expected.ndim else np.abs(expected)
        if self._usual_magnitudes.shape == magnitudes.shape:
            magnitudes = np.maximum(magnitudes, self._usual_magnitudes)
        self._usual_magnitudes = magnitudes

    @property
    def _is_approximated(self) -> bool:
        """A softmax keeps the digits of its smallest values, whatever comes before it."""
        return self.traits.is_squashed and self.traits.head.last_step != "softmax"

    def _unexcused(self, question: excuses.Question, difference: Array, occasion: Occasion) -> Array | None:
        """The values that are wrong; None if the reference's own rounding leaves that open on an edge."""
        if self._is_random(occasion):
            return None
        answer = excuses.examine(question, occasion.witnesses, partial(occasion.replays, self.name))
        if occasion.is_edge and answer.wrong.any():
            replays = [] if answer.is_unstable else occasion.candidate_replays(self.name)
            if answer.is_unstable or excuses.are_ties(question, answer, replays):
                return None
        if answer.is_unstable:
            self._note(is_unstable=True)
            return np.zeros_like(answer.wrong)

        # Small values that stay within the limit for the whole tensor need no mention.
        largest = peak(question.expected)
        limit = np.maximum(question.allowed, 0 if question.is_exact else self.traits.tolerance * largest)
        excused = (difference > limit) & ~answer.wrong
        if excused.any():
            count, error = self._excuses.get((answer.excuse, occasion.label), (0, 0.0))
            error = max(error, ratio(peak(difference * excused), largest))
            self._excuses[answer.excuse, occasion.label] = count + int(excused.sum()), error
        if not occasion.is_edge:
            self._note(excused=self._found.excused + int(excused.sum()))
        return answer.wrong

    def _note_deviation(self, expected: Array, unexcused: Array, allowed: Array, occasion: Occasion) -> None:
        index = np.unravel_index(np.argmax(unexcused), unexcused.shape)
        deviation = Deviation(
            index=tuple(map(int, index)),
            expected=float(expected[index]),
            difference=float(unexcused[index]),
            allowed=float(np.broadcast_to(allowed, unexcused.shape)[index]),
            error=ratio(float(unexcused[index]), peak(expected)),
        )
        known = self._found.deviation
        # An ordinary sample is the more telling one.
        if known is None or (deviation.error > known.error and not occasion.label):
            self._note(deviation=deviation, when=_when(occasion))

    @property
    def _least_move(self) -> float:
        """A smaller change of the reference could be lost in the difference between the models."""
        if self._found.integers:
            return 0.0
        beyond_difference = min(10 * self.tally.max_difference, 0.01 * self.tally.max_expected)
        return max(beyond_difference, 10 * tolerances.SQUASH_ERROR if self._is_approximated else 0.0)

    @property
    def notes(self) -> list[str]:
        """Each names the values that were excused, with the proof and the bound."""
        notes = []
        for (excuse, label), (count, error) in self._excuses.items():
            values = f"{counted(count, 'value')} of {self.name!r} {label}".strip()
            bound = "" if self._found.integers else f", off by up to {percent(error)} of its largest"
            notes.append(f"Excused: {values}{bound}. {excuse}.")
        return notes


class LossMeter(Meter):
    """For a lower precision, where single values say little."""

    def __init__(self, name: str, traits: Traits) -> None:
        super().__init__(name, traits)
        self._loss = Loss(is_softmax=traits.head.last_step == "softmax")

    def add_trial_result(self, expected: Array, actual: Array, sample: Feeds) -> None:
        """For a search, which has ruled out other shapes and NaN already."""
        dtype = expected.dtype
        expected, actual = _comparable(expected, actual)
        self._count_answers(expected, actual, dtype, sample)
        self._add_to_loss(expected, actual, dtype)

    def _add_finite(self, expected: Array, actual: Array, dtype: np.dtype, occasion: Occasion) -> Outcome:
        return self._add_to_loss(expected, actual, dtype)

    def _add_to_loss(self, expected: Array, actual: Array, dtype: np.dtype) -> Outcome:
        expected, actual = tolerances.without_masks(expected, actual)
        if _holds_labels(dtype):
            self._count_integers(expected.size, int((expected != actual).sum()))
        else:
            self._loss.add(expected, actual)
        self._note_moves(expected, actual)
        self._add_to_totals(expected, actual, dtype)
        return Outcome(False, ratio(peak(actual - expected), peak(expected)))

    def measurement(self) -> Measurement:
        found = super().measurement()
        if found.defect or found.integers or self._first is None:
            return found
        return replace(
            found,
            defect=collapse(self.tally, self._first, self._reference_move, self._has_candidate_moved),
            small_values_error=self._loss.small_values_error,
            is_list=is_list_of_scores(self._first[0]),
        )


def _holds_labels(dtype: np.dtype) -> bool:
    """Bytes are mostly amounts, such as pixels."""
    return dtype.kind in _EXACT_KINDS and dtype not in (np.int8, np.uint8)


def _has_nan(value: Array) -> bool:
    return value.dtype.kind in "fc" and bool(np.isnan(value).any())


def _when(occasion: Occasion) -> str:
    return f", {occasion.label}" if occasion.label else ""


def _comparable(expected: Array, actual: Array) -> tuple[Array, Array]:
    return finite_parts(numbers(expected), numbers(actual))


def _is_same(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    first, second = _comparable(first, second)
    first, second = np.nan_to_num(first), np.nan_to_num(second)
    return bool((np.abs(first - second) <= tolerances.slice_allowance(np.abs(first))).all())


def _non_finite(expected: Array, actual: Array) -> str:
    for side, values in (("", actual), ("doesn't match the reference, which ", expected)):
        for word, found in (("NaN", np.isnan(values)), ("infinity", np.isinf(values))):
            if found.any():
                return f"{side}has {word} in {found.sum():,} of {found.size:,} values"
    return ""


def _distance(first: Array, other: Array) -> float:
    """How far two results of one model are apart, over the part that both have."""
    other = numbers(other)
    if first.ndim != other.ndim or not first.size or not other.size:
        return math.inf if first.size or other.size else 0.0
    common = tuple(slice(min(sizes)) for sizes in zip(first.shape, other.shape, strict=True))
    difference = first[common] - other[common]
    distance = peak(difference)
    return distance if math.isfinite(distance) else peak(np.nan_to_num(difference, posinf=0, neginf=0))
