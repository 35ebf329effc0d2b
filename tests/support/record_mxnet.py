"""Runs small seeded networks in MXNet 1.9, and writes their files and results for the tests.

It needs an environment of its own:

    pip install mxnet==1.9.1 "numpy<1.24"
    python tests/support/record_mxnet.py tests/formats/mxnet/recorded.zip
"""

import io
import sys
import tempfile
import zipfile
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet import symbol as sym

IMAGES = [(2, 4, 7, 6), (1, 4, 8, 9)]


def convolutions(x):
    grouped = {"kernel": (3, 2), "num_filter": 6, "num_group": 2}
    yield sym.Convolution(x, stride=(2, 1), pad=(1, 0), dilate=(1, 2), **grouped)
    yield sym.Convolution(x, kernel=(1, 1), num_filter=2, no_bias=True)
    yield sym.Convolution(x.reshape((0, 0, -3)), kernel=(3,), num_filter=2, stride=(2,))
    yield sym.Deconvolution(x, stride=(2, 2), pad=(1, 1), adj=(1, 0), no_bias=False, **grouped)
    yield sym.Deconvolution(x, kernel=(2, 2), num_filter=1)
    yield sym.UpSampling(x, scale=2, sample_type="nearest")
    for scale in (2, 3):
        weight = sym.var(f"up{scale}_weight")
        yield sym.UpSampling(x, weight, scale=scale, sample_type="bilinear", num_filter=4, num_args=2)
    yield sym.contrib.BilinearResize2D(x, height=5, width=9)
    yield sym.contrib.BilinearResize2D(x, height=9, width=4, align_corners=False)
    yield sym.contrib.BilinearResize2D(x, height=1, width=4, align_corners=False)
    yield sym.contrib.BilinearResize2D(x, scale_height=1.5, scale_width=0.5)
    yield sym.contrib.BilinearResize2D(sym.slice_axis(x, 2, 0, 3), x, mode="like")


def pools(x):
    for kind in ("max", "avg", "sum"):
        yield sym.Pooling(x, pool_type=kind, global_pool=True, kernel=(1, 1))
        for convention in ("valid", "full"):
            for pad in (0, 1):
                window = {"kernel": (3, 3), "stride": (2, 2), "pad": (pad, pad)}
                yield sym.Pooling(x, pool_type=kind, pooling_convention=convention, **window)
                if kind == "avg":
                    yield sym.Pooling(
                        x, pool_type=kind, pooling_convention=convention, count_include_pad=False, **window
                    )
    yield sym.Pooling(x, kernel=(2, 2))
    yield sym.contrib.AdaptiveAvgPooling2D(x, output_size=1)
    yield sym.contrib.AdaptiveAvgPooling2D(
        sym.contrib.BilinearResize2D(x, height=6, width=4), output_size=(3, 2)
    )


def norms(x):
    yield sym.BatchNorm(x)
    yield sym.BatchNorm(x, fix_gamma=False, eps=0.1)
    yield sym.BatchNorm(x.transpose((0, 2, 3, 1)), fix_gamma=False, axis=3)
    yield sym.InstanceNorm(x)
    yield sym.LayerNorm(x, axis=1)
    yield sym.LRN(x, nsize=3, alpha=0.5)
    for mode in ("instance", "channel", "spatial"):
        yield sym.L2Normalization(x, mode=mode)
    yield sym.FullyConnected(x.mean(axis=(2, 3), keepdims=True), num_hidden=3)
    yield sym.FullyConnected(x.transpose((0, 2, 3, 1)), num_hidden=2, flatten=False)
    yield sym.Embedding(x.sum(axis=(2, 3)), input_dim=5, output_dim=3)


