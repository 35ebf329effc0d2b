"""A model as a comparison runs it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import BlockedError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.runtime import Call, Runtime
from nbconvert_kit.core.specs import Array, Feeds, Results, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats import registry
from nbconvert_kit.samples.fitting import SampleError
from nbconvert_kit.verify.kept_results import fingerprint, kept_results


@dataclass(frozen=True)
class Runner:
    """`bound` holds inputs that always get one value, such as a training flag.

    `interface` is the model whose inputs and outputs are used: `file`, or a repair of it.
    """

    file: ModelFile
    interface: ModelFile
    bound: Feeds = field(default_factory=dict)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self.interface.inputs if spec.name not in self.bound)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.interface.outputs

    @property
    def runtime(self) -> Runtime:
        return registry.runtime(self.file)

    @property
    def repaired(self) -> Runner:
        """The model that was converted, whose inner tensors the provenance names."""
        names = {spec.name for spec in self.interface.inputs}
        bound = {name: value for name, value in self.bound.items() if name in names}
        return Runner(self.interface, self.interface, bound)

    def run(self, samples: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        """The graph as it is written."""
        if tensors is None and self.interface is not self.file:
            names = [spec.name for spec in self.outputs]
            tensors = None if names == [spec.name for spec in self.file.outputs] else names
        return _as_arrays(self.runtime.run(self._completed(samples), tensors))

    def run_once(self, samples: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        """Like `run`, but results that were kept from an earlier call are not computed again."""
        key_of, run = partial(self.key_of, tensors=tensors), partial(self.run, tensors=tensors)
        return kept_results(self.file).recall(samples, key_of, run)

    def key_of(self, sample: Feeds, tensors: Sequence[str] | None) -> Hashable:
        """All that the results of `run` depend on, besides the file."""
        names = [spec.name for spec in self.outputs] if tensors is None else tensors
        return type(self).__name__, tuple(names), fingerprint({**self.bound, **sample})

    def run_saved(self, samples: Sequence[Feeds]) -> list[Results]:
        """The saved bytes in the stock loader, which must give the names and types that the Model shows."""
        calls = self.runtime.run_saved(self._completed(samples))
        for results in calls:
            _check_interface(self.file.outputs, results)
        return _as_arrays(calls)

    def run_steps(self, samples: Sequence[Feeds]) -> list[Results]:
        """The saved bytes, with the model's own state carried from each call to the next."""
        return _as_arrays(self.runtime.run_steps(self._completed(samples)))

    def drive(
        self, driver: Callable[[Sequence[Feeds], Call], list[Results]], samples: Sequence[Feeds]
    ) -> list[Results]:
        """The saved bytes, opened once. `driver` is pickled, and runs them on the samples as it likes."""
        return _as_arrays(self.runtime.drive(partial(driver, self._completed(samples))))

    def _completed(self, samples: Sequence[Feeds]) -> list[Feeds]:
        return [{**self.bound, **sample} for sample in samples]


def _check_interface(outputs: Sequence[TensorSpec], results: Results) -> None:
    for spec in outputs:
        if spec.name not in results:
            raise ModelError(
                f"The saved file has no output {spec.name!r}. It gives {listed(map(repr, results))}."
            )
        value = results[spec.name]
        holds_numbers = spec.dtype is not None and spec.dtype.kind in "biufc"
        if holds_numbers and isinstance(value, np.ndarray) and value.dtype != spec.dtype:
            raise ModelError(f"The saved file gives {spec.name!r} as {value.dtype}, not as {spec.dtype}.")


def _as_arrays(calls: Sequence[Results]) -> list[Results]:
    return [{name: _as_array(value) for name, value in results.items()} for results in calls]


def _as_array(value: object) -> Array:
    """ONNX also has sequences, maps and missing values; their contents are compared in a row."""
    if isinstance(value, dict):
        value = list(value.values())
    if value is None or (isinstance(value, list) and not value):
        return np.zeros(0)
    if isinstance(value, list):
        return np.concatenate([_as_array(item).ravel() for item in value])
    return np.asarray(value)


def raise_if_final(failures: Sequence[ModelError]) -> None:
    """Bad samples, and weights that a run found corrupt, are errors and no reason to carry on unchecked."""
    for error in failures:
        findings = error.findings if isinstance(error, BlockedError) else ()
        if isinstance(error, SampleError) or any(finding.code == "damaged-weights" for finding in findings):
            raise error
