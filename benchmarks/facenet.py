"""A full-size frozen FaceNet, cold: we start from the broken file, and the peers after expert repair.

python benchmarks/facenet.py [RUNS [summary|onnx|tflite|coreml ...]]
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import peers
from measure import Cost, cold, cold_python, ratio_text, table

HERE = Path(__file__).parent
SUMMARY = "import sys, nbconvert_kit as nk; m = nk.load(sys.argv[1]); print(m.summary(), m.diagnose())"
PARSE = "import sys, tensorflow as tf; tf.compat.v1.GraphDef.FromString(open(sys.argv[1], 'rb').read())"
CONVERT = """
import sys, nbconvert_kit as nk
model = nk.load(sys.argv[1]).convert(sys.argv[2])
assert model.comparison.verdict == "agrees"
model.save(sys.argv[3])
"""
# The work, the peer, the goal for time, and the suffix of the result.
JOBS = {
    "summary": ("summary and diagnosis", "importing TensorFlow and parsing it", "0.25", ""),
    "onnx": ("to ONNX", "tf2onnx", "0.5", ".onnx"),
    "tflite": ("to TFLite", "TFLiteConverter", "1.0", ".tflite"),
    "coreml": ("to Core ML", "coremltools", "0.5", ".mlpackage"),
}


def case() -> Path:
    folder = peers.CACHE / "facenet"
    if not (folder / "case.json").exists():
        subprocess.run([sys.executable, HERE / "facenet_graph.py", folder], check=True, capture_output=True)
    return folder


def costs(job: str) -> tuple[Cost, Cost]:
    """Ours, then the peer's."""
    model, python = case() / "model.pb", peers.environment("tf2onnx") / "python"
    if job == "summary":
        return cold_python(SUMMARY, model), cold_python(PARSE, model, python=python)
    with tempfile.TemporaryDirectory() as folder:
        ours = cold_python(CONVERT, model, job, Path(folder, f"ours{JOBS[job][3]}"))
        theirs = cold([python, HERE / "expert.py", job, case(), Path(folder, f"theirs{JOBS[job][3]}")])
    if not theirs.succeeded:
        raise RuntimeError(theirs.output[-2000:])
    return ours, theirs


def ratios(runs: int = 3, jobs: Sequence[str] = tuple(JOBS)) -> list[list[str]]:
    """The work, the peer, the goal, and what was measured."""
    rows = []
    for job in jobs:
        work, peer, goal, _ = JOBS[job]
        pairs = [costs(job) for _ in range(runs)]
        for pair in pairs:
            print(
                job,
                *(f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB" for cost in pair),
                sep=" | ",
                file=sys.stderr,
            )
        rows.append(
            [f"FaceNet {work}, cold: time", peer, goal, ratio_text(a.seconds / b.seconds for a, b in pairs)]
        )
        if job == "onnx":
            rows.append(
                ["the same: memory", peer, "0.5", ratio_text(a.megabytes / b.megabytes for a, b in pairs)]
            )
    return rows


if __name__ == "__main__":
    measured = ratios(int(sys.argv[1]) if sys.argv[1:] else 3, sys.argv[2:] or tuple(JOBS))
    print(table(["work", "against", "goal", "ratio (range)"], measured))
