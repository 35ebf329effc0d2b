"""A quantized source's rounding and weights, as QuantizeLinear and DequantizeLinear."""

import numpy as np

from nbconvert_kit.core.translation import Translation
from nbconvert_kit.hub.builder import Builder
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.quantized import storing
from nbconvert_kit.lowering.graph import Graph, Node
from nbconvert_kit.lowering.passes.rounding import int8_steps
from nbconvert_kit.lowering.quantized_weights import finder_for


def rounded(builder: Builder, node: Node, x: str, **_: object) -> str:
    steps = int8_steps(node)
    assert steps
    parameters = steps.scale.reshape(()), steps.zero_point.astype(np.int8).reshape(())
    return builder.add("DequantizeLinear", builder.add("QuantizeLinear", x, *parameters), *parameters)


def with_integer_weights(file: OnnxFile, graph: Graph) -> tuple[OnnxFile, tuple[str, ...]]:
    """`file` was written from `graph`. The notes name the weights that had to stay float."""
    result = storing.with_integer_weights(Translation(file), finder_for(graph), has_zero_points=False)
    return result.file, result.notes
