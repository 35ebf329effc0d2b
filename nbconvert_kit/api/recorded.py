"""`nk.recorded`: results captured elsewhere, as the reference of a check."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NoReturn

from nbconvert_kit.core.errors import ModelError, UnavailableError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.runtime import Runtime
from nbconvert_kit.core.specs import Array, Feeds, Results, TensorSpec, as_array
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.verify.check import Check
from nbconvert_kit.verify.coverage import Branches, onnx_form_of_branches
from nbconvert_kit.verify.kept_results import bytes_in, fingerprint
from nbconvert_kit.verify.observations import Observations
from nbconvert_kit.verify.observer import Terms
from nbconvert_kit.verify.pairing import Pairing, UnpairedError, pair
from nbconvert_kit.verify.result import Comparison
from nbconvert_kit.verify.runner import Runner

SPREAD_OVER_ERROR = 10
"""The values of a single sample must lie this many times further apart than the two models do."""


@public_call()
def recorded(inputs: object, outputs: object) -> Recorded:
    """Inputs, and the outputs that a model gave for them in another framework or on another device.

    Each is one `{name: array}`, or a list with one for each sample. A bare array stands for the only
    input or output. Use the result as the reference of `nk.compare`, or as `convert(reference=)`.
    """
    samples, results = _samples(inputs, "input"), _samples(outputs, "output")
    if len(samples) != len(results):
        raise ModelError(
            f"`inputs` holds {counted(len(samples), 'sample')}, and `outputs` holds {len(results):,}. "
            "Give one `{name: array}` of outputs for each of inputs."
        )
    if len(set(map(fingerprint, samples))) < len(samples):
        raise ModelError("Two recorded samples have the same inputs. Keep one of them.")
    return Recorded(samples, results)


def _samples(given: object, role: str) -> tuple[Results, ...]:
    items = given if isinstance(given, list | tuple) else [given]
    samples = tuple(_sample(item, role) for item in items)
    if not samples or not samples[0]:
        raise ModelError(f"`{role}s` is empty. Give a `{{name: array}}`, or a list of them.")
    for number, sample in enumerate(samples):
        if _form(sample) != _form(samples[0]):
            raise ModelError(
                f"Sample {number} of `{role}s` has {listed(_specs([sample]))}, and sample 0 has "
                f"{listed(_specs(samples[:1]))}. All need the same names, types and ranks. "
                f"For several {role}s of one sample, give a dict."
            )
    return samples


def _sample(item: object, role: str) -> Results:
    if not isinstance(item, Mapping) and not hasattr(item, "shape"):
        raise ModelError(f"`{role}s` takes arrays, or dicts of them by name, not a {type(item).__name__}.")
    named = item if isinstance(item, Mapping) else {role: item}
    return {str(name): _own_copy(str(name), value) for name, value in named.items()}


def _own_copy(name: str, value: object) -> Array:
    try:
        array = as_array(value).copy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"The recorded {name!r} is no array ({error}). Give a NumPy array.") from error
    if array.dtype.kind in "SU":
        return array.astype(object)
    if array.dtype.kind == "O" and not all(isinstance(item, str | bytes) for item in array.flat):
        raise ModelError(f"The recorded {name!r} holds neither numbers nor text. Give a NumPy array.")
    return array


def _form(sample: Feeds) -> dict[str, Hashable]:
    return {name: (value.dtype, value.ndim) for name, value in sample.items()}


def _specs(samples: Sequence[Feeds]) -> tuple[TensorSpec, ...]:
    """A size that differs between the samples is free."""
    specs = []
    for name, first in samples[0].items():
        axes = zip(*(sample[name].shape for sample in samples), strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
        specs.append(TensorSpec(name, first.dtype, shape))
    return tuple(specs)


@dataclass(frozen=True, eq=False, repr=False)
class Recorded(ModelFile):
    """A model of which only some results are known. Make one with `nk.recorded`."""

    format = "recorded"
    samples: tuple[Results, ...]
    results: tuple[Results, ...]

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return _specs(self.samples)

    @cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return _specs(self.results)

    @property
    def size(self) -> int:
        return sum(map(bytes_in, self.samples + self.results))

    @cached_property
    def outline(self) -> Outline:
        """One node, by which every output depends on every input."""
        node = Node("recording", "Recording", tuple(self.samples[0]), tuple(self.results[0]))
        return Outline((node,), {spec.name: spec for spec in self.inputs + self.outputs}, frozenset())

    def weight(self, name: str) -> Array:
        raise KeyError(name)

    def native(self) -> object:
        return self.samples, self.results

    def save(self, path: Path) -> NoReturn:
        raise ModelError("A recording is no model file. Keep its arrays with `np.savez`.")

    def view(self, **options: object) -> NoReturn:
        raise ModelError("A recording has no graph. Draw the other model, with view('candidate').")

    def __repr__(self) -> str:
        count = counted(len(self.samples), "sample")
        return f"A recording of {count}, from {listed(self.inputs)} to {listed(self.outputs)}"


class _Replay(Runtime):
    """It refuses every other sample, so a check can neither add one nor excuse a difference."""

    title = "the recording"
    kind = "third party"

    def __init__(self, recording: Recorded) -> None:
        self._results = dict(zip(map(fingerprint, recording.samples), recording.results, strict=True))

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        return self.run(calls)

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        keys = list(map(fingerprint, calls))
        if tensors is not None or not all(key in self._results for key in keys):
            raise UnavailableError(
                "A recording holds only the outputs for its own inputs. Record inputs that both models take."
            )
        return [self._results[key] for key in keys]


class _ReplayRunner(Runner):
    """A recording is of no registered format, so it brings its own runtime."""

    @cached_property
    def runtime(self) -> Runtime:
        assert isinstance(self.file, Recorded)
        return _Replay(self.file)

    @property
    def repaired(self) -> Runner:
        return self


def compare_with_recording(
    recording: Recorded, candidate: Runner, origins: Mapping[str, Origin], terms: Terms
) -> Comparison:
    """`origins` gives the names and layouts that the candidate's tensors had when they were recorded."""
    try:
        pairing = pair(_ReplayRunner(recording, recording), candidate, origins)
    except UnpairedError as error:
        return Comparison.not_made(f"{error}.")
    with Check([pairing.reference], recording.inputs) as check:
        check.start_on(recording.samples)
        comparison = check.against(pairing, terms, _branches(pairing))
    if comparison.evidence is None:
        return comparison

    seen = comparison.observations
    if len(recording.samples) == 1:
        seen = _exercised_by_one_sample(comparison, recording.results[0])
    note = f"The reference is a recording of {counted(len(recording.samples), 'sample')}; nothing else ran."
    seen = replace(seen, obstacle=_gap(seen, comparison.evidence.pairing))
    return replace(comparison, observations=seen, notes=(note, *comparison.notes))


