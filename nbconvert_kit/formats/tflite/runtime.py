"""Runs a model in LiteRT."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError, UnavailableError
from nbconvert_kit.core.runtime import Call, Result, Runtime
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.tflite.byte_edits import with_outputs
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.ports import Port
from nbconvert_kit.formats.tflite.schema import operator_name
from nbconvert_kit.workers.process import Worker

WORKER = Worker("LiteRT", "formats.tflite.worker")

if TYPE_CHECKING:
    from nbconvert_kit.formats.tflite import worker
    from nbconvert_kit.quantize.statistics import Statistics
else:
    worker = WORKER.module("formats.tflite.worker")

_KNOWN_CUSTOM_OPERATORS = frozenset(
    {"TFLite_Detection_PostProcess", "Convolution2DTransposeBias", "AudioSpectrogram", "Mfcc"}
)


def start() -> None:
    WORKER.start()


def runtime_for(file: TfliteFile) -> "LiteRT":
    return LiteRT(file)


class LiteRT(Runtime):
    """XNNPACK stays on for inner tensors too, so that they come from the kernels that users run."""

    title = "LiteRT"

    def __init__(self, file: TfliteFile) -> None:
        self._file = file

    def start(self) -> None:
        WORKER.start()

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        results = self._run(calls, inner=())
        return [_only(result, [spec.name for spec in self._file.outputs]) for result in results]

    def run_steps(self, calls: Sequence[Feeds]) -> list[Results]:
        file = self._file
        with _reporting_missing_kernels(file):
            results = worker.run(file.blob.path, file.interface, calls, (), resets=False)
        return [_only(result, [spec.name for spec in file.outputs]) for result in results]

    def drive(self, driver: Callable[[Call], Result]) -> Result:
        with _reporting_missing_kernels(self._file):
            return worker.drive(self._file.blob.path, self._file.interface, driver)

    def drive_signatures(self, driver: Callable[[Mapping[str, Call]], Result]) -> Result:
        """Like `drive`. LiteRT packs the weights of all signatures, whichever one is called."""
        file = self._file
        interfaces = {name: file.with_signature(name).interface for name in file.signatures}
        with _reporting_missing_kernels(file):
            return worker.drive_signatures(file.blob.path, interfaces, driver)

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        """Outputs come as they are stored; quantized inner tensors come as real numbers."""
        outputs = [spec.name for spec in self._file.outputs]
        inner = self._ports([name for name in tensors or () if name not in outputs])
        results = self._run([self._as_stored(feeds) for feeds in calls], inner)
        return [_only(result, tensors or outputs) for result in results]

    def gather(self, calls: Sequence[Feeds], statistics: "Statistics") -> "Statistics":
        """The statistics, with the tensors of all calls added."""
        file, ports = self._file, self._ports(statistics.tensors)
        blob = _with_more_outputs(file, ports)
        return worker.gather(blob.path, file.interface, calls, ports, bool(file.state), statistics)

    def latency(self, feeds: Feeds) -> float:
        return worker.latency(self._file.blob.path, self._file.interface, self._as_stored(feeds))

    def _run(self, calls: Sequence[Feeds], inner: Sequence[Port]) -> list[Results]:
        file = self._file
        blob = _with_more_outputs(file, inner) if inner else file.blob
        with _reporting_missing_kernels(file):
            return worker.run(blob.path, file.interface, calls, inner, bool(file.state))

    def _ports(self, names: Sequence[str]) -> list[Port]:
        tensors = {name: self._file.tensor(name) for name in names}
        return [
            Port(replace(tensor.spec, name=name), tensor.index, tensor.quantization)
            for name, tensor in tensors.items()
            if tensor.spec.dtype is not None  # a variable's handle has no value
        ]

    def _as_stored(self, feeds: Feeds) -> Feeds:
        """A quantized input may be given as real numbers."""
        stored = {}
        for port in self._file.interface.inputs:
            value = np.asarray(feeds[port.spec.name])
            if port.quantization and port.spec.dtype and value.dtype.kind == "f":
                value = port.quantization.quantize(value, port.spec.dtype)
            stored[port.spec.name] = value
        return stored


def _only(results: Results, names: Sequence[str]) -> Results:
    return {name: results[name] for name in names if name in results}


@contextmanager
def _reporting_missing_kernels(file: TfliteFile) -> Iterator[None]:
    """Where the file has operators that LiteRT's Python package lacks, a failure is not the inputs' fault."""
    try:
        yield
    except ModelError as error:
        custom = {operator_name(code) for code in file.operator_codes if code.customCode}
        missing = sorted(custom - _KNOWN_CUSTOM_OPERATORS)
        if not missing or type(error) is not ModelError:
            raise
        raise UnavailableError(
            f"LiteRT's Python package has no kernel for {listed(missing)}. To run the rest of the model, "
            "cut the graph with nk.load(..., inputs=, outputs=)."
        ) from error


def _with_more_outputs(file: TfliteFile, ports: Sequence[Port]) -> Blob:
    interface = file.interface
    inputs = {port.index for port in interface.inputs}
    added = [port for port in ports if port.index not in inputs]
    indices = list(dict.fromkeys(port.index for port in (*interface.outputs, *added)))
    return with_outputs(file.blob, interface.subgraph, indices)
