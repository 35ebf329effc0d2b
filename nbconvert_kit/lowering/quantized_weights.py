"""A quantized source's weights, which lowering holds as real numbers that remember their steps."""

from dataclasses import replace

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.quantized.weights import KnownWeight, WeightFinder, signed
from nbconvert_kit.lowering.graph import FLOAT, Graph, Value, constant, current_layer


def real_weight(integers: Array, steps: Quantization, name: str | None = None) -> Value:
    """Integers wider than a byte, such as a bias, become plain floats."""
    weight = constant(steps.dequantize(integers), FLOAT)
    is_narrow = integers.itemsize == 1
    if integers.ndim:
        role = "weight" if integers.ndim > 1 else "constant"
        weight.weight = name or f"{current_layer.get()}/{role if is_narrow else 'bias'}"
    if is_narrow and integers.size:
        weight.quantization = signed(steps, integers)
    return weight


def steps_times(steps: Quantization | None, factors: Value) -> Quantization | None:
    """Those of a weight once each of its output channels is multiplied by a factor."""
    if steps is None or factors.data is None or steps.block:
        return steps
    numbers = factors.data.ravel()
    if 1 not in (numbers.size, steps.scale.size) and numbers.size != steps.scale.size:
        return steps
    scales = np.where(numbers == 0, 1, abs(numbers)).astype(FLOAT) * steps.scale
    return replace(steps, scale=scales, zero_point=np.where(numbers < 0, -steps.zero_point, steps.zero_point))


def finder_for(graph: Graph) -> WeightFinder:
    values = {value: None for node in graph.walk() for value in node.reads() if value.quantization}
    return WeightFinder(
        KnownWeight(value.weight or "", value.data.size, value.quantization)
        for value in values
        if value.data is not None and value.quantization
    )
