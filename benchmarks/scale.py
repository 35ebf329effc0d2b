"""Memory on a 3 GB model, and how time grows from 5,000 to 50,000 nodes.

python benchmarks/scale.py memory [TARGET ...]
python benchmarks/scale.py nodes [TARGET ...]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from measure import Cost, cold_python, table
from onnx import TensorProto, helper, numpy_helper

LARGE_WIDTH, LARGE_LAYERS = 4096, 45
NODE_COUNTS = (5_000, 50_000)

# A warm time counts from after a tiny model has taken the same path, so it holds no imports.
PROGRAM = """
import sys, time, nbconvert_kit as nk
work, folder, *paths = sys.argv[1:]
for path in paths:
    start, model = time.perf_counter(), nk.load(path)
    if work == "summary":
        outcome = f"{model.summary().multiply_adds:,} multiply-adds, {len(model.diagnose())} findings"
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


def write_chain(path: Path, nodes: list, weights: list, width: int) -> Path:
    ends = (nodes[0].input[0], nodes[-1].output[0])
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width]) for name in ends)
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())
    return path


def large_model(folder: Path) -> Path:
    shape = (LARGE_WIDTH, LARGE_WIDTH)
    matrix = np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(LARGE_WIDTH**0.5)
    nodes, weights = [], []
    with (folder / "weights.bin").open("wb") as file:
        for n in range(LARGE_LAYERS):
            weight = TensorProto(name=f"w{n}", dims=shape, data_type=TensorProto.FLOAT)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (
                ("location", "weights.bin"),
                ("offset", file.tell()),
                ("length", matrix.nbytes),
            ):
                weight.external_data.add(key=key, value=str(value))
            np.roll(matrix, n, axis=0).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"m{n}"]))
            nodes.append(helper.make_node("Tanh", [f"m{n}"], [f"x{n + 1}"]))
    return write_chain(folder / "large.onnx", nodes, weights, LARGE_WIDTH)


def long_model(folder: Path, count: int) -> Path:
    """Residual blocks with small weights, so that the output still depends on the input."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for n in range(count // 4):
        weights.append(numpy_helper.from_array(random.normal(0, 1e-3, (8, 8)).astype("f4"), f"w{n}"))
        weights.append(numpy_helper.from_array(random.normal(0, 1e-3, 8).astype("f4"), f"b{n}"))
        nodes += [
            helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"m{n}"]),
            helper.make_node("Add", [f"m{n}", f"b{n}"], [f"a{n}"]),
            helper.make_node("Tanh", [f"a{n}"], [f"t{n}"]),
            helper.make_node("Add", [f"x{n}", f"t{n}"], [f"x{n + 1}"]),
        ]
    return write_chain(folder / f"long{count}.onnx", nodes, weights, 8)


def measured(work: str, *paths: Path) -> tuple[Cost, float, str]:
    """The cost of the whole process, and the last model's seconds and outcome."""
    with tempfile.TemporaryDirectory() as folder:
        cost = cold_python(PROGRAM, work, folder, *paths)
    seconds, outcome = cost.output.splitlines()[-1].split("|", 1)
    return cost, float(seconds), outcome


def memory(folder: Path, works: list[str]) -> str:
    path, rows = large_model(folder), []
    size = (folder / "weights.bin").stat().st_size / 1e6
    for work in works or ("summary", "onnx", "coreml", "tflite"):
        cost, seconds, outcome = measured(work, path)
        rows.append(
            (work, f"{cost.megabytes:,.0f}", f"{cost.megabytes / size:.2f}", f"{seconds:.1f}", outcome)
        )
    return table((f"{size:,.0f} MB model", "peak MB", "times its size", "seconds", "outcome"), rows)


def nodes(folder: Path, works: list[str]) -> str:
    tiny, *paths = (long_model(folder, count) for count in (8, *NODE_COUNTS))
    rows = []
    for work in works or ("summary", "onnx", "tensorrt", "tflite", "coreml"):
        (short, few, _), (long, many, outcome) = (measured(work, tiny, path) for path in paths)
        ratios = f"{many / few:.1f}", f"{long.seconds / short.seconds:.1f}"
        rows.append((work, f"{few:.2f}", f"{many:.2f}", *ratios, outcome))
    times = (f"warm seconds at {count:,} nodes" for count in NODE_COUNTS)
    return table(("work", *times, "warm ratio", "cold ratio", "outcome"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("memory", "nodes"))
    parser.add_argument("works", nargs="*", metavar="TARGET", help='a target, or "summary"')
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print({"memory": memory, "nodes": nodes}[options.what](Path(scratch), options.works))
