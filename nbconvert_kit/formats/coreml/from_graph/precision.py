"""Chooses the layers that compute in float32 among those in float16."""

from dataclasses import dataclass

import numpy as np

from nbconvert_kit.core.blobs import release
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.coreml.from_graph.program import HALF
from nbconvert_kit.lowering.graph import Graph, Node, Value

MOVES = {"Reshape", "Transpose", "Slice", "Reverse", "Expand", "Tile", "Size"}
PRODUCTS = {"Conv", "ConvTranspose", "Dense", "MatMul"}
INFINITE = 1e38
"""A constant beyond this stands for infinity, which float16 has too."""


@dataclass(frozen=True)
class Kept:
    """The ONNX nodes and tensors whose layers keep float32 arithmetic, float weights and float inputs."""

    arithmetic: frozenset[str] = frozenset()
    weights: frozenset[str] = frozenset()
    activations: frozenset[str] = frozenset()
    eight_bits: frozenset[str] = frozenset()
    """Those whose weights don't go down to four."""


NONE_KEPT = Kept()


def nodes_of(graph: Graph, names: frozenset[str]) -> set[Node]:
    """All that stands for these ONNX nodes, or for those that make these tensors."""
    layers = set(names)
    for node in graph.walk():
        if any(output.origin and output.origin.tensor in names for output in node.outputs):
            layers.add(node.name)
    return {node for node in graph.walk() if node.name in layers}


def needing_float32(graph: Graph, kept: set[Node]) -> set[Node]:
    """`kept`, the nodes that float16 can't serve, and those that only move what these make."""
    nodes: set[Node] = set()
    in_float32: set[Value] = set(graph.inputs)
    from_integers: set[Value] = set()  # floats made of integers alone, such as sizes
    for node in graph.walk():
        operands = [operand for operand in node.inputs if operand is not None]
        constants = [operand.data for operand in operands if operand.data is not None]
        floats = [operand for operand in operands if operand.data is None and operand.dtype.kind == "f"]

        casts_integers = node.op == "Cast" and operands[0].dtype.kind in "iu"
        reads_only_integers = floats and node.op not in PRODUCTS and from_integers.issuperset(floats)
        needs_digits = casts_integers or reads_only_integers
        if needs_digits:
            from_integers.update(node.outputs)

        rounds_nothing = node.op in MOVES or all(output.dtype.kind != "f" for output in node.outputs)
        is_fill = node.op == "Expand" and not floats
        moves_float32 = rounds_nothing and not is_fill and in_float32.issuperset(floats)
        lacks_float16 = node.op == "Recurrent"  # before iOS 17

        if node in kept or needs_digits or moves_float32 or lacks_float16 or any(map(_overflows, constants)):
            nodes.add(node)
            in_float32.update(node.outputs)
    return nodes


def _overflows(data: Array) -> bool:
    if data.dtype.kind != "f" or not data.size:
        return False
    limit = np.finfo(HALF).max.item()
    fits = -limit <= data.min() and data.max() <= limit
    release(data)
    return not fits and bool(((abs(data) > limit) & (abs(data) < INFINITE)).any())
