"""Fixed-size modules that are exported without torch.export, and those that must be left to it."""

import numpy as np
import onnxruntime
import pytest

import nbconvert_kit as nk

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

from nbconvert_kit.formats.torch import direct  # noqa: E402
from nbconvert_kit.formats.torch.arguments import calls_for  # noqa: E402
from nbconvert_kit.formats.torch.direct.table import TRANSLATIONS  # noqa: E402
from nbconvert_kit.formats.torch.trial_run import first_that_runs  # noqa: E402

SHAPE = (2, 4, 6, 6)


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, ids):
        return self.function(x, ids)


class OnImage(nn.Sequential):
    def forward(self, x, ids):
        return super().forward(x)


class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(17, 5, 2, bidirectional=True)

    def forward(self, x):
        return super().forward(x)


def inputs(seed):
    random = torch.Generator().manual_seed(seed)
    return 3 * torch.randn(SHAPE, generator=random), torch.randint(0, 4, (2, 3), generator=random)


def exported(module):
    return direct.export(module, first_that_runs(module, calls_for(module, inputs(0), None), ()))


def with_shared_heads(x, ids):
    keys = x[:, :2, None].expand(2, 2, 2, 6, 6).reshape(SHAPE)
    return (x @ keys.transpose(2, 3)).softmax(-1) @ keys


def updated_in_place(x, ids):
    y = x * 2
    before = y + 0
    y += 1
    y.clamp_(max=2).mul_(x)
    return before, y


def through_views(x, ids):
    y = x * 2
    row, flat, before = y[1], y.view(2, -1), y.clone()
    y[..., :2] = y[..., 2:4].sigmoid()
    y[:, 1:-1, -1] *= x[0, 0, 0]
    flat[:, 5:9] = 7
    row.unsqueeze(0).relu_()
    y[0, 0, :2, :3] = ids
    y[:, 3].lt_(0).pow_(2)
    return y, row, flat, before


def with_a_changing_constant(x, ids):
    step = torch.ones(6)
    y = x + step
    step += 1
    return y * step


def into_new_tensors(x, ids):
    total, waves, padded = torch.zeros(SHAPE), torch.empty_like(x), x.new_full((2, 4, 8, 8), 3)
    row = total[0]
    total += x
    waves[..., 0::2], waves[..., 1::2] = x[..., :3].sin(), x[..., 3:].cos()
    padded[..., 1:7, 1:7] = x
    return row, waves, padded, functional.pad(x, (1, 2, 2, 1), "circular")


def at_positions(x, ids):
    y = x * 2
    y[y > 1] = 0
    y[:, [0, -1]] = x[:, [1, 2]]
    y[:, x[0, :, 0, 0] > 0] = 5
    return y, x.scatter(1, x.argmax(1, True), 7), x.scatter_add(2, x.argmin(2, True), x[:, :, :1])


def through_a_dropout(x, ids):
    y = x * 2
    functional.dropout(y, training=False).add_(1)
    return y


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(6, 5), nn.GRUCell(5, 3)

    def forward(self, x, ids):
        return self.gru(self.lstm(x[0, 0], self.lstm(x[1, 1]))[0])


class Switched(nn.Module):
    """Its code reads buffers, one of which has a type that no graph holds."""

    def __init__(self):
        super().__init__()
        self.register_buffer("length", torch.tensor(3))
        self.register_buffer("turns", torch.polar(torch.ones(6), torch.arange(6.0)))

    def forward(self, x, ids):
        y = x * self.turns.imag
        return y[..., : self.length + 1] if self.length > 2 else y


