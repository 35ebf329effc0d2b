"""Recognises scales and shifts by channel, for the passes that merge them into layers."""

from typing import NamedTuple

import numpy as np

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Node, Value
from nbconvert_kit.lowering.rebuild import Rewriter

AFFINE = ("Add", "Sub", "Mul", "Div")
_LARGEST_SHIFT = 32
"""A larger shift may be centring the data, and moving it past a sum would cost precision."""


class Affine(NamedTuple):
    """`x * scale + shift`, each a constant vector over the channels, or None where it changes nothing."""

    scale: Value | None = None
    shift: Value | None = None


def channel_axis(layer: Node) -> int:
    return layer.output.rank - 1 if layer.op == "Dense" else layer.attributes.get("axis", 1)


def owns_its_weights(layer: Node, rewriter: Rewriter) -> bool:
    """Folding into a weight that layers share would store it once for each."""
    are_constant = all(value is None or value.is_constant for value in layer.inputs[1:])
    return are_constant and rewriter.is_private(layer.inputs[1])


def is_moderate(shift: Value) -> bool:
    return shift.data is not None and bool((np.abs(shift.data) <= _LARGEST_SHIFT).all())


def per_channel(parameter: Value, x: Value, axis: int) -> Value | None:
    """The constant as one finite number for each position on an axis of `x`, if that is what it is."""
    channels = x.shape[axis]
    if parameter.data is None or x.dtype != FLOAT or type(channels) is not int or parameter.rank > x.rank:
        return None
    fits = parameter.data.size == 1 or parameter.data.size == parameter.shape[axis] == channels
    if not fits or not np.isfinite(parameter.data).all():
        return None
    return ops.expand(ops.flatten(parameter), [channels])


def affine_of(node: Node | None, axis: int) -> Affine:
    """The scale or the shift, by channel, that a node applies to its first input."""
    if node is None or node.op not in AFFINE:
        return Affine()
    x, parameter = node.inputs
    vector = per_channel(parameter, x, axis)
    if vector is None:
        return Affine()
    match node.op:
        case "Add":
            return Affine(shift=vector)
        case "Sub":
            return Affine(shift=-vector)
        case "Mul":
            return Affine(scale=vector)
    return Affine(scale=per_channel(1 / parameter, x, axis))
