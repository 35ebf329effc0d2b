"""What becomes of each of PyTorch's operators. They are known by name, such as "add.Tensor" or "relu"."""

from collections.abc import Callable
from typing import TypeVar

from torch._ops import OpOverload

Translation = Callable[..., str | list[str]]
"""Takes the builder and the operator's own arguments, and returns the name of each result.

Arguments that it has no parameter for raise a TypeError, which leaves the module to PyTorch's exporter.
"""
Function = TypeVar("Function", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}
"""Of the forms that return a new tensor. The tracer derives those that work in place."""
DECOMPOSED = {
    *("_weight_norm_interface", "addcdiv", "addcmul", "baddbmm", "clamp_max", "clamp_min", "glu", "mish"),
    *("pixel_shuffle", "pixel_unshuffle", "std.correction", "tril", "triu"),
    *("channel_shuffle", "clamp_max.Tensor", "clamp_min.Tensor", "dot", "mv", "threshold"),
}
"""PyTorch's own decompositions write these with translated operators, and as well as we would."""
CONSTANT_RESULTS = {
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("new_empty", "new_full", "new_ones", "new_zeros"),
}
"""These read only the shape and the type of their tensor."""


def name_of(operator: OpOverload) -> str:
    return str(operator.name()).removeprefix("aten::")


def translates(names: str) -> Callable[[Function], Function]:
    """`names` are separated by spaces."""

    def register(translation: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(names.split(), translation))
        return translation

    return register
