"""Makes one TFLite file of several, with a signature for each."""

from collections.abc import Mapping

from nbconvert_kit.formats.tflite.combined_flatbuffer import combined
from nbconvert_kit.formats.tflite.model import TfliteFile, reporting_damage


def combine(files: Mapping[str, TfliteFile]) -> TfliteFile:
    """Of each file, only what its default signature runs is taken."""
    first = next(iter(files.values()))
    with reporting_damage():
        blob = combined(files)
    has_one_origin = all(file.origin == first.origin for file in files.values())
    return TfliteFile(blob, origin=first.origin if has_one_origin else None)
