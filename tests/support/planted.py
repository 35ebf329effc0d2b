"""Seeded random networks, each with and without one planted fault."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
from support.compared import model_of, spec

import nbconvert_kit as nk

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


def planted(seed):
    """A clean model, its faulty twin, the kind of fault and the layer that has it."""
    clean, kind = Network(seed), FAULTS[seed % len(FAULTS)]
    layer = str(np.random.default_rng(seed).choice(clean.sites[kind]))
    return clean.model, Network(seed, (kind, layer)).model, kind, layer


def reloaded(model, target):
    """Converted, saved and opened again, so that nothing is left of its provenance."""
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        return nk.load(model.convert(target, check=False).save(Path(folder, FILE_NAMES[target])))