FOLLOWED = {
    "unary": lambda x, ids: [
        f(x.abs() + 1) for f in (torch.log, torch.sqrt, torch.rsqrt, torch.erf, torch.cos)
    ],
    "promotion": lambda x, ids: (
        ids / 2,
        ids * 0.5,
        ids.int() + 1,
        1 - ids,
        (ids > 1) * x[0, 0, :2, :3],
        ids.sin(),
    ),
    "comparisons": lambda x, ids: ((x > 0) & ~(x >= x.mT), (ids != 1) | (ids == 2), (x * 9).long() <= 3),
    "choices": lambda x, ids: (x.masked_fill(x < 0, -9), torch.where(x > 1, 0.5, x), torch.min(x, x.mT)),
    "views": lambda x, ids: (
        x.flatten(1, 2).unsqueeze(-1).squeeze(-1),
        x.permute(0, -1, 1, 2),
        ids.t(),
        ids.T,
    ),
    "slices": lambda x, ids: (
        x[1, -3:, ::2, 1:-1],
        x[..., -1],
        *x.chunk(4, 2),
        *x.unbind(0),
        *x.split([1, 3], 1),
    ),
    "joins": lambda x, ids: (torch.cat([x[0, 0, :2], ids], -1), torch.stack([x, -x], -1), ids.repeat(2, 3)),
    "lookups": lambda x, ids: (
        x[:, ids],
        x[ids[:, :1] * 0, -ids],
        x.index_select(1, ids[0]),
        ids.gather(1, ids.clamp(max=2)),
    ),
    "scatter": lambda x, ids: x[0, 0].scatter(1, ids[:, :1], x[1, 1, :2, :1]),
    "padding": lambda x, ids: functional.pad(x, (1, 2, 0, 3), value=7),
    "reductions": lambda x, ids: (
        x.mean(),
        x.sum((1, -1), keepdim=True),
        x.amax(2),
        (ids > 0).sum(1),
        ids.cumsum(1),
    ),
    "attention": lambda x, ids: functional.scaled_dot_product_attention(x, x, x, attn_mask=x[:1] > 2),
    "shared heads": with_shared_heads,
    "extremes": lambda x, ids: (*x.max(1), *x.min(-1, True), x.argmax(2), x.max(), x.amin(0), *x.topk(2)),
    "spreads": lambda x, ids: (x.var(1), x.std((2, 3), correction=0), x.norm(1, 2), functional.normalize(x)),
    "reorderings": lambda x, ids: (x.roll((-2, 7), (1, 3)), x.flip(0, -1), x.triu(1), x[:1, :1].squeeze()),
    "rounding": lambda x, ids: (x.floor(), x.ceil(), x.round(), x.sign(), x.reciprocal()),
    "products": lambda x, ids: (torch.baddbmm(x[0], x[1], x[0], beta=2, alpha=3), x.addcmul(x, x, value=2)),
    "integers": lambda x, ids: ((ids - 2) // 3, (ids - 2) % -3, (ids - 2).div(3, rounding_mode="trunc")),
    "mixed comparisons": lambda x, ids: (ids > 1.5, ids.int() < ids.flip(1), x[0, 0, :2, :3].round() == ids),
    "bools": lambda x, ids: (
        (x > 0) ^ (x > 1),
        (x > 0) * (x < 2),
        (x > 3).any(1),
        ids.all(),
        x.log().isnan(),
    ),
    "scaled": lambda x, ids: (x.add(x.mT, alpha=2), torch.rsub(x, 1, alpha=3), x.lerp(x.mT, 0.3), 2**x),
    "logarithms": lambda x, ids: (x.abs().log2(), ids.add(1).log10(), x.abs().log1p(), x.logsumexp((1, 2))),
    "activations": lambda x, ids: (
        *(f(x) for f in (torch.selu, torch.celu, torch.atan, functional.logsigmoid)),
        functional.softplus(x, 2),
        functional.threshold(x, 0.5, 7),
        x.clamp(x.mT, x.mT + 1),
    ),
    "orders": lambda x, ids: (*x.sort(1), x.argsort(-1, True), x.argmax(), *torch.var_mean(x, 1), x.prod(0)),
    "several indices": lambda x, ids: (
        x[:, ids, -ids],
        x[:, ids, :, ids[0]],
        x[..., ids[0], ids[1]],
        functional.one_hot(ids, 5),
    ),
    "windows": lambda x, ids: (
        x.unfold(1, 2, 2),
        functional.unfold(x, (3, 2), dilation=(1, 2), padding=(1, 0), stride=(2, 1)),
        functional.pad(x, (-1, 2, 1, -2)),
        functional.channel_shuffle(x, 2),
    ),
    "resizes": lambda x, ids: (
        functional.interpolate(x, (11, 4)),
        functional.interpolate(x, scale_factor=0.5),
        functional.interpolate(x, scale_factor=(1.5, 0.5), mode="bilinear"),
        functional.grid_sample(x, x[..., :2] / 4, padding_mode="border", align_corners=False),
    ),
    "new tensors": into_new_tensors,
    "at positions": at_positions,
    "through a dropout": through_a_dropout,
    "in place": updated_in_place,
    "through views": through_views,
    "changing constant": with_a_changing_constant,
    "repeated outputs": lambda x, ids: (x, *[x.exp()] * 2, torch.arange(3), torch.ones_like(x) + x),
}
LAYERS = {
    "convolutions": lambda: OnImage(
        nn.Conv2d(4, 6, (3, 2), (1, 2), (2, 1), (2, 1), groups=2),
        nn.BatchNorm2d(6, eps=0.1),
        nn.GroupNorm(3, 6),
        nn.ReLU6(inplace=True),
        nn.Conv2d(6, 3, 3, padding="same", dilation=(1, 2), bias=False),
        nn.Flatten(2),
        nn.Conv1d(3, 2, 3, 2),
    ),
    "pools": lambda: OnImage(
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.MaxPool2d(3, 2, 1),
        nn.Upsample((7, 9), mode="bicubic"),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.Upsample((8, 6), mode="bilinear", align_corners=True),
        nn.AdaptiveAvgPool2d(2),
    ),
    "restoring": lambda: OnImage(
        *(nn.ReflectionPad2d((1, 2, 0, 1)), nn.ConvTranspose2d(4, 8, 3, 2, 1, 1, groups=2), nn.PReLU(8)),
        *(nn.PixelShuffle(2), nn.InstanceNorm2d(2, affine=True), nn.ELU(0.5), nn.ReplicationPad2d(1)),
        *(nn.Upsample(scale_factor=(2, 3)), nn.Conv2d(2, 2, (3, 5), padding="same"), nn.Mish(inplace=True)),
        *(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(4, ceil_mode=True), nn.LogSoftmax(1)),
    ),
    "cells": Cells,
    "switches": Switched,
    "patches": lambda: OnImage(nn.Unfold((2, 3), stride=(2, 3)), nn.Fold((6, 4), 2, stride=2)),
    "sequences": lambda: OnImage(
        *(nn.Flatten(2), nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)), nn.GLU(1), nn.Softplus()),
        *(nn.BatchNorm1d(3, affine=False), nn.MaxPool1d(2), Recurrent()),
    ),
    "dense": lambda: OnImage(
        *(nn.Linear(6, 5), nn.GELU("tanh"), nn.LayerNorm([6, 5]), nn.SiLU(), nn.Dropout(), nn.Flatten()),
        *(nn.Linear(120, 7), nn.Hardswish(), nn.LeakyReLU(0.2), nn.LayerNorm(7, elementwise_affine=False)),
        nn.Hardsigmoid(),
    ),
}


