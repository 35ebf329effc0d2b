"""The tables of what can be read.

A MIL operator is a function whose signature is its schema, with Core ML's names and defaults. Tensors are
positional. Keyword-only parameters must be constants, and come as plain Python values.

A layer of a neural network is a function of its parameter message and its inputs.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Reader = TypeVar("Reader", bound=Callable[..., Any])
OPERATORS: dict[str, Callable[..., Any]] = {}
LAYERS: dict[str, Callable[..., Any]] = {}


def _entry(table: dict[str, Callable[..., Any]]) -> Callable[[str], Callable[[Reader], Reader]]:
    return lambda name: lambda function: table.setdefault(name, function)  # type: ignore[return-value]


reads = _entry(OPERATORS)
layer = _entry(LAYERS)
