"""The table of rules, and how rules read their arguments.

A rule's signature is the operator's schema: inputs are positional, and attributes are keywords
with the standard's defaults. A setting that moved from an attribute to an input is therefore one
parameter, whatever the opset. A rule may also ask for `opset`, for the number of `outputs`, and for
`unrolled_steps`, the longest loop that it may write out.
"""

from typing import Any, TypeAlias

from nbconvert_kit.core.table import Table
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Dim, FreeSizeError, Number, Value
from nbconvert_kit.lowering.sizes import dim, fixed

Setting: TypeAlias = Any
"""An attribute's Python value or, in opsets where it is an input, a Value. None if it is left out."""
Traced: TypeAlias = Any
"""What an ONNX name stands for: a Value, a list of them for a sequence, or None for an empty optional."""

RULES = Table()
"""By operator; outside the standard domain, by "domain:operator"."""
rule = RULES.entry


def numbers(setting: Setting) -> list[Number]:
    """A list that must be known while converting."""
    if not isinstance(setting, Value):
        return list(setting)
    if setting.data is None:
        raise FreeSizeError
    return setting.data.ravel().tolist()


def single_number(setting: Setting) -> Number:
    """It must be known while converting."""
    return setting.item() if isinstance(setting, Value) else setting


def sizes(setting: Setting) -> list[Dim]:
    """A list of integers, any of which may be known only at run time."""
    if not isinstance(setting, Value) or setting.is_constant:
        return [int(size) for size in numbers(setting)]
    flat = ops.flatten(setting)
    return [dim(ops.take(flat, 0, index)) for index in range(fixed(flat.shape[0]))]


def axes_of(x: Value, axes: Setting) -> list[int]:
    """All axes, if none are given."""
    given = [] if axes is None else numbers(axes)
    return [axis % x.rank for axis in given] or list(range(x.rank))
