"""Multiplies in float32 where a product of wide integers is only wanted as a float or a bool.

Models multiply masks so. Nothing proves that such a product fits int32, and as a float it needn't.

Before:  a, b: int64 -> Mul -> Reshape -> Cast(bool)
After:   a, b: int64 -> Cast(float32) -> Mul -> Reshape -> Cast(bool)
"""

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import BOOL, FLOAT, INT, Graph, Node, Value
from nbconvert_kit.lowering.rebuild import Rewriter, build

_SMALL = 2**10
"""Adding a number up to this, or comparing with it, can't bring out a rounded digit of the product."""
_FARTHEST = 8
"""How many nodes may lie between the product and its use."""
_MOVES = ("Expand", "Reshape", "Slice", "Tile", "Transpose")


def multiply_in_float(graph: Graph) -> Graph:
    if not any(node.op == "Mul" and node.output.dtype == INT and node.output.rank for node in graph.walk()):
        return graph
    return Rewriter(_rule)(graph)


def _rule(node: Node) -> Value | None:
    if node.op == "Cast" and node["to"] in (FLOAT, BOOL):
        product = _in_float(node.inputs[0], _FARTHEST)
        return None if product is None else ops.cast(product, node["to"])
    if node.op in ("Equal", "Less", "LessOrEqual"):
        return _with_small_constant(node, _FARTHEST)
    return None


def _in_float(x: Value, reach: int) -> Value | None:
    """`x` as float32, if it is a product of two computed tensors or lies within `reach` nodes of one."""
    node = x.node
    if node is None or x.dtype != INT or not x.rank or not reach:
        return None
    if node.op == "Mul" and not any(factor.is_constant for factor in node.inputs):
        products = [_in_float(factor, reach - 1) for factor in node.inputs]
        left, right = (
            ops.cast(factor, FLOAT) if product is None else product
            for factor, product in zip(node.inputs, products, strict=True)
        )
        return left * right
    if node.op in _MOVES:
        product = _in_float(node.inputs[0], reach - 1)
        return None if product is None else build(node, [product])
    return _with_small_constant(node, reach - 1) if node.op in ("Add", "Sub") else None


def _with_small_constant(node: Node, reach: int) -> Value | None:
    operands = [ops.cast(x, FLOAT) if _is_small(x) else _in_float(x, reach) for x in node.inputs]
    if None in operands or not any(map(_is_small, node.inputs)):
        return None
    return build(node, operands)


def _is_small(x: Value) -> bool:
    return x.dtype == INT and ops.number(x) is not None and abs(x.item()) <= _SMALL
