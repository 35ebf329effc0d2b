"""What the samples buy, measured on other inputs in the target's own runtime."""

import numpy as np
import pytest
from support.onnx_text import normal, parsed, run

import nbconvert_kit as nk
from nbconvert_kit.quantize.network import Window
from nbconvert_kit.quantize.statistics import Moments, Patches

TARGETS = ["tflite", "onnx", "coreml"]
IMAGES = list(normal(24, 1, 8, 6, 6, seed=5))


def error(source, small, inputs):
    """RMS, relative to how much the output varies."""
    expected = np.array([run(source, x=x)[0] for x in inputs])
    actual = np.array([small.run({"x": x})["y"] for x in inputs])
    return np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()


def shrunk(source, target, precision, samples=None, **options):
    return nk.load(source).convert(target, precision=precision, samples=samples, check=False, **options)


def uneven_channels(activation="Relu (a)"):
    """Inner channels of sizes from 1 to 1/40, which all matter alike."""
    text = f"""net (float[1, 8, 6, 6] x) => (float[1, 16, 6, 6] y) {{
        a = Conv (x, first, bias) b = {activation} c = Conv (b, second) d = Add (c, b) y = Conv (d, third)
    }}"""
    sizes = np.geomspace(1, 1 / 40, 64, dtype=np.float32)
    rows, columns = sizes.reshape(-1, 1, 1, 1), sizes.reshape(1, -1, 1, 1)
    weights = {
        "first": normal(64, 8, 1, 1) * rows,
        "bias": sizes,
        "second": normal(64, 64, 1, 1, seed=1) * rows / columns / 8,
        "third": normal(16, 64, 1, 1, seed=2) / columns,
    }
    return parsed(text, **weights, zero=np.float32(0), six=np.float32(6))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activation", ["Relu (a)", "Clip (a, zero, six)"])
def test_small_channels_keep_their_precision(target, activation):
    source = uneven_channels(activation)
    assert error(source, shrunk(source, target, "int8", IMAGES[:16]), IMAGES[16:]) < 0.05


def test_a_relu6_beside_float_arithmetic_cuts_off_where_it_did():
    source = uneven_channels("Clip (a, zero, six)")
    faint = [image / 20 for image in IMAGES[:8]]
    assert error(source, shrunk(source, "tflite", "int8-weights-only", faint), [20 * IMAGES[9]]) < 0.1


@pytest.mark.parametrize("target", TARGETS)
def test_layers_are_compared_without_their_scales(target):
    source = nk.load(uneven_channels())
    small = source.convert(target, precision="int8", samples=IMAGES[:8])
    compared = nk.compare(source, small, samples=IMAGES[:1], layers=True)
    layers = {layer.tensor: layer.error for layer in compared.layers}
    assert max(layers["b"], layers["d"]) < 0.05


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", ["int8-weights-only", "int4-weights"])
def test_rounding_uses_how_inputs_go_together(target, precision):
    source = parsed("net (float[32, 128] x) => (float[32, 64] y) { y = MatMul (x, w) }", w=normal(128, 64))
    inputs = list(normal(20, 32, 8, seed=1) @ normal(8, 128, seed=2) + normal(20, 32, 128, seed=3) / 4)
    blind, informed = (shrunk(source, target, precision, samples) for samples in (None, inputs[:16]))
    assert error(source, informed, inputs[16:]) < 0.5 * error(source, blind, inputs[16:])


@pytest.mark.parametrize("target", TARGETS)
def test_a_bias_takes_up_what_rounding_leaves(target):
    """With one input for each result, no other weight can."""
    text = "net (float[1, 1, 4, 4] x) => (float[1, 2048, 4, 3] y) { y = Conv (x, w, b) }"
    source = parsed(text, w=normal(2048, 1, 1, 2), b=normal(2048, seed=1))
    inputs = list(100 + normal(12, 1, 1, 4, 4) / 10)
    assert error(source, shrunk(source, target, "int8-weights-only", inputs[:8]), inputs[8:]) < 1e-5


@pytest.mark.parametrize("target", TARGETS)
def test_no_steps_go_to_what_a_swish_cuts_off(target):
    text = """net (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) {
        a = Conv (x, first, bias) gate = Sigmoid (a) b = Mul (a, gate) y = Conv (b, second)
    }"""
    bias = np.float32([-500] + [0] * 31)
    source = parsed(text, first=normal(32, 8, 1, 1), bias=bias, second=normal(8, 32, 1, 1, seed=1))
    assert error(source, shrunk(source, target, "int8", IMAGES[:16]), IMAGES[16:]) < 0.03


