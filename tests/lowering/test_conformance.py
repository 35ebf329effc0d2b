"""A seeded part of ONNX's own operator tests; benchmarks/conformance.py runs them all."""

import random

import conformance
import pytest


@pytest.fixture(scope="module")
def cases():
    return conformance.cases()


@pytest.mark.parametrize(
    ("target", "count", "share"),
    [("tflite", 600, 0.9), ("coreml", 100, 0.85), ("tensorflow", 30, 0.9), ("keras", 30, 0.85)],
)
def test_operator_tests_pass_or_are_refused(cases, target, count, share):
    outcomes = {case.name: conformance.judge(case, target) for case in random.Random(0).sample(cases, count)}
    assert {name: found for name, found in outcomes.items() if found[0] not in ("passed", "refused")} == {}
    assert sum(outcome == "passed" for outcome, _ in outcomes.values()) >= share * count
