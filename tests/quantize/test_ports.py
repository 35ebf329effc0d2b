"""Integer inputs and outputs, fed and read with nothing but the scales that the saved file states."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.onnx_text import normal, parsed, run

import nbconvert_kit as nk
from nbconvert_kit.core.translation import Request
from nbconvert_kit.formats.tflite.quantized.kernels import float_operators
from nbconvert_kit.formats.tflite.quantizer import shrinker_for
from nbconvert_kit.quantize.plans import Level

SAMPLES = [{"x": normal(1, 8, 6, 6, seed=seed)} for seed in range(8)]


def network(tail="y = Relu (b)"):
    text = f"net (float[1, 8, 6, 6] x) => (y) {{ a = Conv (x, w) b = Conv (a, v) {tail} }}"
    return parsed(text, 20, w=normal(32, 8, 3, 3) / 8, v=normal(16, 32, 1, 1, seed=1) / 6)


def through_integers(path, dtype, **feeds):
    runner = Interpreter(str(path)).get_signature_runner()
    stored = {}
    for name, details in runner.get_input_details().items():
        assert details["dtype"] == dtype
        scale, zero_point = details["quantization"]
        limits = np.iinfo(dtype)
        stored[name] = (np.rint(feeds[name] / scale) + zero_point).clip(limits.min, limits.max).astype(dtype)
    results = runner(**stored)
    for name, details in runner.get_output_details().items():
        scale, zero_point = details["quantization"]
        if scale:
            assert details["dtype"] == dtype
            results[name] = (results[name].astype(np.float32) - zero_point) * scale
    return results


def in_onnxruntime(source, **feeds):
    source.graph.output[0].CopyFrom(nk.load(source).convert("onnx", check=False).native.graph.output[0])
    return run(source, **feeds)[0]


@pytest.mark.parametrize("io", ["int8", "uint8"])
@pytest.mark.parametrize("tail", ["y = Relu (b)", "y = Sin (b)"])
def test_tflite_takes_and_gives_integers(tmp_path, io, tail):
    small = nk.load(network(tail)).convert("tflite", io=io, samples=SAMPLES)
    found = through_integers(small.save(tmp_path / "m.tflite"), np.dtype(io), **SAMPLES[0])["y"]
    np.testing.assert_allclose(found, in_onnxruntime(network(tail), **SAMPLES[0]), atol=0.12)
    assert bool(float_operators(small.file)) == ("Sin" in tail)


@pytest.mark.parametrize(("target", "io"), [("onnx", "int8"), ("onnx", "uint8"), ("tensorrt", "int8")])
def test_onnx_takes_and_gives_integers(target, io):
    small = nk.load(network()).convert(target, io=io, samples=SAMPLES)
    assert [(spec.name, spec.dtype) for spec in small.inputs + small.outputs] == [("x", io), ("y", io)]
    steps = small.file.quantization
    [found] = run(small.native, x=steps["x"].quantize(SAMPLES[0]["x"], io))
    np.testing.assert_allclose(
        steps["y"].dequantize(found), in_onnxruntime(network(), **SAMPLES[0]), atol=0.12
    )


@pytest.mark.parametrize("target", ["tflite", "onnx"])
def test_state_comes_out_in_the_steps_that_it_goes_in(target):
    text = """net (float[1, 32] x, float[1, 32] h) => (float[1, 32] h_next) {
        a = MatMul (h, w) h_next = Add (a, x)
    }"""
    samples = [{"x": normal(1, 32, seed=seed), "h": normal(1, 32, seed=9 + seed) / 4} for seed in range(4)]
    model = nk.load(parsed(text, w=normal(32, 32) / 12))
    steps = model.convert(target, io="int8", samples=samples, check=False).file.quantization
    assert steps["h"].is_same(steps["h_next"])


def test_a_mask_is_no_integer_output():
    text = "net (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) { y = Mul (x, huge) }"
    with pytest.raises(nk.ModelError, match="8 bits can't hold 'y'"):
        nk.load(parsed(text, huge=np.float32(1e9))).convert("tflite", io="int8", samples=SAMPLES)


@pytest.mark.parametrize(
    "tail",
    [
        "y = HardSigmoid (b)",
        "y = HardSwish (b)",
        "y = Gelu (b)",
        "c = Abs (b) d = Elu (b) y = Max (c, d)",
        "c = Softmax (b) y = MatMul (c, b)",
        "c = Mul (b, b) y = ReduceSum (c)",
        "c = Sigmoid (b) d = Exp (c) y = Mul (c, d)",
        "c = Tanh (b) d = Less (b, c) y = Where (d, b, c)",
    ],
)
def test_integer_only(tmp_path, tail):
    request = Request("int8", SAMPLES, io="int8", device="npu")
    shrinker = shrinker_for(nk.load(network(tail)).file, request, {})
    file = shrinker.write({layer.name: Level.INT8 for layer in shrinker.layers}).file
    file.save(tmp_path / "m.tflite")
    assert [operator.op for operator in float_operators(file)] == []
    expected = in_onnxruntime(network(tail), **SAMPLES[0])
    found = through_integers(tmp_path / "m.tflite", np.int8, **SAMPLES[0])["y"]
    assert abs(found - expected).max() < 0.05 * abs(expected).max()


def test_a_pad_does_not_break_the_chain_of_int8_convolutions_in_onnx():
    text = """net (float[1, 8, 6, 6] x) => (float[1, 16, 7, 4] y) {
        a = Conv (x, w) b = Relu (a) pads = Concat <axis = 0> (before, after) c = Pad (b, pads)
        y = Conv <pads = [0, 1, 1, 0]> (c, v)
    }"""
    amounts = {"before": np.array([0, 0, 1, 0]), "after": np.array([0, 0, 3, 1])}
    source = parsed(text, w=normal(32, 8, 3, 3) / 8, v=normal(16, 32, 3, 3) / 17, **amounts)
    small = nk.load(source).convert("onnx", precision="int8", samples=SAMPLES)
    assert "Pad" not in small.summary().op_counts
    np.testing.assert_allclose(run(small.native, **SAMPLES[0])[0], run(source, **SAMPLES[0])[0], atol=0.08)


def test_tflite_gives_an_input_back_in_integers(tmp_path):
    source = parsed(
        "net (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] x, float[1, 8, 6, 6] y) { y = Relu (x) }"
    )
    small = nk.load(source).convert("tflite", io="int8", samples=SAMPLES)
    assert [spec.dtype for spec in small.outputs] == [np.int8, np.int8]
    found = through_integers(small.save(tmp_path / "m.tflite"), np.dtype("int8"), **SAMPLES[0])
    np.testing.assert_allclose(found["x"], SAMPLES[0]["x"], atol=0.02)


def test_onnx_gives_a_constant_output_in_integers():
    text = """net (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y, float[2] anchors) {
        y = Relu (x) anchors = Constant <value = float[2] {1, 2}> ()
    }"""
    small = nk.load(parsed(text)).convert("onnx", io="int8", samples=SAMPLES)
    steps = small.file.quantization
    _, anchors = run(small.native, x=steps["x"].quantize(SAMPLES[0]["x"], "int8"))
    np.testing.assert_allclose(steps["anchors"].dequantize(anchors), [1, 2], atol=0.01)
