"""Nothing hides a fault: not large values, a last softmax or threshold, another output, or an excuse."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compared import weights
from support.onnx_text import parsed

import nbconvert_kit as nk
from nbconvert_kit.verify.tolerances import allowance


def loaded(text, **values):
    return nk.load(parsed(text, 18, **{name: np.asarray(value) for name, value in values.items()}))


def verdict(build, right, wrong, samples=None):
    assert nk.compare(build(right), build(right), samples).verdict == "agrees"
    return nk.compare(build(right), build(wrong), samples).verdict


@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf])
@pytest.mark.parametrize("share", [0.1, 0.9])
def test_a_mask_hides_nothing(mask, share):
    bias = np.where(np.random.default_rng(0).random((40, 40)) < share, mask, 0).astype(np.float32)

    def build(gain):
        text = "g (float[40,8] x) => (float[40,40] y) { a = MatMul(x, w)  y = Add(a, bias) }"
        return loaded(text, w=weights(8, 40) * np.float32(gain), bias=bias)

    assert verdict(build, 1, 1.005) == "differs"


def test_a_price_does_not_hide_a_probability():
    def build(gain):
        text = "g (float[1,2] x) => (float[1,2] y) { s = Sigmoid(x)  y = Mul(s, units) }"
        return loaded(text, units=np.float32([1e6, gain]))

    assert verdict(build, 1, 1.01) == "differs"


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.floats(1e3, 1e30), st.integers(0, 99))
def test_one_large_value_adds_little_to_the_allowance_of_the_others(shape, large, seed):
    values = np.random.default_rng(seed).uniform(0.5, 1, shape)
    values.flat[seed % values.size] = large
    assert (np.broadcast_to(allowance(values), values.shape)[values < 2] <= 2e-3).all()


@pytest.mark.parametrize(
    ("step", "result"),
    [
        ("Softmax(a)", "float[1,4]"),
        ("Sigmoid(a)", "float[1,4]"),
        ("ArgMax<axis=1>(a)", "int64[1,1]"),
        ("Greater(a, zero)", "bool[1,4]"),
        ("Clip(a, zero, one)", "float[1,4]"),
    ],
)
def test_what_feeds_a_saturated_step_is_judged(step, result):
    def build(gain):
        text = f"g (float[1,4] x) => ({result} y) {{ a = MatMul(x, w)  y = {step} }}"
        return loaded(text, w=np.eye(4, dtype=np.float32) * gain, zero=np.float32(0), one=np.float32(1))

    samples = np.float32([[1, -1, -2, -3], [-3, -2, -1, 1]])
    comparison = nk.compare(build(500), build(510), samples)
    assert comparison.error == 0
    assert comparison.verdict == "differs"
    assert "computed from 'a', which differs by 2%" in comparison.reason


def test_a_quantize_node_loosens_only_what_it_feeds():
    def build(slope):
        text = f"""g (float[1,32] x) => (float[1,32] y, float[1,32] z) {{
            y = LeakyRelu<alpha={slope}>(x)  q = QuantizeLinear(x, s)  z = DequantizeLinear(q, s) }}"""
        return loaded(text, s=np.float32(0.1))

    comparison = nk.compare(build(0.2), build(0.21))
    assert [output.verdict for output in comparison.outputs] == ["differs", "agrees"]


def test_float16_does_not_hide_scores_beside_boxes():
    def build(case):
        sign, step = case
        text = f"""g (float[1,50,8] x) => (float[1,50,8] y) {{
            v = {step}(w)  a = MatMul(x, v)  s = Sigmoid(a)  y = Mul(s, units) }}"""
        matrix = weights(8, 8) * np.float32([1] * 4 + [sign] * 4)
        matrix = matrix if step == "Identity" else matrix.astype(np.float16)
        return loaded(text, w=matrix, units=np.float32([640] * 4 + [1] * 4))

    assert nk.compare(build((1, "Identity")), build((1, "Cast<to=1>"))).verdict == "agrees"
    assert verdict(build, (1, "Identity"), (-1, "Cast<to=1>")) == "differs"


def test_swapped_classes_are_no_tie():
    def build(order):
        text = """g (float[1,8] x) => (float[1,100] logits, float[1,1] best) {
            logits = MatMul(x, w)  best, index = TopK(logits, k) }"""
        return loaded(text, w=weights(8, 100)[:, order], k=[1])

    swapped = [0, 1, 2, 70, *range(4, 70), 3, *range(71, 100)]
    assert verdict(build, list(range(100)), swapped, weights(50, 8)) == "differs"


def test_values_on_an_edge_excuse_themselves_and_nothing_else():
    def build(case):
        gain, fault = case
        text = """g (float[1,4096] x) => (float[1,4096] y) {
            a = Mul(x, gain)  b = Floor(a)  c = Mod<fmod=1>(b, two)  y = Add(c, offset) }"""
        offset = np.zeros((1, 4096), np.float32)
        offset[0, :8] = fault
        return loaded(text, gain=np.float32(gain), two=np.float32(2), offset=offset)

    flipped = nk.compare(build((2000, 0)), build((2000.0005, 0)), weights(8, 4096))
    assert flipped.error >= 1
    assert flipped.verdict == "agrees"
    assert "ties or edges" in flipped.notes[0]
    assert verdict(build, (2000, 0), (2000.0005, 1000)) == "differs"


def test_large_integers_are_compared_exactly():
    def build(offset):
        return loaded("g (int64[8] x) => (int64[8] y) { y = Add(x, offset) }", offset=np.int64(offset))

    assert verdict(build, 2**60, 2**60 + 1) == "differs"


def test_a_random_output_leaves_the_others_judged():
    def build(op):
        text = f"""g (float[1,8] x) => (float[1,8] noise, float[1,8] y) {{
            noise = RandomNormalLike(x)  y = {op}(x) }}"""
        return loaded(text)

    same = nk.compare(build("Relu"), build("Relu"))
    assert [output.verdict for output in same.outputs] == ["unchecked", "agrees"]
    assert nk.compare(build("Relu"), build("Abs")).verdict == "differs"


@pytest.mark.parametrize("seed", range(4))
def test_peak_picking_converts_without_an_alarm(seed):
    text = """g (float[1,3,48,48] x) => (float[1,4,48,48] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1)  r = Relu(a)  b = Conv<pads=[1,1,1,1]>(r, w2)  heat = Sigmoid(b)
        most = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(heat)
        is_peak = Equal(heat, most)  keep = Cast<to=1>(is_peak)  y = Mul(heat, keep) }"""
    model = loaded(text, w1=weights(8, 3, 3, 3, seed=seed, scale=0.5), w2=weights(4, 8, 3, 3, scale=0.5))
    for target in ("tflite", "onnx"):
        assert model.convert(target).comparison.verdict == "agrees"


def test_nearly_dead_channels_do_not_tighten_the_others():
    values = weights(1, 8, 384)
    values[..., :6] *= 1e-6
    assert np.broadcast_to(allowance(values), values.shape)[..., 6:].min() > 5e-5


def test_terms_that_are_zero_but_for_rounding_raise_no_alarm():
    model = loaded("g (float[1,32,1] x) => (float[1,32,2] y) { y = DFT(x) }")
    assert model.convert("tflite").comparison.verdict == "agrees"


def test_float16_hides_neither_a_signal_on_an_offset_nor_two_swapped_classes():
    def build(matrix, offset):
        text = """g (float[1,8] x) => (float[1,9000] y) {
            v = Cast<to=1>(w)  a = MatMul(x, v)  y = Add(a, offset) }"""
        return loaded(text, w=matrix.astype(np.float16), offset=np.float32(offset))

    matrix = weights(8, 9000)
    assert verdict(partial(build, offset=1000), matrix, weights(8, 9000, seed=1)) == "differs"
    assert verdict(partial(build, offset=0), matrix, matrix[:, [1, 0, *range(2, 9000)]]) == "differs"


def test_small_weights_do_not_hide_the_effect_of_an_edit():
    text = """g (float[1,8] x) => (float[1,8] y) {
        v = Cast<to=1>(w)  a = MatMul(x, v)  [act] y = LeakyRelu<alpha=0.2>(a) }"""
    model = loaded(text, w=weights(8, 8).astype(np.float16))
    assert model.patch(nk.fixes.set_attribute("act", "alpha", 0.203)).comparison.verdict == "differs"


def test_a_saturated_sigmoid_that_is_scaled_up_raises_no_alarm():
    text = "g (float[1,8] x) => (float[1,2] y) { a = MatMul(x, w)  s = Sigmoid(a)  y = Mul(s, units) }"
    for seed in range(6):
        model = loaded(text, w=weights(8, 2, seed=seed, scale=0.1), units=np.float32([1e6, 1]))
        assert model.convert("tflite").comparison.verdict == "agrees"


@pytest.mark.parametrize("mean", ["GlobalAveragePool (r)", "ReduceMean <keepdims = 0> (r, axes)"])
def test_the_rounding_of_a_long_mean_excuses_only_itself(mean):
    def build(gain):
        text = f"""g (float[1, 3, 900, 900] x) => (y) {{
            c = Conv (x, w, b)  r = Relu (c)  m = {mean}  y = Mul (m, gain) }}"""
        values = {"w": weights(4, 3, 1, 1), "b": abs(weights(4, seed=1)), "axes": [2, 3]}
        return loaded(text, gain=np.float32(gain), **values)

    source, flat = build(1), np.zeros((1, 3, 900, 900), np.float32)
    samples = [weights(*flat.shape), flat]
    comparison = source.convert("tflite", samples=samples).comparison
    assert comparison.verdict == "agrees" and "long means" in " ".join(comparison.notes)
    assert nk.compare(source, build(1.001).convert("tflite", check=False), samples).verdict == "differs"
