"""Writes the Python lines that repeat a step. Whatever a name holds, it stays a string."""

import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nbconvert_kit.core import urls

SPELLED_OUT_ELEMENTS = 4096
"""A larger array is written as the variable that holds it."""
PRIVATE_ARGUMENTS = ("samples", "storage_options")
"""Their values must not reach a history, which is shown in cards, saved notebooks and reports."""


@dataclass(frozen=True)
class Spelled:
    """An argument that knows the call which made it, and which holds none of the user's data."""

    code: str


def call(function: str, /, *args: object, **kwargs: object) -> str:
    positional = [literal(value) for value in args]
    keywords = [keyword(name, value) for name, value in kwargs.items()]
    return f"{function}({', '.join(positional + keywords)})"


def keyword(name: str, value: object) -> str:
    spell = reference if name in PRIVATE_ARGUMENTS else literal
    return f"{name}={spell(value, name)}"


def reference(value: object, placeholder: str) -> str:
    """For the user's data, which is never spelled out: its path, or else the variable that holds it."""
    if isinstance(value, str | os.PathLike):
        return literal(value, placeholder)
    if isinstance(value, Spelled):
        return value.code
    return variable_name(value, placeholder)


def literal(value: object, placeholder: str = "value") -> str:
    """An expression that needs no import. A live object is written as the user's name for it."""
    match value:
        case np.generic():
            return literal(value.item(), placeholder)
        case float() if not math.isfinite(value):
            return f"float({str(value)!r})"
        case str() if not urls.is_url(value):
            return str.__repr__(value)
        case str() | os.PathLike():
            return _address(value)
        case None | int() | float() | complex() | range():
            return repr(value)
        case bytes() if len(value) <= SPELLED_OUT_ELEMENTS:
            return repr(value)
        case np.dtype():
            return repr(value.name)
        case type() if issubclass(value, np.generic):
            return repr(np.dtype(value).name)
        case np.ndarray() if value.size <= SPELLED_OUT_ELEMENTS:
            return literal(value.tolist(), placeholder)
        case Mapping():
            pairs = (f"{literal(key)}: {literal(item, placeholder)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case tuple([only]):
            return f"({literal(only, placeholder)},)"
        case list() | tuple():
            items = ", ".join(literal(item, placeholder) for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
    return variable_name(value, placeholder)


def variable_name(value: object, placeholder: str) -> str:
    """What the notebook or script calls this object."""
    for name, held in list(vars(sys.modules["__main__"]).items()):
        if held is value and name.isidentifier() and not name.startswith("_"):
            return name
    return placeholder


def _address(value: str | os.PathLike[str]) -> str:
    text = os.fsdecode(value)
    public = urls.without_secrets(text)
    quoted = str.__repr__(public)
    return quoted if public == text else variable_name(value, quoted)
