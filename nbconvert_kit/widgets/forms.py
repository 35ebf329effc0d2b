"""The fields of the workbench's forms. Each is named after the keyword that it fills."""

import inspect
import sys
import types
import typing
from collections.abc import Iterable, Mapping
from functools import cache
from os import PathLike

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.formats import registry
from nbconvert_kit.inspect.literals import parse_literal
from nbconvert_kit.inspect.offers import Field


def text_or_literal(text: str) -> object:
    """A name or a path needs no quotes. A version such as 10.10 stays text, too."""
    return parse_literal(text) if text.startswith(("[", "{", "(", "'", '"')) else text


TARGETS = {name: registry.TITLES[name] for name in registry.TARGETS}
SOURCES = [format.title for format in registry.FORMATS.values() if format.loader]
LOWER_PRECISIONS = ("float16", "int8-weights", "int8-weights-only", "int8", "int4-weights")
PRECISIONS = {name: name for name in ("float32", *LOWER_PRECISIONS)}
USUAL_PRECISIONS = ("float32", "float16", "int8-weights")
"""Ticked under Trade-offs at first: they need no samples."""

OPEN = (
    Field("inputs", read=text_or_literal, hint="a name, or {'image': [1, 224, 224, 3]}"),
    Field("outputs", read=text_or_literal, hint="a name, or ['boxes', 'scores']"),
    Field("member", read=str, hint="one model of a folder or an archive"),
    Field("weights", read=str, hint="their file, if it is not found"),
    Field("checkpoint", read=str, hint="of a TensorFlow graph"),
    Field("signature", read=str, hint="all, or the name of one"),
    Field("free", hint="of a transformers model; {} loads faster"),
    Field("cache_length", hint="tokens, for a model that generates"),
)
BUDGETS = (
    Field("max_error", hint="none, or such as 0.01"),
    Field("min_agreement", hint="none, or such as 0.99"),
)
CONVERT = (
    Field("io", choices=("", "int8", "uint8"), read=str, hint="types as in the source"),
    Field("layout", choices=("", "channels_last", "channels_first"), read=str, hint="as in the source"),
    Field("inputs", hint="sizes to fix: {'image': [1, 3, 224, 224]}"),
    Field("keep_float32", read=text_or_literal, hint="a layer's name, or a list"),
    Field("check", "True", ("True", "False")),
)
PHOTOS = (
    Field("size", hint="the model's, or such as 256"),
    Field("crop", hint="none, or such as 224"),
    Field("scale", hint="1/255 for a float input"),
    Field("mean", hint="0, or 0.485, 0.456, 0.406"),
    Field("std", hint="1, or 0.229, 0.224, 0.225"),
    Field("color", choices=("", "rgb", "bgr", "gray"), read=str, hint="as the model states, or else rgb"),
)
DESCRIPTION = (
    Field("labels", read=text_or_literal, hint="a text file, or ['cat', 'dog']"),
    Field("images", read=text_or_literal, hint="an input's name, or {name: {'scale': 0.5}}"),
    Field("metadata", hint="{'description': 'Finds faces'}"),
)
SCORING = (
    Field("truth", read=text_or_literal, hint="none, or a file with each sample's label"),
    Field("metric", read=str, hint="accuracy, top5, iou, mae or rmse"),
)


def devices(target: str) -> dict[str, str]:
    """The choices for `device`, with their titles; empty if the target has none."""
    known = registry.FORMATS[target].devices
    return {"": "CPU", **{name: device.title for name, device in known.items()}} if known else {}


def conversion_sections(target: str) -> dict[str, tuple[Field, ...]]:
    sections = {
        "Budget": BUDGETS,
        "Inputs, outputs and the check": CONVERT,
        f"Options of {TARGETS[target]}": of_target(target),
    }
    return {title: fields for title, fields in sections.items() if fields}


def read(fields: Iterable[Field], texts: Mapping[str, str]) -> dict[str, typing.Any]:
    """The keywords of the fields that were filled in or changed. The public call checks their types."""
    options = {}
    for field in fields:
        text = texts.get(field.name, "").strip()
        if text not in ("", field.default):
            options[field.name] = field.parse(text)
    return options


def check_budget(options: Mapping[str, object]) -> None:
    """Left to itself, `convert` would answer a budget with int8 weights, though the form says float32."""
    if any(field.name in options for field in BUDGETS):
        raise ModelError("A budget is for a lower precision. Choose one, or clear the budget.")


@cache
def of_target(target: str) -> tuple[Field, ...]:
    """A field for each keyword of the target's own `write`, and for what describes a model to an app."""
    write = registry.writer(target).write
    fields = {}
    for parameter in inspect.signature(write).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY:
            annotation = parameter.annotation
            if isinstance(annotation, str):  # one at a time, since others name types that aren't imported
                annotation = eval(annotation, vars(sys.modules[write.__module__]))
            fields[parameter.name] = _field(parameter.name, annotation, parameter.default)
    if registry.FORMATS[target].describer:
        fields.update({field.name: field for field in DESCRIPTION})
    return tuple(fields.values())


def _field(name: str, annotation: object, default: object) -> Field:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    alternatives = typing.get_args(annotation) if is_union else (annotation,)
    kinds = [typing.get_origin(alternative) or alternative for alternative in alternatives]
    shown_default = "" if default is None else str(default)
    if bool in kinds:
        return Field(name, shown_default, tuple(dict.fromkeys([shown_default, "True", "False"])))
    if typing.Literal in kinds:
        values = {str(value): value for value in typing.get_args(alternatives[kinds.index(typing.Literal)])}
        return Field(name, shown_default, tuple(dict.fromkeys([shown_default, *values])), values.__getitem__)
    hint = shown_default or " or ".join(dict.fromkeys(filter(None, map(_kind_text, kinds))))
    return Field(name, read=text_or_literal if str in kinds else parse_literal, hint=hint)


def _kind_text(kind: object) -> str:
    known: dict[object, str] = {str: "text", int: "a number", float: "a number", PathLike: "a file"}
    if kind in known or not isinstance(kind, type):
        return known.get(kind, "")
    if issubclass(kind, Mapping):
        return "{key: value}"
    return "[a, b]" if issubclass(kind, Iterable) else ""
