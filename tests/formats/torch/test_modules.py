import copy
import pickle

import numpy as np
import pytest

import nbconvert_kit as nk

torch = pytest.importorskip("torch")
nn = torch.nn


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.5))
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.position = nn.Parameter(torch.randn(1, 17, 8))
        self.scale = nn.Parameter(torch.rand(8))
        self.norm = nn.LayerNorm(8)
        self.lift = nn.Linear(8, 8)
        self.qkv = nn.Linear(8, 24)
        self.head = nn.Linear(8, 5)

    def forward(self, image):
        x = self.stem(image).flatten(2).transpose(1, 2)
        x = torch.cat([self.lift(self.token.expand(len(x), -1, -1)), x], 1) + self.position
        q, k, v = self.qkv(self.norm(x)).reshape(-1, 17, 3, 2, 4).permute(2, 0, 3, 1, 4)
        x = x + self.scale * ((q @ k.mT / 2).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return {"logits": self.head(nn.functional.gelu(x[:, 0]))}


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    module = Hybrid()
    module(torch.randn(8, 3, 8, 8))  # moves the statistics
    module.norm.eval()
    return module


@pytest.fixture(scope="module")
def loaded(module):
    before = {name: value.clone() for name, value in module.state_dict().items()}
    model = nk.load(module, inputs=torch.randn(1, 3, 8, 8))
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert module.training and module.stem[1].training and not module.norm.training
    return model


def test_is_checked_against_the_module_and_keeps_its_names(loaded):
    assert loaded.format == "onnx" and loaded.comparison.verdict == "agrees"
    assert [spec.name for spec in loaded.inputs + loaded.outputs] == ["image", "logits"]
    assert [match.name for match in loaded.find(op="BatchNormalization")] == ["stem.1/BatchNormalization"]
    assert pickle.loads(pickle.dumps(loaded)).comparison.verdict == "agrees"


def test_a_pickle_leaves_out_the_results_that_the_check_kept():
    model = nk.load(torch.nn.Linear(64, 64, bias=False), inputs=torch.randn(1, 64))
    assert b"KeptResults" not in pickle.dumps(model)


def test_a_live_module_is_compared_as_it_is_now(module, loaded, tmp_path):
    converted = loaded.convert("onnx", layout="channels_last")
    assert nk.compare(module, converted).verdict == "agrees"
    assert nk.compare(module, nk.load(loaded.save(tmp_path / "model.onnx"))).verdict == "agrees"
    tuned = copy.deepcopy(module)
    tuned.head.bias.data += 0.01
    assert nk.compare(tuned, converted).verdict == "differs"


def test_gradients_in_keras_match(module, loaded):
    import tensorflow as tf

    images, model = (
        np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype("f4"),
        loaded.convert("keras").native,
    )
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(images) ** 2)
    gradients = tape.gradient(loss, model.trainable_weights)
    module.eval()
    (module(torch.tensor(images))["logits"] ** 2).sum().backward()
    assert len(gradients) == len(list(module.parameters()))
    # Keras orders a kernel's axes differently, so elements are paired by the values of their weights.
    by_value = {}
    for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
        order = np.argsort(weight.numpy(), None, kind="stable")
        by_value.setdefault(weight.numpy().ravel()[order].tobytes(), []).append(
            tf.convert_to_tensor(gradient).numpy().ravel()[order]
        )
    for name, parameter in module.named_parameters():
        values, order = parameter.detach().flatten().sort(stable=True)
        expected = parameter.grad.flatten()[order].numpy()
        assert any(
            np.allclose(found, expected, 1e-3, 1e-4) for found in by_value[values.numpy().tobytes()]
        ), name


def test_free_sizes_and_integer_inputs():
    table = nn.Embedding(10, 4)
    model = nk.load(
        table, inputs=[nk.TensorSpec("ids", np.dtype("int64"), ("batch", None))], outputs=["vectors"]
    )
    ids = np.arange(6).reshape(3, 2)
    np.testing.assert_array_equal(model.run({"ids": ids})["vectors"], table.weight.detach().numpy()[ids])


def test_an_export_that_differs_is_refused():
    class Cheat(nn.Module):
        def forward(self, x):
            return x * (2 if torch.compiler.is_exporting() else 3)

    with pytest.raises(nk.MismatchError, match="differs from the module"):
        nk.load(Cheat(), inputs={"x": [1, 4]})


class Branching(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.relu(), lambda x: -x, (x,))


def test_torch_cond_keeps_both_sides():
    model = nk.load(Branching(), inputs=[2])
    for x, expected in ([[3, -1], [3, 0]], [[-3, 1], [3, -1]]):
        np.testing.assert_array_equal(model.run(np.float32(x))["output"], expected)


class Dropping(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x)


class Exotic(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x) + torch.special.zeta(x, x)


@pytest.mark.parametrize(
    ("source", "inputs", "words"),
    [
        (nn.Linear(4, 2), None, "give an example"),
        (nn.Linear(4, 2), [1, 5], "doesn't run on"),
        (nn.Linear(4, 2), torch.zeros(1, 5), r"(?s)^(?!.*A shape stands).*cannot be multiplied"),
        (
            nn.Sequential(Dropping()),
            [2],
            r"dropout still trains in eval mode.\n  in 0 \(Dropping\), at test_mod",
        ),
        (Exotic(), [2, 2], r"(?s)svd.*line \d+.*zeta"),
    ],
)
def test_refusals(source, inputs, words):
    with pytest.raises(nk.ModelError, match=words):
        nk.load(source, inputs=inputs)


def test_state_starts_at_the_modules_own_values_also_without_an_example(tmp_path):
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("memory", torch.tensor([1.0, 2.0]))

        def forward(self, x):
            return self.memory.mul_(0.5).add_(x) * 2

    model = nk.load(Leaky(), inputs={"x": [2]})
    results = model.run({"x": np.ones(2, np.float32), **model.initial_state})
    np.testing.assert_array_equal(results["memory_next"], [1.5, 2.0])
    saved = model.convert("tflite").save(tmp_path / "m.tflite")
    assert nk.load(saved).initial_state["memory"].tolist() == [1, 2]
