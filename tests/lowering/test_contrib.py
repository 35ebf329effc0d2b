"""onnxruntime's own operators, held against onnxruntime."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from support.lowered import converted, normal, parsed
from support.random_graphs import run_onnx

import nbconvert_kit as nk


def with_contrib(body, feeds, **weights):
    """`ms.` stands for the domain. The outputs are `y` and `z`, and `feeds` gives the inputs' types."""
    model = parsed(f"g () => () {{ {body.replace('ms.', 'com.microsoft.')} }}")
    model.opset_import.add(domain="com.microsoft", version=1)
    used = set(re.findall(r"\w+", body))
    for name, array in weights.items():
        if name in used:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    for name, array in feeds.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, array.shape))
    for name in sorted(used & {"y", "z"}):
        model.graph.output.add(name=name)
    return model


def integers(dtype, *shape, low=0, high=100):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


@pytest.mark.parametrize(
    "body",
    [
        "y = ms.BiasGelu(x, b)",
        "y = ms.FastGelu(x, b)",
        "y = ms.QuickGelu(x)",
        "y = ms.FusedMatMul <alpha = 0.5, transB = 1> (x, x)",
        "y = ms.SkipLayerNormalization <epsilon = 0.1> (x, x, g, b, g)",
        "y = ms.SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, x, g, b)",
        "y = SimplifiedLayerNormalization <epsilon = 0.1> (x, g)",
        'y = ms.FusedConv <activation = "Relu", pads = [1, 1]> (x, w, b, x)',
        'y = ms.FusedConv <activation = "Clip", activation_params = [-0.5, 2.0], strides = [2]> (x, w)',
        'y = ms.FusedConv <activation = "HardSigmoid", activation_params = [0.1, 0.4]> (x, w, b)',
        'f = Flatten <axis = 2> (x)  y = ms.FusedGemm <activation = "Tanh", transB = 1> (f, f)',
        'f = Flatten(x)  y = ms.FusedGemm <activation = "Elu", activation_alpha = 0.3> (f, m, b)',
    ],
)
def test_fused_layers(body):
    feeds = {"x": normal(2, 4, 4)}
    weights = {"b": normal(4), "g": normal(4, seed=1), "w": normal(4, 4, 3), "m": normal(16, 4)}
    converted(with_contrib(body, feeds, **weights), feeds)


ATTENTION_WEIGHTS = {
    "w": normal(8, 24) / 2,
    "b": normal(24),
    "ends": np.int32([3, 1]),
    "spans": np.int32([3, 2, 1, 0]),
    "keys": np.int32([[1, 1, 0], [0, 1, 1]]),
    "pairs": integers(np.int32, 2, 3, 3, high=2) | np.eye(3, dtype=np.int32),
    "offset": normal(1, 2, 3, 3),
    "past": normal(2, 2, 2, 5, 4),
    "heads": normal(2, 2, 5, 4),
    "others": normal(2, 2, 5, 4, seed=1),
    "first": np.int64([2]),
    "places": np.int64([[0, 4, 2], [1, 1, 5]]),
    "cos": normal(6, 2),
    "sin": normal(6, 2, seed=1),
}


@pytest.mark.parametrize(
    "body",
    [
        "y = ms.Attention <num_heads = 2> (x, w, b)",
        "y = ms.Attention <num_heads = 2, scale = 0.2> (x, w, b, ends)",
        "y = ms.Attention <num_heads = 2> (x, w, b, spans)",
        "y = ms.Attention <num_heads = 2, unidirectional = 1> (x, w, b, keys)",
        "y = ms.Attention <num_heads = 2, mask_filter_value = -2.0> (x, w, b, pairs, , offset)",
        "y = ms.Attention <num_heads = 2, qkv_hidden_sizes = [4, 4, 16]> (x, w, b)",
        "y, z = ms.Attention <num_heads = 2, unidirectional = 1> (x, w, b, , past)",
        "n = Neg(x)  y = ms.MultiHeadAttention <num_heads = 2> (x, n, x, b, keys, offset)",
        "y = ms.MultiHeadAttention <num_heads = 2> (x, heads, others)",
        "y, z, v = ms.MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, x, x, b, , , heads, others)",
        "y = ms.RotaryEmbedding(x, places, cos, sin)",
        "y = ms.RotaryEmbedding <interleaved = 1> (x, first, cos, sin)",
        "y = ms.RotaryEmbedding <num_heads = 1, rotary_embedding_dim = 4> (x, places, cos, sin)",
    ],
)
def test_attention(body):
    feeds = {"x": normal(2, 3, 8)}
    converted(with_contrib(body, feeds, **ATTENTION_WEIGHTS), feeds)


def test_a_fused_bert_block_keeps_its_batch_and_length_free():
    def sample(*lengths):
        mask = np.int32(np.arange(max(lengths)) < np.array(lengths)[:, None])
        return {"ids": integers(np.int32, *mask.shape, high=20), "types": 1 - mask, "mask": mask}

    body = """e, z = ms.EmbedLayerNormalization(ids, types, words, places, kinds, g, g, mask)
        y = ms.Attention <num_heads = 2> (e, w, b, z)"""
    tables = {"words": normal(20, 8), "places": normal(9, 8), "kinds": normal(2, 8), "g": normal(8)}
    model = with_contrib(body, sample(3), **ATTENTION_WEIGHTS | tables)
    for info in model.graph.input:
        for size, name in zip(info.type.tensor_type.shape.dim, ("batch", "length"), strict=True):
            size.dim_param = name
    converted(model, sample(3), sample(7, 2, 5), sample(1, 1))


