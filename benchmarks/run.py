"""Sets up the peers and prints the main table: our time or memory over theirs, from one run.

python dev.py benchmark
"""

import statistics

import facenet
import peers
import to_tflite
from measure import cold_python, ratio_text, table

IMPORT_RUNS = 9


def _import_seconds(module: str) -> float:
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return statistics.median(float(cold_python(code).output) for _ in range(3))


def main() -> None:
    rows = to_tflite.measure(peers.corpus())
    warm = to_tflite.warm_ratios(peers.corpus())
    imports = [_import_seconds("nbconvert_kit") / _import_seconds("numpy") for _ in range(IMPORT_RUNS)]
    ratios = [
        *to_tflite.ratios(rows),
        ["ONNX to TFLite in a warm process: time", "onnx2tf", "0.2", ratio_text(warm)],
        *facenet.ratios(),
        ["`import nbconvert_kit`", "`import numpy`", "1.5", ratio_text(imports)],
    ]
    print(table(["work", "against", "goal", "ratio (range)"], ratios), to_tflite.details(rows), sep="\n\n")


if __name__ == "__main__":
    main()
