"""Attention masks, in forms without infinities, selects or tests for NaN on the whole matrix of scores.

Those split a graph between a runtime's fast and slow kernels, and a GPU's softmax fails on a row that starts
with minus infinity. Scores, which are products of activations, are taken to be finite.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import BOOL, FLOAT, Graph, Node, Value, constant
from nbconvert_kit.lowering.matching import match, op
from nbconvert_kit.lowering.passes.duplicates import merge_duplicates
from nbconvert_kit.lowering.rebuild import Rewriter, build, rewritten
from nbconvert_kit.lowering.target import Target

_LOWEST = float(np.finfo(FLOAT).min)
_ABSORBING = -1e30
"""Adding a score to a number below this doesn't change it."""
_HUGE = -1e9
"""A mask with a number this low is taken to mean minus infinity."""
_LOWEST_FOR_FLOAT16 = -2e4
"""Three of them add up without overflow."""
_LARGEST_SCORE = 1e4
_DEPTH = 12
"""How many nodes back a mask is followed."""
_MOVES = ("Concat", "Expand", "Reshape", "Slice", "Tile", "Transpose")
_CARRYING = (*_MOVES, "Add", "Max", "Min", "Mul", "Sub", "Where")
"""The operators that a mask's numbers pass through."""

_SOFTMAX = op("Softmax", name="weights")
_GUARDED = op("Where", op("Not", op("Equal", _SOFTMAX, _SOFTMAX)), "filling", _SOFTMAX)
_SCALED_BY_ROW = op("Mul", _SOFTMAX, "factor")


class _Logits(NamedTuple):
    """The terms of a softmax's input."""

    scores: list[Value]
    masks: list[Value]


def simplify_masks(graph: Graph, target: Target) -> Graph:
    before_softmax = {node.inputs[0].op for node in graph.walk() if node.op == "Softmax"}
    has_guards = any(match(_GUARDED, node.output) for node in graph.walk())
    if not has_guards and before_softmax.isdisjoint(("Add", "Where")):
        return graph
    for rule in (_select_as_sum, _without_guard, _without_infinity, _scale_after_product):
        graph = rewritten(graph, rule)
    return graph


def soften_masks(graph: Graph, target: Target) -> Graph:
    """For arithmetic in float16, where a huge mask is infinite, and 0 times it is NaN.

    The results are the same for scores within about ±10,000, which float16 needs anyway.
    """
    return merge_duplicates(Rewriter(_in_float16_range)(graph), target)


def _select_as_sum(node: Node, rewriter: Rewriter) -> Value | None:
    """Before: Softmax(Where(keep, scores, -inf))    After: Softmax(scores + Where(keep, 0, -inf))"""
    if node.op != "Softmax":
        return None
    terms = _terms(node.inputs[0])
    sums = [_as_sum(term) for term in terms]
    return None if sums == terms else build(node, [_total(sums)])


def _as_sum(term: Value) -> Value:
    if term.op != "Where" or term.dtype != FLOAT:
        return term
    condition, if_true, if_false = term.operands("Where")
    scores, filling = (if_false, if_true) if if_true.is_constant else (if_true, if_false)
    number = ops.number(filling)
    if number is None or not number < 0 or scores.is_constant or _bounds(scores).magnitude > -_ABSORBING:
        return term
    is_kept = condition if scores is if_true else ~condition
    if number > _ABSORBING:
        scores = scores * ops.cast(is_kept, FLOAT)
    return scores + ops.where(is_kept, 0.0, filling)


def _without_guard(node: Node, rewriter: Rewriter) -> Value | None:
    """PyTorch makes a row that is masked altogether 0, and not NaN.

    Before:  p = Softmax(scores + mask); Where(IsNaN(p), 0, p)
    After:   Softmax(scores + Max(mask, lowest)) * (ReduceMax(mask) > -inf)
    """
    found = match(_GUARDED, node.output)
    if not found or ops.number(found["filling"]) != 0 or node.output.dtype != FLOAT:
        return None
    softmax = found["weights"].node
    assert softmax
    return _with_finite_mask(softmax, _split(softmax, _may_be_minus_infinity), closed_row=0.0)


def _without_infinity(node: Node, rewriter: Rewriter) -> Value | None:
    """Where there is no guard, and a row that is masked altogether stays NaN."""
    if node.op != "Softmax" or node.output.dtype != FLOAT:
        return None
    scores, masks = _split(node, lambda term: _may_be_minus_infinity(term) and _is_mask(term))
    if not masks or not scores or any(map(_may_be_minus_infinity, scores)):
        return None
    return _with_finite_mask(node, _Logits(scores, masks), closed_row=math.nan)


def _split(softmax: Node, is_mask: Callable[[Value], bool]) -> _Logits:
    logits = _Logits([], [])
    for term in _terms(softmax.inputs[0]):
        (logits.masks if is_mask(term) else logits.scores).append(term)
    return logits


def _with_finite_mask(softmax: Node, logits: _Logits, closed_row: float) -> Value:
    """`closed_row` is the result in a row that is masked altogether."""
    if not logits.masks:
        return softmax.output
    mask = ops.with_rank(_total(logits.masks), softmax.output.rank)
    weights = build(softmax, [_total([*logits.scores, ops.maximum(mask, _LOWEST)])])
    is_open = ops.reduce_max(mask, [softmax["axis"]]) > -math.inf
    return weights if _is_always(is_open) else weights * ops.where(is_open, constant(1.0), closed_row)


