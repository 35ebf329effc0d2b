"""Finds a layer norm in the form that TensorFlow and Keras compute it in, so that it trains as one layer.

Before:  factor = rsqrt(variance(x) + epsilon) * scale;  x * factor + (bias - mean(x) * factor)
After:   LayerNorm(x, scale, bias)
"""

from collections import Counter

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.matching import as_product, match
from nbconvert_kit.lowering.passes.affine import per_channel
from nbconvert_kit.lowering.passes.patterns.norms import INVERSE_DEVIATION, normalised_axis
from nbconvert_kit.lowering.rebuild import Rewriter
from nbconvert_kit.lowering.target import Target


def fuse_expanded_norms(graph: Graph, target: Target) -> Graph:
    return Rewriter(_rule)(graph) if any(node.op == "Rsqrt" for node in graph.walk()) else graph


def _rule(node: Node) -> Value | None:
    if node.op != "Add":
        return None
    first, second = node.inputs
    fused = _layer_norm(first, second)
    return _layer_norm(second, first) if fused is None else fused


def _layer_norm(scaled: Value, shift: Value) -> Value | None:
    matches = (match(INVERSE_DEVIATION, factor) for factor in as_product(scaled)[1])
    found = next(filter(None, matches), None)
    axis = normalised_axis(found) if found else None
    if not found or axis is None:
        return None
    x, mean, root = found["x"], found["mean"], found["root"]

    number, factors = as_product(scaled, x)
    scales = [factor for factor in factors if factor.is_constant]
    biases, sign, offset = _without_bias(shift)
    offset_number, offset_factors = as_product(offset)
    if (number, sign * offset_number) != (1, -1) or len(scales) > 1:
        return None
    shared = Counter([root, *scales])
    if Counter(factors) != shared + Counter([x]) or Counter(offset_factors) != shared + Counter([mean]):
        return None
    vectors = [per_channel(constant, x, axis) for constant in (*scales, *biases)]
    if None in vectors:
        return None
    scale = vectors[0] if scales else None
    bias = vectors[-1] if biases else None
    return ops.layer_norm(x, scale, bias, axis=axis, epsilon=found["epsilon"].item())


def _without_bias(shift: Value) -> tuple[list[Value], int, Value]:
    """A shift as its constant term, if it has one, and the sign and the value of the rest."""
    if (terms := shift.operands("Sub")) and terms[0].is_constant:
        return [terms[0]], -1, terms[1]
    if (terms := shift.operands("Add")) and terms[1].is_constant:
        return [terms[1]], 1, terms[0]
    return [], 1, shift
