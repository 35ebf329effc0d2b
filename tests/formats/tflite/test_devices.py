"""`device=`: what is written for each device, what `diagnose` says, and what the check runs."""

import ast
import re
from unittest import mock

import numpy as np
import pytest
from support.lowered import normal, parsed
from support.random_graphs import assert_agree, run_onnx

import nbconvert_kit as nk
from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.formats.tflite.devices import gpu, micro, npu
from nbconvert_kit.formats.tflite.devices.float16 import with_float16_rounding
from nbconvert_kit.formats.tflite.quantized.kernels import float_operators
from nbconvert_kit.formats.tflite.runtime import LiteRT

IMAGES = {"x": normal(8, 3, 8, 8)}


def classifier(last="Softmax (logits)"):
    """With MobileNetV3's hard swish and gate, and a free batch."""
    text = f"""g (float[batch,3,8,8] x) => (float[batch,5] y) {{
        [conv] features = Conv <pads = [1, 1, 1, 1]> (x, kernel)
        [swish] active = HardSwish (features)
        [pool] mean = GlobalAveragePool (active)
        [gate] gate = HardSigmoid (mean)
        [gated] gated = Mul (active, gate)
        [flatten] flat = Flatten (gated)
        [dense] logits = MatMul (flat, matrix)
        [last] y = {last}
    }}"""
    return nk.load(parsed(text, kernel=normal(4, 3, 3, 3) / 4, matrix=normal(256, 5) / 16))


def attention():
    """Token ids, a mask as BERT has it, values that float16 can't square, and an argmax."""
    text = """g (int64[1,6] ids, int64[1,6] attention_mask) => (float[1,6,8] y, int64[1,6] best) {
        embedded = Gather (table, ids)
        normed = LayerNormalization <epsilon = 1e-12> (embedded, scale)
        keys = Transpose <perm = [0, 2, 1]> (normed)
        scores = MatMul (normed, keys)
        kept = Cast <to = 1> (attention_mask)
        hidden = Sub (one, kept)
        mask = Mul (hidden, lowest)
        logits = Add (scores, mask)
        weights = Softmax (logits)
        y = MatMul (weights, normed)
        best = ArgMax <axis = 2, keepdims = 0> (embedded)
    }"""
    constants = {
        "one": np.float32(1),
        "lowest": np.finfo(np.float32).min,
        "scale": np.full(8, 0.5, np.float32),
    }
    return parsed(text, table=normal(20, 8) * 500, **constants)


def test_attention_runs_wholly_on_the_gpu_with_int32_ids():
    result = nk.load(attention()).convert("tflite", device="gpu")
    assert {spec.dtype.name for spec in (*result.inputs, result.outputs[1])} == {"int32"}
    if gpu.accelerator(result.file) is None:
        pytest.skip("needs a Vulkan driver or Chromium")
    assert result.comparison.verdict == "agrees"
    assert "GPU accelerator takes every operator" in result.comparison.reason
    assert "float16" in result.comparison.reason


@pytest.mark.parametrize("mask", [[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]])
def test_masks_and_norms_stay_within_float16(mask):
    model = attention()
    feeds = {"ids": np.arange(6)[None], "attention_mask": np.array([mask])}
    file = nk.load(model).convert("tflite", device="gpu", check=False).file
    narrow = {name: value.astype(np.int32) for name, value in feeds.items()}
    [rounded] = LiteRT(with_float16_rounding(file)).run_saved([narrow])
    assert_agree(list(rounded.values()), run_onnx(model, feeds), tolerance=5e-3)


def test_the_verdict_tells_of_an_overflow_in_float16():
    text = "g (float[1,8] x) => (float[1,8] y) { large = Mul (x, c) size = Abs (large) y = Sqrt (size) }"
    result = nk.load(parsed(text, c=np.float32(1e6))).convert("tflite", device="gpu")
    assert result.comparison.verdict != "agrees"
    assert "float16" in result.comparison.reason


