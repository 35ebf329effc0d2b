"""The files of an `.mlpackage` folder: a manifest, the specification, and the weight files that it names."""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError

MANIFEST = "Manifest.json"
DATA = "Data"
AUTHOR = "com.apple.CoreML"
MODEL_FILE = "model.mlmodel"
ITEMS = {MODEL_FILE: "CoreML Model Specification", "weights": "CoreML Model Weights"}


def write(path: Path, specification: bytes, weight_files: Mapping[str, Blob], *, link: bool = False) -> None:
    folder = path / DATA / AUTHOR
    folder.mkdir(parents=True)
    (folder / MODEL_FILE).write_bytes(specification)
    for name, blob in weight_files.items():
        destination = folder / relative_path(name)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if link:
            blob.link_to(destination)
        else:
            blob.copy_to(destination)
    (path / MANIFEST).write_text(json.dumps(_manifest(folder), indent=4, sort_keys=True))


def relative_path(file_name: str) -> str:
    """Where a weight file lies, from the folder of the specification. It never leads upward."""
    relative = file_name.removeprefix("@model_path/").replace("\\", "/")
    if PureWindowsPath(relative).anchor or ".." in relative.split("/"):
        raise ModelError(
            f"The model refers to {file_name!r}, which lies outside its package and so is not read."
        )
    return relative


def _manifest(folder: Path) -> dict[str, object]:
    entries = {
        _identifier(name): {"author": AUTHOR, "description": text, "name": name, "path": f"{AUTHOR}/{name}"}
        for name, text in ITEMS.items()
        if (folder / name).exists()
    }
    return {
        "fileFormatVersion": "1.0.0",
        "itemInfoEntries": entries,
        "rootModelIdentifier": _identifier(MODEL_FILE),
    }


def _identifier(name: str) -> str:
    # Not random, so that saving twice gives the same bytes.
    return str(uuid.uuid5(uuid.NAMESPACE_URL, name)).upper()
