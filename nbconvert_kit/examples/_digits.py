"""A small convolutional network that is trained on the spot to read digits."""

from os import PathLike
from pathlib import Path

import numpy as np

from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.examples._digit_samples import SIDE, draw
from nbconvert_kit.examples.place import place
from nbconvert_kit.hub.builder import Builder

CHANNELS = (1, 16, 32)
STEPS, BATCH, RATE, MOMENTUM = 400, 32, 0.03, 0.9
Layer = tuple[Array, Array]


def digits(folder: str | PathLike[str] = "output") -> Path:
    """Train the network, which takes about a second, and write it as `digits.onnx`."""
    *convolutions, (dense, dense_bias) = _train()
    graph = Builder()
    x = graph.input(TensorSpec("image", np.dtype("float32"), ("batch", 1, SIDE, SIDE)))
    for number, (kernel, bias) in enumerate(convolutions, 1):
        name, filters = f"conv{number}", kernel.T.reshape(len(bias), -1, 3, 3)
        weights = graph.constant(filters, f"{name}.weight"), graph.constant(bias, f"{name}.bias")
        x = graph.add("Conv", x, *weights, name=name, output=name, strides=[2, 2], pads=[1, 1, 1, 1])
        x = graph.add("Relu", x, name=f"relu{number}", output=f"relu{number}")
    x = graph.add("Flatten", x, name="flatten", output="features")
    weights = graph.constant(dense, "dense.weight"), graph.constant(dense_bias, "dense.bias")
    x = graph.add("Gemm", x, *weights, name="dense", output="logits")
    x = graph.add("Softmax", x, name="softmax", output="probabilities")
    graph.output(x, TensorSpec("probabilities", np.dtype("float32"), ("batch", 10)))
    path = place(folder, "digits.onnx")
    graph.finish().save(path)
    return path


def _train() -> list[Layer]:
    random = np.random.default_rng(0)
    images = draw(3000, seed=0)
    shapes = [(9, CHANNELS[1]), (9 * CHANNELS[1], CHANNELS[2]), (CHANNELS[2] * (SIDE // 4) ** 2, 10)]
    layers = [
        (random.normal(0, (2 / rows) ** 0.5, (rows, columns)).astype("f4"), np.zeros(columns, "f4"))
        for rows, columns in shapes
    ]
    weights = [array for layer in layers for array in layer]
    velocities = [np.zeros_like(array) for array in weights]
    for step in range(STEPS):
        chosen = random.integers(len(images), size=BATCH)
        gradients = _gradients(layers, images[chosen], chosen % 10)
        for array, velocity, gradient in zip(weights, velocities, gradients, strict=True):
            velocity[...] = MOMENTUM * velocity + gradient
            array -= RATE * (1 - step / STEPS) * velocity
    return layers


def _gradients(layers: list[Layer], x: Array, labels: Array) -> list[Array]:
    """Of the cross entropy, for each kernel and bias in turn."""
    *convolutions, (dense, dense_bias) = layers
    tape = []
    for kernel, bias in convolutions:
        patches = _patches(x)
        x = np.maximum(patches @ kernel + bias, 0).transpose(0, 3, 1, 2)
        tape.append((kernel, patches, x))
    features = x.reshape(BATCH, -1)
    logits = features @ dense + dense_bias
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    error = (exponentials / exponentials.sum(1, keepdims=True) - np.eye(10, dtype="f4")[labels]) / BATCH
    gradients = [features.T @ error, error.sum(0)]
    error = (error @ dense.T).reshape(x.shape)
    for kernel, patches, result in reversed(tape):
        error = (error * (result > 0)).transpose(0, 2, 3, 1)
        # Many small products: one large one would wake BLAS's threads, which crawl on a shared machine.
        columns = patches.reshape(BATCH, -1, len(kernel)).swapaxes(1, 2)
        by_sample = columns @ error.reshape(BATCH, -1, kernel.shape[1])
        gradients[:0] = by_sample.sum(0), error.sum((0, 1, 2))
        error = _scatter(error @ kernel.T)
    return gradients


def _patches(x: Array) -> Array:
    """The 3 x 3 windows at stride 2, as [batch, row, column, channels * 9]."""
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    return windows.transpose(0, 2, 3, 1, 4, 5).reshape(BATCH, *windows.shape[2:4], -1)


def _scatter(patches: Array) -> Array:
    """The adjoint of `_patches`."""
    side = patches.shape[1]
    windows = patches.reshape(BATCH, side, side, -1, 3, 3).transpose(4, 5, 0, 3, 1, 2)
    padded = np.zeros((BATCH, windows.shape[3], 2 * side + 2, 2 * side + 2), "f4")
    for row, column in np.ndindex(3, 3):
        padded[:, :, row : row + 2 * side : 2, column : column + 2 * side : 2] += windows[row, column]
    return padded[:, :, 1:-1, 1:-1]
