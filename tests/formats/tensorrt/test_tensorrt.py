import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.onnx_text import convnet, normal, parsed, run
from support.random_graphs import RandomGraph, assert_agree

import nbconvert_kit as nk
from nbconvert_kit.formats.tensorrt.rebuild import rebuilt
from nbconvert_kit.formats.tensorrt.releases import NEWEST


def command(converted):
    [line] = [note for note in converted.history[-1].notes if note.startswith("trtexec")]
    return shlex.split(line)


def test_a_plain_model_has_no_blocker():
    model = nk.load(convnet(batch=1))
    assert [finding.code for finding in model.diagnose("tensorrt")] == ["no-blocker"]
    converted = model.convert("tensorrt")
    assert (converted.format, converted.comparison.verdict) == ("onnx", "agrees")
    assert command(converted) == [
        "trtexec",
        "--onnx=model.onnx",
        "--saveEngine=model.engine",
        "--stronglyTyped",
    ]


def test_free_sizes_get_a_profile_and_names_stay_text():
    model = nk.load(convnet()).patch(nk.fixes.rename("image", "a b;$(x):0"))
    assert command(model.convert("tensorrt"))[-3:] == [
        "--minShapes='a b;$(x):0':1x3x8x8",
        "--optShapes='a b;$(x):0':1x3x8x8",
        "--maxShapes='a b;$(x):0':8x3x8x8",
    ]


def test_one_refusal_lists_every_blocker():
    text = """g (float[4] x, uint16[2] small) => (u, w, s) {
        [once] u = acme.Once (x)
        [warp] w = acme.Warp (x)
        s = Cast <to = 1> (small)
    }"""
    model = nk.load(parsed(text))
    with pytest.raises(nk.ModelError) as caught:
        model.convert("tensorrt")
    errors = [finding for finding in model.diagnose("tensorrt") if finding.severity == "error"]
    assert [finding.nodes for finding in errors] == [("once",), ("warp",), ("small",)]
    assert all(finding.message in str(caught.value) for finding in errors)


def test_a_plugin_is_passed_on():
    model = nk.load(parsed("g (float[4] x) => (float[4] y) { y = EfficientNMS_TRT (x) }"))
    assert model.convert("tensorrt").comparison.verdict == "unchecked"


@pytest.mark.parametrize(("opset", "expected"), [(7, 13), (11, 11), (26, 24)])
def test_the_opset_is_brought_into_range(opset, expected):
    source = parsed("g (float[2, 9] x) => (float[2, 9] y) { y = Softmax (x) }", opset)
    converted = nk.load(source).convert("tensorrt")
    assert (converted.native.opset_import[0].version, converted.comparison.verdict) == (expected, "agrees")


BROKEN_RULES = {
    "mode='cubic'": 'y = Resize <mode = "cubic"> (x, , scales)',
    "dilated MaxPool": "y = MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (x)",
    "two or three axes": "r = Reshape (x, flat) y = AveragePool <kernel_shape = [3], pads = [1, 0]> (r)",
    "axes is computed": "axes = Neg (one) y = ReduceSum (x, axes)",
    "SplitToSequence": "s = SplitToSequence <axis = 1> (x) y = SequenceAt (s, first)",
    "same names": """s = ReduceMean <keepdims = 0> (x) c = Less (s, zero)
        y = If (c) <then_branch = t () => (r) { r = Neg (x) }, else_branch = e () => (r) { r = Exp (x) }>""",
    "99,999 elements": "y = AveragePool <kernel_shape = [400, 400], strides = [400, 400], ceil_mode = 1> (x)",
    "LpPool with p=3": "y = LpPool <kernel_shape = [2, 2], p = 3> (x)",
    "MatMul of integers": "i = Cast <to = 7> (x) m = MatMul (i, i) y = Cast <to = 1> (m)",
    "of int8": "i = Cast <to = 3> (x) m = Mul (i, i) y = Cast <to = 1> (m)",
    "dilated": """p = MaxPool <kernel_shape = [1, 2], dilations = [1, 2]> (x)
        y = Loop (many, , p) <body = b (int64 i, bool c, v) => (d, w) { d = Identity (c) w = Sin (v) }>""",
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_what_breaks_a_rule_is_rebuilt(rule):
    numbers = {"flat": [0, 2, 25], "one": [1], "first": 0, "many": 50}
    weights = {name: np.array(value) for name, value in numbers.items()}
    weights |= {"scales": np.float32([1, 1, 2, 2]), "zero": np.array(0, "f4")}
    model = nk.load(parsed(f"g (float[n, 2, 5, 5] x) => (y) {{ {BROKEN_RULES[rule]} }}", **weights))
    converted = model.convert("tensorrt")
    assert rule in converted.history[-1].notes[0]
    assert "Rebuilt" not in repr(nk.load(converted.native).convert("tensorrt").history)
    x = normal(3, 2, 5, 5)
    np.testing.assert_allclose(run(converted.native, x=x)[0], model.run(x)["y"], atol=1e-5)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.booleans())
