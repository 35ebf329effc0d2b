"""A detector in the style of MobileNetV3 and SSD, with non-max suppression inside the graph."""

from itertools import pairwise
from os import PathLike
from pathlib import Path

import numpy as np

from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.examples.place import place
from nbconvert_kit.hub.builder import Builder

SIDE = 96
WIDTHS = (16, 32, 64)
MOST_BOXES = 10


def detector(folder: str | PathLike[str] = "output") -> Path:
    """Write `detector.onnx`, which finds boxes in one image, channels first. Its weights are seeded."""
    graph, random = Builder(opset=17), np.random.default_rng(0)

    def conv(x: str, name: str, shape: tuple[int, int, int, int], *, stride: int = 1, group: int = 1) -> str:
        filters = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        weight, pads = graph.constant(filters, f"{name}.weight"), [shape[-1] // 2] * 4
        return graph.add("Conv", x, weight, name=name, strides=[stride] * 2, pads=pads, group=group)

    x = graph.input(TensorSpec("image", np.dtype("float32"), (1, 3, SIDE, SIDE)))
    x = conv(x, "stem", (WIDTHS[0], 3, 3, 3), stride=2)
    for number, (narrow, wide) in enumerate(pairwise(WIDTHS), start=1):
        graph.scope = block = f"block{number}"
        x = conv(graph.add("HardSwish", x), f"{block}/depthwise", (narrow, 1, 3, 3), stride=2, group=narrow)
        gate = conv(graph.add("GlobalAveragePool", x), f"{block}/gate", (narrow, narrow, 1, 1))
        x = graph.add("Mul", x, graph.add("HardSigmoid", gate))
        x = conv(x, f"{block}/pointwise", (wide, narrow, 1, 1))

    graph.scope = "head"
    corners = graph.add("Reshape", conv(x, "box_head", (4, WIDTHS[-1], 3, 3)), [1, 4, -1])
    boxes = graph.add("Transpose", corners, perm=[0, 2, 1], output="all_boxes")
    logits = graph.add("Reshape", conv(x, "score_head", (1, WIDTHS[-1], 3, 3)), [1, 1, -1])
    scores = graph.add("Sigmoid", logits, output="all_scores")
    limits = ([MOST_BOXES], np.array([0.5], np.float32))
    kept = graph.add("NonMaxSuppression", boxes, scores, *limits, name="suppress")
    found = graph.add("Gather", boxes, graph.add("Gather", kept, 2, axis=1), axis=1)
    graph.output(found, TensorSpec("boxes", np.dtype("float32"), (1, None, 4)))
    path = place(folder, "detector.onnx")
    graph.finish().save(path)
    return path
