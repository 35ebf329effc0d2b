"""`nk.load`."""

import inspect
from collections.abc import Mapping
from numbers import Integral
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from nbconvert_kit.api.model import Change, Model
from nbconvert_kit.core import code, urls
from nbconvert_kit.core.arguments import check_arguments
from nbconvert_kit.core.errors import ModelError, reading
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.selection import select
from nbconvert_kit.formats import registry
from nbconvert_kit.formats.format import Format
from nbconvert_kit.formats.torch import repositories
from nbconvert_kit.formats.torch.model import GeneratingModule, TorchModule
from nbconvert_kit.sources.given import files_named, is_stored, label_of, on_disk
from nbconvert_kit.sources.intake import Intake
from nbconvert_kit.sources.locate import format_of, locate
from nbconvert_kit.sources.unsupported_files import WHAT_IS_READ


@public_call()
def load(
    source: object,
    *,
    inputs: Any = None,
    outputs: Any = None,
    trust: bool | None = False,
    member: str | PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Open a model from a file, folder, archive, URL, bytes, file object or live object.

    `inputs` is a list of names, or `{name: shape}` to pin sizes, and `outputs` a list of names. An inner
    tensor in either cuts the graph there. `trust` lets the file's own code run. `member` chooses one of
    several models in a folder or an archive. `storage_options` go to fsspec, other options to the format.

    For a PyTorch module, `inputs` is an example that it takes, and `free={name: axes}` leaves sizes free.
    With `cache_length`, a transformers model gets the signatures that `nk.generate` runs.
    """
    check_arguments(load, trust=trust, member=member, storage_options=storage_options)
    if isinstance(source, Model):
        from nbconvert_kit.core.edits import Cut

        return source.patch(Cut(inputs, outputs)) if inputs or outputs else source
    given = {"inputs": inputs, "outputs": outputs, "trust": trust or None, "member": member, **options}
    line = _code(source, {**given, "storage_options": storage_options or None})
    label = label_of(source)
    with reading(label):
        # An intake's files last as long as it does, so each is kept until the model has been read.
        intakes = {name: Intake(label_of(url)) for name, url in options.items() if urls.is_url(url)}
        for name, intake in intakes.items():
            options[name] = on_disk(options[name], intake, storage_options or {})
        if is_stored(source):
            intake = Intake(label)
            path = None if member else _repository(source, storage_options or {}, bool(trust))
            path = path or on_disk(source, intake, storage_options or {})
            found = locate(path, label, fspath(member) if member else None)
            file = _read(registry.FORMATS[found.format], found.path, options, inputs, outputs, bool(trust))
            own_files = (found.path.resolve(), *files_named([source, *options.values()]))
        else:
            file = _read(_live_format(source), source, options, inputs, outputs, bool(trust))
            own_files = ()
        _ = file.inputs, file.outputs  # damage here must not wait for the first look at the model
    change = Change("Load", line, files=own_files)
    if isinstance(file, TorchModule):
        from nbconvert_kit.api.torch_export import checked_export

        return checked_export(file, change)
    if isinstance(file, GeneratingModule):
        from nbconvert_kit.api.generation_check import loaded

        return loaded(file, change)
    return Model(file, change)


def _repository(source: object, storage_options: Mapping[str, Any], trust: bool) -> Path | None:
    return repositories.download(source, storage_options, trust=trust) if isinstance(source, str) else None


def _live_format(source: object) -> Format[ModelFile]:
    name = format_of(source)
    if name is None:
        raise ModelError(f"A {type(source).__name__} is no model, path or file. {WHAT_IS_READ}")
    return registry.FORMATS[name]


def _read(
    format: Format[ModelFile],
    content: object,
    options: Mapping[str, object],
    inputs: Any,
    outputs: Any,
    trust: bool,
) -> ModelFile:
    """The loader's `read` also gets `inputs`, `outputs` and `trust`, if it has parameters of those names."""
    assert format.loader, "it has recognised the source"
    read = format.loader.read
    accepted = list(inspect.signature(read).parameters)[1:]
    options = {name: value for name, value in options.items() if value is not None}
    unknown = [name for name in options if name not in accepted]
    if unknown:
        known = ", ".join(dict.fromkeys(["inputs", "outputs", *accepted]))
        raise ModelError(f"{unknown[0]}= is no option for this {format.title} model. It takes {known}.")
    check_arguments(read, **options)
    common = {"inputs": inputs, "outputs": outputs, "trust": trust}
    file = read(content, **options, **{name: common[name] for name in common if name in accepted})
    if format.editor is None and "inputs" in accepted:
        return file  # a traced module has no graph before `read`, which has done all that they ask
    return select(file, registry.editor(file), inputs, outputs)


def _code(source: object, options: Mapping[str, Any]) -> str:
    arguments = [code.reference(source, "source")]
    for name, value in options.items():
        if name == "inputs" and _holds_examples(value):
            arguments.append(f"inputs={code.reference(value, name)}")
        elif value is not None:
            arguments.append(code.keyword(name, value))
    return f"model = nk.load({', '.join(arguments)})"


def _holds_examples(inputs: object) -> bool:
    """Whether `inputs` has the user's own data in it, and not only names and shapes."""
    if isinstance(inputs, Mapping):
        inputs = list(inputs.values())
    if isinstance(inputs, list | tuple):
        return any(map(_holds_examples, inputs))
    return hasattr(inputs, "__array__") and not isinstance(inputs, Integral)
