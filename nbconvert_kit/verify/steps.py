"""Runs two models with state over several steps. Each goes on from its own state, as it will in use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.core.runtime import Call
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.core.state import fed_back
from nbconvert_kit.verify.pairing import Pairing
from nbconvert_kit.verify.recording import Trial
from nbconvert_kit.verify.runner import Runner


def count(is_quick: bool) -> int:
    return 12 if is_quick else 3


def has_state(pairing: Pairing) -> bool:
    reference = pairing.reference.interface
    return bool(reference.state or pairing.candidate.file.state or fed_back(reference))


def reference_steps(reference: Runner, samples: Sequence[Feeds]) -> list[Trial]:
    """Each trial's sample holds the state that the reference was really given."""
    if reference.interface.state:
        return list(map(Trial, samples, reference.run_steps(samples)))
    feedback = fed_back(reference.interface)
    results = _with_feedback(feedback, samples, partial(_as_written, reference))
    states = [{}, *(_next_state(feedback, step) for step in results[:-1])]
    steps = zip(samples, states, results, strict=True)
    return [Trial({**sample, **state}, step) for sample, state, step in steps]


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
    if is_saved:
        return candidate.drive(partial(_with_feedback, feedback), calls)
    return _with_feedback(feedback, calls, partial(_as_written, candidate))


def _as_written(runner: Runner, feeds: Feeds) -> Results:
    return runner.run_once([feeds])[0]


def _with_feedback(feedback: Mapping[str, str], samples: Sequence[Feeds], call: Call) -> list[Results]:
    """`feedback` names, for each input that is state, the output that holds its next value."""
    results: list[Results] = []
    for sample in samples:
        state = _next_state(feedback, results[-1]) if results else {}
        results.append(call({**sample, **state}))
    return results


def _next_state(feedback: Mapping[str, str], results: Results) -> Feeds:
    return {name: results[next_name] for name, next_name in feedback.items()}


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
