"""Each precision, run in the target's own runtime and held against the float32 source in onnxruntime."""

from unittest import mock

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from support.onnx_text import normal, parsed, run
from support.tflite_files import in_litert

import nbconvert_kit as nk
from nbconvert_kit.quantize import by_rows
from nbconvert_kit.quantize.weight import Weight


def network(opset=17, first=None, bias=None):
    text = """net (float[n, 16, 8, 8] x) => (float[n, 40] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        b = Relu (a)
        c = Conv <pads = [1, 1, 1, 1], group = 64> (b, w2)
        d = Add (c, b)
        e = Concat <axis = 1> (d, b)
        f = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (e)
        g = ConvTranspose <strides = [2, 2]> (f, w3)
        h = Flatten (g)
        y = Gemm <transB = 1> (h, w4, b4)
    }"""
    weights = {
        "w1": normal(64, 16, 3, 3) / 12 if first is None else first,
        "b1": normal(64) if bias is None else bias,
    }
    weights |= {"w2": normal(64, 1, 3, 3) / 3, "w3": normal(128, 16, 2, 2) / 12}
    return parsed(text, opset, w4=normal(40, 1024) / 32, b4=normal(40), **weights)


SAMPLES = [{"x": normal(1, 16, 8, 8, seed=seed)} for seed in range(12)]


def result_of(model, folder, **feeds):
    if model.format == "onnx":
        return run(model.native, **feeds)[0]
    return in_litert(model.save(folder / "model.tflite"), **feeds)["y"]


def error(expected, actual):
    return abs(expected - actual).max() / abs(expected).max()


@pytest.mark.parametrize("target", ["tflite", "onnx", "tensorrt"])
@pytest.mark.parametrize(
    ("precision", "smaller", "tolerance"),
    [("float16", 1.9, 2e-3), ("int8-weights", 3.4, 0.02), ("int8", 3.4, 0.05)],
)
def test_smaller_with_the_same_interface(tmp_path, target, precision, smaller, tolerance):
    source, x = network(opset=11), normal(3, 16, 8, 8, seed=99)
    small = nk.load(source).convert(target, precision=precision, samples=SAMPLES)
    assert source.ByteSize() / small.file.size > smaller
    assert [(spec.name, spec.dtype) for spec in small.inputs + small.outputs] == [
        ("x", "float32"),
        ("y", "float32"),
    ]
    assert 0 < error(run(source, x=x)[0], result_of(small, tmp_path, x=x)) < tolerance


def test_int8_is_integer_from_end_to_end(tmp_path):
    path = nk.load(network()).convert("tflite", precision="int8", samples=SAMPLES).save(tmp_path / "m.tflite")
    operators = Interpreter(str(path))._get_ops_details()
    assert [op["op_name"] for op in operators if np.float32 in op["operand_types"] + op["result_types"]] == [
        "QUANTIZE",
        "DEQUANTIZE",
    ]


