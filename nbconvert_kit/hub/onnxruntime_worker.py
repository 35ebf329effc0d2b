"""Runs ONNX models. Imported in a worker only."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnxruntime

from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.profiling import median_seconds
from nbconvert_kit.core.runtime import Call, Result
from nbconvert_kit.core.specs import Feeds, Results, Size

onnxruntime.disable_telemetry_events()

Opened = Callable[[Sequence[Feeds], Sequence[str]], list[Results]]
"""A model that is ready to run. It takes calls, and the names of the wanted outputs, or none for all."""

_kept: dict[tuple[Path, str], Opened] = {}
"""The model of the last call, if it was asked to be kept, by its file and the function that opened it."""


def run(
    path: Path, calls: Sequence[Feeds], names: Sequence[str], *, keep: bool, in_stages: bool
) -> list[Results]:
    """`keep` holds the session for the next call, which suits a small model that is run in a loop."""
    key = path, "run"

    def results_of(opened: Opened) -> list[Results]:
        results = opened(calls, names)
        if keep:
            _kept[key] = opened
        return results

    kept = _take_kept(key)
    if in_stages:
        from nbconvert_kit.hub.stages import Stages  # protobuf is a tenth of this worker's start-up

        with attempt(), _explained():  # else the whole graph runs, or gives the error that is its own
            return results_of(kept or Stages(path, _reference_session).run)
        kept = None
    with _explained():
        return results_of(kept or partial(_results, _reference_session(path)))


def run_saved(path: Path, calls: Sequence[Feeds], *, keep: bool, integer_kernels: bool) -> list[Results]:
    return drive(path, lambda call: list(map(call, calls)), keep=keep, integer_kernels=integer_kernels)


def drive(path: Path, driver: Callable[[Call], Result], *, keep: bool, integer_kernels: bool) -> Result:
    return driver(_as_users_open_it(path, keep=keep, integer_kernels=integer_kernels))


def _as_users_open_it(path: Path, *, keep: bool, integer_kernels: bool) -> Call:
    key = path, "drive"
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not integer_kernels:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    with _explained():
        opened = _take_kept(key) or partial(_results, _session(path, options))

    def call(feeds: Feeds) -> Results:
        with _explained():
            [results] = opened([feeds], ())
        if keep:
            _kept[key] = opened
        return results

    return call


def open_only(path: Path) -> None:
    with _explained():
        _reference_session(path)


def _take_kept(key: tuple[Path, str]) -> Opened | None:
    opened = _kept.get(key)
    _kept.clear()
    return opened


def _results(
    session: onnxruntime.InferenceSession, calls: Sequence[Feeds], names: Sequence[str]
) -> list[Results]:
    names = list(names) or [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, dict(feeds)), strict=True)) for feeds in progress.each(calls)]


def latency(path: Path, sample: Feeds) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with _explained():
        session = _session(path, options)
        return median_seconds(lambda: session.run(None, dict(sample)))


def folded_shapes(model: bytes) -> dict[str, list[Size]]:
    """The outputs' shapes once constants and shape arithmetic are folded. Nothing is run."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = 1
    return {output.name: output.shape for output in _session(model, options).get_outputs()}


def _reference_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # A reference must compute the graph as it is written.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")
    return _session(path, options)


def _session(path: Path | bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        raise ModelError(_reworded(str(error))) from None


_STATUS = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")
_SOURCE_PLACE = re.compile(
    r"\S+\.(?:cc|cpp|h):\d+ (?:[^\n(]*\([^\n]*?\)(?: const)?(?: \[with [^\n]*?\])? |\w+ )"
)
_FAILED_CONDITION = re.compile(r"(?<=Message: ).*? was false\. (?=\S)")
_FAILED_NODE = re.compile(r"while running (\w+) node\. Name:'(.*?)' Status Message: (.*)")
_MISSING_KERNEL = re.compile(r"Could not find an implementation for (\w+)\((\d+)\) node with name '(.*?)'")


def _reworded(message: str) -> str:
    """onnxruntime's message without its status codes, source files and C++ signatures."""
    text = message.strip()
    for noise in (_STATUS, _SOURCE_PLACE, _FAILED_CONDITION):
        text = noise.sub("", text)
    text = " ".join(text.split())
    failed = _FAILED_NODE.search(text)
    if failed:
        op, name, detail = failed.groups()
        node = f"{op} node {name}".rstrip()
        return (
            f"onnxruntime stopped at the {node}: {detail.rstrip('.')}. "
            "Check that the inputs have sizes and values that the model was exported for."
        )
    missing = _MISSING_KERNEL.search(text)
    if missing:
        op, version, name = missing.groups()
        node = f"node {name}".rstrip()
        return f"onnxruntime has no {op} of opset {version} for the types of the {node}."
    return f"onnxruntime can't run this model: {text}"