def activations(x):
    for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
        yield sym.Activation(x, act_type=kind)
    for kind in ("leaky", "prelu", "elu", "selu", "gelu"):
        yield sym.LeakyReLU(x, act_type=kind)
    yield from (sym.hard_sigmoid(x), sym.Dropout(x), sym.clip(x, -0.5, 1))
    yield from (sym.softmax(x), sym.softmax(x, axis=1, temperature=2), sym.log_softmax(x, axis=2))
    yield from (sym.SoftmaxActivation(x), sym.SoftmaxActivation(x, mode="channel"))
    yield from (sym.SoftmaxOutput(x, multi_output=True), sym.SoftmaxOutput(x, preserve_shape=True))
    # Float64 gets MXNet's own kernel, which normalizes each sample as the manual says. MKL-DNN's doesn't.
    yield sym.SoftmaxOutput(sym.cast(x, "float64"), sym.var("label", dtype="float64"))
    yield from (sym.LinearRegressionOutput(x), sym.LogisticRegressionOutput(x), sym.MAERegressionOutput(x))


def arithmetic(x):
    x = sym.slice(x, (None, 0, 0), (None, 2, 2))
    y, row = sym.cos(x) + 2, x.max(axis=1, keepdims=True)
    for name in "abs ceil erf exp floor negative relu sigmoid sign sin softsign square tanh".split():  # noqa: SIM905
        yield getattr(sym, name)(x)
    yield from (sym.log(y), sym.reciprocal(y), sym.sqrt(y), sym.rsqrt(y), sym.BlockGrad(x), sym.identity(x))
    for other in (y - 1.5, 0.5):
        yield from (x + other, x - other, x * other, y / (other + 1), y**other)
        yield from (
            x > other,
            x >= other,
            x < other,
            x <= other,
            sym.maximum(x, other),
            sym.minimum(x, other),
        )
    yield from (2 - x, 2 / y, sym.power(2, x), sym.floor(x) == 0, sym.add_n(x, y, x))
    for name in ("add", "sub", "mul", "div", "power", "maximum", "minimum", "greater", "lesser"):
        yield getattr(sym, f"broadcast_{name}")(y, row + 1)
    yield from (sym.broadcast_equal(x, row), sym.where(x > 0, x, y), sym.cast(x * 3, "int32"))
    yield from (x.sum(), x.mean(axis=1, exclude=True), x.min(axis=(-1, 1)), y.prod(axis=2), x.argmax(axis=1))
    rows = x.reshape((0, -3, 0))
    yield from (
        sym.batch_dot(rows, rows, transpose_b=True),
        sym.dot(rows.flatten(), rows.flatten(), transpose_a=True),
    )


def movement(x):
    small = sym.slice(x, (None, 1, 1, 0), (None, 3, 4, -2))
    yield from (small, sym.slice(small, (None, None, None), (None, None, 0), (None, -1, -1)))
    yield from (
        sym.slice_axis(x, -1, -2, None),
        sym.slice_like(x, small),
        sym.slice_like(x, small, axes=(2, -1)),
    )
    yield from (
        sym.Crop(x, small, offset=(1, 2)),
        sym.Crop(x, small, center_crop=True),
        sym.Crop(x, h_w=(2, 3)),
    )
    for mode in ("constant", "edge", "reflect"):
        yield sym.pad(small, mode=mode, pad_width=(0, 0, 0, 0, 1, 0, 2, 1), constant_value=3)
    for shape in ((0, -1), (-1, 0, 0), (-3, -2), (0, -4, -1, 1, -2), (0, 0, 3, -1), (-4, 1, -1, -2), (-1,)):
        yield small.reshape(shape)
    yield small.reshape((-1, 0), reverse=True)
    yield sym.Convolution(
        x.reshape((0, -4, 2, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2)), kernel=(1, 1), num_filter=1
    )
    yield from (
        sym.reshape_like(small.flatten(), small),
        sym.broadcast_like(small.sum(1, keepdims=True), small),
    )
    yield from (small.transpose(), small.expand_dims(-1), small.sum(1, keepdims=True).squeeze(1))
    yield from (small.tile((2,)), small.tile((2, 1, 1, 1, 1)), small.repeat(2, axis=2), x.depth_to_space(2))
    yield from (sym.concat(small, -small, dim=2), sym.stack(small, -small, axis=-1))
    yield from (sym.zeros_like(small), sym.ones_like(small), *x.split(2), *small.split(2, squeeze_axis=True))


