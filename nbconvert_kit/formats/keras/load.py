"""Opens Keras files of every kind, and live Keras models."""

import json
import os
import re
import zipfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Literal

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import first_bytes
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.text import listed, printable
from nbconvert_kit.formats.keras import storage
from nbconvert_kit.formats.keras.aliases import KerasModel
from nbconvert_kit.formats.keras.storage import CONFIG, METADATA, WEIGHTS

_HDF5 = b"\x89HDF\r\n\x1a\n"
# The first entry of a zip archive has its name at byte 30.
_ARCHIVE = re.compile(rb"PK\x03\x04.{26}(metadata\.json.*keras_version)", re.DOTALL)
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_CONFIG_KEY = re.compile(rb'"(class_name|keras_version|(input_|output_)?layers|(build|compile)_config)"\s*:')


def recognises(source: object) -> bool:
    if not isinstance(source, Path):
        return _generation_of(source) is not None
    if source.is_dir():
        return all((source / name).is_file() for name in (CONFIG, METADATA, WEIGHTS))
    return _kind(source) is not None


def main_file(path: Path) -> Path:
    """A weights file stands for the architecture beside it, if there is just one that can be meant."""
    if path.is_file() and path.name in (CONFIG, WEIGHTS) and recognises(path.parent):
        return path.parent
    if path.is_file() and _is_weights(path):
        candidates = _partners(path, [other for other in _beside(path) if _kind(other) == "architecture"])
        return candidates[0] if len(candidates) == 1 else path
    return path


def read(
    source: Path | KerasModel,
    *,
    inputs: object = None,
    trust: bool = False,
    custom_objects: Mapping[str, object] | None = None,
    weights: str | PathLike[str] | None = None,
) -> ModelFile:
    """`inputs` serves only a subclassed model that is live, which may not know its own."""
    # Every file is offered to this module, and most are no Keras models.
    from nbconvert_kit.formats.keras.live import snapshot
    from nbconvert_kit.formats.keras.model import KerasFile

    generation = _generation_of(source)
    if generation is not None:
        return snapshot(source, generation, inputs if isinstance(inputs, Mapping) else {})
    stored = _stored(source, None if weights is None else Path(weights).expanduser())
    if stored.version.startswith(("0", "1")):
        raise ModelError(
            "This model was saved by Keras 1, whose layers today's Keras lacks. "
            "Open it in Keras 2.2, which still reads them, and save it again."
        )
    file = KerasFile.with_code(stored, custom_objects, trusted=trust is True)
    if not file.inputs:
        kind = printable(stored.config["class_name"])
        raise ModelError(
            f"This file holds the weights of a subclassed model, {kind}, whose architecture is Python code. "
            "Load it in Keras, call it once, and give nk.load the live model."
        )
    return file


def _stored(path: Path, weights: Path | None) -> storage.Stored:
    main = main_file(path)
    if main.is_dir():
        return storage.from_folder(main)
    if _kind(main) == "architecture":
        config = json.loads(main.read_bytes())
        if weights is None:
            weights = _weights_for(main) if path == main else path
        if not weights.is_file() or _kind(weights) != "hdf5":
            raise ModelError(f"{weights} is no HDF5 file of weights. Write one with `model.save_weights`.")
        version = str(config.pop("keras_version", "3" if "module" in config else "1"))
        return storage.from_parts(config, version, Blob.copy_of(weights))
    if weights is not None:
        raise ModelError(f"{path.name} holds its own weights. `weights=` goes with an architecture in JSON.")
    if _kind(main) == "archive":
        return storage.from_archive(Blob.copy_of(main, ".keras"))
    if _is_weights(main):
        raise ModelError(
            f"{path.name} holds weights without an architecture. If you have the model's JSON file, use "
            f"nk.load('model.json', weights={path.name!r}). Or else build the model in Keras, call its "
            "`load_weights`, and give nk.load the live model."
        )
    return storage.from_hdf5(Blob.copy_of(main, ".h5"))


def _weights_for(architecture: Path) -> Path:
    candidates = _partners(architecture, [path for path in _beside(architecture) if _is_weights(path)])
    if len(candidates) == 1:
        return candidates[0]
    found = "none lies beside it"
    if candidates:
        found = f"several could be its own: {listed(path.name for path in candidates)}"
    raise ModelError(
        f"{architecture.name} is a Keras architecture without weights, and {found}. "
        f"Name the file, as in nk.load({architecture.name!r}, weights='weights.h5')."
    )


def _beside(path: Path) -> list[Path]:
    files = (other for other in path.parent.iterdir() if other.is_file() and os.access(other, os.R_OK))
    return sorted(other for other in files if other != path)


def _partners(path: Path, candidates: list[Path]) -> list[Path]:
    """Those with the same stem. Failing that all, unless one of them belongs to another file by its stem."""
    if same := [other for other in candidates if _stem(other) == _stem(path)]:
        return same
    taken = {_stem(other) for other in _beside(path) if _kind(other) == _kind(path)}
    return [other for other in candidates if _stem(other) not in taken]


def _stem(path: Path) -> str:
    """Without any suffix: Keras 3 gives weights files two."""
    return path.name.partition(".")[0]


def _is_weights(path: Path) -> bool:
    return _kind(path) == "hdf5" and "model_config" not in storage.hdf5_index(path)[0]


def _kind(path: Path) -> Literal["hdf5", "architecture", "archive"] | None:
    head = first_bytes(path, 2048)
    if head.startswith(_HDF5):
        return "hdf5"
    if _JSON_OBJECT.match(head) and _CONFIG_KEY.search(head) and _holds_config(path):
        return "architecture"
    if _ARCHIVE.match(head) or (head.startswith(b"PK") and _lists_keras_members(path)):
        return "archive"
    return None


def _holds_config(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return True  # it starts like one, and reading it will name the damage
    return "class_name" in content and "config" in content


def _lists_keras_members(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {CONFIG, METADATA, WEIGHTS} <= set(archive.namelist())
    except zipfile.BadZipFile:
        return False


def _generation_of(source: object) -> int | None:
    """2 or 3 for a live model."""
    modules = [kind.__module__ for kind in type(source).__mro__ if kind.__name__ == "Model"]
    if any(module.startswith("tf_keras.") for module in modules):
        return 2
    if any(module.startswith("keras.") for module in modules):
        return 3
    return None
