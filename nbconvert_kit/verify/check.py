"""Holds a reference and its samples, and compares candidates with it."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice

from nbconvert_kit.core.devices import DeviceRun
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.specs import Feeds, TensorSpec
from nbconvert_kit.verify import steps
from nbconvert_kit.verify.batching import has_freed_batch
from nbconvert_kit.verify.coverage import Branches
from nbconvert_kit.verify.further import on_device, with_steps
from nbconvert_kit.verify.observations import Observations
from nbconvert_kit.verify.observer import Observer, Terms
from nbconvert_kit.verify.pairing import Pairing
from nbconvert_kit.verify.recording import (
    Limits,
    Recording,
    Sampler,
    Trial,
    batches,
    loop_guard,
    record,
    shapes_of,
    size_text,
)
from nbconvert_kit.verify.result import Comparison
from nbconvert_kit.verify.runner import Runner, raise_if_final
from nbconvert_kit.verify.search import Search
from nbconvert_kit.workers.background import Background
from nbconvert_kit.workers.process import wait

KEPT_BYTES = 32 << 20
DEVICE_SAMPLES = 4

# A reference run on generated samples serves every later conversion of the same model.
_KEPT: weakref.WeakKeyDictionary[ModelFile, tuple[object, Recording, list[Trial]]] = (
    weakref.WeakKeyDictionary()
)


class Check(Background):
    """Runs the reference in the background, so that a conversion can work meanwhile.

    `runners` compute the same, oldest first; the oldest that runs is the reference.
    """

    def __init__(self, runners: Sequence[Runner], specs: Sequence[TensorSpec]) -> None:
        super().__init__()
        self._runners = runners
        self._specs = specs
        self._first: Future[Recording] = Future()
        self._edges: Future[list[Trial]] = Future()
        self._examples: Sequence[Feeds] = ()
        self._planned: Future[list[Feeds]] = Future()
        """The samples that the reference is about to be tried on, where those are known beforehand."""
        self._later: Iterator[list[Feeds]] | None = None
        """The rest of the user's samples; None where they are generated."""
        self._last: tuple[Runner, list[Trial]]
        """The reference that the last candidate was compared with, and the first of its trials."""

    def start_generated(self, count: int = 2, examples: Sequence[Feeds] = ()) -> None:
        """`examples` came with the model, and are run as well."""
        oldest, sampler = self._runners[0], Sampler(self._runners, self._specs)
        bound = {name: value.tolist() for name, value in oldest.bound.items()}
        key = tuple(self._specs), count, [spec.name for spec in oldest.outputs], bound
        self._examples = examples
        kept = _KEPT.get(oldest.file)
        if kept and kept[0] == key:
            self._first.set_result(kept[1])
            self._edges.set_result(kept[2])
            return

        def record_edges_and_keep() -> list[Trial]:
            recording = self.first
            edges = sampler.edges(recording)
            # A repair's results are not the oldest model's: the user may define an operator anew.
            if recording.runner == 0 and _bytes_in([*recording.trials, *edges]) <= KEPT_BYTES:
                _KEPT[oldest.file] = key, recording, edges
            return edges

        def plan_and_record() -> Recording:
            if all(spec.is_static for spec in self._specs) and not examples:
                self._planned.set_result(sampler.plan(count))
            return sampler.ordinary(count, examples)

        self._first = self.submit(plan_and_record)
        self._edges = self.submit(record_edges_and_keep)

    def start_on(self, samples: Iterable[Feeds]) -> None:
        self._later = batches(samples)
        self._first = self.submit(partial(record, self._runners, next(self._later)))

    @property
    def first(self) -> Recording:
        """The first samples that the reference ran on. Waits for them, and raises if it ran on none."""
        return wait(self._first)

    def against(
        self, pairing: Pairing, terms: Terms, branches: Branches | None, *, briefly: bool = False
    ) -> Comparison:
        """`briefly` leaves all but the first few of the user's samples for a later call."""
        failures: list[ModelError] = []
        with attempt(failures):
            return self._observe(pairing, terms, branches, briefly)
        raise_if_final(failures)
        samples = "generated samples (pass `samples=`)" if self._later is None else "these samples"
        return Comparison(Observations(obstacle=f"the reference doesn't run on {samples}. {failures[0]}"))

    def _observe(
        self, pairing: Pairing, terms: Terms, branches: Branches | None, briefly: bool
    ) -> Comparison:
        is_generated = self._later is None
        limits = Limits(pairing.ranges, pairing.representable, pairing.accepts, pairing.allowed_shapes)
        sampler = Sampler(self._runners, self._specs, limits)
        ran_ahead = self._run_ahead(pairing) if terms == Terms() and not limits.ranges else []
        first = self._suiting(sampler, limits)
        pairing = replace(pairing, reference=self._runners[first.runner])
        is_quick = is_generated and sampler.is_quick(first.samples[0])
        observer = Observer(pairing, terms, ran_ahead, is_quick=is_quick)

        def observe(trials: Sequence[Trial]) -> None:
            with loop_guard(pairing.reference.interface) if is_generated else nullcontext():
                compared = observer.add(trials)
            if branches:
                branches.watch(compared)

        trials = [trial for trial in first.trials if observer.takes_edges or not trial.edge]
        observe(trials)
        for batch in () if briefly else self._later or ():
            if observer.failure:
                break
            observe(record([pairing.reference], list(map(pairing.representable, batch))).trials)
        search = Search(observer, branches, sampler)
        for trial in search.exercising(first.samples[0]):
            observe([trial])
            trials.append(trial)
        if is_generated and observer.takes_edges:
            observe(
                search.more_decisions(first.samples[0]) + search.near_thresholds(trials, of_outputs=is_quick)
            )

        comparison = observer.comparison(branches.missed() if branches else {}, is_generated)
        notes = self._size_notes(trials) if is_generated and comparison.evidence else ()
        comparison = replace(comparison, notes=(*notes, *comparison.notes))
        self._last = pairing.reference, trials
        if not steps.has_state(pairing) or not comparison.evidence or comparison.verdict == "differs":
            return comparison
        count = steps.STEPS if sampler.is_quick(first.samples[0]) else steps.STEPS_OF_A_LARGE_MODEL
        samples = sampler.alike(first, count) if is_generated else _of_one_size(first.samples, count)
        return with_steps(comparison, observer.pairing, terms, samples)

    def on_device(self, comparison: Comparison, pairing: Pairing, terms: Terms, run: DeviceRun) -> Comparison:
        """Run the last candidate on a device, on the samples of one size: devices compile for that."""
        reference, trials = self._last
        trials = [trial for trial in trials if shapes_of(trial.sample) == shapes_of(trials[0].sample)]
        if run.precision != "float32":
            trials = [trial for trial in trials if not trial.edge]
        count = 1 if run.is_slow else DEVICE_SAMPLES
        if len(trials) > 2 * count:  # the last ones were searched for, to exercise idle outputs
            trials = trials[:count] + trials[-count:]
        return on_device(comparison, replace(pairing, reference=reference), terms, run, trials)

    def _run_ahead(self, pairing: Pairing) -> list[Trial]:
        """The candidate's results on the planned samples, if it would otherwise wait for the reference."""
        if self._planned.done() and not self._edges.done() and not has_freed_batch(pairing):
            samples = self._planned.result()
            with attempt(), loop_guard(pairing.reference.interface):  # a failure counts only later
                return list(
                    map(Trial, samples, pairing.candidate.run_saved(list(map(pairing.feeds, samples))))
                )
        return []

    def _suiting(self, sampler: Sampler, limits: Limits) -> Recording:
        """The first recording with its edges, made again if the candidate can't be fed the same."""
        if self._later is not None:
            if not limits.ranges:
                return self.first
            return record(self._runners, list(map(limits.prepare, self.first.samples)))

        def is_accepted(trial: Trial) -> bool:
            return limits.accepts(shapes_of(trial.sample))

        if limits.ranges or (limits.shapes and not self._first_is_accepted(limits)):
            recording = sampler.ordinary(examples=self._examples)
            return replace(recording, trials=(*recording.trials, *sampler.edges(recording)))
        edges = filter(is_accepted, wait(self._edges))
        trials = (*self.first.trials, *edges)
        return replace(self.first, trials=(*trials, *sampler.at_allowed_shapes(self.first, trials)))

    def _first_is_accepted(self, limits: Limits) -> bool:
        with attempt():
            return all(limits.accepts(shapes_of(sample)) for sample in self.first.samples)
        return False

    def _size_notes(self, trials: Sequence[Trial]) -> tuple[str, ...]:
        if all(spec.is_static for spec in self._specs):
            return ()
        sizes = list(dict.fromkeys(size_text(self._specs, shapes_of(trial.sample)) for trial in trials))
        if len(sizes) == 1:
            return (f"Checked at one size only ({sizes[0]}): the source took no other that was tried.",)
        return (f"Checked at {len(sizes)} sizes: {'; '.join(sizes)}.",)


def _of_one_size(samples: Sequence[Feeds], count: int) -> list[Feeds]:
    alike = [sample for sample in samples if shapes_of(sample) == shapes_of(samples[0])]
    return [dict(sample) for sample in islice(cycle(alike), count)]  # each step is a sample of its own


def _bytes_in(trials: Sequence[Trial]) -> int:
    return sum(
        value.nbytes for trial in trials for value in chain(trial.sample.values(), trial.results.values())
    )
