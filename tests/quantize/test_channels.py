"""Whatever scales the groups of channels get, the adjusted constants give the same results.

The weights are too small to be stored as integers, so nothing is rounded.
"""

import numpy as np
import pytest
from support.onnx_text import parsed, run

import nbconvert_kit as nk
from nbconvert_kit.core.translation import Request
from nbconvert_kit.formats import registry
from nbconvert_kit.quantize.calibration import Calibration
from nbconvert_kit.quantize.channels import FIXED, ChannelGroups
from nbconvert_kit.quantize.choices import Choices
from nbconvert_kit.quantize.equalization import RescaledConstants
from nbconvert_kit.quantize.plans import Level

SIZE = 4
"""Of every axis but the batch, so that mistaking one for another shows in the values."""
STEPS = [
    "{y} = Conv ({a}, {pointwise}, {vector})",
    "{y} = Conv <pads = [1, 1, 1, 1]> ({a}, {kernel})",
    "{y} = Conv <group = 4, pads = [1, 1, 1, 1]> ({a}, {depthwise}, {vector})",
    "{y} = Conv <group = 2> ({a}, {grouped})",
    "{y} = Conv ({a}, shared)",
    "{t} = ConvTranspose <strides = [2, 2]> ({a}, {square}, {vector}) "
    "{y} = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> ({t})",
    "{y} = MatMul ({a}, {matrix})",
    "{y} = Relu ({a})",
    "{y} = PRelu ({a}, {by_channel})",
    "{y} = Tanh ({a})",
    "{y} = Add ({a}, {b})",
    "{y} = Sub ({by_channel}, {a})",
    "{y} = Add ({a}, {vector})",
    "{y} = Add ({a}, {scalar})",
    "{y} = Mul ({a}, {by_channel})",
    "{y} = Mul ({vector}, {a})",
    "{y} = Mul ({a}, {scalar})",
    "{t} = Sigmoid ({b}) {y} = Mul ({t}, {a})",
    "{t} = GlobalAveragePool ({b}) {y} = Mul ({t}, {a})",
    "{t} = ReduceMean <axes = [1]> ({b}) {y} = Add ({a}, {t})",
    "{y} = Transpose <perm = [0, 2, 3, 1]> ({a})",
    "{t} = Concat <axis = 1> ({a}, {b}) {y} = Conv ({t}, {wide})",
    "{t} = Concat <axis = 1> ({a}, {b}) {y} = Slice ({t}, two, six, one)",
    "{t} = Concat <axis = 2> ({a}, {b}) {y} = Slice ({t}, two, six, two)",
    "{t} = Pad ({a}, padding, {scalar}) {y} = Conv ({t}, {kernel})",
    "{t} = Pad ({a}, padding) {y} = Conv ({t}, {kernel})",
    "{t} = Reshape ({a}, halves) {u} = Transpose <perm = [0, 2, 1, 3]> ({t}) {y} = Reshape ({u}, whole)",
    "{y} = BatchNormalization ({a}, {vector}, {second_vector}, {second_vector}, variance)",
    "{y} = LayerNormalization ({a}, {vector}, {second_vector})",
]
SHAPES = {
    "scalar": (),
    "vector": (4,),
    "second_vector": (4,),
    "by_channel": (4, 1, 1),
    "matrix": (4, 4),
    "pointwise": (4, 4, 1, 1),
    "square": (4, 4, 2, 2),
    "kernel": (4, 4, 3, 3),
    "depthwise": (4, 1, 3, 3),
    "grouped": (4, 2, 1, 1),
    "wide": (4, 8, 1, 1),
}
SETTINGS = {
    "one": [1],
    "two": [2],
    "six": [6],
    "padding": [0, 0, 1, 1] * 2,
    "halves": [1, 2, 2, 16],
    "whole": [1, 4, 4, 4],
}


def random_graph(random, steps):
    """Each of the steps, between layers whose channels could be scaled."""
    constants = {name: np.array(value) for name, value in SETTINGS.items()}
    constants |= {"shared": np.float32(random.normal(0, 0.5, (4, 4, 1, 1))), "variance": np.ones(4, "f")}
    lines, tensors = [], ["x"]
    chosen = []
    for step in steps:
        chosen += [*random.choice(STEPS[:4], 2), step, *random.choice(STEPS, random.integers(2))]
    chosen.append(STEPS[0])
    for number, step in enumerate(chosen):
        names = {name: f"{name}{number}" for name in (*SHAPES, "y", "t", "u")}
        lines.append(step.format(**names, a=tensors[-1], b=random.choice(tensors[-2:])))
        for name, shape in SHAPES.items():
            if f"{{{name}}}" in step:
                constants[names[name]] = np.asarray(random.normal(0, 0.5, shape), np.float32)
        tensors.append(names["y"])
    shape = "float[1, 4, 4, 4]"
    return parsed(f"net ({shape} x) => ({shape} {tensors[-1]}) {{ {' '.join(lines)} }}", **constants)


@pytest.mark.parametrize("target", ["onnx", "tflite", "coreml"])
def test_any_scales_keep_the_results(monkeypatch, target):
    random, rescaled = np.random.default_rng(0), []

    def with_random_scales(calibration, plan):
        groups = ChannelGroups(calibration._network)
        scales = np.float32(random.uniform(1, 4, groups.count))
        scales[FIXED] = 1
        rescaled.extend(groups.of_tensor)
        return Choices(values=RescaledConstants(calibration._network, groups, scales))

    monkeypatch.setattr(Calibration, "choices", with_random_scales)
    for steps in random.permutation(STEPS * 2).reshape(-1, 2):
        source = random_graph(random, steps)
        shrinker = registry.FORMATS[target].quantizer.shrinker_for(
            nk.load(source).file, Request("int8-weights-only"), {}
        )
        written = shrinker.write({layer.name: Level.STORED_INT8 for layer in shrinker.layers}).file
        x = np.float32(random.normal(size=(1, SIZE, SIZE, SIZE)))
        [actual] = registry.runtime(written).run_saved([{"x": x}])[0].values()
        [expected] = run(source, x=x)
        np.testing.assert_allclose(actual, expected, atol=2e-4 * abs(expected).max(), err_msg=str(steps))
    assert len(rescaled) > 100