QUANTIZED_WEIGHTS = {
    "s": np.float32(0.0371),
    "t": np.float32(0.0113),
    "zp": np.uint8(47),
    "zq": np.uint8(120),
    "w": integers(np.int8, 4, 4, low=-60, high=60),
    "ws": np.float32([0.011, 0.02, 0.007, 0.013]),
    "wz": np.zeros(4, np.int8),
    "c": np.int32([100, -2000, 0, 700]),
    "b": normal(4),
    "odd": np.arange(4) % 2 == 1,
}


@pytest.mark.parametrize(
    "body",
    [
        "r = Transpose <perm = [0,1,3,2]> (x)  y = ms.QLinearAdd(x, s, zp, r, t, zq, s, zq)",
        "y = ms.QLinearMul(x, s, zp, x, t, zq, t, zq)",
        "y = ms.QLinearSigmoid(x, s, zp, t, zp)",
        "y = ms.QLinearLeakyRelu <alpha = 0.3> (x, s, zp, t, zq)",
        "y = ms.QLinearSoftmax <axis = 2, opset = 11> (x, s, zp, t, zp)",
        "y = ms.QLinearGlobalAveragePool <channels_last = 1> (x, s, zp, t, zq)",
        "y = ms.QLinearAveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x, s, zp, t, zq)",
        "y = ms.QLinearConcat <axis = -1> (s, zq, x, s, zp, x, t, zq)",
        "y = ms.QLinearWhere(odd, x, s, zp, x, t, zq, s, zq)",
        "f = Flatten <axis = 3> (x)  y = ms.QGemm <transB = 1, alpha = 0.7> (f, s, zp, w, ws, wz, c, s, zq)",
    ],
)
def test_quantized_operators_are_off_by_one_step_at_most_and_rarely(body):
    feeds = {"x": integers(np.uint8, 2, 3, 4, 4)}
    model = with_contrib(body, feeds, **QUANTIZED_WEIGHTS)
    (found,) = nk.load(model).convert("tflite", check=False).run(feeds).values()
    (expected,) = run_onnx(model, feeds)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    steps = np.abs(np.int32(found) - expected)
    assert steps.max() <= 1
    assert steps.mean() < 0.02


@pytest.mark.parametrize(
    "body",
    [
        "q = ms.QuantizeLinear(x, s, zp)  y = ms.MatMulIntegerToFloat(q, w, s, ws, zp, wz, b)",
        "q = QuantizeLinear(x, s, zp)  f = Flatten <axis = 2> (q)  y = ms.QGemm(f, s, zp, w, ws, wz, c)",
        "q = QuantizeLinear(x, s, zp)  y = ms.QAttention <num_heads = 2> (q, qkv, shift, s, t, , zp)",
    ],
)
def test_quantized_products_with_float_results(body):
    feeds = {"x": normal(2, 3, 4)}
    projections = {"qkv": integers(np.int8, 4, 12, low=-60, high=60), "shift": normal(12)}
    converted(with_contrib(body, feeds, **QUANTIZED_WEIGHTS, **projections), feeds)


def test_a_product_that_quantizes_its_input():
    """Core ML repeats its rounding in arithmetic. TFLite's kernels choose their own steps."""
    feeds = {"x": normal(2, 3, 4)}
    model = with_contrib("y = ms.DynamicQuantizeMatMul(x, w, ws, wz, b)", feeds, **QUANTIZED_WEIGHTS)
    (expected,) = run_onnx(model, feeds)
    for target, share in (("coreml", 1e-5), ("tflite", 0.01)):
        (found,) = nk.load(model).convert(target, check=False).run(feeds).values()
        np.testing.assert_allclose(found, expected, atol=share * abs(expected).max())


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, np.uint8), (4, np.float32), (8, np.uint8)])
def test_weights_of_few_bits_in_blocks(bits, zeros):
    rows, blocks = 5, 3
    weights = {
        "w": integers(np.uint8, rows, blocks, 2 * bits, high=256),
        "s": normal(rows, blocks),
        "b": normal(rows),
    }
    if zeros is not None:
        columns = -(-blocks * bits // 8) if zeros is np.uint8 else blocks
        weights["zp"] = integers(zeros, rows, columns, high=256)
    settings = f"K = 40, N = {rows}, bits = {bits}, block_size = 16"
    body = f"y = ms.MatMulNBits <{settings}> (x, w, s, {'zp' if zeros else ''}, , b)"
    feeds = {"x": normal(2, 3, 40)}
    converted(with_contrib(body, feeds, **weights), feeds)


def test_a_model_as_onnxruntime_saves_it_converts(tmp_path):
    text = """g (float[1,3,8,8] x) => (float[1,4] y) {
        c = Conv(x, w)  r = LeakyRelu(c)  f = Flatten(r)  d = Gemm(f, m)  y = Sigmoid(d) }"""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    source = parsed(text, w=normal(2, 3, 3, 3), m=normal(72, 4) / 40)
    onnxruntime.InferenceSession(source.SerializeToString(), options)
    optimized = onnx.load(options.optimized_model_filepath)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in optimized.graph.node}
    converted(optimized)
