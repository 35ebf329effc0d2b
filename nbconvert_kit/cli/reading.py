"""Turns the options that several commands share into a model, samples or a recording."""

from __future__ import annotations

import inspect
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import nbconvert_kit as nk
from nbconvert_kit.core.errors import ModelError

if TYPE_CHECKING:
    from nbconvert_kit.api.recorded import Recorded
    from nbconvert_kit.core.findings import Fix

Result = TypeVar("Result")


def given(options: Namespace, *names: str) -> dict[str, object]:
    """Those of these options that were on the command line, as keywords."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def call(function: Callable[..., Result], first: object, keywords: Mapping[str, object]) -> Result:
    """Call it with keywords of which the user has typed some, and which may therefore be wrong."""
    try:
        inspect.signature(function).bind(first, **keywords)
    except TypeError as error:
        raise ModelError(f"A NAME=VALUE doesn't suit `{function.__name__}`: {error}.") from None
    return function(first, **keywords)


def model(options: Namespace) -> nk.Model:
    keywords = given(options, "outputs", "trust", "member", "signature", "cache_length")
    if options.inputs:
        keywords["inputs"] = dict(options.inputs)
    loaded = call(nk.load, options.model, keywords | dict(options.load_settings))
    if options.signatures:
        loaded = combined(options, _named_signatures(loaded))
    if fixes := named_fixes(options):
        loaded = loaded.patch(*fixes)
    return loaded.patch() if options.patch else loaded


def named_fixes(options: Namespace) -> list[Fix]:
    fixes = list(options.fixes)
    if options.expose_state:
        fixes.append(nk.fixes.expose_state())
    return fixes


def _named_signatures(model: nk.Model) -> Mapping[str, nk.Model]:
    """A file that holds only the `decode` of a generating model doesn't say its name."""
    from nbconvert_kit.core.generation import DECODE, is_decoder

    first, *others = model.file.signatures.values()
    return {DECODE: model} if is_decoder(first) and not others else model.signatures


def combined(options: Namespace, first: Mapping[str, nk.Model]) -> nk.Model:
    """The signatures in `first`, and one for each NAME=MODEL."""
    models = dict(first)
    for name, source in options.signatures:
        if name in models:
            raise ModelError(f"Two signatures have the name {name!r}. Give each its own.")
        models[name] = nk.load(source, trust=options.trust)
    return nk.combine(**models)


def samples(options: Namespace, model: nk.Model) -> object:
    if options.texts and options.samples:
        raise ModelError("--texts stands in place of --samples. Leave one out.")
    if options.photo_settings and not options.samples:
        raise ModelError("--photos says how to prepare the photos of --samples FOLDER. Pass that too.")
    if options.texts:
        return [model.preprocess(text=line) for line in _lines(options.texts)]
    if options.photo_settings:
        return call(nk.photos, options.samples, dict(options.photo_settings))
    return options.samples


def _lines(path: str) -> list[str]:
    try:
        lines = Path(path).expanduser().read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ModelError(f"Can't read {path}: {error}. --texts takes a text file in UTF-8.") from None
    return [line for line in lines if line.strip()]


def arrays(path: str) -> object:
    from nbconvert_kit.samples.folders import local_path, read_arrays

    return read_arrays(local_path(path))


def recording(options: Namespace) -> Recorded:
    inputs, outputs = zip(*options.recorded, strict=True)
    return nk.recorded(list(map(arrays, inputs)), list(map(arrays, outputs)))