@pytest.mark.parametrize("name", [*FOLLOWED, *LAYERS])
def test_gives_pytorchs_results_on_other_values(name, tmp_path):
    torch.manual_seed(0)
    module = (LAYERS[name]() if name in LAYERS else Formula(FOLLOWED[name])).eval()
    for weight in (*module.parameters(), *module.buffers()):
        weight.data += (torch.rand(weight.shape) / 4).to(weight.dtype)
    assert_exported_rightly(module, tmp_path)


def assert_exported_rightly(module, tmp_path):
    exported(module).save(tmp_path / "model.onnx")
    x, ids = inputs(1)
    results = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"x": x.numpy(), "ids": ids.numpy()}
    )
    expected = module(x, ids)
    for actual, tensor in zip(results, [expected] if torch.is_tensor(expected) else expected, strict=True):
        np.testing.assert_allclose(actual, tensor.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


def random_view(tensor, random):
    axis, other = random.integers(tensor.dim(), size=2).tolist()
    size = tensor.shape[axis]
    place = int(random.integers(size))
    views = [
        lambda: tensor.transpose(axis, other),
        lambda: tensor.permute(random.permutation(tensor.dim()).tolist()),
        lambda: tensor[(*[slice(None)] * axis, slice(place, None, int(random.integers(1, 4))))],
        lambda: tensor.select(axis, place - size).unsqueeze(other),
        lambda: tensor.chunk(2, axis)[-1],
        lambda: tensor.unbind(axis)[place].unsqueeze(0),
        lambda: tensor.reshape(size, -1),  # a view or a copy, by its strides
        lambda: tensor.contiguous(),
        lambda: tensor.detach(),
    ]
    return views[random.integers(len(views))]()


@pytest.mark.parametrize("seed", range(12))
def test_follows_writes_through_any_chain_of_views(seed, tmp_path):
    def program(x, ids):
        random = np.random.default_rng(seed)
        tensors = [x * 2, torch.ones(SHAPE)]
        for _ in range(24):
            chosen = tensors[random.integers(len(tensors))]
            if random.random() < 0.6:
                tensors.append(random_view(chosen, random))
            else:
                chosen.mul_(-0.9).add_(tensors[random.integers(len(tensors))].mean() + x.max())
        return tensors

    assert_exported_rightly(Formula(program), tmp_path)


def test_an_image_of_bytes_is_followed_until_it_is_computed_with():
    def export(function):
        module, pixels = Formula(function), torch.arange(24, dtype=torch.uint8).view(2, 4, 3)
        return direct.export(module, first_that_runs(module, calls_for(module, (pixels, pixels), None), ()))

    assert export(lambda x, ids: x.permute(2, 0, 1)[None] / 255).inputs[0].dtype == np.uint8
    assert export(lambda x, ids: x * 20) is None  # it wraps around


def test_shared_heads_are_not_copied():
    assert "Expand" not in {node.op_type for node in exported(Formula(with_shared_heads)).proto.graph.node}


def through_windows(x, ids):
    y = x * 2
    y.unfold(3, 2, 2).relu_()
    return y


def with_new_data(x, ids):
    y = x * 2
    y.data = y.data.sign()
    return y


def into_a_constant(x, ids):
    total = torch.from_numpy(np.zeros(SHAPE, np.float32))
    total += x
    return total


def swallowing_errors(x, ids):
    try:
        return x * x.sum().item()
    except Exception:
        return x


NOT_FOLLOWED = {
    "branch": lambda x, ids: x if x.sum() > 0 else -x,
    "list": lambda x, ids: x * ids.tolist()[0][0],
    "numpy": lambda x, ids: torch.from_numpy(x.numpy() * 2),
    "new tensor": lambda x, ids: torch.tensor([x[0, 0, 0, 0]]),
    "slice by a tensor": lambda x, ids: x[..., : ids[0, 0] + 1],
    "mask": lambda x, ids: x[x > 0],
    "noise": lambda x, ids: x + torch.randn(SHAPE),
    "dropout": lambda x, ids: functional.dropout(x),
    "float64": lambda x, ids: x.double().exp(),
    "windows": through_windows,
    "data": with_new_data,
    "new shape": lambda x, ids: (x * 2).unsqueeze_(0),
    "out": lambda x, ids: torch.add(x, 1, out=x * 2),
    "window past the image": lambda x, ids: functional.max_pool2d(x[..., :5], 2, 2, 1, ceil_mode=True),
    "constant": into_a_constant,
    "swallowed": swallowing_errors,
}


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_leaves_what_it_cannot_follow(name):
    assert exported(Formula(NOT_FOLLOWED[name])) is None


class Clipping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-1e-3, 1e-3)
        return super().forward(x)


