"""Default files on LiteRT's GPU accelerator, against onnxruntime. It got each of these forms wrong."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lowered import converted, normal, parsed
from support.random_graphs import RandomGraph, assert_agree, run_onnx

import nbconvert_kit as nk
from nbconvert_kit.formats.tflite.devices import gpu

LEFT_PADDING = np.array([-np.inf, -np.inf, 0, 0, 0], np.float32)
FORMS = {
    "a constant vector": ("float[5] x", "y = Sub (x, c)", {"c": normal(5)}),
    "a constant matrix": ("float[3,5] x", "y = Div (c, x)", {"c": normal(3, 5, seed=1)}),
    "a constant with a batch": ("float[1,3,2,5] x", "y = Mul (x, c)", {"c": normal(2, 3, 2, 5)}),
    "a large integer": (
        "int32[1,4] x",
        "d = Sub (x, c) y = Cast <to = 1> (d)",
        {"c": np.int32(2**24 + 1)},
    ),
    "an odd power": ("float[1,6] x", "y = Pow (x, c)", {"c": np.float32(5)}),
    "several powers": ("float[1,6] x", "y = Pow (x, c)", {"c": np.arange(1, 7, dtype=np.float32)}),
    "a constant base": ("float[1,6] x", "y = Pow (c, x)", {"c": np.float32(3)}),
    "a steep leaky ReLU": ("float[1,6] x", "y = LeakyRelu <alpha = 2.0> (x)", {}),
    "a slope for each row": ("float[2,2,1] x", "y = PRelu (x, c)", {"c": normal(2, 1)}),
    "a softmax of a vector": ("float[5] x", "y = Softmax (x)", {}),
    "a running sum": ("float[3,5] x", "y = CumSum (x, c)", {"c": np.int64(0)}),
    "padding of three axes": ("float[2,3,5] x", "y = Pad (x, c)", {"c": np.array([0, 1, 0, 0, 2, 0])}),
    "padding of integers": (
        "int32[1,2,2,3] x",
        "p = Pad (x, c) y = Cast <to = 1> (p)",
        {"c": np.array([0, 0, 0, 1, 0, 0, 0, 1])},
    ),
    "a dilated max pool": (
        "float[1,2,5,5] x",
        "y = MaxPool <kernel_shape = [2, 2], dilations = [2, 2], pads = [1, 1, 1, 1]> (x)",
        {},
    ),
    "reversed channels": (
        "float[2,5] x",
        "y = Slice (x, last, past, one, last)",
        {"last": np.array([-1]), "past": np.array([-9]), "one": np.array([1])},
    ),
    "a transposed convolution by phases": (
        "float[1,3,4,5] x",
        "c = ConvTranspose <strides = [2, 2], pads = [1, 1, 0, 0]> (x, w) y = Mish (c)",
        {"w": normal(3, 5, 3, 3)},
    ),
    "depthwise parts, a pool and a narrow layer in two steps": (
        "float[1,9,20,19] x",
        """d = Conv <group = 9, strides = [2, 1], pads = [4, 8, 4, 0]> (x, w)
        p = MaxPool <kernel_shape = [7, 7], pads = [3, 3, 3, 3]> (d)
        y = Conv <pads = [1, 1, 1, 1]> (p, v)""",
        {"w": normal(18, 1, 9, 9), "v": normal(2, 18, 3, 3)},
    ),
    "mirrored edges": (
        "float[1,3,4,5] x",
        'p = Pad <mode = "reflect"> (x, c) y = Conv (p, w)',
        {"c": np.array([0, 0, 1, 3, 0, 0, 2, 1]), "w": normal(2, 3, 3, 3)},
    ),
    "the largest of five": ("float[3,5] x", "y, at = TopK (x, k)", {"k": np.array([2])}),
    "several 1 by 1 filters for a channel": (
        "float[1,4,3,3] x",
        "y = Conv <group = 4> (x, w)",
        {"w": normal(8, 1, 1, 1)},
    ),
    "a computed bias": ("float[1,3,4,4] x, float[2] b", "y = Conv (x, w, b)", {"w": normal(2, 3, 3, 3)}),
    "computed grouped weights": ("float[1,8,4,4] x, float[8,4,3,3] w", "y = Conv <group = 2> (x, w)", {}),
    "a mask over the first keys": (
        "float[1,2,5,5] x",
        "s = MatMul (x, x) m = Add (s, c) y = Softmax (m)",
        {"c": LEFT_PADDING},
    ),
    "a quotient of three channels": (
        "float[2,3] x, float[2,3] d",
        "q = Div (x, d) y = MatMul (q, w)",
        {"w": normal(3, 4)},
    ),
    "the mean of a quotient": ("float[3,3] x, float[3,3] d", "q = Div (x, d) y = ReduceMean (q)", {}),
    "a scalar result": ("float[1,4] x", "y = ReduceSum <keepdims = 0> (x)", {}),
    "one row written": (
        "float[4,5] x, float[1,5] row",
        "m = ReduceMax (row) s = Sign (m) at = Cast <to = 7> (s) y = ScatterND (x, at, row)",
        {},
    ),
}


def on_gpu(result, feeds):
    runtime = gpu.accelerator(result.file)
    if runtime is None:
        pytest.skip("needs a Vulkan driver or Chromium")
    [results] = runtime.run_saved([feeds])
    return [results[spec.name] for spec in result.outputs]


def assert_right_on_gpu(model):
    feeds = {}
    for spec in nk.load(model).inputs:
        is_float = spec.dtype == np.float32
        counting = np.arange(np.prod(spec.shape)).reshape(spec.shape) + 2**24
        feeds[spec.name] = normal(*spec.shape) if is_float else counting.astype(spec.dtype)
    assert_agree(on_gpu(converted(model, feeds), feeds), run_onnx(model, feeds))


@pytest.mark.parametrize("form", FORMS)
def test_a_form_that_the_accelerator_misreads_is_not_written(form):
    inputs, nodes, weights = FORMS[form]
    model = parsed(f"g ({inputs}) => (float y) {{ {nodes} }}", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert_right_on_gpu(model)


@pytest.mark.parametrize("other_reader", ["Identity (features)", "Cast <to = 1> (best)"])
def test_a_tensor_before_a_scale_survives_as_an_output_and_for_the_cpu(other_reader):
    text = f"""g (float[4,6] x) => (float[4,3] y, float[4,?] z) {{
        features = MatMul (x, w)
        y = Mul (features, scale)
        best = ArgMax <axis = 1> (features)
        z = {other_reader}
    }}"""
    assert_right_on_gpu(parsed(text, w=normal(6, 3), scale=np.array([1, -2, 3], np.float32)))


def test_a_logarithm_has_its_edge_values():
    model = parsed("g (float[1,6] x) => (float[1,6] y) { y = Log (x) }")
    feeds = {"x": np.array([[0, -0.0, -1, np.inf, 1e-30, 1e30]], np.float32)}
    result = nk.load(model).convert("tflite", check=False)
    for actual in (result.run(feeds)["y"], *on_gpu(result, feeds)):
        np.testing.assert_allclose(actual, run_onnx(model, feeds)[0], rtol=1e-6)


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([None, "gpu"]))
def test_random_graphs_agree_on_the_accelerator(seed, device):
    graph = RandomGraph(seed, 8)
    result = nk.load(graph.model).convert("tflite", check=False, device=device)
    assert_agree(on_gpu(result, graph.feeds), graph.expected, tolerance=1e-3)


def test_arithmetic_on_a_view_does_not_overwrite_a_tensor_that_is_read_later():
    text = """g (int64[6] x) => (int64[2,3] y, int64[6] z) {
        a = Neg (x)
        b = Add (a, one)
        view = Reshape (b, shape)
        product = Mul (view, three)
        y = Neg (product)
        z = Neg (b)
    }"""
    model = parsed(text, one=np.int64(1), three=np.int64(3), shape=np.array([2, 3]))
    converted(model, {"x": np.arange(6)})
