"""Proves that a float value is never negative, or never near zero."""

from nbconvert_kit.lowering.graph import Value

_PROOF_DEPTH = 12
_SMALLEST_SAFE = 1e-30
"""Well above the subnormal numbers, which XNNPACK reads as zero."""
_KEEP_BOUNDS = ("Expand", "Reshape", "Transpose", "ReduceMean", "ReduceMax", "MaxPool", "AveragePool")


def is_non_negative(value: Value, depth: int = _PROOF_DEPTH) -> bool:
    if value.data is not None:
        return bool((value.data >= 0).all())
    node = value.node
    if node is None or not depth:
        return False
    operands = node.inputs
    match node.op:
        case "Abs" | "Exp" | "Sigmoid" | "Sqrt":
            return True
        case "Clip":
            return bool(node["low"] >= 0)
        case "Mul" if operands[0] is operands[1]:
            return True
        case "Max":
            return any(is_non_negative(operand, depth - 1) for operand in operands)
        case op if op in (*_KEEP_BOUNDS, "Add", "Mul", "Div", "ReduceSum"):
            return all(is_non_negative(operand, depth - 1) for operand in operands)
    return False


def is_positive(value: Value) -> bool:
    """As a variance plus an epsilon is."""
    while value.node and value.op in _KEEP_BOUNDS:
        value = value.node.inputs[0]
    if value.node is None or value.op not in ("Add", "Max"):
        return False
    x, epsilon = value.node.inputs
    if epsilon.data is None or not (epsilon.data >= _SMALLEST_SAFE).all():
        return False
    return value.op == "Max" or is_non_negative(x)
