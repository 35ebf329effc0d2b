"""Checks beyond one call in the format's own runtime: over several steps, and on a device."""

from collections.abc import Sequence
from dataclasses import replace

from nbconvert_kit.core.devices import DeviceRun
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.op_categories import coarsest
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.verify import steps
from nbconvert_kit.verify.observer import Observer, Terms, not_run
from nbconvert_kit.verify.pairing import Pairing
from nbconvert_kit.verify.recording import Trial
from nbconvert_kit.verify.result import Comparison


def needs_steps(comparison: Comparison) -> bool:
    """Whether single calls showed no fault in a model that has state."""
    if comparison.evidence is None or comparison.verdict == "differs":
        return False
    return steps.has_state(comparison.evidence.pairing)


def with_steps(
    comparison: Comparison, pairing: Pairing, terms: Terms, samples: Sequence[Feeds]
) -> Comparison:
    """`comparison` is of single calls. It stays as it is if the reference can't go on from its state."""
    trials: list[Trial] = []
    with attempt():
        trials = steps.reference_steps(pairing.reference, samples)
    if not trials:
        return comparison

    label = f"{len(trials)} steps with the state carried over"
    failures: list[ModelError] = []
    with attempt(failures):
        results = steps.candidate_steps(pairing, samples, is_saved=not terms.is_edit)
    if failures:
        return comparison.including(label, not_run(failures[0]))
    over_steps = _judged(comparison, steps.for_judging(pairing), terms, trials, results)
    over_steps = replace(over_steps, observations=replace(over_steps.observations, state=()))
    comparison = replace(comparison, observations=replace(comparison.observations, state=()))
    return comparison.including(label, over_steps)


def on_device(
    comparison: Comparison, pairing: Pairing, terms: Terms, run: DeviceRun, trials: Sequence[Trial]
) -> Comparison:
    if coarsest(terms.precision, run.precision) != coarsest(terms.precision):
        terms = replace(terms, precision=run.precision)
    if run.tolerance is not None:
        terms = replace(terms, tolerance=run.tolerance)
    failures: list[ModelError] = []
    with attempt(failures):
        results = run.runtime.run_saved([pairing.feeds(trial.sample) for trial in trials])
    if failures:
        return not_run(failures[0])
    return _judged(comparison, pairing, terms, trials, results)


def _judged(
    main: Comparison, pairing: Pairing, terms: Terms, trials: Sequence[Trial], results: Sequence[Results]
) -> Comparison:
    terms = replace(terms, judges_task=False)
    observer = Observer(pairing, terms, are_samples_generated=main.observations.are_samples_generated)
    observer.add_results(trials, results)
    further = observer.comparison()
    # Whether the outputs depend on the inputs is for the main check to say, which searches for samples.
    outputs = [replace(output, has_moved=True, is_exercised=True) for output in further.observations.outputs]
    return replace(further, observations=replace(further.observations, outputs=tuple(outputs)))
