"""Seeded random networks, each with and without one planted fault."""

import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from support.compared import model_of, spec

import nbconvert_kit as nk
from nbconvert_kit.formats.tflite.from_graph import tuning, winograd

FAULTS = ("weights", "epsilon", "padding", "resize", "activation")
FILE_NAMES = {
    "onnx": "model.onnx",
    "tensorrt": "model.onnx",
    "tflite": "model.tflite",
    "coreml": "model.mlpackage",
    "keras": "model.keras",
    "tensorflow": "saved_model",
}
ACTIVATIONS = ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSwish", "Elu")


class Network:
    """`sites` lists the layers that can take each fault; `fault` is a kind and one of those layers."""

    def __init__(self, seed, fault=None):
        self.sites = {kind: [] for kind in FAULTS}
        self._random, self._fault = np.random.default_rng(seed), fault
        self.model = model_of(self._body, [spec("image", (1, 3, 16, 16))], [spec("logits", (1, 10))])

    def _is_faulty(self, kind, name):
        self.sites[kind].append(name)
        return self._fault == (kind, name)

    def _normal(self, *shape, scale=1.0):
        return (self._random.standard_normal(shape) * scale).astype(np.float32)

    def _positive(self, size):
        return self._random.uniform(0.3, 1.5, size).astype(np.float32)

    def _kernel(self, name, *shape, inputs):
        kernel, noise = self._normal(*shape, scale=1.4 / inputs**0.5), self._normal(*shape)
        is_even = self._random.random() < 0.5
        return kernel * (1 + 0.01 * (1 if is_even else noise)) if self._is_faulty("weights", name) else kernel

    def _conv(self, g, x, name, channels, width, stride=1):
        size = 3 if stride > 1 else int(self._random.choice([1, 3, 3]))
        group = channels if channels == width and self._random.random() < 0.3 else 1
        kernel = self._kernel(
            name, width, channels // group, size, size, inputs=size * size * channels // group
        )
        pads = [size // 2] * 4
        if size > 1 and self._is_faulty("padding", name):
            pads = [0, 0, 2, 2]
        bias = self._normal(width, scale=0.2) if self._random.random() < 0.5 else None
        return g.add("Conv", x, kernel, bias, name=name, pads=pads, strides=[stride] * 2, group=group)

    def _epsilon(self, name):
        return 1e-2 if self._is_faulty("epsilon", name) else 1e-5

    def _norm(self, g, x, name, width):
        stats = self._positive(width), self._normal(width, scale=0.3), self._normal(width, scale=0.3)
        return g.add(
            "BatchNormalization", x, *stats, self._positive(width), name=name, epsilon=self._epsilon(name)
        )

    def _activation(self, g, x, name):
        right, wrong = self._random.choice(ACTIVATIONS, 2, replace=False, p=[0.4, 0.2, 0.05, 0.1, 0.15, 0.1])
        return g.add(str(wrong if self._is_faulty("activation", name) else right), x, name=name)

    def _resize(self, g, x, name):
        modes = [("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")]
        right, wrong = self._random.choice(3, 2, replace=False)
        mode, coordinates = modes[wrong if self._is_faulty("resize", name) else right]
        options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
        return g.add("Resize", x, None, [1.0, 1.0, 2.0, 2.0], name=name, **options)

    def _body(self, g, x):
        channels, strided = 3, self._random.integers(0, 3)
        for block in range(5):
            width = channels if block and self._random.random() < 0.6 else int(self._random.choice([8, 16]))
            y = self._conv(g, x, f"conv{block}", channels, width, 2 if block == strided else 1)
            if self._random.random() < 0.7:
                y = self._norm(g, y, f"norm{block}", width)
            y = self._activation(g, y, f"act{block}")
            x = g.add("Add", x, y, name=f"sum{block}") if width == channels and block != strided else y
            x, channels = self._resize(g, x, "up") if block == 3 else x, width
        x = g.add("Transpose", g.add("Reshape", x, [1, channels, 256]), perm=[0, 2, 1])
        gains = self._positive(channels), self._normal(channels, scale=0.3)
        x = g.add("LayerNormalization", x, *gains, name="token_norm", epsilon=self._epsilon("token_norm"))
        x = g.add("MatMul", x, self._kernel("mix", channels, 12, inputs=channels), name="mix")
        x = self._activation(g, g.add("Add", x, self._normal(12, scale=0.2), name="mix_bias"), "mix_act")
        x = g.add("Flatten", x)
        return g.add("Gemm", x, self._kernel("head", 3072, 10, inputs=3072), self._normal(10), name="head")


class TunableNetwork(Network):
    """Has every layer that TFLite's tuning rewrites. Convert it under `eager_tuning`."""

    def _plain_conv(self, g, x, name, size, channels, group=1):
        kernel = self._kernel(name, 8, channels // group, size, size, inputs=size * size * channels // group)
        pads = [0, 0, size - 1, size - 1] if self._is_faulty("padding", name) else [size // 2] * 4
        return g.add("Conv", x, kernel, self._normal(8, scale=0.2), name=name, pads=pads, group=group)

    def _dense(self, g, x, name, inputs, outputs):
        x = g.add("MatMul", x, self._kernel(name, inputs, outputs, inputs=inputs), name=name)
        return g.add("Add", x, self._normal(outputs, scale=0.2), name=f"{name}_bias")

    def _layer_norm(self, g, x, name):
        gains = self._positive(24), self._normal(24, scale=0.3)
        return g.add("LayerNormalization", x, *gains, name=name, epsilon=self._epsilon(name))

    def _transformer_block(self, g, x, block):
        normed = self._layer_norm(g, x, f"{block}norm")
        query, key, value = (
            g.add("Reshape", self._dense(g, normed, f"{block}{role}", 24, 24), [1, 64, 6, 4])
            for role in ("query", "key", "value")
        )
        query, value = (g.add("Transpose", part, perm=[0, 2, 1, 3]) for part in (query, value))
        scores = g.add("MatMul", query, g.add("Transpose", key, perm=[0, 2, 3, 1]), name=f"{block}scores")
        weights = g.add("Softmax", g.add("Mul", scores, 0.5), name=f"{block}softmax")
        mixed = g.add("Transpose", g.add("MatMul", weights, value, name=f"{block}mix"), perm=[0, 2, 1, 3])
        x = g.add("Add", x, self._dense(g, g.add("Reshape", mixed, [1, 64, 24]), f"{block}out", 24, 24))
        hidden = self._dense(g, self._layer_norm(g, x, f"{block}mlp_norm"), f"{block}up", 24, 48)
        hidden = self._activation(g, hidden, f"{block}act")
        return g.add("Add", x, self._dense(g, hidden, f"{block}down", 48, 24))

    def _body(self, g, x):
        x = self._activation(g, self._plain_conv(g, x, "stem", 3, 3), "stem_act")
        y = self._plain_conv(g, x, "wide", int(self._random.choice([3, 5])), 8)
        x = g.add("Add", x, self._activation(g, self._norm(g, y, "wide_norm", 8), "wide_act"))
        x = self._activation(g, self._plain_conv(g, x, "depthwise", 7, 8, group=8), "depthwise_act")
        x = g.add("MaxPool", x, kernel_shape=[4, 4], strides=[4, 4])
        kernel = self._kernel("upsample", 8, 4, 2, 2, inputs=8)
        x = g.add("ConvTranspose", x, kernel, self._normal(4, scale=0.2), name="upsample", strides=[2, 2])
        names = [f"branch{number}" for number in range(6)]
        branches = [g.add("Conv", x, self._kernel(name, 4, 4, 1, 1, inputs=4), name=name) for name in names]
        x = g.add("Reshape", g.add("Concat", *branches, axis=1), [1, 24, 64])
        x = g.add("Transpose", x, perm=[0, 2, 1])
        for block in ("first_", "second_"):
            x = self._transformer_block(g, x, block)
        head = self._kernel("head", 1536, 10, inputs=1536)
        return g.add("Gemm", g.add("Flatten", x), head, self._normal(10), name="head")


@contextmanager
def eager_tuning():
    """Tunes layers of any size."""
    with (
        mock.patch.multiple(winograd, ELEMENT_COST=0, _PRODUCT_COST=0, MOST_GROWTH=1.0),
        mock.patch.object(tuning, "_CACHED_SCORES", 64 * 64),
    ):
        yield


def planted(seed, network=Network):
    """A clean model, its faulty twin, the kind of fault and the layer that has it."""
    clean = network(seed)
    kinds = [kind for kind in FAULTS if clean.sites[kind]]
    kind = kinds[seed % len(kinds)]
    layer = str(np.random.default_rng(seed).choice(clean.sites[kind]))
    return clean.model, network(seed, (kind, layer)).model, kind, layer


def reloaded(model, target):
    """Converted, saved and opened again, so that nothing is left of its provenance."""
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        return nk.load(model.convert(target, check=False).save(Path(folder, FILE_NAMES[target])))
