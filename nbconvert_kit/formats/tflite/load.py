"""Opens TFLite files."""

from pathlib import Path

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.files import first_bytes
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.formats.tflite.ports import IDENTIFIER


def recognises(source: object) -> bool:
    return isinstance(source, Path) and first_bytes(source, 8)[4:] == IDENTIFIER


def read(source: Path, *, signature: str | None = None) -> ModelFile:
    # Every file is offered to `recognises`, and only a TFLite one should pay for importing the schema.
    from nbconvert_kit.formats.tflite.model import TfliteFile

    file = TfliteFile(Blob.copy_of(source), signature)
    _ = file.outline  # reads every table, so that damage is reported now
    return file