def _scale_after_product(node: Node, rewriter: Rewriter) -> Value | None:
    """Before: (Softmax * factor for each row) @ values    After: (Softmax @ values) * factor"""
    found = match(_SCALED_BY_ROW, node.inputs[0]) if node.op == "MatMul" else None
    if not found or found["factor"].shape[-1:] != (1,) or not rewriter.is_private(node.inputs[0]):
        return None
    return build(node, [found["weights"], node.inputs[1]]) * found["factor"]


def _in_float16_range(node: Node) -> Value | None:
    """In float32, a huge mask absorbs the scores of a row that it wholly covers. Here they are cleared."""
    if node.op != "Softmax" or node.output.dtype != FLOAT:
        return None
    scores, masks = _split(node, _is_huge_mask)
    if not masks or not scores:
        return None
    mask = ops.with_rank(_total([_softened(term) for term in masks]), node.output.rank)
    is_open = ops.absolute(ops.reduce_max(mask, [node["axis"]])) < -_LOWEST_FOR_FLOAT16
    kept = _total(scores)
    if not _is_always(is_open):
        kept = _scaled_by_row(kept, ops.cast(is_open, FLOAT))
    return build(node, [kept + mask])


def _scaled_by_row(scores: Value, factor: Value) -> Value:
    """The queries are scaled where that is the same, since they are fewer."""
    if scores.node is None or scores.op != "MatMul" or factor.shape[-1] != 1:
        return scores * factor
    queries, keys = scores.node.inputs
    return build(scores.node, [queries * factor, keys])


def _is_huge_mask(term: Value) -> bool:
    """Not if a huge number multiplies real ones, where its size matters."""
    return all(map(_is_discrete, _sources(term))) and _lowest_constant(term) <= _HUGE


def _is_discrete(x: Value) -> bool:
    return x.is_constant or any(operand.dtype.kind != "f" for operand in x.operands("Cast"))


def _softened(mask: Value, depth: int = _DEPTH) -> Value:
    if mask.dtype != FLOAT or _lowest_constant(mask, depth) >= _LOWEST_FOR_FLOAT16:
        return mask
    if mask.node is None:
        return ops.maximum(mask, _LOWEST_FOR_FLOAT16)
    return build(mask.node, [_softened(operand, depth - 1) for operand in mask.node.inputs])


def _terms(value: Value, depth: int = _DEPTH) -> list[Value]:
    if value.op != "Add" or not depth:
        return [value]
    left, right = value.operands("Add")
    return _terms(left, depth - 1) + _terms(right, depth - 1)


def _total(terms: list[Value]) -> Value:
    return functools.reduce(ops.add, terms)


def _is_always(condition: Value) -> bool:
    return condition.data is not None and bool(condition.data.all())


def _sources(value: Value, depth: int = _DEPTH) -> set[Value]:
    """The floats that a value's numbers come from."""
    found = {value}
    for _ in range(depth):
        makers = {source.node for source in found if source.node and source.op in _CARRYING}
        found -= {maker.output for maker in makers}
        for maker in makers:
            found.update(operand for operand in maker.inputs if operand.dtype == FLOAT)
    return found


def _lowest_constant(value: Value, depth: int = _DEPTH) -> float:
    arrays = [source.data for source in _sources(value, depth) if source.data is not None]
    return min((float(array.min(initial=0)) for array in arrays), default=0)


def _is_mask(value: Value) -> bool:
    """Whether it holds a stated infinity, or is one of the model's inputs."""
    is_given = all(source.node is None for source in _sources(value))
    return is_given or _lowest_constant(value) == -math.inf


class _Bounds(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


def _may_be_minus_infinity(value: Value) -> bool:
    return _bounds(value).low < _LOWEST


def _bounds(value: Value, depth: int = _DEPTH) -> _Bounds:
    """Rough ones, which only tell scores from masks."""
    if value.data is not None:
        return _Bounds(float(value.data.min(initial=0)), float(value.data.max(initial=0)))
    if value.op in ("Conv", "Dense", "MatMul", "Tanh"):
        return _Bounds(-_LARGEST_SCORE, _LARGEST_SCORE)
    node = value.node
    if node and node.op == "Cast" and node.inputs[0].dtype == BOOL:
        return _Bounds(0, 1)
    if node and node.op == "Div" and ops.number(node.inputs[1]):
        most = _bounds(node.inputs[0], depth - 1).magnitude / abs(node.inputs[1].item())
        return _Bounds(-most, most)
    if node is None or node.op not in _CARRYING or depth <= 0:
        return _Bounds(-math.inf, math.inf)
    operands = [_bounds(operand, depth - 1) for operand in node.inputs if operand.dtype == FLOAT]
    lows, highs = zip(*operands, strict=True)
    match node.op:
        case "Add":
            return _Bounds(sum(lows), sum(highs))
        case "Sub":
            return _Bounds(lows[0] - highs[1], highs[0] - lows[1])
        case "Mul":
            most = math.prod(max(operand.magnitude, 1e-30) for operand in operands)
            return _Bounds(-most, most)
        case "Max":
            return _Bounds(max(lows), max(highs))
    return _Bounds(min(lows), max(highs))
