"""Runs the candidate on what the reference ran on, and writes down what it sees. It judges nothing."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from nbconvert_kit.core.errors import ModelError, UnavailableError, attempt
from nbconvert_kit.core.op_categories import coarsest
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.formats import registry
from nbconvert_kit.samples.stacks import count_samples
from nbconvert_kit.verify import batching, tolerances
from nbconvert_kit.verify.ancestry import Ancestry, ancestry_of
from nbconvert_kit.verify.answers import head_of
from nbconvert_kit.verify.coverage import Branches
from nbconvert_kit.verify.feeders import Feeders
from nbconvert_kit.verify.kept_results import fingerprint
from nbconvert_kit.verify.measuring import Meter, Occasion, Traits, meter_for
from nbconvert_kit.verify.observations import Measurement, Observations
from nbconvert_kit.verify.pairing import Link, Pairing
from nbconvert_kit.verify.recording import Trial, loop_guard
from nbconvert_kit.verify.result import Comparison, Evidence, Figures
from nbconvert_kit.verify.witnesses import Witnesses

_IN_A_BATCH = "at a batch size of 2"
FEEDER_SAMPLES = 4
FEW_DECISIONS = 32
"""Fewer integers, with no look at what feeds them, can be equal by luck."""


@dataclass(frozen=True)
class Terms:
    """What a check was asked for."""

    precision: str = "float32"
    max_error: float | None = None
    min_agreement: float | None = None
    tolerance: float = tolerances.FLOAT32
    """For float32, of an output's largest value. The limits for its small values follow in proportion."""
    rounds_otherwise: bool = False
    """The result computes a quantized source in other kernels, or without its rounding."""
    is_edit: bool = False
    """An edit adds no rounding. Its result runs as it is written, since it may still have faults of form."""
    judges_task: bool = True
    """False for a further check on a few of the samples, which are too few for a share of answers."""
    on_sample: Callable[[Feeds, Mapping[str, tuple[Array, Array]]], None] | None = None
    """Gets each of the ordinary samples in turn, with both models' values for every output."""


class _Badness(NamedTuple):
    """Orders samples. Plots and layers are most telling on an ordinary one."""

    is_wrong: bool
    is_ordinary: bool
    error: float


class _Compared(NamedTuple):
    badness: _Badness
    sample: Feeds
    outputs: dict[str, tuple[Array, Array]]


