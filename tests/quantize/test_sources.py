"""Models that were quantized elsewhere keep their scales and integers. onnxruntime's quantizer makes them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from support.onnx_text import normal, parsed
from support.tflite_files import in_litert

import nbconvert_kit as nk
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.formats.tflite.quantized.kernels import float_operators
from nbconvert_kit.hub.quantized.weights import KnownWeight, WeightFinder, signed

X = normal(1, 8, 8, 8, seed=5)
STATIC = {
    "qdq": {"per_channel": True},
    "symmetric": {"extra_options": {"ActivationSymmetric": True}},
    "operators": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
    "unsigned": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
}


def network():
    text = """net (float[1, 8, 8, 8] x) => (float[1, 24] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w, bias)
        b = Relu (a)
        c = Conv <pads = [1, 1, 1, 1]> (b, v)
        d = Add (c, b)
        e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
        f = Reshape (e, flat)
        y = MatMul (f, u)
    }"""
    weights = {"w": normal(32, 8, 3, 3) / 8 + 0.02, "v": normal(32, 32, 3, 3) / 17, "u": normal(512, 24) / 22}
    return parsed(text, bias=normal(32) / 4, flat=np.array([1, 512]), **weights)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter([{"x": X}, {"x": normal(*X.shape)}])

    def get_next(self):
        return next(self.samples, None)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    paths = {name: folder / f"{name}.onnx" for name in (*STATIC, "dynamic")}
    for name, choices in STATIC.items():
        # Seven bits keep onnxruntime's signed kernels from saturating on processors without VNNI.
        quantization.quantize_static(network(), paths[name], Calibration(), reduce_range=True, **choices)
    quantization.quantize_dynamic(network(), paths["dynamic"], reduce_range=True)
    return paths


def as_written(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def rms_error(expected, actual):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def scales_in(path):
    tensors = onnx.load(path).graph.initializer
    return {numpy_helper.to_array(tensor).ravel()[0] for tensor in tensors if tensor.name.endswith("scale")}


@pytest.mark.parametrize("kind", STATIC)
def test_tflite_computes_in_integers_with_the_same_scales(sources, tmp_path, kind):
    result = nk.load(sources[kind]).convert("tflite")
    assert result.comparison.verdict == "agrees"
    assert float_operators(result.file) == []
    steps = [tensor.quantization for tensor in result.file.main.tensors if tensor.spec.dtype.itemsize == 1]
    assert {each.scale[0] for each in steps} <= scales_in(sources[kind])
    found = in_litert(result.save(tmp_path / "m.tflite"), x=X)["y"]
    assert rms_error(as_written(sources[kind], X), found) < 0.015


def test_dynamic_quantization_stays_dynamic_in_tflite(sources, tmp_path):
    result = nk.load(sources["dynamic"]).convert("tflite")
    layers = [layer for layer in result.file.main.operators if layer.op in ("CONV_2D", "FULLY_CONNECTED")]
    assert [[tensor.spec.dtype for tensor in layer.inputs[:2]] for layer in layers] == [
        ["float32", "int8"]
    ] * 3
    found = in_litert(result.save(tmp_path / "m.tflite"), x=X)["y"]
    assert rms_error(as_written(sources["dynamic"], X), found) < 0.02


def test_a_tflite_source_with_dynamic_kernels_is_told_how_to_keep_them(tmp_path):
    path = nk.load(network()).convert("tflite", precision="int8-weights").save(tmp_path / "m.tflite")
    model = nk.load(path)
    assert not [finding for finding in model.diagnose() if finding.code == "quantization-lost"]
    [finding] = [finding for finding in model.diagnose("tflite") if finding.code == "quantization-lost"]
    assert "3 layers" in finding.message
    assert finding.message in model.convert("tflite").history[-1].notes
    again = model.convert("tflite", precision="int8-weights").save(tmp_path / "again.tflite")
    assert rms_error(in_litert(path, x=X)["y"], in_litert(again, x=X)["y"]) < 1e-5


@pytest.mark.parametrize("target", ["coreml", "tensorrt"])
@pytest.mark.parametrize("kind", ["qdq", "operators", "unsigned", "dynamic"])
def test_weights_stay_integers_and_what_is_lost_is_said_twice(sources, target, kind):
    model = nk.load(sources[kind])
    result = model.convert(target)
    assert result.comparison.verdict == "agrees"
    assert result.file.size < 0.55 * network().ByteSize()
    is_lost = target == "tensorrt" or kind == "dynamic"
    warnings = [finding.message for finding in model.diagnose(target) if "no integer form" in finding.message]
    assert len(warnings) == is_lost
    assert set(warnings) <= set(result.history[-1].notes)


def in_blocks(folder, *, zero_points, signs=1, block=32):
    random = np.random.default_rng(0)
    weights = {
        "w": random.integers(0, 256, (64, 128 // block, block // 2), np.uint8),
        "s": (random.uniform(0.01, 0.02, 64 * 128 // block) * signs).astype(np.float32),
    }
    if zero_points:
        weights["z"] = random.integers(0, 256, 64 * 64 // block, np.uint8)
    model = parsed("net (float[n, 128] x) => (float[n, 64] y) { y = Identity (x) }", **weights)
    sizes = {"K": 128, "N": 64, "bits": 4, "block_size": block}
    model.graph.node[0].CopyFrom(
        helper.make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **sizes)
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, folder / "blocks.onnx")
    return folder / "blocks.onnx"


@pytest.mark.parametrize("target", ["tflite", "coreml", "tensorrt"])
@pytest.mark.parametrize(
    "form", [{"zero_points": True}, {"zero_points": False, "signs": np.tile([1, -1], 128)}]
)
def test_blocks_stay_in_four_bits(tmp_path, target, form):
    path, x = in_blocks(tmp_path, **form), normal(3, 128)
    result = nk.load(path).convert(target)
    assert result.comparison.verdict == "agrees"
    assert result.file.size < 64 * 128 * 1.25
    assert rms_error(as_written(path, x), result.run({"x": x})["y"]) < (0.01 if target == "tflite" else 1e-5)


def test_blocks_that_tflite_cannot_hold_are_named(tmp_path):
    model = nk.load(in_blocks(tmp_path, zero_points=False, block=16))
    [finding] = [finding for finding in model.diagnose("tflite") if finding.code == "quantization-lost"]
    assert finding.message in model.convert("tflite").history[-1].notes


def test_an_old_core_ml_keeps_the_weights_and_says_what_it_lacks(sources):
    result = nk.load(sources["qdq"]).convert("coreml", minimum_deployment_target="iOS16")
    assert "quantize" not in result.summary().op_counts
    assert result.file.size < 0.55 * network().ByteSize()
    assert any(
        note.startswith("Core ML before iOS 17 has no integer form") for note in result.history[-1].notes
    )


@settings(max_examples=40, derandomize=True)
@given(
    st.permutations(range(3)),
    st.sampled_from([None, 0, 1, 2]),
    st.sampled_from([np.int8, np.uint8]),
    st.integers(0, 99),
)
def test_a_weight_is_found_again_in_any_order_of_axes(order, axis, dtype, seed):
    random = np.random.default_rng(seed)
    integers = random.integers(0, 256, (4, 4, 3)).astype(dtype)
    count = 1 if axis is None else integers.shape[axis]
    scales = (random.uniform(0.01, 1, count) * random.choice([-1, 1], count)).astype(np.float32)
    steps = Quantization(scales, random.integers(0, 256, count).astype(dtype), axis or 0)
    finder = WeightFinder([KnownWeight("w", integers.size, signed(steps, integers))])
    real = steps.dequantize(integers).transpose(order)
    found = finder.find(real)
    np.testing.assert_array_equal(found.steps.dequantize(found.integers), real)
    assert (found.steps.scale > 0).all()
    assert finder.find(real * np.float32(1.001)) is None


@pytest.mark.parametrize("kind", ["symmetric", "operators"])
def test_ties_between_resized_pixels_are_no_fault(tmp_path, kind):
    text = """net (float[n, 8, 8, 8] x) => (float[n, 16, 16, 16] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w) y = Resize <mode = "linear"> (a, , factors)
    }"""
    source = parsed(text, w=normal(16, 8, 3, 3) / 8, factors=np.float32([1, 1, 2, 2]))
    quantization.quantize_static(
        source, tmp_path / "m.onnx", Calibration(), reduce_range=True, **STATIC[kind]
    )
    result = nk.load(tmp_path / "m.onnx").convert("tflite")
    assert result.comparison.verdict == "agrees"
    assert "CONV_2D" not in [operator.op for operator in float_operators(result.file)]
