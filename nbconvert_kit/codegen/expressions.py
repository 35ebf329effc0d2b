"""Python expressions with holes: for variables, for settings such as widths, and for layers.

No text of a model gets into one. The fixed parts are the spellers' own, numbers go through `literal`, and
holes are filled with what `names.identifier` has made.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from nbconvert_kit.core.specs import Array

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(eq=False)
class Variable:
    role: str | None = None
    """What it is to its reader, such as "query". It then gets that name, and a line of its own."""
    label: str = "value"
    """Its name where `x` or `y` would say too little."""
    is_reassigned: bool = False


@dataclass(eq=False)
class Setting:
    """A value in which repeats of a block may differ."""

    name: str
    value: object
    default: object = ...
    """As a keyword argument, it is left out if it always has this value."""
    is_width: bool = False
    """Whether it may be written as a multiple of another width."""


@dataclass(eq=False)
class Member:
    """A layer with weights, a parameter or a buffer."""

    kind: str
    """Such as "conv". It is the name if the source has none."""
    constructor: Expression
    weights: Mapping[str, Array]
    """By what follows the member's name in the weights file."""
    path: tuple[str, ...] = ()
    """The source's name for it, scope by scope."""
    variant: Hashable = None
    """Members of two variants are never repeats of each other."""
    is_constant: bool = False
    """Whether training leaves it alone, so that even a fresh network needs its values."""


@dataclass(frozen=True)
class Expression:
    parts: tuple[str | Variable | Setting | Member, ...] = field(default=())

    @property
    def variables(self) -> list[Variable]:
        return [part for part in self.parts if isinstance(part, Variable)]

    @property
    def leaves(self) -> list[Leaf]:
        """Its members and settings, those of the members' constructors too."""
        found: list[Leaf] = []
        for part in self.parts:
            if isinstance(part, Setting | Member):
                found.append(part)
            if isinstance(part, Member):
                found += part.constructor.leaves
        return found

    @property
    def key(self) -> Hashable:
        """The same for expressions that differ only in what fills their holes."""
        return tuple(map(_key_of, self.parts))

    def replacing(self, variable: Variable, expression: Expression) -> Expression:
        parts: list[Part] = []
        for part in self.parts:
            parts += ["(", *expression.parts, ")"] if part is variable else [part]
        return Expression(tuple(parts))


Leaf: TypeAlias = Setting | Member
Part: TypeAlias = str | Variable | Setting | Member


def _key_of(part: Part) -> Hashable:
    if isinstance(part, Member):
        return part.variant, part.constructor.key
    return part if isinstance(part, str) else (type(part).__name__,)


def literal(value: object) -> str:
    """Python for a number, a string, None, or a tuple or list of them."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({''.join(f'{literal(item)}, ' for item in value)})"
    if isinstance(value, np.generic):
        value = plain_number(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    assert isinstance(value, int | float | str | None), type(value)
    return repr(value)


def plain_number(number: np.generic) -> object:
    """A Python number. For a float32, it is the one with the fewest digits that rounds to it."""
    is_short = number.dtype == np.float32 and abs(number.item()) < _FLOAT32_MAX
    return float(str(number)) if is_short else number.item()


def _parts(item: object) -> list[Part]:
    if isinstance(item, Variable | Setting | Member):
        return [item]
    if isinstance(item, Expression):
        return ["(", *item.parts, ")"]
    if isinstance(item, slice):
        start, stop, step = ([] if end is None else _parts(end) for end in (item.start, item.stop, item.step))
        return [*start, ":", *stop, ":", *step]
    if isinstance(item, tuple):
        return ["(", *_listed(item), ")"]
    if isinstance(item, list):
        return ["[", *_listed(item), "]"]
    return ["..." if item is ... else f"({literal(item)})"]


def _listed(items: Sequence[object]) -> list[Part]:
    parts: list[Part] = []
    for item in items:
        parts += [*_parts(item), ","]
    return parts


def formula(template: str, *operands: object) -> Expression:
    """Each `{}` takes an operand: an expression, a hole, a plain value, or a tuple or list of these."""
    first, *texts = template.split("{}")
    parts: list[Part] = [first]
    for operand, text in zip(operands, texts, strict=True):
        parts += [*_parts(operand), text]
    return Expression(tuple(parts))


def call(function: str | Expression | Variable, /, *arguments: object, **keywords: object) -> Expression:
    parts: list[Part] = [function] if isinstance(function, str) else _parts(function)
    parts += ["(", *_listed(arguments)]
    for name, value in keywords.items():
        parts += [f"{name}=", *_parts(value), ","]
    return Expression((*parts, ")"))


def method(owner: object, name: str, /, *arguments: object, **keywords: object) -> Expression:
    return call(formula(f"{{}}.{name}", owner), *arguments, **keywords)


def subscript(owner: object, indices: Sequence[object]) -> Expression:
    """Takes an index for every axis. Full slices at the end are left out, or at the start become `...`."""
    kept = list(indices)
    while kept and _is_full(kept[-1]):
        kept.pop()
    if len(kept) == len(indices) > 2 and all(map(_is_full, kept[:-1])):
        kept = [..., kept[-1]]
    return Expression((*_parts(owner), "[", *_listed(kept or [...])[:-1], "]"))


def _is_full(index: object) -> bool:
    return isinstance(index, slice) and index == slice(None)


def width(name: str, size: int, default: object = ...) -> Setting:
    return Setting(name, size, default, is_width=True)


def per_axis(name: str, sizes: Sequence[int], default: object = ...) -> Setting:
    """One number where all axes have the same."""
    return Setting(name, sizes[0] if len(set(sizes)) == 1 else tuple(sizes), default)