class Observer:
    """Takes trials a few at a time, and keeps only totals and the sample that differs most."""

    def __init__(
        self,
        pairing: Pairing,
        terms: Terms,
        branches: Branches | None = None,
        *,
        are_samples_generated: bool,
        is_quick: bool = False,
    ) -> None:
        """`is_quick` says that further runs of both models cost next to nothing."""
        self.pairing = pairing
        self.branches = branches
        self.is_quick = is_quick
        self.failure: ModelError | None = None
        """Why the candidate didn't run."""
        self._terms = terms
        self._are_samples_generated = are_samples_generated
        self._failed_on = ""
        self._samples = 0
        self._edges = 0
        self._ancestry = ancestry_of(pairing.reference.interface)
        self._feeder_meters: dict[str, Meter] = {}
        self._worst: _Compared | None = None
        self._notes = dict.fromkeys(pairing.notes)
        self._feeders = Feeders(pairing, self._ancestry)
        self._meters = self._new_meters()

    def _new_meters(self) -> dict[str, Meter]:
        meters = [meter_for(link.reference.name, self._traits(link)) for link in self.pairing.outputs]
        return {meter.name: meter for meter in meters}

    @property
    def _candidate_ancestry(self) -> Ancestry:
        return ancestry_of(self.pairing.candidate.file)

    def _traits(self, link: Link) -> Traits:
        name = link.reference.name
        traits = replace(self._own_traits(name), head=head_of(self.pairing.reference.interface, name))
        precision = coarsest(self._terms.precision)
        # Rounded weights convert exactly, and the result gets no say in how it is judged.
        if self.pairing.is_conversion or self._terms.is_edit:
            if self._terms.rounds_otherwise:
                traits = self._rounding_otherwise(traits, link)
                precision = coarsest(precision, traits.precision)
            if precision == "float32":
                return traits
            return replace(traits, precision=coarsest(precision, traits.arithmetic))
        in_reference = self._ancestry.precision(name, count_storage=True)
        in_candidate = self._candidate_ancestry.precision(link.candidate.name, count_storage=True)
        return replace(traits, precision=coarsest(precision, in_reference, in_candidate))

    def _rounding_otherwise(self, traits: Traits, link: Link) -> Traits:
        """A source with integer weights alone loses precision in kernels that quantize their inputs."""
        if traits.arithmetic == "int8":
            return replace(traits, rounds_in_every_layer=True)
        stored = self._ancestry.precision(link.reference.name, count_storage=True)
        has_integer_weights = stored in ("int8", "int4")
        if has_integer_weights and self._candidate_ancestry.rounds_in_every_layer(link.candidate.name):
            return replace(traits, precision="int8")
        return traits

    def _own_traits(self, name: str) -> Traits:
        ancestry = self._ancestry
        return Traits(
            tolerance=self._terms.tolerance,
            arithmetic=ancestry.precision(name, count_storage=False),
            rounds_in_every_layer=ancestry.rounds_in_every_layer(name),
            is_random=name in ancestry.random,
            may_be_random=name in ancestry.maybe_random,
            is_squashed=name in ancestry.squashed,
        )

    def add(self, trials: Sequence[Trial], ran_ahead: Mapping[Hashable, Results] | None = None) -> None:
        """`ran_ahead` holds results that the candidate has given already, by their samples' fingerprints."""
        if self.failure or not trials:
            return
        with loop_guard(self.pairing.reference.interface) if self._are_samples_generated else nullcontext():
            batched = [] if self._samples else self._batched_inputs(trials[0].sample)
            in_twos = batching.in_batches_of_two(self.pairing.feeds(trials[0].sample), batched)
            results = self._candidate_results(trials, in_twos, ran_ahead or {})
            if self.failure:
                return
            self.add_results(trials, results[: len(trials)])
            if in_twos:
                self._add_batches_of_two(trials[0], results[len(trials) :])

    def add_results(self, trials: Sequence[Trial], results: Sequence[Results]) -> None:
        """`results` are the candidate's, one for each trial."""
        is_first = not self._samples
        if is_first:
            self._settle(trials[0].results, results[0])
        compared, left_open = list[Trial](), list[Trial]()
        for trial, actual in zip(trials, results, strict=True):
            is_compared = self._add_trial(trial, actual)
            (compared if is_compared else left_open).append(trial)
        self._samples += count_samples(trial.sample for trial in trials)
        self._edges += sum(bool(trial.edge) for trial in trials)
        if self.branches:
            self.branches.watch([trial.sample for trial in compared])
        if is_first:
            ordinary = [trial for trial in trials if not trial.edge][:FEEDER_SAMPLES]
            edges = [trial for trial in trials if trial.edge]
            # Where ties or a saturated output left an edge sample open, its feeders can still tell.
            self._add_feeders(ordinary + (edges if self.is_quick else left_open))

    def _add_batches_of_two(self, trial: Trial, results: Sequence[Results]) -> None:
        for actual in batching.own_rows(results):
            self._add_trial(trial, actual, _IN_A_BATCH)
        freed = "freed " if batching.has_freed_batch(self.pairing) else ""
        self._notes[f"The {freed}batch size was checked at 1 and at 2."] = None

    def _batched_inputs(self, sample: Feeds) -> list[str]:
        # A lower precision may round a row otherwise beside a made-up one, and has been checked in float32.
        stacked = batching.stacked_inputs(self.pairing, sample) if self.takes_edges else []
        return batching.freed_inputs(self.pairing) or stacked

    def _settle(self, reference: Results, candidate: Results) -> None:
        settled = self.pairing.settled(reference, candidate)
        if settled.outputs != self.pairing.outputs:
            self.pairing = settled
            self._feeders = Feeders(settled, self._ancestry)
            self._meters = self._new_meters()

    def _candidate_results(
        self, trials: Sequence[Trial], in_twos: list[Feeds], ran_ahead: Mapping[Hashable, Results]
    ) -> list[Results]:
        """For the trials, and then for the batches of two."""
        known = [ran_ahead.get(fingerprint(trial.sample)) if ran_ahead else None for trial in trials]
        pending = [trial for trial, results in zip(trials, known, strict=True) if results is None]
        calls = [self.pairing.feeds(trial.sample) for trial in pending] + in_twos
        occasions = [trial.edge for trial in pending] + [_IN_A_BATCH] * len(in_twos)
        fresh = iter(self._run_candidate(calls, occasions) if calls else [])
        if self.failure:
            return []
        return [next(fresh) if results is None else results for results in known] + list(fresh)

    def _run_candidate(self, calls: Sequence[Feeds], occasions: Sequence[str]) -> list[Results]:
        candidate = self.pairing.candidate
        run = candidate.run_once if self._terms.is_edit else candidate.run_saved
        failures: list[ModelError] = []
        with attempt(failures):
            return run(calls)
        self.failure = failures[0]
        if type(self.failure) is ModelError and any(occasions):  # find the sample, unless that is slow
            for feeds, occasion in zip(calls, occasions, strict=True):
                with attempt(failures):
                    run([feeds])
                    continue
                self.failure, self._failed_on = failures[-1], occasion
                break
        return []

    def _add_trial(self, trial: Trial, actual: Results, label: str = "") -> bool:
        """Whether the outputs were really compared, which ties or an overflow on an edge can prevent."""
        witnesses = Witnesses(self.pairing.reference, trial.sample, decode=self.pairing.decoded)
        occasion = Occasion(
            trial.sample,
            witnesses,
            is_edge=bool(trial.edge),
            label=trial.edge or label,
            replays=cache(partial(self._feeders.replays, trial.sample)),
            candidate_replays=partial(self._feeders.candidate_replays, trial),
        )
        links = self.pairing.outputs
        pairs = {link.reference.name: self.pairing.values(link, trial.results, actual) for link in links}
        outcomes = {name: self._meters[name].add(*pair, occasion) for name, pair in pairs.items()}
        if self._terms.on_sample and self._terms.judges_task and not occasion.label:
            self._terms.on_sample(trial.sample, pairs)
        is_wrong, error = max(filter(None, outcomes.values()), default=(False, 0.0))
        badness = _Badness(is_wrong, not occasion.label, error)
        if self._worst is None or badness > self._worst.badness:
            self._worst = _Compared(badness, trial.sample, pairs)
        # A lower precision was asked for only after float32 had been compared on the edges.
        is_covered = not trial.edge or self._terms.precision != "float32"
        return is_covered or all(
            found or self._meters[name].traits.is_random for name, found in outcomes.items()
        )

    def _add_feeders(self, trials: Sequence[Trial]) -> None:
        names = []
        for output, tail in self._feeders.tails.items():
            if self._meters[output].traits.precision == "float32":
                names += [name for name in tail.feeders if not self._ancestry.rounds_in_every_layer(name)]
        values = self._feeders.values([trial.sample for trial in trials], list(dict.fromkeys(names)))
        for trial, pairs in zip(trials, values, strict=False):
            witnesses = Witnesses(self._feeders.reference, trial.sample, list(pairs))
            occasion = Occasion(trial.sample, witnesses, is_edge=bool(trial.edge), label=trial.edge)
            for name, pair in pairs.items():
                if name not in self._feeder_meters:
                    self._feeder_meters[name] = meter_for(name, self._own_traits(name))
                self._feeder_meters[name].add(*tolerances.without_masks(*pair), occasion)

    @property
    def takes_edges(self) -> bool:
        return not all(meter.traits.is_coarse for meter in self._meters.values())

    @property
    def has_seen_a_fault(self) -> bool:
        return bool(self.failure or (self._worst and self._worst.badness.is_wrong))

    def idle_outputs(self) -> list[str]:
        """Outputs that could have changed with the input, and have not."""
        return [name for name in self._meters if not self._is_exercised(name)]

    def moves_an_idle_output(self, results: Results) -> bool:
        decoded = self.pairing.decoded(results)
        return any(self._meters[name].would_move(decoded[name]) for name in self.idle_outputs())

    def thresholded_outputs(self) -> list[str]:
        return [name for name, tail in self._feeders.tails.items() if tail.has_threshold]

    @property
    def has_too_few_decisions(self) -> bool:
        for name, meter in self._meters.items():
            is_judged = any(feeder in self._feeder_meters for feeder in self._feeders.tails[name].feeders)
            is_decided = name in self._ancestry.input_dependent and self._feeders.tails[name].cut
            if is_decided and not is_judged and 0 < meter.measurement().integers < FEW_DECISIONS:
                return True
        return False

    def _is_exercised(self, name: str) -> bool:
        meter, tail = self._meters[name], self._feeders.tails[name]
        if meter.has_moved or meter.traits.is_random or name not in self._ancestry.input_dependent:
            return True
        judged = [self._feeder_meters[feeder] for feeder in tail.feeders if feeder in self._feeder_meters]
        if not tail.has_threshold and any(feeder.has_moved for feeder in judged):
            return True  # such as the one class that an arg-max always picks
        # A detector's labels or count may be the same whenever it finds something.
        tails = self._feeders.tails
        siblings = [other for other in tails if set(tails[other].cut) & set(tail.cut)]
        return any(self._meters[other].has_moved for other in siblings)

    def _measurement(self, name: str, missed_branches: Sequence[str]) -> Measurement:
        feeders = []
        for feeder in self._feeders.tails[name].feeders:
            if feeder in self._feeder_meters:
                measured = self._feeder_meters[feeder].measurement()
                feeders.append(replace(measured, is_guessed=feeder in self._feeders.guessed))
        own = self._meters[name].measurement()
        return replace(
            own,
            has_moved=own.has_moved or any(feeder.has_moved for feeder in feeders),
            answers=own.answers if self._terms.judges_task else None,
            is_exercised=self._is_exercised(name),
            missed_branches=tuple(missed_branches),
            feeders=tuple(feeders),
        )

    def comparison(self) -> Comparison:
        runtimes = self.pairing.reference.runtime, self.pairing.candidate.runtime
        simulated = any(runtime.kind == "translation" for runtime in runtimes)
        if self.failure:
            return replace(not_run(self.failure, self._failed_on), simulated=simulated)

        assert self._worst
        meters = self._meters
        missed = self.branches.missed() if self.branches else {}
        added = 0 if self._are_samples_generated else self._edges
        seen = replace(
            self._left_out(),
            outputs=tuple(self._measurement(name, missed.get(name, ())) for name in meters),
            samples=self._samples - added,
            added_samples=added,
            are_samples_generated=self._are_samples_generated,
            max_error=self._terms.max_error,
            min_agreement=self._terms.min_agreement if self._terms.judges_task else None,
        )
        figures = tuple(_figures(link, meters[link.reference.name]) for link in self.pairing.outputs)
        ranks = {name: meter.tally.ranks for name, meter in meters.items() if meter.tally.ranks.any()}
        precisions = [coarsest(meter.traits.precision, meter.traits.arithmetic) for meter in meters.values()]
        notes = tuple(chain(self._notes, *(meter.notes for meter in meters.values())))
        sample = deepcopy(self._worst.sample)  # the original is kept for the reference's next check
        evidence = Evidence(self.pairing, sample, self._worst.outputs, ranks)
        return Comparison(
            seen, figures, coarsest("float32", *precisions), simulated, notes, evidence=evidence
        )

    def _left_out(self) -> Observations:
        reference, candidate = self.pairing.reference, self.pairing.candidate
        state = (*reference.interface.state, *candidate.file.state)
        later_signatures = list(reference.interface.signatures)[1:]
        missing_signatures = [name for name in later_signatures if name not in candidate.file.signatures]
        is_translated = reference.runtime.kind == "translation"
        return Observations(
            missing_outputs=tuple(spec.name for spec in reference.outputs if spec.name not in self._meters),
            other_signatures=tuple(missing_signatures),
            state=tuple(dict.fromkeys(spec.name for spec in state)),
            translated_format=registry.TITLES[reference.file.format] if is_translated else "",
        )


def not_run(failure: ModelError, occasion: str = "") -> Comparison:
    """For a candidate that failed. It is not to blame where this machine lacks what it needs."""
    where = f" {occasion}" if occasion else ""
    reason = f"the candidate doesn't run{where}. {failure}"
    if isinstance(failure, UnavailableError):
        return Comparison.not_made(reason)
    return Comparison(Observations(candidate_failure=reason))


def _figures(link: Link, meter: Meter) -> Figures:
    return Figures(link.candidate.name, meter.shape, meter.tally.max_difference, meter.tally.cosine)
