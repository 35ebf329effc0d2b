"""Which constants are learned weights, which ONNX doesn't say, and the order that kernels are kept in."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value

_PARAMETER_NAME = re.compile(
    r"(.*[./_])?(weight|bias|kernel|gamma|beta|alpha|lambda|token|embed\w*|parameter)s?\d*(:0)?|.*\.[wb]_\d+",
    re.I,
)
_CONSTANT_NAME = re.compile(
    r"(?<![a-z])(anchor|prior|default_box|grid|buffer|basis|hann|dft|stft|mel|inv_freq)(e?s)?(?![a-z])", re.I
)
WITH_KERNELS = ("Conv", "ConvTranspose", "Dense")
WITH_WEIGHTS = (*WITH_KERNELS, "BatchNorm", "LayerNorm", "Recurrent")
MASK_LEVEL = 1e4
"""No learned number is as large as those that mask attention."""
_SAMPLED_ELEMENTS = 4096
_COMPARED_ELEMENTS = 256
_DISTINCT_SHARE = 0.7
"""Learned numbers differ more often than this, even in bfloat16."""
_MOST_COLOR_CHANNELS = 4

Tensor = TypeVar("Tensor")


def is_learned(value: Value) -> bool:
    """Training leaves no round numbers, as in masks and grids. A fresh weight is known by its name."""
    data = value.data
    if data is None or value.dtype != FLOAT or not value.weight or not data.size:
        return False
    if not (np.abs(_sample(data)) < MASK_LEVEL).all():
        return False
    if _PARAMETER_NAME.fullmatch(value.weight):
        return True
    is_wave = np.abs(data.flat[:_SAMPLED_ELEMENTS]).max() == 1  # as a table of sines is, or a window
    return data.size > 1 and not is_wave and not _is_round(data) and not _CONSTANT_NAME.search(value.weight)


def is_fixed_kernel(kernel: Value) -> bool:
    """Whether a convolution's or a dense layer's weight was never learned, as a Fourier basis wasn't."""
    if not kernel.weight:  # it was computed, perhaps from quantized numbers
        return kernel.data is not None and _is_round(kernel.data)
    last_scope = re.split(r"[./]", kernel.weight)[-1]
    return not _PARAMETER_NAME.fullmatch(kernel.weight) and bool(_CONSTANT_NAME.search(last_scope))


def _sample(data: Array) -> Array:
    stride = max(data.size // _SAMPLED_ELEMENTS, 1) | 1  # odd, so that it doesn't stay in one column
    return data.flat[::stride]


def _is_round(data: Array) -> bool:
    return not (_sample(data) * 256 % 1).any()


def trained_constants(graph: Graph) -> set[Value]:
    """The constants that training may change, among those that no layer holds."""
    read = _read_by(graph.walk())
    return set(filter(is_learned, read - settled_constants(graph)))


def _read_by(nodes: Iterable[Node]) -> set[Value]:
    return set(itertools.chain.from_iterable(node.reads() for node in nodes))


def settled_constants(graph: Graph) -> set[Value]:
    """Constants that training must leave alone, however their numbers look."""
    divisors = {node.inputs[1] for node in graph.nodes if node.op == "Div"}
    settled = divisors | _input_scales(graph) | _grids(graph)
    return {value for value in settled if not _PARAMETER_NAME.fullmatch(value.weight or "")}


def _input_scales(graph: Graph) -> set[Value]:
    """Whatever scales the inputs before the first layer, such as an image's mean."""
    before_any_layer = set(graph.inputs)
    scales: set[Value] = set()
    for node in graph.nodes:
        operands = [value for value in node.inputs if value is not None]
        computed = [value for value in operands if not value.is_constant]
        if node.op in (*WITH_WEIGHTS, "MatMul", "Gather") or not before_any_layer.issuperset(computed):
            continue
        before_any_layer.update(node.outputs)
        if node.op in ("Add", "Sub", "Mul"):
            constants = [value for value in operands if value.is_constant]
            scales.update(value for value in constants if value.data.size <= _MOST_COLOR_CHANNELS)
    return scales


def _grids(graph: Graph) -> set[Value]:
    """Anchor boxes and the like, known by any two of three signs.

    They come after the last layer, they repeat their numbers, and they are a list of points or boxes.
    """
    feeds_a_layer: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op in (*WITH_WEIGHTS, "MatMul") or node.bodies or not feeds_a_layer.isdisjoint(node.outputs):
            feeds_a_layer.update(node.reads())
    grids = set()
    for value in _read_by(node for node in graph.nodes if node.op not in WITH_WEIGHTS):
        if value.data is not None:
            signs = (value not in feeds_a_layer, _repeats_numbers(value.data), _holds_points(value.data))
            if sum(signs) > 1:
                grids.add(value)
    return grids


def _repeats_numbers(data: Array) -> bool:
    run = data.flat[:_COMPARED_ELEMENTS]
    return 1 < len(np.unique(run)) < _DISTINCT_SHARE * run.size


def _holds_points(data: Array) -> bool:
    sizes = [size for size in data.shape if size > 1]
    return len(sizes) > 1 and (sizes[0] in (2, 4) or sizes[-1] in (2, 4))


def is_depthwise(node: Node) -> bool:
    """TensorFlow's depthwise kernel takes one stride, on one or two axes."""
    if node.op != "Conv" or node["group"] == 1:
        return False
    weight = node.inputs[1]
    return weight.shape[1] == 1 and weight.rank < 5 and len(set(node["strides"])) == 1


def as_kernel(
    node: Node, weight: Tensor, transpose: Callable[..., Tensor], reshape: Callable[..., Tensor]
) -> Tensor:
    """A node's weight in TensorFlow's order, by the functions of whichever library it is a tensor of."""
    shape = node.inputs[1].shape
    kernel = transpose(weight, (*range(2, len(shape)), 1, 0))
    return reshape(kernel, (*shape[2:], node["group"], -1)) if is_depthwise(node) else kernel
