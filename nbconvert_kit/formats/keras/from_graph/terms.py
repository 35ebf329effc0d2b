"""Lets one table of operators serve both `.keras` files and source code.

`ops` stands for `keras.ops`. On a Term, a call gives the Term for its code, and imports no Keras.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import chain

import numpy as np

from nbconvert_kit.codegen import constants
from nbconvert_kit.codegen.expressions import Expression, Variable, call, formula, width
from nbconvert_kit.formats.keras.aliases import Nest

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "matmul": "@"}
_SHAPED = ("reshape", "broadcast_to")
"""Their second argument holds sizes, in which the repeats of a block may differ."""


@dataclass(frozen=True)
class Term:
    """The code for a symbolic tensor. Its type is exact only where it stands for a value of the graph."""

    code: Expression
    dtype: str
    assign: Callable[[Expression], Variable]
    """Gives an expression a statement of its own. Those that are short are joined again later."""
    shape: tuple[int | None, ...] = (None,)

    def __getitem__(self, index: object) -> Term:
        # A symbolic tensor takes a lone slice only in a tuple.
        indices = index if isinstance(index, tuple) else (index,)
        is_lone_slice = len(indices) == 1 and isinstance(indices[0], slice)
        template = "{}[{},]" if is_lone_slice else f"{{}}[{', '.join(['{}'] * len(indices))}]"
        return Term(formula(template, self.assign(self.code), *indices), self.dtype, self.assign)

    def __neg__(self) -> Term:
        return replace(self, code=formula("-{}", self.code))


def _as_code(argument: object, assign: Callable[[Expression], Variable]) -> object:
    if isinstance(argument, Term):
        return assign(argument.code)
    if isinstance(argument, np.ndarray):
        if constants.is_short(argument):
            return assign(constants.spelled_out("np.array", argument, argument.dtype.name))
        assert not argument.any(), "other large constants are weights"
        return assign(call("np.zeros", argument.shape, argument.dtype.name))
    if isinstance(argument, tuple | list):
        return type(argument)(_as_code(item, assign) for item in argument)
    return argument


def _terms_in(arguments: Nest) -> list[Term]:
    if isinstance(arguments, tuple | list):
        return list(chain(*map(_terms_in, arguments)))
    return [arguments] if isinstance(arguments, Term) else []


def _apply(name: str, /, *arguments: Nest, **keywords: Nest) -> Nest:
    terms = _terms_in(arguments)
    if not terms:
        return getattr(import_module("keras").ops, name)(*arguments, **keywords)
    codes = [_as_code(argument, terms[0].assign) for argument in arguments]
    if name in _SHAPED:
        codes[1] = tuple(size if size in (-1, 1) else width("size", size) for size in arguments[1])
    if name in _SYMBOLS and not isinstance(arguments[0], np.ndarray):
        return Term(formula(f"{{}} {_SYMBOLS[name]} {{}}", *codes), terms[0].dtype, terms[0].assign)
    return Term(call(f"ops.{name}", *codes, **keywords), terms[0].dtype, terms[0].assign)


class _Operations:
    def __getattr__(self, name: str) -> Callable[..., Nest]:
        return partial(_apply, name)


ops = _Operations()
