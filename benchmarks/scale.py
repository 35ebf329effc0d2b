"""Memory on a 3 GB model, and how time grows on ten times the nodes.

python benchmarks/scale.py memory [WORK ...] [--source KIND]
python benchmarks/scale.py nodes [WORK ...] [--source KIND] [--runs 3] [--nodes 5000] [--branches]
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import scale_models
from measure import Cost, cold_python, table

TINY_NODE_COUNT = 24

# A warm time counts from after a tiny model has taken the same path, so it holds no imports.
PROGRAM = """
import sys, time, nbconvert_kit as nk
work, folder, *paths = sys.argv[1:]
for path in paths:
    start, model = time.perf_counter(), nk.load(path)
    if work == "summary":
        outcome = f"{model.summary().multiply_adds:,} multiply-adds, {len(model.diagnose())} findings"
    elif work == "repair":
        outcome = model.patch().save(f"{folder}/repaired") and "saved"
    else:
        try:
            converted = model.convert(work)
            suffix = {"coreml": ".mlpackage", "keras": ".keras"}.get(work, "")
            converted.save(f"{folder}/{work}{suffix}")
            outcome = converted.comparison.verdict
        except nk.ModelError as error:
            outcome = "refused: " + " ".join(str(error).split())[:120]
    print(f"{time.perf_counter() - start}|{outcome}")
"""


class Run(NamedTuple):
    """`cost` is the whole process's. The others are the last model's."""

    cost: Cost
    seconds: float
    outcome: str


def measured(work: str, *paths: Path) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        cost = cold_python(PROGRAM, work, folder, *paths)
    seconds, outcome = cost.output.splitlines()[-1].split("|", 1)
    return Run(cost, float(seconds), outcome)


def memory(folder: Path, source: str, works: list[str]) -> str:
    path, size, rows = scale_models.large(folder, source), scale_models.LARGE_MEGABYTES, []
    for work in works:
        cost, seconds, outcome = measured(work, path)
        figures = f"{cost.megabytes:,.0f}", f"{cost.megabytes / size:.2f}", f"{seconds:.1f}"
        rows.append((work, *figures, outcome))
    return table((f"{size:,.0f} MB, {source}", "peak MB", "times its size", "seconds", "outcome"), rows)


def nodes(folder: Path, source: str, works: list[str], runs: int, count: int, branches: bool) -> str:
    """Each time is the shortest of `runs`."""
    counts = (count, 10 * count)
    tiny = scale_models.long(folder, source, TINY_NODE_COUNT, branches=branches)
    paths = [scale_models.long(folder, source, count, branches=branches) for count in counts]
    rows = []
    for work in works:
        few, many = ([measured(work, tiny, path) for _ in range(runs)] for path in paths)
        cold = [min(run.cost.seconds for run in tries) for tries in (few, many)]
        warm = [min(run.seconds for run in tries) for tries in (few, many)]
        ratios = (f"{long / short:.1f}" for short, long in (cold, warm))
        rows.append((work, *ratios, *(f"{seconds:.1f}" for seconds in warm), many[0].outcome))
    times = (f"warm seconds at {count:,}" for count in counts)
    return table((source, "cold ratio", "warm ratio", *times, "outcome"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("memory", "nodes"))
    parser.add_argument("works", nargs="*", metavar="WORK", help='a target, "summary" or "repair"')
    parser.add_argument("--source", choices=scale_models.NODES_PER_BLOCK, default="onnx")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--nodes", type=int, default=5_000, help="in the smaller of the two models")
    parser.add_argument("--branches", action="store_true", help="gates and long skips in place of a chain")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch), options.source, options.works or ["summary", "onnx"]
        print(
            memory(*job)
            if options.what == "memory"
            else nodes(*job, options.runs, options.nodes, options.branches)
        )