def recurrent(x):
    for mode in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for layers, directions in ((1, 1), (2, 2)):
            state = x.mean(axis=0, keepdims=True).slice_axis(2, 0, 2).tile((layers * directions, 1, 1))
            states = {"state": state, **({"state_cell": -state} if mode == "lstm" else {})}
            sizes = {"state_size": 2, "num_layers": layers, "bidirectional": directions == 2}
            yield from sym.RNN(x, mode=mode, state_outputs=True, **states, **sizes)


def classifier(x):
    """As the Module API trains one: with a label, and a dense layer that needs a certain image size."""
    x = sym.BatchNorm(x * 0.5, name="scaled")
    x = sym.Convolution(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), num_filter=2, name="conv")
    x = sym.Pooling(sym.relu(x), kernel=(2, 2), stride=(2, 2), name="pool")
    yield sym.SoftmaxOutput(sym.FullyConnected(x, num_hidden=3, name="fc"), name="softmax")


def seeded(name, shape, random):
    values = random.normal(size=shape)
    return mx.nd.array(np.abs(values) + 0.5 if name.endswith("_var") else values / 2)


def record_symbol(folder, make, shapes):
    random = np.random.default_rng(0)
    net = sym.Group(list(make(sym.var("data"))))
    executor = net.simple_bind(mx.cpu(), grad_req="null", data=shapes[0])
    arguments, states = (
        {
            name: seeded(name, value.shape, random)
            for name, value in arrays.items()
            if not name.endswith(("data", "label"))
        }
        for arrays in (executor.arg_dict, executor.aux_dict)
    )
    mx.model.save_checkpoint(str(folder / make.__name__), 0, net, arguments, states)
    for shape in shapes:
        executor = net.simple_bind(mx.cpu(), grad_req="null", data=shape)
        executor.copy_params_from(arguments, states)
        data = random.normal(size=shape).astype(np.float32)
        yield data, executor.forward(is_train=False, data=data)


def record_gluon(folder):
    """A text reader: convolutions, and then a recurrent layer along the image."""
    mx.random.seed(0)
    random, nn = np.random.default_rng(0), gluon.nn
    net = nn.HybridSequential()
    net.add(nn.Conv2D(3, 3, padding=1), nn.BatchNorm(), nn.PReLU(), nn.MaxPool2D(ceil_mode=True), nn.Swish())
    net.add(nn.HybridLambda(lambda F, x: F.mean(x, axis=2).transpose((0, 2, 1))))
    net.add(gluon.rnn.LSTM(2, num_layers=2, bidirectional=True, layout="NTC", input_size=3))
    net.add(nn.Dropout(0.5), nn.Dense(4, flatten=False))
    net.initialize()
    net(mx.nd.zeros(IMAGES[0]))
    for name, parameter in net.collect_params().items():
        parameter.set_data(seeded(name, parameter.shape, random))
    net.hybridize()
    for shape in IMAGES:
        data = random.normal(size=shape).astype(np.float32)
        yield data, [net(mx.nd.array(data))]
    net.export(str(folder / "gluon"))


def main(path):
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        folder = Path(name)
        shapes = dict.fromkeys((convolutions, pools, norms, activations, arithmetic, movement), IMAGES)
        shapes |= {recurrent: [(3, 2, 4), (5, 1, 4)], classifier: [(2, 3, 16, 16)]}
        runs = {make.__name__: record_symbol(folder, make, sizes) for make, sizes in shapes.items()}
        for net, calls in {**runs, "gluon": record_gluon(folder)}.items():
            for number, (data, outputs) in enumerate(calls):
                content = io.BytesIO()
                np.savez(content, *(output.asnumpy() for output in outputs), data=data)
                archive.writestr(f"{net}.{number}.npz", content.getvalue())
        for file in sorted(folder.iterdir()):
            archive.writestr(file.name, file.read_bytes())


if __name__ == "__main__":
    main(sys.argv[1])
