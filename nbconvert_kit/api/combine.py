"""`nk.combine`."""

from collections.abc import Mapping
from dataclasses import replace

from nbconvert_kit.api.compare import compare_outputs
from nbconvert_kit.api.model import Change, Model, check_model
from nbconvert_kit.api.signatures import combined_file, merged, saving_notes
from nbconvert_kit.core.code import literal
from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.errors import MismatchError, ModelError
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.text import listed
from nbconvert_kit.display.progress import shown
from nbconvert_kit.formats import registry
from nbconvert_kit.verify.observer import Terms


@public_call()
def combine(**models: Model) -> Model:
    """One Model with a signature for each of these, which are of one format. The first is the default.

    In TFLite, SavedModel and Core ML they become one file, in which equal weights are stored once.
    """
    _check_parts(models)
    with shown("Combining"):
        file = combined_file({name: _single(model).file for name, model in models.items()})
        if isinstance(file, CombinedFile):  # each file is as it was
            return Model(file, _change(models, models, saving_notes(file)))

        parts = {}
        for name, model in models.items():
            code = f"model = nk.combine(**{{{literal(name)}: model}})"
            part = Model(file.with_signature(name), Change("Combine", code, before=model))
            parts[name] = replace(part, comparison=compare_outputs(model, part, None, Terms(is_edit=True)))
    comparison = merged({name: part.comparison for name, part in parts.items() if part.comparison})
    result = Model(file, _change(models, parts, ()), comparison)
    if comparison.verdict == "differs":
        message = f"The combined model differs from its parts: {comparison.reason}\nSave each by itself."
        raise MismatchError(message, result, comparison)
    return result


def _single(model: Model) -> Model:
    [only] = model.signatures.values()
    return only


def _check_parts(models: Mapping[str, Model]) -> None:
    if not models:
        raise ModelError("`combine` takes models by name, as in nk.combine(encode=encoder, decode=decoder).")
    for name, model in models.items():
        check_model(model, "combine")
        if len(model.signatures) > 1:
            raise ModelError(
                f"{name!r} has several signatures. Pass each of them: nk.combine(**model.signatures)"
            )
    titles = dict.fromkeys(registry.TITLES[model.format] for model in models.values())
    if len(titles) > 1:
        raise ModelError(f"These models are {listed(titles)}. Convert them to one format first.")


def _change(models: Mapping[str, Model], parts: Mapping[str, Model], notes: tuple[str, ...]) -> Change:
    lines = ["signatures = {}"]
    for name, model in models.items():
        lines += [step.code for step in model.history]
        lines.append(f"signatures[{literal(name)}] = model")
    lines.append("model = nk.combine(**signatures)")
    loads = [model.history[0].model.change for model in models.values()]
    return Change(
        f"Combine {listed(map(repr, models))}",
        "\n".join(lines),
        notes,
        parts=parts,
        files=tuple(path for load in loads for path in load.files),
        labels=loads[0].labels,
        preprocessor=loads[0].preprocessor,
    )