@pytest.mark.parametrize("precision", ["int8", "int8-weights"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [("MatMul", (32, 32)), ("Conv", (32, 32, 1, 1)), ("Conv <group = 32>", (32, 1, 3, 3))],
)
def test_the_largest_products_do_not_saturate_in_onnxruntime(precision, layer, shape):
    source = parsed(f"net (float[1, 32, 4, 32] x) => (y) {{ y = {layer} (x, w) }}", w=np.ones(shape, "f4"))
    x = np.ones((1, 32, 4, 32), np.float32)
    small = nk.load(source).convert("onnx", precision=precision, samples={"x": x}, check=False)
    np.testing.assert_allclose(run(small.native, x=x)[0], np.prod(shape[1:]), rtol=0.01)


def test_tensorrt_gets_symmetric_int8():
    model = nk.load(network()).convert("tensorrt", precision="int8", samples=SAMPLES).file
    zero_points = [
        model.weight(node.inputs[2]) for node in model.outline.nodes if "QuantizeLinear" in node.op
    ]
    assert len(zero_points) == 4 and all(value.dtype == np.int8 and value == 0 for value in zero_points)


@pytest.mark.parametrize("target", ["tflite", "onnx"])
def test_a_dead_channel_keeps_its_bias(tmp_path, target):
    first = normal(64, 16, 3, 3) / 12
    first[:8] *= 1e-9
    source = network(first=first, bias=np.full(64, 3, np.float32))
    small = nk.load(source).convert(target, precision="int8", samples=SAMPLES)
    assert error(run(source, **SAMPLES[0])[0], result_of(small, tmp_path, **SAMPLES[0])) < 0.05


@pytest.mark.parametrize("target", ["tflite", "onnx"])
def test_scores_are_not_joined_with_boxes_under_one_scale(tmp_path, target):
    text = """net (float[1, 32] x) => (float[1, 32] y) {
        boxes = MatMul (x, large) logits = MatMul (x, small) scores = Sigmoid (logits)
        y = Concat <axis = 1> (boxes, scores)
    }"""
    source, x = parsed(text, large=normal(32, 16) * 100, small=normal(32, 16, seed=1) / 6), normal(1, 32)
    small = nk.load(source).convert(target, precision="int8", samples={"x": x})
    assert error(run(source, x=x)[0][:, 16:], result_of(small, tmp_path, x=x)[:, 16:]) < 0.02


@pytest.mark.parametrize("target", ["tflite", "onnx", "coreml"])
def test_what_overflows_float16_stays_float32(target):
    text = """net (float[1, 32] x, float[1, 32] hidden) => (float[1, 32] y) {
        a = MatMul (x, w) squares = Mul (a, a) scores = Div (squares, scale)
        mask = Mul (hidden, lowest) masked = Add (scores, mask) y = Softmax (masked)
    }"""
    source = parsed(text, w=normal(32, 32) * 100, scale=np.float32(1e6), lowest=np.float32(-3e38))
    unmasked = {"x": normal(1, 32), "hidden": np.zeros((1, 32), np.float32)}
    small = nk.load(source).convert(target, precision="float16", samples=unmasked)
    feeds = {**unmasked, "hidden": np.ones((1, 32), np.float32)}  # a case that no sample showed
    assert error(run(source, **feeds)[0], small.run(feeds)["y"]) < 0.01
    assert small.comparison.error < 0.01


def test_a_tiny_epsilon_survives_float16():
    text = (
        "net (float[1, 4] x) => (float[1, 4] y) { s = Mul (x, x) t = Add (s, e) r = Sqrt (t) y = Div (x, r) }"
    )
    small = nk.load(parsed(text, e=np.float32(1e-20))).convert("onnx", precision="float16").file
    types = {node.op: small.tensor_specs[node.outputs[0]].dtype for node in small.outline.nodes}
    assert [types[op] for op in ("Mul", "Add", "Sqrt", "Div")] == ["float16", *["float32"] * 3]


@pytest.mark.parametrize("target", ["tflite", "onnx"])
@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_weights_inside_branches_shrink(tmp_path, target, precision):
    text = """net (float[1, 128] x, bool flag) => (float[1, 128] y) {
        y = If (flag) <
            then_branch = g () => (float[1, 128] p) { a = MatMul (x, w) p = Tanh (a) },
            else_branch = h () => (float[1, 128] q) { q = MatMul (x, v) }>
    }"""
    source = parsed(text, w=normal(128, 128) / 16, v=normal(128, 128, seed=1))
    samples = [{"x": normal(1, 128), "flag": np.array(flag)} for flag in (True, False)]
    small = nk.load(source).convert(target, precision=precision, samples=samples)
    assert source.ByteSize() / small.file.size > 1.8
    for feeds in samples:
        assert error(run(source, **feeds)[0], result_of(small, tmp_path, **feeds)) < 0.03


@pytest.mark.parametrize("target", ["tflite", "onnx"])
def test_named_layers_stay_float32(target):
    small = nk.load(network()).convert(target, precision="int8", samples=SAMPLES, keep_float32=["y"]).file
    matrices = [small.outline.tensors[name] for name in small.outline.weights]
    assert [spec.shape for spec in matrices if spec.dtype == "float32" and len(spec.shape) > 1] == [
        (40, 1024)
    ]


@pytest.mark.parametrize(
    ("target", "order", "words"),
    [
        ("tflite", {"precision": "int8"}, "samples="),
        ("tflite", {"precision": "int4"}, "int8-weights"),
        ("onnx", {"precision": "int8", "samples": SAMPLES[0], "max_error": 0.1}, "at least 2 samples"),
        ("onnx", {"max_error": -1}, "above 0"),
        ("onnx", {"precision": "float16", "keep_float32": ["nothing"]}, "'nothing'"),
    ],
)
def test_refusals(target, order, words):
    with pytest.raises(nk.ModelError, match=words):
        nk.load(network()).convert(target, **order)


@settings(max_examples=50)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.integers(0, 3), st.integers(-6, 4))
def test_balanced_rounding(shape, axis, exponent):
    values = normal(*shape) * np.float32(10.0**exponent)
    steps, integers = Weight(values).int8(axis)
    errors = (steps.dequantize(integers) - values) / steps.aligned(steps.scale, len(shape))
    assert abs(errors).max() < 1
    assert abs(np.moveaxis(errors, steps.axis, 0).reshape(steps.scale.size, -1).sum(1)).max() <= 0.501


