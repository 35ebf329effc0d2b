"""Finds a layer norm in the form that TensorFlow and Keras compute it in, so that it trains as one layer.

Before:  factor = rsqrt(variance(x) + epsilon) * scale;  x * factor + (bias - mean(x) * factor)
After:   LayerNorm(x, scale, bias)
"""

from collections import Counter

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.matching import as_product, match, op
from nbconvert_kit.lowering.passes.affine import per_channel
from nbconvert_kit.lowering.rebuild import Rewriter
from nbconvert_kit.lowering.target import Target

_CENTRED = op("Sub", "x", op("ReduceMean", "x", name="mean"))
_VARIANCE = op("ReduceMean", op("Mul", _CENTRED, _CENTRED), name="variance")
_INVERSE_DEVIATION = op("Rsqrt", op("Add", _VARIANCE, "epsilon"), name="root")


def fuse_expanded_norms(graph: Graph, target: Target) -> Graph:
    return Rewriter(_rule)(graph) if any(node.op == "Rsqrt" for node in graph.walk()) else graph


def _rule(node: Node) -> Value | None:
    if node.op != "Add":
        return None
    first, second = node.inputs
    fused = _layer_norm(first, second)
    return _layer_norm(second, first) if fused is None else fused


def _layer_norm(scaled: Value, shift: Value) -> Value | None:
    matches = (match(_INVERSE_DEVIATION, factor) for factor in as_product(scaled)[1])
    found = next(filter(None, matches), None)
    if found is None:
        return None
    x, mean, root = found["x"], found["mean"], found["root"]
    axes, variance_axes = _axes(mean), _axes(found["variance"])
    epsilon = ops.number(found["epsilon"])
    if epsilon is None or axes != variance_axes or len(axes) != 1:
        return None

    number, factors = as_product(scaled, x)
    scales = [factor for factor in factors if factor.is_constant]
    biases, sign, offset = _without_bias(shift)
    offset_number, offset_factors = as_product(offset)
    if (number, sign * offset_number) != (1, -1) or len(scales) > 1:
        return None
    if Counter(factors) != Counter([x, root, *scales]) or Counter(offset_factors) != Counter(
        [mean, root, *scales]
    ):
        return None
    vectors = [per_channel(constant, x, axes[0]) for constant in (*scales, *biases)]
    if None in vectors or type(x.shape[axes[0]]) is not int:
        return None
    scale, bias = vectors[0] if scales else None, vectors[-1] if biases else None
    return ops.layer_norm(x, scale, bias, axis=axes[0], epsilon=epsilon)


def _axes(mean: Value) -> tuple[int, ...]:
    return mean.node["axes"] if mean.node else ()


def _without_bias(shift: Value) -> tuple[list[Value], int, Value]:
    """A shift as its constant term, if it has one, and the sign and the value of the rest."""
    if (terms := shift.operands("Sub")) and terms[0].is_constant:
        return [terms[0]], -1, terms[1]
    if (terms := shift.operands("Add")) and terms[1].is_constant:
        return [terms[1]], 1, terms[0]
    return [], 1, shift
