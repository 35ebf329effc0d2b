"""What was learned trains, and nothing else does."""

import numpy as np
import pytest
from support.compared import model_of, spec, weights
from support.keras_files import keras
from support.source_code import saved

import nbconvert_kit as nk

ANCHORS = np.float32([[(x + 0.5) / 7, (y + 0.5) / 7, 0.13, 0.21] for y in range(7) for x in range(7)])


def detector():
    def body(graph, x):
        kernel, position = (
            graph.constant(weights(4, 4), "head.weight"),
            graph.constant(weights(49, 4), "t_17"),
        )
        boxes = graph.add("MatMul", graph.add("Add", x, position), kernel)
        return graph.add("Add", boxes, graph.constant(ANCHORS, "t_18"))

    return model_of(body, [spec("x", ("batch", 49, 4))], [spec("y", ("batch", 49, 4))])


def test_anchors_are_a_buffer_that_a_fresh_module_has_too(tmp_path):
    pytest.importorskip("torch")
    script, _ = saved(detector().convert("torch"), tmp_path)
    fresh, loaded = script["build"](), script["load"]()
    assert fresh.training and not loaded.training
    for module in (fresh, loaded):
        assert sorted(each.numel() for each in module.parameters()) == [16, 49 * 4]
        (buffer,) = module.buffers()
        np.testing.assert_array_equal(buffer, ANCHORS)
    assert not np.array_equal(fresh.head.weight.detach(), loaded.head.weight.detach())


def test_fit_lowers_the_loss_and_leaves_anchors_alone_in_keras(tmp_path):
    converted = detector().convert("keras")
    script, _ = saved(converted, tmp_path)
    for model in (converted.native, script["build"](), script["load"]()):
        assert sorted(np.prod(each.shape) for each in model.trainable_weights) == [16, 49 * 4]
    model.compile(keras.optimizers.Adam(0.05), "mse")
    losses = model.fit(weights(8, 49, 4), weights(8, 49, 4, seed=1), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    for each in (model, script["build"]()):
        np.testing.assert_array_equal(each.non_trainable_weights[0].numpy()[0], ANCHORS)


def test_gradients_are_those_of_the_original_module():
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(
                *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(4), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)),
                *(nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, affine=True), nn.MaxPool2d(3)),
            )
            self.token = nn.Parameter(torch.zeros(1, 1, 4))
            self.norm, self.lstm, self.words = (
                nn.RMSNorm(4),
                nn.LSTM(4, 4, batch_first=True),
                nn.Embedding(7, 4),
            )

        def forward(self, image, ids):
            patches = self.stem(image).flatten(2).transpose(1, 2)
            x = torch.cat([self.token.expand(len(image), -1, -1), patches, self.words(ids)], 1)
            return (self.lstm(self.norm(x))[0] @ self.words.weight.T).log_softmax(-1)

    torch.manual_seed(0)
    original, example = Original().eval(), (torch.randn(1, 3, 5, 5), torch.tensor([[1, 6, 3]]))
    for parameter in original.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    module = nk.load(original, inputs=example).convert("torch").native

    def gradients(network):
        network(*example).sin().sum().backward()
        return {each.detach().numpy().tobytes(): each.grad.flatten() for each in network.parameters()}

    expected, found = gradients(original), gradients(module)
    assert found.keys() == expected.keys()
    for weight, gradient in expected.items():
        np.testing.assert_allclose(found[weight], gradient, rtol=1e-3, atol=1e-4)


def test_the_layer_norm_that_tensorflow_spells_out_is_one_layer():
    torch = pytest.importorskip("torch")

    def body(graph, x):
        add, mean = graph.add, graph.add("ReduceMean", x, [-1])
        centred = add("Sub", x, mean)
        variance = add("Add", add("ReduceMean", add("Mul", centred, centred), [-1]), np.float32(1e-3))
        factor = add("Mul", add("Reciprocal", add("Sqrt", variance)), weights(6))
        return add("Add", add("Mul", x, factor), add("Sub", weights(6, seed=1), add("Mul", mean, factor)))

    converted = model_of(body, [spec("x", (2, 3, 6))], [spec("y", (2, 3, 6))]).convert("torch")
    assert converted.comparison.verdict == "agrees"
    assert [type(layer) for layer in converted.native.children()] == [torch.nn.LayerNorm]


def test_one_kernel_with_a_bias_for_each_step_is_not_one_layer():
    pytest.importorskip("torch")

    def body(graph, x):
        kernel, biases = graph.constant(weights(4, 4), "w"), graph.constant(weights(3, 4), "b")
        for step in range(3):
            bias = graph.add("Gather", biases, np.int64(step))
            x = graph.add("Tanh", graph.add("Add", graph.add("MatMul", x, kernel), bias))
        return x

    converted = model_of(body, [spec("x", (2, 4))], [spec("y", (2, 4))]).convert("torch")
    assert converted.comparison.verdict == "agrees"
    assert sorted(each.numel() for each in converted.native.parameters()) == [4, 4, 4, 16]


def test_a_quantized_source_trains_and_converts_on_without_its_rounding(tmp_path):
    torch = pytest.importorskip("torch")
    samples = nk.examples.digit_samples(20)
    source = nk.load(nk.examples.hybrid(tmp_path)).convert(
        "onnx", precision="int8", samples=samples, check=False
    )
    converted = source.convert("torch", check=False)
    module = converted.native
    module(torch.from_numpy(samples[0]["image"])).sum().backward()
    kernels = [each for each in module.parameters() if each.ndim == 4]
    assert len(kernels) == 3 and all(kernel.grad.any() for kernel in kernels)
    onward = converted.convert("onnx", samples=samples[:2])
    assert onward.comparison.verdict == "agrees" and not onward.find("QuantizeLinear")
