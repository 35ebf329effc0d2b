"""Runs TFLite models as users do: in LiteRT, with its default kernels. Imported in a worker only."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from ai_edge_litert.interpreter import Interpreter, SignatureRunner

from nbconvert_kit.core import progress
from nbconvert_kit.core.profiling import median_seconds
from nbconvert_kit.core.runtime import Call, Result
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.formats.tflite.ports import Interface, Port

if TYPE_CHECKING:
    from nbconvert_kit.quantize.statistics import Statistics

MOST_THREADS = 4
THREADED_BYTES = 10**6
"""A smaller file is not worth waking threads for."""


def run(
    path: Path, interface: Interface, calls: Sequence[Feeds], inner: Sequence[Port], resets: bool
) -> list[Results]:
    """Gives the outputs as LiteRT does, and the `inner` tensors as real numbers.

    With `resets`, each call starts from the initial state.
    """
    return [
        outputs | dict(_inner_values(interpreter, interface, inner))
        for interpreter, outputs in _invocations(path, interface, calls, resets)
    ]


def gather(
    path: Path,
    interface: Interface,
    calls: Sequence[Feeds],
    tensors: Sequence[Port],
    resets: bool,
    statistics: "Statistics",
) -> "Statistics":
    """For a float32 file of ours, whose main graph is the first. Tensors are read where they lie."""
    for interpreter, _ in _invocations(path, interface, calls, resets):
        for port in tensors:
            statistics.add(port.spec.name, _view(interpreter, port.index))
    return statistics


def drive(path: Path, interface: Interface, driver: Callable[[Call], Result]) -> Result:
    return drive_signatures(path, {"": interface}, lambda calls: driver(calls[""]))


def drive_signatures(
    path: Path, interfaces: Mapping[str, Interface], driver: Callable[[Mapping[str, Call]], Result]
) -> Result:
    interpreter = Interpreter(str(path))

    def call(interface: Interface, feeds: Feeds) -> Results:
        progress.checkpoint()
        return _prepared_call(interpreter, interface, feeds)()

    return driver({name: partial(call, interface) for name, interface in interfaces.items()})


def latency(path: Path, interface: Interface, feeds: Feeds) -> float:
    return median_seconds(_prepared_call(Interpreter(str(path)), interface, feeds))


def _invocations(
    path: Path, interface: Interface, calls: Sequence[Feeds], resets: bool
) -> Iterator[tuple[Interpreter, Results]]:
    threads = min(os.cpu_count() or 1, MOST_THREADS) if path.stat().st_size > THREADED_BYTES else 1
    interpreter = Interpreter(str(path), num_threads=threads)
    for number, feeds in enumerate(progress.each(calls)):
        if resets and number:  # LiteRT has no way to reset resource variables
            interpreter = Interpreter(str(path), num_threads=threads)
        yield interpreter, _prepared_call(interpreter, interface, feeds)()


def _prepared_call(interpreter: Interpreter, interface: Interface, feeds: Feeds) -> Callable[[], Results]:
    # Only a signature runner reaches the subgraphs after the first.
    if interface.has_signature_runner or interface.subgraph:
        runner = interpreter.get_signature_runner(interface.signature)
        return partial(_call_signature, interpreter, runner, interface, feeds)
    for port in interface.inputs:
        interpreter.resize_tensor_input(port.index, feeds[port.spec.name].shape)
    interpreter.allocate_tensors()

    def invoke() -> Results:
        for port in interface.inputs:
            interpreter.set_tensor(port.index, feeds[port.spec.name])
        interpreter.invoke()
        return _outputs(interpreter, interface)

    return invoke


def _call_signature(
    interpreter: Interpreter, runner: SignatureRunner, interface: Interface, feeds: Feeds
) -> Results:
    try:
        return dict(runner(**feeds))
    except ValueError:
        # LiteRT's Python wrapper also raises this after a good run, if an empty result has no memory.
        expected = {port.spec.name: port.spec.dtype for port in interface.inputs}
        were_feeds_taken = {name: value.dtype for name, value in feeds.items()} == expected
        is_any_empty = any(0 in details["shape"] for details in runner.get_output_details().values())
        if not (were_feeds_taken and is_any_empty):
            raise
        return _outputs(interpreter, interface)


def _outputs(interpreter: Interpreter, interface: Interface) -> Results:
    return {port.spec.name: _value(interpreter, interface.subgraph, port.index) for port in interface.outputs}


def _inner_values(
    interpreter: Interpreter, interface: Interface, ports: Sequence[Port]
) -> Iterator[tuple[str, Array]]:
    for port in ports:
        value = _value(interpreter, interface.subgraph, port.index)
        yield port.spec.name, port.quantization.dequantize(value) if port.quantization else value


def _value(interpreter: Interpreter, subgraph: int, index: int) -> Array:
    try:
        return np.asarray(interpreter.get_tensor(index, subgraph))
    except ValueError:  # an empty tensor may have no memory to read
        details = {entry["index"]: entry for entry in interpreter.get_tensor_details(subgraph)}[index]
        if details["shape"].all():
            raise
        return np.zeros(details["shape"], details["dtype"])


def _view(interpreter: Interpreter, index: int) -> Array:
    """A tensor of the first subgraph, not copied. It must be let go of before the next call."""
    try:
        return np.asarray(interpreter.tensor(index)())
    except ValueError:
        return _value(interpreter, 0, index)
