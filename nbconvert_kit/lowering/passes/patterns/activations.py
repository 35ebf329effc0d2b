"""GELU, hard swish, Mish and clips."""

import math
from typing import NamedTuple

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Node, Value
from nbconvert_kit.lowering.learned_weights import is_learned
from nbconvert_kit.lowering.matching import as_product, is_about, is_multiple, match, op
from nbconvert_kit.lowering.rebuild import Rewriter
from nbconvert_kit.lowering.sizes import same_shape

_ERFC = op("Sub", "one", op("Erf", "argument"))
_SHIFTED = op("Add", "scaled", "offset")
_CLIPPED_RAMP = op("Clip", _SHIFTED)
_SATURATED = 110.0
"""A sigmoid is exactly 0 or 1 beyond this. With AVX-512, XNNPACK's is NaN for some far larger numbers."""


class _Activation(NamedTuple):
    """`x * gate` is `result * scale`."""

    result: Value
    scale: float


def fuse_gate(node: Node, rewriter: Rewriter) -> Value | None:
    """`x * gate(x)` for the gates of GELU and hard swish, with constant factors anywhere.

    Before:  x * (erf(x / √2) + 1) * 0.5        x * clip(x + 3, 0, 6) / 6
    After:   Gelu(x)                            HardSwish(x)
    """
    if node.output.dtype != FLOAT:
        return None
    number, factors = as_product(node.output)
    if len(factors) == 1 and factors[0].op in ("Gelu", "HardSwish"):  # a factor that came after the gate
        keeps_weight = is_learned(node.inputs[1]) and not is_about(number, 1)  # so that it can be trained
        return None if keeps_weight else _times(factors[0], number)
    if len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        found = _gelu_by_erfc(x, gate) or _gelu(x, gate) or _hard_swish(x, gate)
        if found and same_shape(x.shape, node.output.shape):
            return _times(found.result, number * found.scale)
    return None


def _times(x: Value, number: float) -> Value:
    return x if is_about(number, 1) else x * number


def _gelu_by_erfc(x: Value, gate: Value) -> _Activation | None:
    """gate = 1 - erf(-x / √2)"""
    found = match(_ERFC, gate)
    if found and ops.number(found["one"]) == 1 and is_multiple(found["argument"], x, -math.sqrt(0.5)):
        return _Activation(ops.gelu(x, approximate=False), 2)
    return None


def _gelu(x: Value, gate: Value) -> _Activation | None:
    """gate = height * curve + height, where the curve is erf(x / √2) or its approximation by tanh."""
    found = match(_SHIFTED, gate)
    if not found:
        return None
    height, factors = as_product(found["scaled"])
    if len(factors) != 1 or not is_about(ops.number(found["offset"]), height):
        return None
    (curve,) = factors
    if curve.op == "Erf" and is_multiple(curve.operands("Erf")[0], x, math.sqrt(0.5)):
        return _Activation(ops.gelu(x, approximate=False), 2 * height)
    if curve.op == "Tanh" and _is_gelu_cubic(curve.operands("Tanh")[0], x):
        return _Activation(ops.gelu(x, approximate=True), 2 * height)
    return None


def _is_gelu_cubic(value: Value, x: Value) -> bool:
    """value = √(2 / π) * (x + 0.044715 x³)"""
    number, factors = as_product(value, x)
    terms = factors[0].operands("Add") if len(factors) == 1 else ()
    if x not in terms or not is_about(number, math.sqrt(2 / math.pi)):
        return False
    other_term = terms[1] if terms[0] is x else terms[0]
    coefficient, cube = as_product(other_term, x)
    return cube == [x] * 3 and is_about(coefficient, 0.044715)


def _hard_swish(x: Value, gate: Value) -> _Activation | None:
    """gate = clip(x * height / 6 + height / 2, 0, height)"""
    found = match(_CLIPPED_RAMP, gate)
    if not found or gate.node is None or gate.node["low"] != 0:
        return None
    height = gate.node["high"]
    if is_multiple(found["scaled"], x, height / 6) and is_about(ops.number(found["offset"]), height / 2):
        return _Activation(ops.hard_swish(x), height)
    return None


def mish_gate(node: Node, rewriter: Rewriter) -> Value | None:
    """For a target without Softplus, whose own formula takes twenty operators.

    Before:  tanh(softplus(x))
    After:   n / (2 - n)          where n = p (2 - p) and p = sigmoid(x)
    """
    (softplus,) = node.inputs
    if softplus.op != "Softplus":
        return None
    bounded = ops.clip(*softplus.operands("Softplus"), low=-_SATURATED, high=_SATURATED)
    probability = ops.sigmoid(bounded)
    numerator = probability * (2 - probability)
    return numerator / (2 - numerator)


def bound_as_clip(node: Node, rewriter: Rewriter) -> Value | None:
    """Before: Max(x, 0)    After: Clip(x, 0, inf)"""
    x, operand = node.inputs
    bound = ops.number(operand)
    if x.dtype != FLOAT or bound is None or operand.rank or math.isnan(bound):
        return None
    return _clipped(x, bound, math.inf) if node.op == "Max" else _clipped(x, -math.inf, bound)


def merge_clips(node: Node, rewriter: Rewriter) -> Value | None:
    """Before: Clip(0, inf) -> Clip(-inf, 6)    After: Clip(0, 6)"""
    (x,) = node.inputs
    return _clipped(x, node["low"], node["high"]) if x.op == "Clip" else None


def _clipped(x: Value, low: float, high: float) -> Value:
    if x.node and x.op == "Clip":
        shared_low, shared_high = max(low, x.node["low"]), min(high, x.node["high"])
        if shared_low <= shared_high:
            return ops.clip(x.node.inputs[0], low=shared_low, high=shared_high)
    return ops.clip(x, low=low, high=high)