@pytest.mark.parametrize(
    ("device", "module", "finder"),
    [("gpu", gpu, "_working_driver"), ("npu", npu, "find_spec"), ("micro", micro, "find_spec")],
)
def test_without_its_software_the_verdict_says_that_only_rules_were_applied(device, module, finder):
    with mock.patch.object(module, finder, return_value=None):
        result = classifier().convert("tflite", device=device, samples=IMAGES)
    assert "rules were applied" in result.comparison.reason


@pytest.mark.parametrize(
    ("device", "package", "said"),
    [("npu", "ethosu", "Vela .* takes every operator"), ("micro", "tflite_micro", "agrees in tflite-micro")],
)
def test_an_integer_device_takes_the_whole_classifier(device, package, said):
    pytest.importorskip(package)
    result = classifier().convert("tflite", device=device, samples=IMAGES)
    assert [(spec.dtype.name, spec.shape[0]) for spec in (*result.inputs, *result.outputs)] == [
        ("int8", 1)
    ] * 2
    assert result.comparison.verdict == "agrees"
    assert re.search(said, result.comparison.reason)


def test_a_gpu_that_takes_too_long_leaves_the_model_unchecked():
    model = nk.load(parsed("g (float[1,4] x) => (float[1,4] y) { y = Tanh (x) }"))
    if gpu.accelerator(model.convert("tflite", check=False).file) is None:
        pytest.skip("needs a Vulkan driver or Chromium")
    with mock.patch.object(gpu.Accelerator, "run_saved", side_effect=UnavailableError("It took too long.")):
        assert model.convert("tflite", device="gpu").comparison.verdict == "unchecked"


def test_each_signature_is_checked_on_the_device():
    doubled = nk.load(parsed("g (float[1,4] a) => (float[1,4] b) { b = Add (a, a) }"))
    result = nk.combine(classify=classifier(), double=doubled).convert("tflite", device="gpu")
    assert result.comparison.verdict == "agrees"
    assert "float16" in result.signatures["double"].comparison.reason


def test_a_padded_max_pool_stays_in_int8():
    text = """g (float[1,3,8,8] x) => (float[1,3,4,4] y) {
        y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)
    }"""
    negative = {"x": -np.abs(IMAGES["x"]) - 1}
    result = nk.load(parsed(text)).convert("tflite", device="npu", samples=negative)
    assert result.comparison.verdict == "agrees"
    assert not float_operators(result.file)


def test_the_npus_compiler_names_what_it_leaves_to_the_cpu():
    pytest.importorskip("ethosu")
    result = classifier("Sin (logits)").convert("tflite", device="npu", samples=IMAGES)
    assert "to the CPU" in result.comparison.reason
    assert any(note.startswith("SIN falls to the CPU") for note in result.change.notes)


def test_diagnose_names_the_layer_and_a_cut_that_works():
    model = classifier("Sin (logits)")
    [finding] = [
        finding for finding in model.diagnose("tflite", device="npu") if finding.code == "cpu-fallback"
    ]
    assert (finding.severity, finding.nodes) == ("warning", ("last",))
    outputs = ast.literal_eval(re.search(r"outputs=(\[.*?\])", finding.message)[1])
    cut = nk.load(model.convert("onnx", check=False), outputs=outputs)
    assert "no-blocker" in [finding.code for finding in cut.diagnose("tflite", device="npu")]


def test_a_size_that_depends_on_the_data_is_an_error_for_the_gpu():
    model = nk.load(parsed("g (float[6] x) => (int64[1,?] y) { [where] y = NonZero (x) }"))
    [error] = [finding for finding in model.diagnose("tflite", device="gpu") if finding.severity == "error"]
    assert error.nodes == ("where",)
    with pytest.raises(nk.ModelError, match="depends on the data"):
        model.convert("tflite", device="gpu")


def test_free_sizes_besides_the_batch_must_be_pinned():
    model = nk.load(parsed("g (float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Tanh (x) }"))
    with pytest.raises(nk.ModelError, match="fixed sizes") as refusal:
        model.convert("tflite", device="gpu")
    shapes = ast.literal_eval(re.search(r"inputs=(\{.*?\})", str(refusal.value))[1])
    assert nk.load(model, inputs=shapes).convert("tflite", device="gpu", check=False).inputs[0].is_static
