"""Runs ONNX's operator tests, random graphs and whole models on LiteRT's GPU accelerator.

    python benchmarks/devices.py operators [--device gpu] [--only REGEX]
    python benchmarks/devices.py random [--device gpu] [--count 300]
    python benchmarks/devices.py models [--device gpu] FOLDER...

Without --device, the default conversion is run. It needs a Vulkan driver or Chromium. Each outcome is one of:

whole    right, with every operator on the GPU
split    right, with some operators on the CPU
refused  by the rules, the GPU can't run a file with an empty tensor, or sizes that depend on the data
wrong    a result is off by more than 0.1% of its largest value, or the accelerator fails
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import conformance
import numpy as np
import onnx

import nbconvert_kit as nk
from nbconvert_kit.formats.tflite.devices import gpu

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.random_graphs import RandomGraph

TOLERANCE = 1e-3
RANDOM_STEPS = 10


class Case(NamedTuple):
    name: str
    source: nk.Model
    inputs: Sequence[np.ndarray]
    expected: Sequence[np.ndarray]


def operator_tests(options: argparse.Namespace) -> Iterator[Case]:
    for test in conformance.cases():
        if re.search(options.only, test.name):
            model, inputs = conformance.with_constants(test)
            outputs = test.data_sets[0][1]
            expected = [
                onnx.numpy_helper.to_array(y) if isinstance(y, onnx.TensorProto) else y for y in outputs
            ]
            yield Case(test.name, nk.load(model), inputs, expected)


def random_graphs(options: argparse.Namespace) -> Iterator[Case]:
    for seed in range(options.count):
        graph = RandomGraph(seed, RANDOM_STEPS)
        yield Case(f"seed {seed}", nk.load(graph.model), list(graph.feeds.values()), graph.expected)


def models(options: argparse.Namespace) -> Iterator[Case]:
    for folder in options.folders:
        for path in sorted(folder.rglob("case.json")):
            facts, arrays = json.loads(path.read_text()), np.load(path.with_name("io.npz"))
            source = nk.load(path.parent / facts["model"], inputs=facts["inputs"], outputs=facts["outputs"])
            inputs = [arrays[f"in:{spec.name}"] for spec in source.inputs]
            expected = [arrays[f"out:{spec.name}"] for spec in source.outputs]
            yield Case(path.parent.name, source.patch(), inputs, expected)


def is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1e-6)
    allowed = TOLERANCE * largest if expected.dtype.kind == "f" else 0
    return np.allclose(actual.reshape(expected.shape), expected, rtol=0, atol=allowed, equal_nan=True)


def judge(case: Case, device: str | None) -> tuple[str, str]:
    """The outcome, and why."""
    try:
        file = case.source.convert("tflite", check=False, device=device).file
    except nk.ModelError:
        return "not converted", ""
    violations = list(gpu.RULES.violations(file))
    if any(violation.is_fatal for violation in violations):
        return "refused", ""
    runtime = gpu.accelerator(file)
    if runtime is None:
        sys.exit("This needs a Vulkan driver or Chromium.")
    feeds = {spec.name: np.asarray(x, spec.dtype) for spec, x in zip(file.inputs, case.inputs, strict=False)}
    try:
        placement = runtime.placement()
        [results] = runtime.run_saved([feeds])
    except nk.ModelError as error:
        return "wrong", str(error)
    for spec, expected in zip(file.outputs, case.expected, strict=True):
        if not is_close(results[spec.name], np.asarray(expected)):
            return "wrong", spec.name
    if device and bool(placement.on_cpu) != bool(violations):
        return "not as the rules say", f"{placement.reasons[:1]} {violations[:1]}"
    return (
        ("split", f"{placement.on_cpu} of {len(file.main.operators)}") if placement.on_cpu else ("whole", "")
    )


def main() -> None:
    sources = {"operators": operator_tests, "random": random_graphs, "models": models}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", choices=sources)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--device", choices=["gpu"])
    parser.add_argument("--only", default="", help="a regular expression for test names")
    parser.add_argument("--count", type=int, default=300)
    options = parser.parse_intermixed_args()
    outcomes: Counter[str] = Counter()
    for case in sources[options.cases](options):
        outcome, reason = judge(case, options.device)
        outcomes[outcome] += 1
        if options.cases == "models" or outcome in ("wrong", "not as the rules say"):
            print(f"{case.name:40} {outcome} {' '.join(reason.split())[:200]}", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main()
