"""`nk.load`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from nbconvert_kit import formats
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Size
from nbconvert_kit.model import Change, Model


def load(
    source: Any,
    *,
    inputs: Sequence[str] | Mapping[str, Sequence[Size]] | None = None,
    outputs: Sequence[str] | None = None,
    **options: Any,
) -> Model:
    """Open a model from a file, a folder or a live object."""
    code = (
        f"model = nk.load({fspath(source)!r})"
        if isinstance(source, str | PathLike)
        else "model = nk.load(source)"
    )
    if isinstance(source, str | PathLike):
        source = Path(source).expanduser()
    for name in formats.SOURCES:
        with suppress(ModuleNotFoundError):
            if formats.reader(name).recognises(source):
                break
    else:
        raise ModelError(f"{source} is not a model that can be read.")
    if name == "torch":  # a module has no graph until it is traced on example inputs
        options["inputs"], inputs = inputs, None
    artifact = formats.reader(name).read(source, **options)
    if inputs or outputs:
        shapes = {n: tuple(inputs[n]) if isinstance(inputs, Mapping) else None for n in inputs or ()}
        artifact = artifact.select(shapes or None, outputs)
    return Model(artifact, Change("Load", code))
