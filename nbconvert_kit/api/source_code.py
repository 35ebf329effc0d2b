"""A Model's source code: to show, and to save without ever replacing what someone has changed."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from nbconvert_kit.api.model import Change, Model
from nbconvert_kit.codegen import files
from nbconvert_kit.codegen.code_file import CodeFile
from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.errors import MismatchError, ModelError
from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.formats.keras.model import KerasFile

if TYPE_CHECKING:
    from nbconvert_kit.formats.keras import code_file, write
else:
    code_file, write = lazy_modules("nbconvert_kit.formats.keras", "code_file", "write")


def code_of(model: Model) -> str | None:
    """What `save("net.py")` writes, if the model is the result of a conversion to PyTorch or Keras."""
    file = model.file
    if isinstance(file, CodeFile):
        return file.code.text
    source = write.WRITTEN_FROM.get(file) if isinstance(file, KerasFile) else None
    return None if source is None else code_file.text_of(source)


def save_code(model: Model, path: Path) -> None:
    """Keras code is run first, against the Keras model that the conversion has checked."""
    file = model.file
    if isinstance(file, CombinedFile):
        for name, own_path in file.paths(path).items():
            save_code(model.signatures[name], own_path)
        return
    if not isinstance(file, KerasFile):
        file.save(path)
        return
    source = write.WRITTEN_FROM.get(file)
    if source is None:
        raise ModelError(
            "Only the result of a conversion is saved as code. "
            f"Use model.convert('keras').save({path.name!r}), or choose a name that ends in .keras."
        )
    code = code_file.as_code(source)
    earlier = model.comparison
    if earlier is None or earlier.evidence or earlier.verdict == "agrees":  # else the user is warned anyway
        _check(model, Model(code, Change("Write as code", "")), path)
    code.save(path)


def _check(model: Model, code: Model, path: Path) -> None:
    from nbconvert_kit.api.compare import compare

    comparison = compare(model, code)
    if comparison.verdict == "unchecked" and model.comparison and model.comparison.evidence:
        evidence = model.comparison.evidence
        comparison = compare(model, code, [evidence.pairing.feeds(evidence.sample)])
    if comparison.verdict == "differs":
        raise MismatchError(
            f"Not saved: the code differs from the Keras model: {comparison.reason}\n"
            f"Save the model itself, as {path.with_suffix('.keras').name!r}.",
            model,
            comparison,
        )
    if comparison.verdict != "agrees":
        warnings.warn(f"The code in {path.name} is not confirmed. {comparison.headline}", stacklevel=2)


def check_nothing_was_changed(place: Path, made: Path) -> None:
    """Refuse to replace code that was edited, or weights that were trained further or are someone else's."""
    if not place.is_file() or not place.stat().st_size:
        return
    if place.suffix == files.SUFFIX:
        if files.weights_checksum(place) is None:
            raise ModelError(
                f"{place} has been edited, or wasn't written by this toolkit, so it is left alone. "
                "Choose a new name."
            )
        return
    script = place.with_suffix(files.SUFFIX)
    known = [files.file_checksum(made), files.weights_checksum(script) if script.is_file() else None]
    if files.file_checksum(place) not in known:
        raise ModelError(
            f"{place} holds other weights than those that were saved with {script.name}, so it is left "
            "alone. Choose a new name."
        )
