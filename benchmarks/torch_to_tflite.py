"""A PyTorch module to TFLite beside litert-torch: cold time, memory, and the speed of the converted model.

    python benchmarks/torch_to_tflite.py [NAME...]

The time runs from a built module to a saved file. It includes the converter's imports, and our checks.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import other_models
import peers
import torch
from ai_edge_litert.interpreter import Interpreter
from measure import cold_python, ratio_text, table
from to_tflite import TOLERANCE, median_milliseconds

PROGRAM = """
import sys, time
folder, who, name, out = sys.argv[1:]
sys.path.append(folder)
import other_models
module, example = other_models.build(name)
start = time.perf_counter()
if who == "peer":
    import litert_torch
    litert_torch.convert(module, (example,)).export(out)
else:
    import nbconvert_kit as nk
    result = nk.load(module, inputs=example).convert("tflite")
    assert result.conversion_check.verdict == "agrees", result.conversion_check
    result.save(out)
print("\\nseconds", time.perf_counter() - start)
"""
GOALS = {"cold time": 0.25, "peak memory": 0.5, "in LiteRT, one thread": 0.9, "in LiteRT, two threads": 0.9}


def converted(who: str, name: str, out: Path) -> tuple[float, float]:
    """Seconds and megabytes."""
    python = peers.environment("litert-torch") / "python" if who == "peer" else sys.executable
    cost = cold_python(PROGRAM, Path(__file__).parent, who, name, out, python=python)
    return cost.printed_seconds[0], cost.megabytes


def loaded(path: Path, threads: int, example: np.ndarray, expected: np.ndarray) -> Interpreter:
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    [port] = interpreter.get_input_details()
    interpreter.set_tensor(port["index"], example.astype(port["dtype"]))  # the peer takes token ids as int32
    interpreter.invoke()
    found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert np.abs(found - expected).max() <= TOLERANCE * np.abs(expected).max(), f"{path} is wrong"
    return interpreter


def measure(name: str, folder: Path) -> list[tuple[float, float]]:
    """For each of the goals, our figure and the peer's."""
    paths = {who: folder / f"{who}.tflite" for who in ("ours", "peer")}
    figures = list(zip(*(converted(who, name, path) for who, path in paths.items()), strict=True))
    module, example = other_models.build(name)
    with torch.no_grad():
        expected = module(example).numpy()
    for threads in (1, 2):
        interpreters = [loaded(path, threads, example.numpy(), expected) for path in paths.values()]
        figures.append(median_milliseconds(interpreters))
    return figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = {name: measure(name, Path(scratch)) for name in sys.argv[1:] or other_models.CONFIGURATIONS}
    details = [[name, *(f"{ours:,.1f} / {peer:,.1f}" for ours, peer in row)] for name, row in rows.items()]
    print(table(["ours / litert-torch", "cold, s", "peak MB", "one thread, ms", "two threads, ms"], details))
    ratios = [
        [work, goal, ratio_text(ours / peer for ours, peer in column)]
        for (work, goal), column in zip(GOALS.items(), zip(*rows.values(), strict=True), strict=True)
    ]
    print("", table(["work", "goal", "ratio"], ratios), sep="\n")