def test_small_scores_survive_the_last_sigmoid():
    text = "net (float[1, 8, 6, 6] x) => (float[1, 32, 6, 6] y) { a = Conv (x, w, b) y = Sigmoid (a) }"
    source = parsed(text, w=normal(32, 8, 1, 1) / 8, b=np.full(32, -8, np.float32))
    assert error(source, shrunk(source, "tflite", "int8", IMAGES[:16]), IMAGES[16:]) < 0.1


@pytest.mark.parametrize("samples", [[np.zeros((1, 8, 6, 6), np.float32)], IMAGES[:1]], ids=["zeros", "one"])
def test_few_samples_do_no_harm_to_the_weights(samples):
    source = uneven_channels()
    blind, informed = (shrunk(source, "tflite", "int8-weights-only", given) for given in (None, samples))
    assert error(source, informed, IMAGES[16:]) < 1.2 * error(source, blind, IMAGES[16:])


@pytest.mark.parametrize("axis", [-1, -3])
@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ("pads = [1, 0, 2, 1], dilations = [2, 1]", Window((3, 2), (1, 1), (2, 1), ((1, 2), (0, 1)))),
        ('auto_pad = "SAME_UPPER", strides = [2, 3]', Window((3, 2), (2, 3), (1, 1), None)),
    ],
)
def test_moments_are_those_of_what_a_convolution_reads(axis, settings, window):
    x, kernel = normal(2, 4, 6, 7), normal(1, 4, 3, 2, seed=1)
    text = f"net (float[2, 4, 6, 7] x) => (float[2, 1, h, w] y) {{ y = Conv <{settings}> (x, kernel) }}"
    [y] = run(parsed(text, kernel=kernel), x=x)
    moments = Moments(Patches(axis, window, blocks=1), rows_of_a_sample=1000)
    moments.add(np.moveaxis(x, 1, axis))
    moments.flush()
    row = np.moveaxis(kernel, 1, -1).ravel()
    assert moments.rows == y.size
    np.testing.assert_allclose(
        [moments.sums[0] @ row, row @ moments.products[0] @ row], [y.sum(), (y**2).sum()], 1e-3
    )


def test_int4_scales_the_inputs_that_no_layer_before_could():
    text = """net (float[32, 128] x) => (float[32, 64] y) {
        a = MatMul (x, first) b = MatMul (x, second) y = Add (a, b)
    }"""
    sizes = np.where(np.arange(128) % 16, 1, 30).astype(np.float32)
    weights = {"first": normal(128, 64) / sizes[:, None], "second": normal(128, 64, seed=1) / sizes[:, None]}
    source, inputs = parsed(text, **weights), list(normal(20, 32, 128, seed=2) * sizes)
    blind, informed = (shrunk(source, "tflite", "int4-weights", samples) for samples in (None, inputs[:16]))
    assert error(source, informed, inputs[16:]) < 0.6 * error(source, blind, inputs[16:])


@pytest.mark.parametrize("last", ["Relu (a)", "Clip (a, low, high)"])
def test_the_last_layer_keeps_its_activation_in_int8(last):
    text = f"net (float[1, 8, 6, 6] x) => (float[1, 32, 6, 6] y) {{ a = Conv (x, w) y = {last} }}"
    source = parsed(text, w=normal(32, 8, 1, 1), low=np.float32(-2), high=np.float32(3))
    assert error(source, shrunk(source, "onnx", "int8", IMAGES[:16]), IMAGES[16:]) < 0.03


def test_ids_are_fed_in_the_type_that_a_device_takes():
    text = "net (int64[4] x) => (float[4, 32] y) { a = Gather (table, x) y = MatMul (a, w) }"
    source = parsed(text, table=normal(16, 32), w=normal(32, 32, seed=1))
    small = shrunk(source, "tflite", "int8-weights", list(np.arange(16).reshape(4, 4)), device="gpu")
    ids = np.array([3, 1, 15, 8])
    [expected] = run(source, x=ids)
    assert abs(small.run({"x": ids})["y"] - expected).max() < 0.03 * abs(expected).max()


def test_an_embedding_and_a_head_with_equal_weights_are_stored_once():
    text = (
        "net (int32[64] x) => (float[64, 512] y) { a = Gather (table, x) b = Tanh (a) y = MatMul (b, head) }"
    )
    table, ids = normal(512, 128), list(np.arange(512, dtype=np.int32).reshape(8, 64))
    source = parsed(text, table=table, head=table.T.copy())
    small = shrunk(source, "tflite", "int4-weights", ids[:6])
    assert 8 * small.file.size / table.size < 5.5
    assert error(source, small, ids[6:]) < 0.15
