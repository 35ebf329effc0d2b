"""ONNX to TFLite beside onnx2tf: cold time, memory, and the speed of the converted model.

    python benchmarks/to_tflite.py [CASE_FOLDER...]

Our times include the check against the source. Both tools are told the input shapes and no more.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import peers
from ai_edge_litert.interpreter import Interpreter
from measure import Cost, cold, cold_python, ratio_text, table

TOLERANCE = 1e-3
LARGE_MEGABYTES = 1000

OURS = """
import json, sys
import nbconvert_kit as nk
def convert(model, shapes, out):
    result = nk.load(model, inputs=json.loads(shapes)).convert("tflite")
    assert result.comparison.verdict == "agrees"
    result.save(out + ".tflite")
"""
THEIRS = """
import json, sys
import onnx2tf
def convert(model, shapes, out):
    pins = [f"{name}:{','.join(map(str, shape))}" for name, shape in json.loads(shapes).items() if shape]
    onnx2tf.convert(model, output_folder_path=out, overwrite_input_shape=pins, non_verbose=True)
"""
ONCE = "convert(*sys.argv[1:])"
EACH_TIMED = """
import time
for job in json.loads(sys.argv[1]):
    start = time.perf_counter()
    convert(*job)
    print("\\nseconds", time.perf_counter() - start)
"""


@dataclass
class Row:
    name: str
    cold: tuple[Cost, Cost]
    milliseconds: tuple[float | None, float | None]
    """None for a file that is wrong or doesn't run."""


def _job(case: Path, work: Path, label: str) -> list[str]:
    model = shutil.copyfile(case / "model.onnx", work / f"{label}.onnx")  # onnx2tf rewrites its input
    return [str(model), json.dumps(json.loads((case / "case.json").read_text())["inputs"]), str(work / label)]


def _layouts(value: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """onnx2tf may move the channels last."""
    views = [value, *([np.moveaxis(value, 1, -1)] if value.ndim > 2 else [])]
    return [view for view in views if view.shape == tuple(shape)]


def _if_right(path: Path, case: Path) -> Any:
    """An interpreter that holds the case's inputs, or None if it doesn't give the case's outputs."""
    arrays = np.load(case / "io.npz")
    inputs, outputs = ([arrays[key] for key in arrays if key.startswith(side)] for side in ("in:", "out:"))
    try:
        interpreter = Interpreter(str(path), num_threads=1)
        interpreter.allocate_tensors()
        for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
            fitting = _layouts(value, detail["shape"])[0].astype(detail["dtype"])
            interpreter.set_tensor(detail["index"], fitting.copy())
        interpreter.invoke()
    except (RuntimeError, ValueError, IndexError):
        return None
    found = [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]
    for expected in outputs:
        errors = [np.abs(y - view).max() for y in found for view in _layouts(expected, y.shape)]
        if not min(errors, default=np.inf) <= TOLERANCE * np.abs(expected).max():
            return None
    return interpreter


def median_milliseconds(interpreters: Sequence[Any]) -> Any:
    """Medians of runs that take turns, so that a busy moment slows both."""
    times: dict[Any, list[float]] = {interpreter: [] for interpreter in interpreters if interpreter}
    deadline = time.perf_counter() + 2
    while any(len(runs) < 7 or time.perf_counter() < deadline for runs in times.values()):
        for interpreter, runs in times.items():
            start = time.perf_counter()
            interpreter.invoke()
            runs.append(time.perf_counter() - start)
    return tuple(1000 * statistics.median(times[i]) if i else None for i in interpreters)


def _with_commands_of(peer: Path) -> dict[str, str]:
    return {**os.environ, "PATH": f"{peer}{os.pathsep}{os.environ['PATH']}"}


def measure(cases: Sequence[Path]) -> list[Row]:
    peer = peers.environment("onnx2tf")
    environment = _with_commands_of(peer)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for case in cases:
            ours = cold_python(OURS + ONCE, *_job(case, work, "ours"))
            theirs = cold(
                [peer / "python", "-c", THEIRS + ONCE, *_job(case, work, "theirs")], work, environment
            )
            files = (work / "ours.tflite", work / "theirs" / "theirs_float32.tflite")
            rows.append(
                Row(case.name, (ours, theirs), median_milliseconds([_if_right(f, case) for f in files]))
            )
            shutil.rmtree(work / "theirs", ignore_errors=True)
    return rows


def warm_ratios(cases: Sequence[Path]) -> list[float]:
    """Each tool converts all the cases in one process, after the smallest as a warm-up."""
    peer = peers.environment("onnx2tf")
    smallest = min(cases, key=lambda case: (case / "model.onnx").stat().st_size)
    times = []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for python, code in ((sys.executable, OURS), (peer / "python", THEIRS)):
            jobs = [_job(case, work, f"warm{number}") for number, case in enumerate([smallest, *cases])]
            cost = cold([python, "-c", code + EACH_TIMED, json.dumps(jobs)], work, _with_commands_of(peer))
            times.append(cost.printed_seconds[1:])
    return [ours / theirs for ours, theirs in zip(*times, strict=True)]


def details(rows: Sequence[Row]) -> str:
    def both(values: Sequence[float | None], digits: int) -> str:
        return " / ".join("fails" if value is None else f"{value:,.{digits}f}" for value in values)

    return table(
        ["ours / onnx2tf", "cold, s", "peak MB", "converted model, ms"],
        [
            [
                row.name,
                both([cost.seconds for cost in row.cold], 2),
                both([cost.megabytes for cost in row.cold], 0),
                both(row.milliseconds, 2),
            ]
            for row in rows
        ],
    )


def ratios(rows: Sequence[Row]) -> list[list[str]]:
    """The work, the peer, the goal, and what was measured."""
    converted = [row.cold for row in rows if row.cold[1].succeeded]
    large = [(ours, peer) for ours, peer in converted if peer.megabytes > LARGE_MEGABYTES]
    both_right = [row.milliseconds for row in rows if all(row.milliseconds)]
    found = {
        ("ONNX to TFLite, cold: time", "0.1"): [ours.seconds / peer.seconds for ours, peer in converted],
        ("the same: memory, where the peer needs over 1 GB", "0.5"): [
            ours.megabytes / peer.megabytes for ours, peer in large
        ],
        ("the converted model in LiteRT, where both are right", "0.85"): [
            ours / peer for ours, peer in both_right
        ],
    }
    return [[work, "onnx2tf", goal, ratio_text(values)] for (work, goal), values in found.items() if values]


if __name__ == "__main__":
    measured = measure([Path(name) for name in sys.argv[1:]] or peers.corpus())
    print(details(measured), table(["work", "against", "goal", "ratio"], ratios(measured)), sep="\n\n")
