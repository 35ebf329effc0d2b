"""Looks for the further samples that a check needs: those that reach what the usual ones did not."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.samples.generated import SEARCH_STYLES, altered
from nbconvert_kit.verify.coverage import Branches
from nbconvert_kit.verify.observer import FEW_DECISIONS, Observer
from nbconvert_kit.verify.recording import Trial, record_edges, shapes_of
from nbconvert_kit.verify.sampler import Plan, Sampler

HALVINGS = 10
MAX_THRESHOLDS = 4
CROSSINGS = 3

Side = Callable[[Feeds], Hashable]
"""Which side of a threshold a sample lies on."""


class Search:
    """Gives each sample that it finds to the observer."""

    def __init__(self, observer: Observer, sampler: Sampler) -> None:
        self._observer = observer
        self._branches = observer.branches
        self._sampler = sampler
        self._reference = observer.pairing.reference

    def exercise(self, sample: Feeds) -> list[Trial]:
        """Adds the samples of this one's sizes that move an idle output, or take an untaken branch."""
        added = []
        for options in (self._altered, partial(self._sampler.others, styles=SEARCH_STYLES, seed=100)):
            if not self._is_anything_idle():
                break
            for trial in record_edges(self._reference, options(sample)):
                if self._is_anything_idle() and self._is_new(trial):
                    self._observer.add([trial])
                    added.append(trial)
        return added

    def test_decisions(self, trials: Sequence[Trial]) -> None:
        """Adds samples for outputs with few decisions, and samples just either side of each threshold."""
        if not self._observer.has_seen_a_fault:
            plan = self._for_more_decisions(trials[0].sample) + self._near_thresholds(trials)
            self._observer.add(record_edges(self._reference, plan))

    def _altered(self, sample: Feeds) -> Plan:
        plan = []
        for factor in (0.5, -3.0):
            feeds = {name: altered(value, factor) for name, value in sample.items()}
            plan.append((self._observer.pairing.representable(feeds), "on an altered sample"))
        return plan

    def _is_anything_idle(self) -> bool:
        if self._observer.has_seen_a_fault:
            return False
        has_untaken_branch = self._branches is not None and not self._branches.is_complete
        return has_untaken_branch or bool(self._observer.idle_outputs())

    def _is_new(self, trial: Trial) -> bool:
        if self._observer.moves_an_idle_output(trial.results):
            return True
        return self._branches is not None and self._branches.takes_a_new_side(trial.sample)

    def _for_more_decisions(self, sample: Feeds) -> Plan:
        if not self._observer.has_too_few_decisions:
            return []
        return self._sampler.others(sample, ["normal"] * FEW_DECISIONS, seed=200)

    def _near_thresholds(self, trials: Sequence[Trial]) -> Plan:
        """They show it if the candidate's threshold lies elsewhere."""
        shapes = shapes_of(trials[0].sample)
        trials = [trial for trial in trials if shapes_of(trial.sample) == shapes]
        pairs = []
        with attempt():
            for side, sides in islice(self._thresholds(trials), MAX_THRESHOLDS):
                # One output may have several thresholds, as a detector has for scores and for overlaps.
                others = [trial for trial, found in zip(trials, sides, strict=True) if found != sides[0]]
                for other in others[: CROSSINGS if self._observer.is_quick else 1]:
                    pairs += _either_side(side, trials[0].sample, other.sample)
        prepared = map(self._observer.pairing.representable, pairs)
        return [(sample, "close to a threshold") for sample in prepared]

    def _thresholds(self, trials: Sequence[Trial]) -> Iterator[tuple[Side, list[Hashable]]]:
        """For each threshold: how to tell a sample's side, and the side of each trial."""
        branches = self._branches
        if branches and branches.probes:
            taken = [branches.taken_by(trial.sample) for trial in trials]
            for probe in branches.probes:
                yield partial(_branch_side, branches, probe), [sides.get(probe) for sides in taken]
        for name in self._observer.thresholded_outputs() if self._observer.is_quick else ():
            yield partial(self._output_side, name), [_decisions(trial.results, name) for trial in trials]

    def _output_side(self, name: str, sample: Feeds) -> Hashable:
        return _decisions(self._reference.run_once([sample])[0], name)


def _branch_side(branches: Branches, probe: str, sample: Feeds) -> Hashable:
    return branches.taken_by(sample).get(probe)


def _decisions(results: Results, name: str) -> Hashable:
    """What a threshold decides in an output: its size, its few integers, or which few values are 0."""
    value = results[name]
    if value.size >= FEW_DECISIONS:
        return value.shape
    decided = value == 0 if value.dtype.kind == "f" else value
    return value.shape, tuple(decided.ravel().tolist())


def _either_side(side: Side, start: Feeds, end: Feeds) -> list[Feeds]:
    """Halves the way between two samples. Only floats have a way between them."""

    def between(share: float) -> Feeds:
        mixed = dict(start)
        for name, value in start.items():
            if value.dtype.kind == "f":
                mixed[name] = np.asarray((1 - share) * value + share * end[name], value.dtype)
        return mixed

    own_side = side(start)
    low, high = 0.0, 1.0
    if side(between(high)) == own_side:
        return []
    # A sample of large values may cross the threshold within a small share of the way.
    for _ in range(2 * HALVINGS):
        middle = (low + high) / 2
        if side(between(middle)) == own_side:
            low = middle
        else:
            high = middle
        if high - low <= high / 2**HALVINGS:
            break
    return [between(low), between(high)]
