"""Merges the scales and shifts that follow each other, so that a large tensor is read fewer times.

Before:  ((x * a + b) * c + d)          (x * a + b) + x          x * ones + zeros
After:   x * (a * c) + (b * c + d)      x * (a + 1) + b          x

`a` may be computed, as the inverse deviation of a group norm is.
"""

import math
from typing import NamedTuple

import numpy as np

from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.passes.affine import is_moderate
from nbconvert_kit.lowering.rebuild import Rewriter, rewritten
from nbconvert_kit.lowering.sizes import same_shape
from nbconvert_kit.lowering.target import Target

_NEUTRAL = {"Add": 0, "Mul": 1}
_FEWEST_USES = 8
"""A merged scale must serve this many elements, or computing it saves nothing."""
_SMALLEST_FACTOR = 1e-9


class _Scaled(NamedTuple):
    """`x * scale + shift`, in which the shift is a constant."""

    x: Value
    scale: Value
    shift: Value | None

    def value(self) -> Value:
        return self.x * self.scale if self.shift is None else self.x * self.scale + self.shift


def merge_scales(graph: Graph, target: Target) -> Graph:
    return rewritten(graph, _rule)


def _rule(node: Node, rewriter: Rewriter) -> Value | None:
    if node.op not in _NEUTRAL or node.output.dtype != FLOAT:
        return None
    left, right = node.inputs
    is_neutral = right.data is not None and (right.data == _NEUTRAL[node.op]).all()
    if is_neutral and same_shape(left.shape, node.output.shape):
        return left
    merge = _merged_product if node.op == "Mul" else _merged_sum
    for first, second in ((left, right), (right, left)):
        scaled = _as_scaled(first, rewriter)
        if scaled and (merged := merge(scaled, second)):
            return merged.value()
    return None


def _as_scaled(value: Value, rewriter: Rewriter) -> _Scaled | None:
    shift = None
    if value.op == "Add" and rewriter.is_private(value):
        value, shift = value.operands("Add")
    if value.op != "Mul" or not rewriter.is_private(value):
        return None
    left, right = value.operands("Mul")
    for x, scale in ((left, right), (right, left)):
        if _are_small(x, scale) and (shift is None or (_are_small(x, shift) and is_moderate(shift))):
            return _Scaled(x, scale, shift)
    return None


def _are_small(x: Value, *operands: Value) -> bool:
    """Whether they all repeat along enough of `x`. Not scalars, whose rounding a formula may rely on."""
    if not x.rank or any(operand.rank != x.rank for operand in operands):
        return False
    repeats = [
        size or _FEWEST_USES
        for axis, size in enumerate(x.known_shape)
        if all(operand.shape[axis] == 1 for operand in operands)
    ]
    return math.prod(repeats) >= _FEWEST_USES


def _is_mild(factor: Value) -> bool:
    """Two other factors may overflow or vanish together, though `x` times each in turn does not."""
    if factor.data is None or not is_moderate(factor):
        return False
    return bool(((factor.data == 0) | (np.abs(factor.data) >= _SMALLEST_FACTOR)).all())


def _merged_product(scaled: _Scaled, factor: Value) -> _Scaled | None:
    x, scale, shift = scaled
    if not _are_small(x, scale, factor):
        return None
    if shift is None:
        return _Scaled(x, scale * factor, None) if _is_mild(scale) or _is_mild(factor) else None
    if _is_mild(factor) and _are_small(x, scale, shift, factor):
        return _Scaled(x, scale * factor, shift * factor)
    return None


def _merged_sum(scaled: _Scaled, term: Value) -> _Scaled | None:
    x, scale, shift = scaled
    if term is x:
        return _Scaled(x, scale + 1, shift)
    if shift is not None and _are_small(x, shift, term) and is_moderate(term):
        return _Scaled(x, scale, shift + term)
    return None
