"""Branches and loops become Python's own. onnxruntime gives the expected values."""

import numpy as np
import pytest
from support.lowered import normal, parsed
from support.random_graphs import run_onnx
from support.source_code import assert_passes_ruff, assert_same_results, run_module, saved

import nbconvert_kit as nk

pytest.importorskip("torch")

SCAN = """g (float[T,3] x, float[3] start) => (float[3] last, float[T,3] steps) {
    last, steps = Scan <num_scan_inputs = 1, body = step (float[3] h, float[3] row)
            => (float[3] next, float[3] out) {
        mixed = MatMul (h, w)
        total = Add (mixed, row)
        next = Tanh (total)
        out = Neg (h)
    }> (start, x)
}"""
SWAPPING = """g (float[3] x) => (float[3] a, float[3] b) {
    yes = Constant <value = bool {1}> ()
    a, b = Loop ("", yes, x, w0) <body = step (int64 i, bool go, float[3] p, float[3] q)
            => (bool again, float[3] p2, float[3] q2) {
        p2 = Identity (q)
        size = Abs (p)
        q2 = Add (size, q)
        most = ReduceMax <keepdims = 0> (q2)
        limit = Constant <value = float {50}> ()
        again = Less (most, limit)
    }>
}"""
BRANCH = """g (float[N,3] x) => (float[N,3] y) {
    total = ReduceSum <keepdims = 0> (x)
    zero = Constant <value = float {0}> ()
    positive = Greater (total, zero)
    y = If (positive) <
        then_branch = yes () => (float[N,3] a) { a = MatMul (x, w) },
        else_branch = no () => (float[N,3] b) { m = MatMul (x, w) b = Sub (x, m) }>
}"""


def written(text, folder, **weights):
    model = parsed(text, **weights)
    script, code = saved(nk.load(model).convert("torch"), folder)
    return model, script["load"](), code


def test_a_scan_is_a_for_loop_that_collects_its_rows(tmp_path):
    model, module, code = written(SCAN, tmp_path, w=normal(3, 3))
    assert "for step in range(" in code and ".append(" in code
    for length in (1, 40):
        feeds = {"x": normal(length, 3), "start": normal(3)}
        assert_same_results(run_module(module, *feeds.values()), run_onnx(model, feeds))
    assert run_module(module, normal(0, 3), normal(3))[1].shape == (0, 3)
    assert_passes_ruff(tmp_path / "net.py")


def test_a_while_loop_assigns_all_its_state_at_once(tmp_path):
    model, module, code = written(SWAPPING, tmp_path, w0=np.float32([1, 2, 3]))
    assert "while running:" in code
    for scale in (0.1, 100):
        x = normal(3) * np.float32(scale)
        assert_same_results(run_module(module, x), run_onnx(model, {"x": x}))


def test_both_branches_call_one_layer(tmp_path):
    model, module, code = written(BRANCH, tmp_path, w=normal(3, 3))
    assert "else:" in code and len(list(module.parameters())) == 1
    for x in (np.abs(normal(2, 3)), -np.abs(normal(2, 3))):
        assert_same_results(run_module(module, x), run_onnx(model, {"x": x}))
