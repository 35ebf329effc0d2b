"""Operators that several formats have and ONNX lacks, each built from a few of its nodes.

`dtype` is that of the operands, which the caller knows without inference.
"""

import numpy as np

from nbconvert_kit.hub.builder import Builder, Operand

END, BEFORE_START = 2**63 - 1, -(2**63)
"""The bounds with which a Slice runs to the end of an axis, forwards and backwards."""


def floor_divide(builder: Builder, x: Operand, y: Operand, dtype: np.dtype) -> str:
    quotient = builder.add("Div", x, y)
    if dtype.kind == "f":
        return builder.add("Floor", quotient)
    # Div rounds integers towards zero, which is upwards just where its remainder is not Mod's.
    # Subtracting Mod's remainder from x first could overflow.
    remainder = builder.add("Sub", x, builder.add("Mul", quotient, y))
    was_rounded_up = builder.add("Not", builder.add("Equal", remainder, builder.add("Mod", x, y)))
    return builder.add("Sub", quotient, builder.add("Cast", was_rounded_up, to=dtype))


def floor_mod(builder: Builder, x: Operand, y: Operand, dtype: np.dtype) -> str:
    """The remainder with the sign of `y`, which ONNX's Mod gives only for integers."""
    if dtype.kind != "f":
        return builder.add("Mod", x, y)
    # C's fmod is exact, where x - floor(x / y) * y can be off by the whole divisor. It has the sign of x.
    remainder = builder.add("Mod", x, y, fmod=1)
    towards_y = builder.add("Mul", remainder, builder.add("Sign", y))
    has_wrong_sign = builder.add("Less", towards_y, np.zeros((), dtype))
    return builder.add("Where", has_wrong_sign, builder.add("Add", remainder, y), remainder)


def where(builder: Builder, condition: Operand, x: Operand, y: Operand, dtype: np.dtype) -> str:
    """Also for bools, for which onnxruntime has no Where."""
    if dtype.kind != "b":
        return builder.add("Where", condition, x, y)
    from_x = builder.add("And", condition, x)
    from_y = builder.add("And", builder.add("Not", condition), y)
    return builder.add("Or", from_x, from_y)


def band(builder: Builder, x: Operand, below: int, above: int) -> Operand:
    """Keeps this many diagonals on each side of the main one. A negative count keeps that whole triangle."""
    if below >= 0:
        x = builder.add("Trilu", x, -below, upper=1)
    if above >= 0:
        x = builder.add("Trilu", x, above, upper=0)
    return x
