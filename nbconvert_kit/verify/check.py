"""Holds a reference and its samples, and compares candidates with it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

from nbconvert_kit.core.devices import DeviceRun
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.model_file import ModelFile, cached
from nbconvert_kit.core.specs import Feeds, Results, TensorSpec
from nbconvert_kit.verify import batching, steps
from nbconvert_kit.verify.coverage import Branches
from nbconvert_kit.verify.further import needs_steps, on_device, with_steps
from nbconvert_kit.verify.kept_results import KEPT_BYTES, bytes_in, fingerprint
from nbconvert_kit.verify.observer import Observer, Terms
from nbconvert_kit.verify.pairing import Pairing
from nbconvert_kit.verify.recording import Recording, Trial, batches, record, shapes_of, size_text
from nbconvert_kit.verify.result import Comparison
from nbconvert_kit.verify.runner import Runner, raise_if_final
from nbconvert_kit.verify.sampler import Limits, Plan, Sampler
from nbconvert_kit.verify.search import Search
from nbconvert_kit.workers.background import Background
from nbconvert_kit.workers.process import wait

DEVICE_SAMPLES = 4


class Check(Background):
    """Runs the reference in the background, so that a conversion can work meanwhile.

    `runners` compute the same, oldest first; the oldest that runs is the reference.
    """

    def __init__(self, runners: Sequence[Runner], specs: Sequence[TensorSpec]) -> None:
        super().__init__()
        self._runners = runners
        self._specs = specs
        self._sampler = Sampler(runners, specs)
        self._examples: Sequence[Feeds] = ()
        self._plan: Plan = []
        """The samples that the reference is about to be tried on, where those are known beforehand."""
        self._first: Future[Recording] = Future()
        self._with_edges: Future[Recording] = Future()
        self._later: Iterator[list[Feeds]] | None = None
        """The rest of the user's samples; None where they are generated."""
        self._last: tuple[Runner, list[Trial]]
        """The reference that the last candidate was compared with, and the first of its trials."""

    def start_generated(self, count: int = 2, examples: Sequence[Feeds] = ()) -> None:
        """`examples` came with the model, and are run as well."""
        self._examples = examples
        oldest = self._runners[0]
        latest = _latest_recording(oldest.file)
        key = tuple(self._specs), count, oldest.key_of({}, None), tuple(map(fingerprint, examples))
        if key in latest:
            self._first.set_result(latest[key])
            self._with_edges = self._first
            return

        def record_first() -> Recording:
            planned = self._sampler.as_planned(self._plan, count)
            return planned or self._sampler.ordinary(count, examples)

        def record_edges_and_keep() -> Recording:
            recording = self.first
            if not any(trial.edge for trial in recording.trials):
                recording = self._sampler.with_edges(recording)
            size = sum(bytes_in(trial.sample) + bytes_in(trial.results) for trial in recording.trials)
            # A repair's results are not the oldest model's: the user may define an operator anew.
            if recording.runner == 0 and size <= KEPT_BYTES:
                latest.clear()
                latest[key] = recording
            return recording

        oldest.runtime.start()
        with attempt():  # in a thread, each of NumPy's calls would wait for the conversion's Python
            self._plan = self._sampler.plan(count, examples)
        self._first = self.submit(record_first)
        self._with_edges = self.submit(record_edges_and_keep)

    def start_on(self, samples: Iterable[Feeds]) -> None:
        self._later = batches(samples)
        first = next(self._later)
        self._plan = [(sample, "") for sample in first]
        self._first = self._with_edges = self.submit(partial(record, self._runners, first))

    @property
    def first(self) -> Recording:
        """The first samples that the reference ran on. Waits for them, and raises if it ran on none."""
        return wait(self._first)

    def against(
        self, pairing: Pairing, terms: Terms, branches: Branches | None, *, briefly: bool = False
    ) -> Comparison:
        """`briefly` leaves all but the first few of the user's samples for a later call."""
        sampler = self._sampler.within(
            Limits(pairing.ranges, pairing.representable, pairing.accepts, pairing.allowed_shapes)
        )
        failures: list[ModelError] = []
        with attempt(failures):
            if self._later is None:
                return self._on_generated_samples(pairing, terms, branches, sampler)
            return self._on_given_samples(pairing, terms, branches, sampler, () if briefly else self._later)
        raise_if_final(failures)
        samples = "generated samples (pass `samples=`)" if self._later is None else "these samples"
        return Comparison.not_made(f"the reference doesn't run on {samples}. {failures[0]}")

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

    def _on_generated_samples(
        self, pairing: Pairing, terms: Terms, branches: Branches | None, sampler: Sampler
    ) -> Comparison:
        ran_ahead = self._run_ahead(pairing, terms)
        recording = self._generated_for(sampler)
        sample = recording.samples[0]
        pairing = replace(pairing, reference=self._runners[recording.runner])
        is_quick = sampler.is_quick(sample)
        observer = Observer(pairing, terms, branches, are_samples_generated=True, is_quick=is_quick)
        trials = [trial for trial in recording.trials if observer.takes_edges or not trial.edge]
        observer.add(trials, ran_ahead)
        search = Search(observer, sampler)
        trials += search.exercise(sample)
        if observer.takes_edges:
            search.test_decisions(trials)
        self._last = pairing.reference, trials

        comparison = observer.comparison()
        if comparison.evidence:
            comparison = replace(comparison, notes=(*self._size_notes(trials), *comparison.notes))
        if not needs_steps(comparison):
            return comparison
        samples = sampler.alike(recording, steps.count(is_quick))
        return with_steps(comparison, observer.pairing, terms, samples)

    def _on_given_samples(
        self,
        pairing: Pairing,
        terms: Terms,
        branches: Branches | None,
        sampler: Sampler,
        later: Iterable[list[Feeds]],
    ) -> Comparison:
        ran_ahead = self._run_ahead(pairing, terms)
        first = self.first
        if pairing.ranges:
            first = record(self._runners, list(map(pairing.representable, first.samples)))
        sample = first.samples[0]
        pairing = replace(pairing, reference=self._runners[first.runner])
        observer = Observer(pairing, terms, branches, are_samples_generated=False)
        for recording in self._one_batch_ahead(first, later, pairing):
            observer.add(recording.trials, ran_ahead if recording is first else None)
            if observer.failure:
                break
        self._last = pairing.reference, [*first.trials, *Search(observer, sampler).exercise(sample)]

        comparison = observer.comparison()
        if not needs_steps(comparison):
            return comparison
        alike = [other for other in first.samples if shapes_of(other) == shapes_of(sample)]
        repeated = islice(cycle(alike), steps.count(sampler.is_quick(sample)))
        return with_steps(comparison, observer.pairing, terms, list(map(dict, repeated)))

    def _one_batch_ahead(
        self, first: Recording, later: Iterable[list[Feeds]], pairing: Pairing
    ) -> Iterator[Recording]:
        """The reference runs on each batch while the caller has the candidate run on the one before."""
        recording = first
        for batch in later:
            samples = list(map(pairing.representable, batch))
            running = self.submit(partial(record, [pairing.reference], samples))
            yield recording
            recording = wait(running)
        yield recording

    def _run_ahead(self, pairing: Pairing, terms: Terms) -> dict[Hashable, Results]:
        """The candidate's results on the planned samples, if it would otherwise wait for the reference."""
        samples = [sample for sample, _ in self._plan]
        if not samples or self._with_edges.done() or terms.is_edit:
            return {}
        is_batched = batching.freed_inputs(pairing) or batching.stacked_inputs(pairing, samples[0])
        if is_batched or pairing.ranges or terms.precision != "float32":  # it gets other samples than these
            return {}
        with attempt():  # a failure counts only on a sample that the reference ran on
            results = pairing.candidate.run_saved(list(map(pairing.feeds, samples)))
            return dict(zip(map(fingerprint, samples), results, strict=True))
        return {}

    def _generated_for(self, sampler: Sampler) -> Recording:
        """The recording with its edges, made again if the candidate can't be fed the same."""
        limits = sampler.limits
        if limits.ranges or (limits.shapes and not self._first_is_accepted(limits)):
            return sampler.with_edges(sampler.ordinary(examples=self._examples))
        recording = wait(self._with_edges)
        trials = [trial for trial in recording.trials if not trial.edge]
        edges = [trial for trial in recording.trials if trial.edge]
        trials += [trial for trial in edges if limits.accepts(shapes_of(trial.sample))]
        return replace(recording, trials=(*trials, *sampler.at_allowed_shapes(recording, trials)))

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


@cached
def _latest_recording(file: ModelFile) -> dict[Hashable, Recording]:
    """On generated samples, by all that it depends on. It spares the next check the search for them."""
    return {}
