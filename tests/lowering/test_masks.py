"""Attention masks and PyTorch's guard against NaN, against onnxruntime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lowered import converted, normal, operators, parsed
from support.random_graphs import run_onnx

import nbconvert_kit as nk

LENGTH = 4
MASKINGS = {
    "none": "logits = Identity (scores)",
    "added": "mask = Where (keep, zero, filling) logits = Add (scores, mask)",
    "selected": "logits = Where (keep, scores, filling)",
    "filled": "hide = Not (keep) logits = Where (hide, filling, scores)",
    "given": "logits = Add (scores, bias)",
    "stored": "logits = Add (scores, causal)",
}
GUARDS = {True: "bad = IsNaN (weights) safe = Where (bad, zero, weights)", False: "safe = Identity (weights)"}
FILLINGS = (-np.inf, np.finfo(np.float32).min, -1e4)


def attention(masking, filling, is_guarded):
    text = f"""g (float[1,2,4,4] x, bool[1,1,4,4] keep, float[1,1,4,4] bias) => (float[1,2,4,4] y) {{
        scores = MatMul (x, x)
        {MASKINGS[masking]}
        weights = Softmax (logits)
        {GUARDS[is_guarded]}
        y = MatMul (safe, x)
    }}"""
    causal = np.triu(np.full((LENGTH, LENGTH), filling, np.float32), 1)
    return parsed(text, zero=np.float32(0), filling=np.float32(filling), causal=causal)


@settings(max_examples=60)
@given(
    st.sampled_from(list(MASKINGS)),
    st.sampled_from(FILLINGS),
    st.booleans(),
    st.sampled_from([None, "gpu"]),
    st.integers(0, 99),
)
def test_every_row_is_as_in_the_source_even_if_it_is_wholly_masked(
    masking, filling, is_guarded, device, seed
):
    model = attention(masking, filling, is_guarded)
    keep = normal(1, 1, LENGTH, LENGTH, seed=seed) > 0
    keep[..., 0, :] = False
    bias = np.where(keep, 0, filling).astype(np.float32)
    feeds = {"x": normal(1, 2, LENGTH, LENGTH, seed=seed), "keep": keep, "bias": bias}
    [actual] = nk.load(model).convert("tflite", check=False, device=device).run(feeds).values()
    np.testing.assert_allclose(actual, run_onnx(model, feeds)[0], atol=3e-3 if filling == -1e4 else 1e-5)


@pytest.mark.parametrize("masking", ["none", "stored"])
def test_the_guard_is_gone_where_no_row_can_be_wholly_masked(masking):
    assert operators(attention(masking, -np.inf, True)).keys() <= {"MatMul", "Add", "Softmax"}


@pytest.mark.parametrize("counts", [[1, 0, 1, 0], [0, 0, 0, 0], [2, 1, 2, 0]])
def test_a_mask_from_integers_is_as_in_the_source_whatever_they_are(counts):
    text = """g (float[1,4,4] x, int64[1,1,4] counts) => (float[1,4,4] y) {
        scores = MatMul (x, x)
        kept = Cast <to = 1> (counts)
        hidden = Sub (one, kept)
        mask = Mul (hidden, lowest)
        logits = Add (scores, mask)
        y = Softmax (logits)
    }"""
    model = parsed(text, one=np.float32(1), lowest=np.finfo(np.float32).min)
    feeds = {"x": normal(1, 4, 4), "counts": np.array([[counts]])}
    [actual] = nk.load(model).convert("tflite", check=False, device="gpu").run(feeds).values()
    np.testing.assert_allclose(actual, run_onnx(model, feeds)[0], atol=1e-6)


def test_by_default_a_mask_hides_scores_of_any_size():
    keep = np.tri(LENGTH, dtype=bool)[None, None]
    feeds = {"x": normal(1, 2, 4, 4) * 1e3, "keep": keep, "bias": normal(1, 1, 4, 4)}
    converted(attention("added", -np.inf, False), feeds)


def test_a_huge_factor_on_real_numbers_is_no_mask():
    text = """g (float[2,4] x, float[2,4] distance) => (float[2,4] y) {
        sharp = Mul (distance, factor)
        logits = Add (x, sharp)
        y = Softmax (logits)
    }"""
    model = parsed(text, factor=np.float32(-1e30))
    feeds = {"x": normal(2, 4), "distance": normal(2, 4, seed=1) * np.float32(1e-30)}
    [actual] = nk.load(model).convert("tflite", check=False, device="gpu").run(feeds).values()
    np.testing.assert_allclose(actual, run_onnx(model, feeds)[0], atol=1e-6)