def compare_recordings(reference: Recorded, candidate: Recorded, terms: Terms) -> Comparison:
    """Two models' results on the same samples."""
    pairing = pair(_ReplayRunner(reference, reference), _ReplayRunner(candidate, candidate), {})
    with Check([pairing.reference], reference.inputs) as check:
        check.start_on(reference.samples)
        return check.against(pairing, terms, None)


def _branches(pairing: Pairing) -> Branches | None:
    """Those of the candidate, since a recording shows none."""
    to_onnx = onnx_form_of_branches(pairing.candidate)
    if to_onnx is None:
        return None
    in_onnx = {link.reference.name: link.candidate for link in to_onnx.inputs + to_onnx.outputs}
    inputs = tuple(replace(link, candidate=in_onnx[link.candidate.name]) for link in pairing.inputs)
    outputs = tuple(replace(link, candidate=in_onnx[link.candidate.name]) for link in pairing.outputs)
    return Branches(Pairing(pairing.reference, to_onnx.candidate, inputs, outputs))


def _exercised_by_one_sample(comparison: Comparison, results: Results) -> Observations:
    """No output can change between samples, so one counts whose values differ among themselves."""
    measurements = []
    for measurement, output in zip(comparison.observations.outputs, comparison.outputs, strict=True):
        value = results[output.name]
        if value.dtype.kind == "f" and value.size:
            varies = bool(value.max() > value.min() + SPREAD_OVER_ERROR * output.max_difference)
        else:
            varies = len(set(value.flat)) > 1
        measurements.append(replace(measurement, has_moved=varies, is_exercised=varies))
    return replace(comparison.observations, outputs=tuple(measurements))


def _gap(seen: Observations, pairing: Pairing) -> str:
    """What more must be recorded before the candidate can agree; empty if nothing."""
    compared = {link.candidate.name for link in pairing.outputs}
    unrecorded = [repr(spec.name) for spec in pairing.candidate.outputs if spec.name not in compared]
    if unrecorded:
        return f"the recording has nothing for {listed(unrecorded, 3)}. Record every output."
    idle = [repr(output.name) for output in seen.outputs if not output.is_exercised]
    if idle:
        return f"{listed(idle, 3)} hardly varies, so it proves nothing. Record more samples, which change it."
    untaken = list(chain.from_iterable(output.missed_branches for output in seen.outputs))
    if untaken:
        return f"no recorded sample took {listed(dict.fromkeys(untaken), 3)}. Record samples that do."
    return ""
