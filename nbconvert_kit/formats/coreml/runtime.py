"""Runs a model in Core ML on a Mac that is new enough for it, and simulates it everywhere else."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.runtime import Call, Result, Runtime
from nbconvert_kit.core.specs import Array, Feeds, Results, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.coreml import load, systems
from nbconvert_kit.formats.coreml.model import CoreMLPackage
from nbconvert_kit.formats.coreml.proto import default_function_name
from nbconvert_kit.formats.coreml.simulation import simulate, simulate_steps, simulated_file
from nbconvert_kit.hub.runtime import OnnxRuntime
from nbconvert_kit.hub.workers import WORKER as ONNXRUNTIME_WORKER
from nbconvert_kit.workers.process import Worker

WORKER = Worker("Core ML", "formats.coreml.worker")

if TYPE_CHECKING:
    from nbconvert_kit.formats.coreml import worker
else:
    worker = WORKER.module("formats.coreml.worker")


def start() -> None:
    (WORKER if systems.newest_runnable_version() else ONNXRUNTIME_WORKER).start()


def runtime_for(file: CoreMLPackage) -> Runtime:
    if 0 < file.proto.specificationVersion <= systems.newest_runnable_version():
        return CoreMLRuntime(file)
    return SimulatedRuntime(file)


class CoreMLRuntime(Runtime):
    title = "Core ML"

    def __init__(self, file: CoreMLPackage) -> None:
        self._file = file

    def start(self) -> None:
        WORKER.start()

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        return self._predict(calls, resets=True)

    def run_steps(self, calls: Sequence[Feeds]) -> list[Results]:
        return self._predict(calls, resets=False)

    def _predict(self, calls: Sequence[Feeds], *, resets: bool) -> list[Results]:
        file = self._file
        for feeds in calls:
            _check_shapes(file, feeds)
        saved = (file.whole or file).saved_copy()
        function = default_function_name(file.proto) if file.whole else None
        return worker.run(saved.path, calls, file.outputs, function, resets=resets)

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        calls = [_as_declared(self._file, feeds) for feeds in calls]
        outputs = [spec.name for spec in self._file.outputs]
        if not set(tensors or ()) <= set(outputs):  # Core ML shows no inner tensors
            return simulate(self._file, calls, tensors)
        return [{name: results[name] for name in tensors or outputs} for results in self.run_saved(calls)]

    def latency(self, feeds: Feeds) -> float:
        saved = self._file.saved_copy()
        return worker.latency(saved.path, _as_declared(self._file, feeds))


class SimulatedRuntime(Runtime):
    title = "our simulation of Core ML"
    kind = "translation"

    def __init__(self, file: CoreMLPackage) -> None:
        self._file = file

    def start(self) -> None:
        ONNXRUNTIME_WORKER.start()

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        return simulate(self._accepting(calls), calls)

    def run_steps(self, calls: Sequence[Feeds]) -> list[Results]:
        return simulate_steps(self._accepting(calls), calls)

    def _accepting(self, calls: Sequence[Feeds]) -> CoreMLPackage:
        """The package as it is read back, if Core ML would take these calls."""
        reopened = _reopened(self._file)
        for feeds in calls:
            _check_shapes(reopened, feeds)
        return reopened

    def drive(self, driver: Callable[[Call], Result]) -> Result:
        """onnxruntime knows nothing of Core ML's limits on sizes, so flexible models go call by call."""
        reopened = _reopened(self._file)
        if reopened.shape_limits or reopened.state:
            return super().drive(driver)
        return OnnxRuntime(simulated_file(reopened)).drive(driver)

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        return simulate(self._file, [_as_declared(self._file, feeds) for feeds in calls], tensors)


@cached
def _reopened(file: CoreMLPackage) -> CoreMLPackage:
    if file.whole:
        return _reopened(file.whole).with_signature(default_function_name(file.proto))
    saved = file.saved_copy(link=True)
    return load.read(saved.path)


def _check_shapes(file: CoreMLPackage, feeds: Feeds) -> None:
    """Refuse what Core ML refuses: a shape outside an input's limits, or listed ones that aren't a pair."""
    shapes = {name: np.shape(feeds[name]) for name in file.shape_limits}
    advice = "To allow that, convert the source with `shapes={name: shape}`, with a range for each free size."
    for name, shape in shapes.items():
        if not file.accepts(name, shape):
            limits = file.shape_limits[name]
            raise ModelError(f"Core ML takes {name!r} with the shape {limits}, not {list(shape)}. {advice}")
    if not file.accepts_together(shapes):
        raise ModelError(
            f"Core ML pairs the listed shapes of {listed(shapes)} by position, and no position has "
            f"{listed(map(list, shapes.values()))}. {advice}"
        )


def _as_declared(file: CoreMLPackage, feeds: Feeds) -> Feeds:
    """Core ML has few types and takes no scalars, so a source's arrays are given the nearest form."""
    return {spec.name: _narrowed(spec, np.asarray(feeds[spec.name])) for spec in file.inputs}


def _narrowed(spec: TensorSpec, value: Array) -> Array:
    narrow = np.atleast_1d(value).astype(spec.dtype, copy=False)
    if narrow.dtype.kind == "i" and value.dtype.kind in "iu" and (narrow != value).any():
        raise ModelError(f"The input {spec.name!r} holds numbers that don't fit Core ML's {spec.dtype}.")
    return narrow