@settings(max_examples=20, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 3), st.integers(0, 1), st.integers(1, 500))
def test_rounding_is_the_same_in_any_blocks_of_rows(channels, blocks, axis, block_values):
    values = np.moveaxis(normal(channels, 32 * blocks), 0, axis)
    whole, cut = Weight(values), Weight(values)
    expected = [whole.int8(axis).integers, whole.int4(1 - axis).integers, values.astype(np.float16)]
    with mock.patch.object(by_rows, "BLOCK_VALUES", block_values):
        found = [cut.int8(axis).integers, cut.int4(1 - axis).integers, cut.float16]
    np.testing.assert_equal(found, expected)


def test_padding_stays_fused_with_a_convolution_that_computes_in_float():
    text = """net (float[1, 3, 16, 16] x) => (float[1, 32, 4, 4] y) {
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w) b = PRelu (a, slope) c = Conv (b, v)
        d = Conv <pads = [1, 1, 1, 1], strides = [2, 2], group = 32> (c, u) e = PRelu (d, slope)
        y = Conv (e, v)
    }"""
    weights = {"w": normal(32, 3, 3, 3), "v": normal(32, 32, 1, 1), "u": normal(32, 1, 3, 3)}
    model = nk.load(parsed(text, slope=normal(32, 1, 1), **weights))
    samples = [{"x": normal(1, 3, 16, 16, seed=seed)} for seed in range(4)]
    operators = model.convert("tflite", precision="int8", samples=samples).file.main.operators
    padded = [operator.outputs[0] for operator in operators if operator.op == "PAD"]
    readers = [operator for operator in operators if operator.inputs[0] in padded]
    assert [reader.op for reader in readers] == ["CONV_2D", "DEPTHWISE_CONV_2D"]
    assert all(reader.inputs[1].spec.dtype == np.float32 for reader in readers)


@pytest.mark.parametrize("activation", ["HardSwish (a)", "PRelu (a, slope)"])
def test_int8_activations_that_xnnpack_lacks_leave_one_partition(tmp_path, activation):
    text = f"""net (float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {{
        a = Conv (x, w) b = {activation} c = Add (b, x) y = Conv (c, w)
    }}"""
    source = parsed(text, w=normal(16, 16, 1, 1) / 4, slope=normal(16, 1, 1) / 4)
    tuned, plain = (
        nk.load(source).convert("tflite", precision="int8", samples=SAMPLES, tune=t) for t in (True, False)
    )
    assert error(run(source, **SAMPLES[0])[0], result_of(tuned, tmp_path, **SAMPLES[0])) < 0.05
    interpreter = Interpreter(str(tmp_path / "model.tflite"))
    interpreter.allocate_tensors()
    assert [op["op_name"] for op in interpreter._get_ops_details()].count("DELEGATE") == 1
    assert plain.summary().op_counts["QUANTIZE"] == 1
