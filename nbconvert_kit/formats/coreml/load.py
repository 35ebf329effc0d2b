"""Opens `.mlpackage` folders, `.mlmodel` files and live coremltools models.

Every loaded file is offered to `recognises`, so protobuf and coremltools' classes are imported only to read.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import LFS_POINTER, first_bytes, inside
from nbconvert_kit.formats.coreml import storage
from nbconvert_kit.formats.coreml.package import AUTHOR, DATA, MANIFEST, MODEL_FILE, relative_path

if TYPE_CHECKING:
    from nbconvert_kit.formats.coreml.model import CoreMLPackage
    from nbconvert_kit.formats.coreml.proto import Message

PACKAGE_DEPTH = 4
"""How far below the package's folder its deepest file lies."""
COMPILED_MARK = "coremldata.bin"
VERSION_TAG, DESCRIPTION_TAG = 0x08, 0x12
FIRST_INPUT_TAG, FIRST_FUNCTION_TAG = 0x0A, 0xA2

LiveModel = Any
"""coremltools' MLModel, or its specification."""
FileFinder = Callable[[str], Path]
"""Gives the file at a path relative to the specification, if the model may read it."""


def recognises(source: object) -> bool:
    if not isinstance(source, Path):
        kind = getattr(getattr(source, "DESCRIPTOR", None), "full_name", None)
        return kind == "CoreML.Specification.Model" or type(source).__module__ == "coremltools.models.model"
    path = main_file(source)
    if path.is_dir():
        return _is_package(path) or (path / COMPILED_MARK).is_file()
    return _starts_specification(first_bytes(path, 12))


def _starts_specification(head: bytes) -> bool:
    """A version, then a description. ONNX starts alike, but has its producer's name in the second field."""
    if len(head) < 5 or head[0] != VERSION_TAG or head[2] != DESCRIPTION_TAG or head[3] == 0:
        return False
    # The description's length is a varint, whose last byte is the first one under 0x80.
    after_length = next((index + 1 for index in range(3, len(head) - 1) if head[index] < 0x80), 4)
    first_field = head[after_length:]
    is_short_text = first_field[1:2] < b"\x80" and first_field[2:3].isalpha()  # as a key in a CNTK file is
    return first_field[0] in (FIRST_INPUT_TAG, FIRST_FUNCTION_TAG) and not is_short_text


def main_file(path: Path) -> Path:
    """The package's folder, for any of Core ML's own files in it."""
    path = path.absolute()
    for folder in path.parents[:PACKAGE_DEPTH]:
        if path.relative_to(folder).parts[0] in (MANIFEST, DATA) and _is_package(folder):
            return folder
    return path


def _is_package(folder: Path) -> bool:
    has_manifest = (folder / MANIFEST).is_file()
    is_named = folder.suffix.lower() == ".mlpackage"
    return (folder / DATA / AUTHOR).is_dir() or (is_named and has_manifest)


def read(source: Path | LiveModel, *, signature: str | None = None) -> CoreMLPackage:
    """`signature` chooses one function of a package that has several."""
    from nbconvert_kit.formats.coreml import values
    from nbconvert_kit.formats.coreml.model import CoreMLPackage
    from nbconvert_kit.formats.coreml.proto import keep_function

    find_file: FileFinder | None
    if isinstance(source, Path):
        content, find_file = _from_path(main_file(source))
    else:
        content, find_file = _from_live_model(source)
    model = _parsed(content)
    if signature is not None:
        keep_function(model, signature)
    stored = values.stored_values(model)
    return CoreMLPackage(model, {name: _weight_file(name, stored[name], find_file) for name in stored})


def _parsed(content: bytes) -> Message:
    from google.protobuf.message import DecodeError

    from nbconvert_kit.formats.coreml.proto import Model

    try:
        model = Model.FromString(content)
    except DecodeError:
        model = Model()
    if model.WhichOneof("Type") is None:
        cause = "a Git LFS pointer" if content.startswith(LFS_POINTER) else "cut short or damaged"
        raise ModelError(f"This Core ML model's specification is {cause}. Fetch the whole model again.")
    return model


def _from_live_model(model: LiveModel) -> tuple[bytes, FileFinder | None]:
    specification = model.get_spec() if hasattr(model, "get_spec") else model
    weights = getattr(model, "weights_dir", None)
    find_file = _beside(Path(weights).with_name(MODEL_FILE)) if weights else None
    return specification.SerializeToString(), find_file


def _beside(specification: Path) -> FileFinder:
    """In a download cache all of a model's files are links into one folder, so a link may end there."""
    return partial(inside, specification.parent, also=specification.resolve().parent)


def _from_path(path: Path) -> tuple[bytes, FileFinder]:
    if not path.is_dir():
        return path.read_bytes(), _beside(path)
    if (path / COMPILED_MARK).is_file():
        raise ModelError(
            f"{path.name} is a compiled Core ML model. Load the .mlpackage or .mlmodel it came from."
        )
    relative = PurePosixPath(DATA, AUTHOR, MODEL_FILE)
    cache = None
    if (path / MANIFEST).is_file():
        relative = _root_model(path)
        cache = (path / MANIFEST).resolve().parent
    specification = inside(path, str(relative), also=cache)
    if not specification.is_file():
        raise ModelError(f"{path.name} lacks its specification, {relative}. Copy the whole package again.")

    def find_file(name: str) -> Path:
        return inside(path, str(relative.parent / name), also=specification.parent)

    return specification.read_bytes(), find_file


def _root_model(folder: Path) -> PurePosixPath:
    """Where the manifest says that the specification lies."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return PurePosixPath(DATA, manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"])
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(
            f"The {MANIFEST} of {folder.name} is damaged. Copy the whole package again."
        ) from error


def _weight_file(name: str, constants: list[Message], find_file: FileFinder | None) -> Blob:
    """A private copy of the file, which must hold these constants."""
    from nbconvert_kit.formats.coreml import values

    relative = relative_path(name)
    path = find_file(relative) if find_file else None
    if path is None or not path.is_file():
        raise ModelError(
            f"This ML Program's weights are in {relative}, which is missing. "
            "Load the whole .mlpackage folder, with everything in it."
        )
    blob = Blob.copy_of(path)
    with blob.path.open("rb") as file:  # read, not mapped, so that no weights enter memory
        is_pointer = file.read(len(LFS_POINTER)) == LFS_POINTER
        for constant in constants:
            fault = storage.fault(file, constant.blobFileValue.offset, values.stored_length(constant))
            if fault:
                cause = "is a Git LFS pointer" if is_pointer else fault
                raise ModelError(f"The weight file {relative} {cause}. Fetch the whole package again.")
    return blob
