"""Runs onnxruntime's profiler. Imported in a worker only."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnxruntime

from nbconvert_kit.core.profiling import runs
from nbconvert_kit.core.specs import Feeds

onnxruntime.disable_telemetry_events()

_HAVE_BODIES = ("If", "Loop", "Scan", "BeamSearch", "GreedySearch", "Sampling")


def events(path: Path, calls: Sequence[Feeds], optimized: Path) -> list[list[list[tuple[str, str, float]]]]:
    """For each call and each of its runs: every kernel's name, operator and seconds.

    The graph that really ran is left at `optimized`.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_profiling = True
    options.profile_file_prefix = str(optimized.with_name("profile"))
    options.optimized_model_filepath = str(optimized)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    counts = []
    for feeds in calls:
        counts.append(0)
        for _ in runs():
            session.run(None, dict(feeds))
            counts[-1] += 1
    remaining = _by_run(Path(session.end_profiling()))
    by_call = []
    for count in counts:
        by_call.append(remaining[1:count])
        remaining = remaining[count:]
    return by_call


class _Event(NamedTuple):
    start: int
    end: int
    name: str
    op: str


def _by_run(trace: Path) -> list[list[tuple[str, str, float]]]:
    found, current = [], []
    for entry in json.loads(trace.read_bytes()):
        if entry["name"].endswith("_kernel_time"):
            name = entry["name"].removesuffix("_kernel_time")
            current.append(_Event(entry["ts"], entry["ts"] + entry["dur"], name, entry["args"]["op_name"]))
        elif entry["name"] == "model_run":
            found.append(
                [(event.name, event.op, (event.end - event.start) / 1e6) for event in _outermost(current)]
            )
            current = []
    return found


def _outermost(events: Sequence[_Event]) -> list[_Event]:
    """A loop's or a branch's time includes that of the kernels inside it, which end before it does."""
    kept: list[_Event] = []
    for event in events:
        while event.op in _HAVE_BODIES and kept and kept[-1].start >= event.start:
            kept.pop()
        kept.append(event)
    return kept
