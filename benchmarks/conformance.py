"""Runs ONNX's own operator tests through each target.

    python benchmarks/conformance.py --to tflite,keras [--only REGEX] [--write docs/operators.md]

The tests used are those whose tensors are all float32, int32, int64 or bool, without the
`_expanded` twins. Inputs after the first are bound as constants, as they are in real models.
"""

import argparse
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from measure import table
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.loader import load_model_tests

import nbconvert_kit as nk
from nbconvert_kit.formats.registry import TITLES

PLAIN_TYPES = {onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL}
TOLERANCE = 2e-4
"""The largest difference over the largest expected magnitude."""
_CORRECTED_LATER = "test_maxunpool_export_with_output_shape"
TABLE_MARK = "<!-- The tables below are generated. -->"


def cases() -> list[Any]:
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
        if found[0].model is None:  # onnx 1.22 lists them as files
            # Its expected value for this one is not what onnxruntime gives.
            found = [case for case in collect_testcases(None) if case.name != _CORRECTED_LATER]
    return [
        case
        for case in found
        if "_expanded" not in case.name
        and all(
            v.type.tensor_type.elem_type in PLAIN_TYPES
            for v in [*case.model.graph.input, *case.model.graph.output]
        )
    ]


def operator_of(case: Any) -> str:
    return str(case.model.graph.node[-1].op_type)


def _array(value: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _difference(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if actual.shape != expected.shape and not (
        expected.shape == () and actual.shape == (1,)
    ):  # Core ML has no scalars
        return f"shape {actual.shape}, not {expected.shape}"
    actual, finite = actual.reshape(expected.shape), np.isfinite(expected)
    allowed = TOLERANCE * np.abs(expected[finite]).max(initial=1e-6) if expected.dtype.kind == "f" else 0
    if np.allclose(actual, expected, rtol=0, atol=allowed, equal_nan=True):
        return None
    return f"{actual.ravel()[:6]}, not {expected.ravel()[:6]}"


def with_constants(case: Any) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    """A test's model with all inputs after the first bound, and the values of the inputs that are left."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = [_array(value) for value in case.data_sets[0][0]]
    for info, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
    del model.graph.input[1:]
    return model, inputs[:1]


def judge(case: Any, target: str) -> tuple[str, str]:
    """ "passed", "refused", "wrong" or "crashed", and why. The product's own check is off."""
    model, inputs = with_constants(case)
    expected = [_array(value) for value in case.data_sets[0][1]]
    try:
        source = nk.load(model)
        # Training mode is what such a test asks for.
        kept = [fix for finding in source.diagnose() for fix in finding.fixes[1:2]]
        converted = (source.patch(*kept) if kept else source).convert(target, check=False)
    except nk.ModelError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    try:
        results = converted.run(
            {spec.name: value for spec, value in zip(converted.inputs, inputs, strict=False)}
        )
    except nk.ModelError as error:
        return "wrong", str(error)
    for spec, value in zip(converted.outputs, expected, strict=True):
        if problem := _difference(np.asarray(results[spec.name]), value):
            return "wrong", f"{spec.name}: {problem}"
    return "passed", ""


def tables(chosen: Sequence[Any], outcomes: Mapping[str, Sequence[str]]) -> str:
    titles = [TITLES[target] for target in outcomes]
    totals = [
        [
            kind,
            *(f"{found.count(kind):,} ({found.count(kind) / len(found):.1%})" for found in outcomes.values()),
        ]
        for kind in ("passed", "refused", "wrong", "crashed")
    ]
    by_operator = defaultdict(list)
    for case, *results in zip(chosen, *outcomes.values(), strict=True):
        by_operator[operator_of(case)].append(results)
    passed = {
        op: [column.count("passed") for column in zip(*rows, strict=True)]
        for op, rows in sorted(by_operator.items())
    }
    partial = [
        [op, len(by_operator[op]), *counts]
        for op, counts in passed.items()
        if min(counts) < len(by_operator[op])
    ]
    whole = [op for op, counts in passed.items() if min(counts) == len(by_operator[op])]
    return "\n\n".join(
        [
            table([f"of {len(chosen):,} tests", *titles], totals),
            "Operators with a test that some target doesn't pass:",
            table(["operator", "tests", *titles], partial),
            f"Every test passes on every target for: {', '.join(whole)}.\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--to", default="tflite,tensorflow,keras,coreml,torch")
    parser.add_argument("--only", default="", help="a regular expression for test names")
    parser.add_argument("--write", type=Path, help="the page whose tables to replace")
    options = parser.parse_args()
    chosen = [case for case in cases() if re.search(options.only, case.name)]
    outcomes: dict[str, list[str]] = {}
    for target in options.to.split(","):
        for case in chosen:
            outcome, reason = judge(case, target)
            outcomes.setdefault(target, []).append(outcome)
            if outcome != "passed":
                print(target, outcome, case.name, " ".join(reason.split())[:220], flush=True)
        print(target, dict(Counter(outcomes[target])), flush=True)
    if options.write:
        prose = options.write.read_text().partition(TABLE_MARK)[0]
        options.write.write_text(f"{prose}{TABLE_MARK}\n\n{tables(chosen, outcomes)}")


if __name__ == "__main__":
    main()
