"""Sources from TensorFlow's and PyTorch's own quantization, the way to Keras, and the verdict on them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.onnx_text import normal
from support.tflite_files import exported, in_litert

import nbconvert_kit as nk
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.formats.tflite.quantized.kernels import float_operators
from nbconvert_kit.formats.tflite.quantized.tensor_forms import TensorForms

X = normal(1, 8, 8, 4, seed=3)
KERNEL, DEPTHWISE, DENSE = normal(3, 3, 4, 32) / 6, normal(3, 3, 32, 1) / 3, normal(512, 12) / 22


def plain(x):
    x = tf.nn.relu(tf.nn.conv2d(x, KERNEL, 2, "SAME") + normal(32) / 4)
    x = tf.nn.depthwise_conv2d(x, DEPTHWISE, [1] * 4, "SAME") * normal(32, seed=1) + x
    return tf.reshape(x, [1, -1]) @ DENSE


def trained_with_quantization(x):
    """With a batch norm that is not folded, as TensorFlow's Model Optimization leaves it."""
    rounded = tf.quantization.fake_quant_with_min_max_vars
    peaks = abs(KERNEL).max((0, 1, 2))
    kernel = tf.quantization.fake_quant_with_min_max_vars_per_channel(
        KERNEL, -peaks, peaks, narrow_range=True
    )
    x = tf.nn.conv2d(rounded(x, -3.0, 4.0), kernel, 2, "SAME")
    x = tf.nn.batch_normalization(x, normal(32) / 4, 1.5, normal(32, seed=2) / 4, normal(32, seed=1), 1e-3)
    x = tf.reshape(rounded(tf.nn.relu(x), 0.0, 4.0), [1, -1])
    return rounded(x @ rounded(DENSE, -0.15, 0.15, narrow_range=True), -3.0, 3.0)


@pytest.fixture(scope="module")
def int8_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "model.tflite"
    settings = {
        "optimizations": [tf.lite.Optimize.DEFAULT],
        "representative_dataset": lambda: ([normal(*X.shape, seed=seed)] for seed in range(8)),
        "inference_input_type": tf.int8,
        "inference_output_type": tf.int8,
    }
    exported(path, plain, X.shape, **settings)
    return path


def only(results):
    [value] = results.values()
    return value


def through_steps(model, path):
    """LiteRT's result for X, as real numbers."""
    [source], [result] = model.inputs, model.outputs
    steps = model.file.quantization
    return steps[result.name].dequantize(
        only(in_litert(path, **{source.name: steps[source.name].quantize(X)}))
    )


def test_int8_tflite_comes_back_from_onnx_as_it_was(int8_file, tmp_path):
    model = nk.load(int8_file)
    again = model.convert("onnx").convert("tflite")
    assert again.comparison.verdict == "agrees"
    assert float_operators(again.file) == []
    assert all(
        steps.is_same(again.file.quantization[name]) for name, steps in model.file.quantization.items()
    )
    step = model.file.quantization[model.outputs[0].name].scale.item()
    found = through_steps(again, again.save(tmp_path / "again.tflite"))
    np.testing.assert_allclose(found, through_steps(model, int8_file), atol=1.01 * step)


def test_a_target_that_cannot_state_the_scales_of_the_ports_names_them(int8_file):
    model = nk.load(int8_file)
    [finding] = [finding for finding in model.diagnose("coreml") if "state their scales" in finding.message]
    assert f"{model.file.quantization[model.inputs[0].name].scale.item():.9g}" in finding.message
    assert finding.message in model.convert("coreml").history[-1].notes


@pytest.mark.parametrize("factor", [1.05, 0.9])
def test_a_wrong_scale_differs(int8_file, monkeypatch, factor):
    write_weighted = TensorForms.write_weighted

    def with_wrong_scale(forms, operator, kernel, *steps):
        if operator.op == "CONV_2D":
            scale, zero_point, axis = kernel.steps.scale, kernel.steps.zero_point, kernel.steps.axis
            kernel = kernel._replace(steps=Quantization(scale * np.float32(factor), zero_point, axis))
        write_weighted(forms, operator, kernel, *steps)

    monkeypatch.setattr(TensorForms, "write_weighted", with_wrong_scale)
    with pytest.raises(nk.MismatchError):
        nk.load(int8_file).convert("tflite")


def test_keras_gets_float_layers_that_train(int8_file, tmp_path):
    model = nk.load(int8_file)
    result = model.convert("keras")
    assert result.comparison.verdict == "agrees"
    assert any("so that the layers can be trained" in finding.message for finding in model.diagnose("keras"))
    network = keras.saving.load_model(result.save(tmp_path / "model.keras"))
    with tf.GradientTape() as tape:
        found = tf.nest.flatten(network(X))[0]
    np.testing.assert_allclose(found, plain(X), atol=0.1)
    gradients = tape.gradient(found, network.trainable_variables)
    assert sum(np.size(gradient) for gradient in gradients if np.any(gradient)) > KERNEL.size + DENSE.size


def test_tensorflows_fake_quantization_becomes_integers(tmp_path):
    function = tf.function(
        trained_with_quantization, input_signature=[tf.TensorSpec(X.shape)], autograph=False
    )
    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), signatures=function)
    model, expected = nk.load(tmp_path / "saved"), trained_with_quantization(X)
    result = model.convert("tflite", io="int8")  # with no samples
    assert result.comparison.verdict == "agrees"
    assert float_operators(result.file) == []
    assert result.file.quantization["x"].scale.item() == pytest.approx(7 / 255)
    found = through_steps(result, result.save(tmp_path / "model.tflite"))
    np.testing.assert_allclose(found, expected, atol=2.01 * 6 / 255)
    assert model.convert("onnx").file.size < 0.5 * 4 * (KERNEL.size + DENSE.size)


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_fake_quantization_becomes_integers(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.ao import quantization

    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(4, 32, 3), torch.nn.BatchNorm2d(32), torch.nn.ReLU()]
    module = torch.nn.Sequential(
        quantization.QuantStub(), *layers, torch.nn.Flatten(), torch.nn.Linear(1152, 8)
    )
    module.qconfig = quantization.get_default_qat_qconfig("x86")
    module = quantization.prepare_qat(quantization.fuse_modules_qat(module, [["1", "2", "3"]]))
    x = torch.randn(1, 4, 8, 8)
    module(torch.randn(16, 4, 8, 8))
    with pytest.raises(nk.ModelError, match="disable_observer"):
        nk.load(module, inputs=x)
    module.apply(quantization.disable_observer).eval()
    model = nk.load(module, inputs=x)
    result = model.convert("tflite")
    assert result.comparison.verdict == "agrees"
    assert float_operators(result.file) == []
    found = only(in_litert(result.save(tmp_path / "model.tflite"), **{result.inputs[0].name: x.numpy()}))
    step = module[-1].activation_post_process.scale.item()
    np.testing.assert_allclose(found, module(x).detach(), atol=1.01 * step)
    assert model.convert("onnx").file.size < 0.5 * 4 * sum(map(torch.numel, module.parameters()))