@pytest.mark.parametrize("kind", [nn.Linear, Clipping])
def test_weights_are_copied_only_for_a_module_that_writes_to_them(kind):
    module = kind(3, 2)
    before = module.weight.detach().clone()
    call = first_that_runs(module, calls_for(module, torch.ones(1, 3), None), ())
    direct.export(module, call)
    assert call.changes_weights == (kind is Clipping)
    assert torch.equal(module.weight, before)
    assert module.weight.untyped_storage().resizable()


def test_rows_that_a_lookup_shortens_stay_long():
    module = nn.Embedding.from_pretrained(torch.tensor([[0.1, 0.1], [9.0, 9.0]]), max_norm=1)
    model = nk.load(module, inputs=torch.zeros(1, 4, dtype=torch.int64))
    nk.compare(module, model, samples={"input": np.ones((1, 4), np.int64)})
    assert module.weight[1].tolist() == [9, 9]


def test_a_wrong_translation_leaves_the_module_to_pytorchs_exporter(monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, "sin", TRANSLATIONS["cos"])
    model = nk.load(Formula(lambda x, ids: x.sin() + ids[0, 0]), inputs=inputs(0))
    x, ids = (tensor.numpy() for tensor in inputs(1))
    np.testing.assert_allclose(model.run({"x": x, "ids": ids})["output"], np.sin(x) + ids[0, 0], atol=1e-5)
