"""Runs two models with state over several steps. Each goes on from its own state, as it will in use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.core.state import fed_back
from nbconvert_kit.verify.pairing import Pairing
from nbconvert_kit.verify.recording import Trial
from nbconvert_kit.verify.runner import Runner

STEPS = 12
STEPS_OF_A_LARGE_MODEL = 3


def has_state(pairing: Pairing) -> bool:
    reference = pairing.reference.interface
    return bool(reference.state or pairing.candidate.file.state or fed_back(reference))


def reference_steps(reference: Runner, samples: Sequence[Feeds]) -> list[Trial]:
    """Each trial's sample holds the state that the reference was really given."""
    if reference.interface.state:
        return list(map(Trial, samples, reference.run_steps(samples)))
    return _with_feedback(reference, samples, fed_back(reference.interface), is_saved=False)


def candidate_steps(pairing: Pairing, samples: Sequence[Feeds], *, is_saved: bool) -> list[Results]:
    candidate, calls = pairing.candidate, [pairing.feeds(sample) for sample in samples]
    if candidate.file.state:
        return candidate.run_steps(calls)
    # A converter may have renamed the state.
    inputs = {link.reference.name: link.candidate.name for link in pairing.inputs}
    outputs = {link.reference.name: link.candidate.name for link in pairing.outputs}
    feedback = fed_back(candidate.file)
    for name, next_name in fed_back(pairing.reference.interface).items():
        if name in inputs and next_name in outputs:
            feedback[inputs[name]] = outputs[next_name]
    return [trial.results for trial in _with_feedback(candidate, calls, feedback, is_saved=is_saved)]


def _with_feedback(
    runner: Runner, samples: Sequence[Feeds], feedback: Mapping[str, str], *, is_saved: bool
) -> list[Trial]:
    run = runner.run_saved if is_saved else runner.run
    trials: list[Trial] = []
    state: Feeds = {}
    for sample in samples:
        feeds = {**sample, **state}
        [results] = run([feeds])
        state = {name: results[next_name] for name, next_name in feedback.items()}
        trials.append(Trial(feeds, results))
    return trials


def for_judging(pairing: Pairing) -> Pairing:
    """A step of a model that hides its state can't be run again by itself, so no rerun may excuse it."""
    reference = pairing.reference
    if not reference.interface.state:
        return pairing
    return replace(pairing, reference=_Unrepeatable(reference.file, reference.interface, reference.bound))


class _Unrepeatable(Runner):
    @property
    def repaired(self) -> Runner:
        return self

    def run(self, samples: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        return self.run_saved(samples)

    def run_saved(self, samples: Sequence[Feeds]) -> list[Results]:
        raise UnavailableError("One step of a model with state can't be repeated.")
