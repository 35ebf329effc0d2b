"""What both frameworks do with a constant that no layer holds."""

from typing import Literal

from nbconvert_kit.codegen.expressions import Expression, Setting, call, method, plain_number
from nbconvert_kit.core.specs import Array
from nbconvert_kit.lowering.graph import Node, Value
from nbconvert_kit.lowering.ops import ELEMENTWISE

_MOST_LISTED = 8


def number_of(constant: Value, name: str = "constant") -> Setting:
    assert constant.data is not None
    return Setting(name, plain_number(constant.data.flat[0]))


def is_short(data: Array) -> bool:
    """Whether its numbers are few enough to stand in the code."""
    return 0 < data.size <= _MOST_LISTED


def spelled_out(function: str, data: Array, *arguments: object, **keywords: object) -> Expression:
    """A call such as `torch.tensor([1, 2, 3]).reshape(3, 1, 1)`."""
    numbers = list(map(plain_number, data.flat))
    flat = call(function, Setting("values", numbers if data.ndim else numbers[0]), *arguments, **keywords)
    return flat if data.ndim < 2 else method(flat, "reshape", *data.shape)


def without_leading_ones(constant: Value, readers: list[Node | None]) -> Array:
    """Its numbers without the axes that broadcasting puts back, where every reader broadcasts it."""
    assert constant.data is not None
    if not readers or not all(map(_has_rank_from_others, readers)):
        return constant.data
    shape = constant.shape
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return constant.data.reshape(shape)


def _has_rank_from_others(node: Node | None) -> bool:
    if node is None or node.op not in ELEMENTWISE:
        return False
    return any(not value.is_constant and value.rank for value in node.inputs)


def fresh_fill(readers: list[Node | None]) -> Literal["ones", "zeros", "normal"]:
    """How a learned constant starts out in a network with fresh weights."""
    operators = {node.op for node in readers if node is not None}
    if operators <= {"Mul", "Div", "Pow"}:
        return "ones"
    return "zeros" if operators <= {"Add", "Sub"} else "normal"


def kind_of(data: Array, fill: str) -> str:
    """What to call a learned constant for which the source has no name."""
    if fill == "zeros":
        return "position_bias" if data.squeeze().ndim > 1 else "bias"
    return "scale" if fill == "ones" else "weight"