def test_random_graphs_are_rebuilt_with_the_same_results(seed, free_sizes):
    graph = RandomGraph(seed, 12, free_sizes)
    assert_agree(run(rebuilt(nk.load(graph.model).file, NEWEST).file.native(), **graph.feeds), graph.expected)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sampled_from([np.int8, np.uint8]), st.integers(1, 100), st.booleans())
def test_zero_points_are_written_out(dtype, zero, per_channel):
    text = f"""g (float[2, 3, 4] x) => (float[2, 3, 4] y, {np.dtype(dtype)}[2, 3, 4] q) {{
        q = QuantizeLinear (x, scale, zero)
        real = DequantizeLinear (q, scale, zero)
        offset = DequantizeLinear (stored, scale, zero)
        y = Add (real, offset)
    }}"""
    scale = np.float32([0.01, 0.02, 0.05] if per_channel else 0.02)
    stored = np.arange(24, dtype=dtype).reshape(2, 3, 4)
    source = parsed(text, scale=scale, zero=np.full(scale.shape, zero, dtype), stored=stored)
    converted = nk.load(source).convert("tensorrt", check=False)
    for actual, expected in zip(
        *(run(m, x=normal(2, 3, 4)) for m in (converted.native, source)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    # The stored weight stays integer, with its zero point moved into it.
    nodes = [node for node in converted.file.outline.nodes if node.op.endswith("Linear")]
    assert not any(converted.file.weight(name).any() for node in nodes for name in node.inputs[2:])


def ops_reading(converted, dtype):
    outline = converted.file.outline
    weights = [name for name in outline.weights if outline.tensors[name].dtype == dtype]
    matrices = [name for name in weights if len(outline.tensors[name].shape) > 1]
    return {node.op for name in matrices for node in outline.consumers[name]}


def test_int8_weights_feed_only_dequantize():
    converted = nk.load(convnet()).convert("tensorrt", precision="int8-weights")
    assert ops_reading(converted, "int8") == {"DequantizeLinear"}


def test_sizes_that_only_share_a_placeholder_name_may_differ():
    source = parsed("g (float[n, 3, size, size] x, float[n, other] z) => (y, w) { y = Relu (x) w = Neg (z) }")
    source.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "?"
    converted = nk.load(source).convert("tensorrt")
    assert [spec.shape for spec in converted.inputs] == [("n", 3, None, None), ("n", None)]


def test_symmetric_quantization_is_kept_and_its_bias_becomes_float():
    text = """g (float[2, 4] x) => (float[2, 4] y) {
        q = QuantizeLinear (x, scale, zero) d = DequantizeLinear (q, scale, zero)
        w = DequantizeLinear (matrix, scale, zero) b = DequantizeLinear (bias, scale) y = Gemm (d, w, b)
    }"""
    matrix, bias = np.arange(16, dtype=np.int8).reshape(4, 4), np.arange(4, dtype=np.int32)
    source = parsed(text, scale=np.float32(0.05), zero=np.int8(0), matrix=matrix, bias=bias)
    for version, quantize_count in (("10", 1), ("8.6", 2)):
        converted = nk.load(source).convert("tensorrt", version=version)
        counts = converted.summary().op_counts
        assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (quantize_count, 2)
        assert converted.comparison.verdict == "agrees"
    assert not ops_reading(converted, "int8") and command(converted)[-1] == "--int8"


@pytest.mark.parametrize(("version", "has_layer_norm"), [("8.5.2.2", False), (8.6, True)])
def test_version_8_gets_its_own_opset_operators_and_command(version, has_layer_norm):
    text = "g (float[2, 8] x) => (float[2, 8] y) { a = Gelu (x) y = LayerNormalization (a, gain) }"
    converted = nk.load(parsed(text, 20, gain=normal(8))).convert("tensorrt", version=version)
    assert (converted.native.opset_import[0].version, converted.comparison.verdict) == (17, "agrees")
    assert ("LayerNormalization" in converted.summary().op_counts) == has_layer_norm
    assert command(converted) == ["trtexec", "--onnx=model.onnx", "--saveEngine=model.engine"]
    assert converted.file.outline.facts["needs"] == f"TensorRT {str(version)[:3]}"


def test_version_8_is_told_which_layers_stay_float32():
    model = nk.load(convnet(batch=1))
    converted = model.convert("tensorrt", version="8.6", precision="float16", keep_float32=["softmax"])
    assert command(converted)[3:] == [
        "--fp16",
        "--precisionConstraints=prefer",
        "--layerPrecisions=softmax:fp32",
    ]
    with pytest.raises(nk.ModelError, match="float16"):
        model.convert("tensorrt", version="8.6", precision="int8-weights")
    with pytest.raises(nk.ModelError, match=r"'8\.5', '8\.6', '10'"):
        model.convert("tensorrt", version="7.2")


def test_float64_is_narrowed_where_the_interface_shows_it():
    source = parsed("g (double[2] a, double[2] b) => (double[2] y) { y = Sub (a, b) }")
    converted = nk.load(source).convert("tensorrt", check=False)
    assert {str(spec.dtype) for spec in converted.inputs + converted.outputs} == {"float32"}
