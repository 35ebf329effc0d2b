"""ONNX to Core ML in float32, cold and with our check: time and memory beside onnx2coreml.

python benchmarks/coreml.py [CASE ...]
"""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnxruntime
import peers
from measure import Cost, cold, cold_python, ratio_text, table

OURS = """
import json, sys, nbconvert_kit as nk
package = nk.load(sys.argv[1], inputs=json.loads(sys.argv[2])).convert("coreml")
assert package.comparison.verdict == "agrees"
package.save(sys.argv[3])
"""
THEIRS = """
import sys, onnx2coreml
onnx2coreml.convert(sys.argv[1], compute_precision="fp32").save(sys.argv[2])
"""


def simplify(source: Path, shapes: Mapping[str, Sequence[int]], result: Path) -> None:
    """onnx2coreml needs fixed sizes and folded constants. It is given them, and this is not timed."""
    model = onnx.load(source)
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            dim.dim_value = size
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(result), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)


def measured(case: Path) -> tuple[Cost, Cost]:
    shapes = json.loads((case / "case.json").read_text())["inputs"]
    with tempfile.TemporaryDirectory() as folder:
        work, python = Path(folder), peers.environment("onnx2coreml") / "python"
        simplify(case / "model.onnx", shapes, work / "simple.onnx")
        ours = cold_python(OURS, case / "model.onnx", json.dumps(shapes), work / "ours.mlpackage")
        return ours, cold([python, "-c", THEIRS, work / "simple.onnx", work / "theirs.mlpackage"])


def main(cases: Sequence[Path]) -> None:
    rows, times, memories = [], [], []
    for case in cases:
        ours, peer = measured(case)
        costs = [f"{cost.seconds:.2f} s, {cost.megabytes:,.0f} MB" for cost in (ours, peer)]
        if peer.succeeded:
            times.append(ours.seconds / peer.seconds)
            memories.append(ours.megabytes / peer.megabytes)
            rows.append([case.name, *costs, f"{times[-1]:.2f}", f"{memories[-1]:.2f}"])
        else:
            rows.append([case.name, costs[0], "fails", "", ""])
    if times:
        rows.append(["geometric mean (range)", "", "", ratio_text(times), ratio_text(memories)])
    print(table(["model", "nbconvert-kit", "onnx2coreml, unchecked", "time ratio", "memory ratio"], rows))


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]] or peers.corpus())
