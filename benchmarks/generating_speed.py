"""SmolLM2-135M to TFLite beside litert-torch's `export_hf`: cold time, memory, and prefill and decode.

    python benchmarks/generating_speed.py [float32] [int8-weights]

Each conversion is a new process, from the model's name to a saved file. Ours includes its checks.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import peers
from ai_edge_litert.interpreter import Interpreter
from measure import Cost, cold_python, table

MODEL, CACHE_LENGTH, CHUNK_LENGTH = "HuggingFaceTB/SmolLM2-135M", 512, 64
OURS = f"""
import sys
import nbconvert_kit as nk
model = nk.load("hf://{MODEL}", cache_length={CACHE_LENGTH}, prefill_length={CHUNK_LENGTH})
result = model.convert("tflite", precision=sys.argv[2])
assert result.conversion_check.verdict == "agrees", result.conversion_check
result.save(sys.argv[1] + "/model.tflite")
"""
PEER = f"""
import sys
from litert_torch.generative.export_hf.export import export
recipe = "" if sys.argv[2] == "float32" else "dynamic_wi8_afp32"
lengths = dict(cache_length={CACHE_LENGTH}, prefill_lengths=[{CHUNK_LENGTH}])
export("{MODEL}", sys.argv[1], quantization_recipe=recipe, bundle_litert_lm=False, **lengths)
"""
ROUNDS = {"prefill": 15, "decode": 60}


def converted(who: str, precision: str, folder: Path) -> tuple[Cost, Path]:
    """The peer may leave the float32 file beside the int8 one."""
    folder.mkdir()
    python = sys.executable if who == "ours" else peers.environment("litert-torch") / "python"
    cost = cold_python(OURS if who == "ours" else PEER, folder, precision, python=python)
    return cost, min(folder.rglob("*.tflite"), key=lambda path: path.stat().st_size)


def median_milliseconds(paths: list[Path], signature: str, threads: int) -> list[float]:
    """The files take turns. Copying the cache in and out of Python, which an app doesn't, is left out."""
    opened = []
    for path in paths:
        interpreter = Interpreter(str(path), num_threads=threads)
        [name] = (name for name in interpreter.get_signature_list() if name.startswith(signature))
        runner = interpreter.get_signature_runner(name)
        inputs = runner.get_input_details()
        runner(**{key: np.ones(details["shape"], details["dtype"]) for key, details in inputs.items()})
        opened.append((interpreter, runner))
    seconds: list[list[float]] = [[] for _ in paths]
    for _ in range(ROUNDS[signature]):
        for (interpreter, runner), taken in zip(opened, seconds, strict=True):
            start = time.perf_counter()
            interpreter._interpreter.Invoke(runner._subgraph_index)
            taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken) for taken in seconds]


def measure(precision: str, folder: Path) -> list[list[object]]:
    costs, paths = zip(*(converted(who, precision, folder / who) for who in ("ours", "peer")), strict=True)
    figures = {
        ("cold time, s", 0.33): [cost.seconds for cost in costs],
        ("peak memory, MB", 0.5): [cost.megabytes for cost in costs],
        ("file, MB", ""): [path.stat().st_size / 1e6 for path in paths],
    }
    for signature in ROUNDS:
        for threads in (1, 2):
            work = f"{signature} on {threads} of the cores, ms"
            figures[work, 1] = median_milliseconds(list(paths), signature, threads)
    return [
        [precision, work, f"{ours:,.1f}", f"{peer:,.1f}", f"{ours / peer:.2f}", goal]
        for (work, goal), (ours, peer) in figures.items()
    ]


if __name__ == "__main__":
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    rows = []
    for chosen in sys.argv[1:] or ["float32", "int8-weights"]:
        with tempfile.TemporaryDirectory() as scratch:
            rows += measure(chosen, Path(scratch))
    print(table(["precision", "work", "ours", "litert-torch", "ratio", "goal"], rows))
