"""Reads the value of an option from its text. argparse reports what these functions refuse."""

import ast
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import nbconvert_kit as nk
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.text import did_you_mean
from nbconvert_kit.inspect.literals import NOT_A_LITERAL, parse_literal

if TYPE_CHECKING:
    from nbconvert_kit.core.findings import Fix


def named(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value


def setting(text: str) -> tuple[str, object]:
    """NAME=VALUE, where the value is a Python literal, or else text."""
    name, value = named(text)
    try:
        return name, parse_literal(value)
    except NOT_A_LITERAL:
        return name, value


def input_shape(text: str) -> tuple[str, list[int | None] | None]:
    """NAME, or NAME=1,3,?,? with a question mark for each free size."""
    name, equals, sizes = text.rpartition("=")
    if not equals:
        return text, None
    try:
        words = filter(None, sizes.replace("x", ",").split(","))
        return name, [None if word == "?" else int(word) for word in words]
    except ValueError:
        raise ArgumentTypeError(f"write a shape as in {name}=1,3,224,224") from None


def fix(text: str) -> "Fix":
    """The name of one of `nk.fixes`, or a call of it with literal arguments. No code is run."""
    name, _, arguments = text.strip().removeprefix("nk.fixes.").partition("(")
    known = {key: value for key, value in vars(nk.fixes).items() if isinstance(value, type)}
    if name not in known:
        advice = did_you_mean(name, known) or f"Choose from {', '.join(sorted(known))}."
        raise ArgumentTypeError(f"there is no fix {name!r}. {advice}")
    try:
        call = ast.parse(f"fix({arguments or ')'}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError(text)
        positional = [parse_literal(argument) for argument in call.args]
        keywords = {str(keyword.arg): parse_literal(keyword.value) for keyword in call.keywords}
    except NOT_A_LITERAL:
        raise ArgumentTypeError(
            f"""write a call with literals, as in "rename('x', 'image')", not {text}"""
        ) from None
    try:
        made: Fix = known[name](*positional, **keywords)
    except (TypeError, ModelError) as error:
        raise ArgumentTypeError(f"these arguments don't suit {name}: {error}") from None
    return made


def file_ending_in(*suffixes: str) -> Callable[[str], str]:
    """For a file that is written last, whose name is better refused before the work."""

    def file_name(text: str) -> str:
        if Path(text).suffix.lower() not in suffixes:
            raise ArgumentTypeError(f"the name must end in {' or '.join(suffixes)}, unlike {text!r}")
        return text

    return file_name
