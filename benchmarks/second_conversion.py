"""A second precision or target of one Model: its time over that of the first conversion, to float32 TFLite.

    python benchmarks/second_conversion.py [CASE_FOLDER...]

Each pair runs in a new process. The times leave out loading and saving, and include the checks.
"""

import json
import sys
from pathlib import Path

import peers
from measure import cold_python, ratio_text, table

SECOND = {
    "TFLite, float16": ("tflite", "float16"),
    "TFLite, int8 weights": ("tflite", "int8-weights"),
    "ONNX": ("onnx", "float32"),
    "Core ML": ("coreml", "float32"),
}
PROGRAM = """
import json, sys, time
import nbconvert_kit as nk
path, shapes, *second = sys.argv[1:]
model = nk.load(path, inputs=json.loads(shapes))
for target, precision in [("tflite", "float32"), second]:
    start = time.perf_counter()
    model.convert(target, precision=precision)
    print("\\nseconds", time.perf_counter() - start)
"""


def both_times(case: Path, target: str, precision: str) -> list[float]:
    shapes = json.loads((case / "case.json").read_text())["inputs"]
    cost = cold_python(PROGRAM, case / "model.onnx", json.dumps(shapes), target, precision)
    return cost.printed_seconds


if __name__ == "__main__":
    cases = [Path(name) for name in sys.argv[1:]] or peers.corpus()
    rows = {case.name: [both_times(case, *second) for second in SECOND.values()] for case in cases}
    details = [
        [name, *(f"{second:.2f} / {first:.2f}" for first, second in row)] for name, row in rows.items()
    ]
    ratios = [
        ratio_text(second / first for first, second in column) for column in zip(*rows.values(), strict=True)
    ]
    print(table(["second / first, s", *SECOND], [*details, ["ratio", *ratios]]))
