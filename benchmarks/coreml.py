"""To Core ML in float32, cold and with our check: time and memory beside the peers.

    python benchmarks/coreml.py CASE... [--onnx2coreml PYTHON_OF_ITS_ENVIRONMENT]

An ONNX model is converted by onnx2coreml too, and a frozen TensorFlow graph by coremltools after expert
repair. A case is a folder with a `case.json` that gives `model`, `inputs` with their shapes, and `outputs`.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measure import Cost, cold, cold_python, ratio_text, table

OURS = """
import json, sys, nbconvert_kit as nk
package = nk.load(sys.argv[1], inputs=json.loads(sys.argv[2])).patch().convert("coreml")
assert package.comparison.verdict == "agrees"
package.save(sys.argv[3])
"""
# onnx2coreml takes fixed sizes only, so they are pinned for it.
ONNX2COREML = """
import json, sys, onnx, onnx2coreml
model, shapes = onnx.load(sys.argv[1]), json.loads(sys.argv[2])
for value in model.graph.input:
    for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ())):
        dim.dim_value = size
onnx2coreml.convert(model, compute_precision="fp32").save(sys.argv[3])
"""


def measured(folder: Path, onnx2coreml: Path) -> tuple[Cost, Cost]:
    case = json.loads((folder / "case.json").read_text())
    arguments = folder / case["model"], json.dumps(case["inputs"])
    with tempfile.TemporaryDirectory() as work:
        ours, output = cold_python(OURS, *arguments, f"{work}/ours.mlpackage"), f"{work}/peer.mlpackage"
        if case["model"].endswith(".onnx"):
            return ours, cold([onnx2coreml, "-c", ONNX2COREML, *arguments, output])
        return ours, cold([sys.executable, Path(__file__).with_name("expert.py"), "coreml", folder, output])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--onnx2coreml", type=Path, default=sys.executable)
    options = parser.parse_args()
    rows, times, memories = [], [], []
    for case in options.cases:
        ours, peer = measured(case, options.onnx2coreml)
        costs = [f"{cost.seconds:.1f} s, {cost.megabytes:,.0f} MB" for cost in (ours, peer)]
        if peer.succeeded:
            times.append(ours.seconds / peer.seconds)
            memories.append(ours.megabytes / peer.megabytes)
            rows.append([case.name, *costs, f"{times[-1]:.2f}", f"{memories[-1]:.2f}"])
        else:
            rows.append([case.name, costs[0], f"fails: {peer.output.strip().splitlines()[-1][:80]}", "", ""])
    if len(times) > 1:
        rows.append(["geometric mean", "", "", ratio_text(times), ratio_text(memories)])
    print(table(["model", "nbconvert-kit", "peer", "time ratio", "memory ratio"], rows))


if __name__ == "__main__":
    main()
