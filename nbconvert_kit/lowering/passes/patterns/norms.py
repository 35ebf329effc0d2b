"""Layer norms that are spelled out."""

from collections.abc import Mapping

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Node, Value
from nbconvert_kit.lowering.matching import match, op
from nbconvert_kit.lowering.rebuild import Rewriter
from nbconvert_kit.lowering.sizes import are_fixed

_OVER_ROOT = op("Div", "dividend", op("Sqrt", "radicand"))
_MEAN_PLUS_EPSILON = op("Add", op("ReduceMean"))

_CENTRED = op("Sub", "x", op("ReduceMean", "x", name="mean"))
_VARIANCE = op("ReduceMean", op("Mul", _CENTRED, _CENTRED), name="variance")
INVERSE_DEVIATION = op("Rsqrt", op("Add", _VARIANCE, "epsilon"), name="root")
_STANDARDISED = (op("Mul", _CENTRED, INVERSE_DEVIATION), op("Mul", INVERSE_DEVIATION, _CENTRED))


def reciprocal_root(node: Node, rewriter: Rewriter) -> Value | None:
    """Only in a norm, where one root serves many elements, or for a plain reciprocal.

    Before:  y / sqrt(mean + epsilon)       1 / sqrt(x)
    After:   y * rsqrt(mean + epsilon)      rsqrt(x)
    """
    found = match(_OVER_ROOT, node.output)
    if not found:
        return None
    is_in_norm = match(_MEAN_PLUS_EPSILON, found["radicand"]) is not None
    if not is_in_norm and ops.number(found["dividend"]) != 1:
        return None
    product = ops.rsqrt(found["radicand"]) * found["dividend"]
    normalised = layer_norm(product.node, rewriter) if product.node else None
    return product if normalised is None else normalised


def layer_norm(node: Node, rewriter: Rewriter) -> Value | None:
    """Along one axis of fixed size.

    Before:  (x - mean(x)) * rsqrt(mean((x - mean(x))²) + epsilon)
    After:   LayerNorm(x)
    """
    found = match(_STANDARDISED[0], node.output) or match(_STANDARDISED[1], node.output)
    axis = normalised_axis(found) if found else None
    if not found or axis is None:
        return None
    return ops.layer_norm(found["x"], axis=axis, epsilon=found["epsilon"].item())


def normalised_axis(found: Mapping[str, Value]) -> int | None:
    """For a match of `INVERSE_DEVIATION`, the axis of its layer norm; None if it is no layer norm's."""
    mean, variance = found["mean"].node, found["variance"].node
    assert mean and variance
    axis, *other_axes = mean["axes"]
    if other_axes or variance["axes"] != mean["axes"] or ops.number(found["epsilon"]) is None:
        return None
    return axis if are_fixed(found["x"].shape[axis]) else None
