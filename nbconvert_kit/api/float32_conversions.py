"""Keeps a model's float32 conversions, so that a lower precision need not write and check them again."""

from dataclasses import dataclass

from nbconvert_kit.core.model_file import ModelFile, cached
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.verify.observations import Observations


@dataclass
class Float32Conversion:
    written: Translation[ModelFile]
    """As the writer gave it."""
    settings: str
    """All that the writer was told, besides the source."""
    on_generated_samples: Observations | None = None
    """What its check saw."""


def recall(source: OnnxFile, target: str, settings: str) -> Float32Conversion | None:
    latest = _latest_by_target(source).get(target)
    return latest if latest and latest.settings == settings else None


def remember(source: OnnxFile, target: str, conversion: Float32Conversion) -> None:
    if conversion.written.can_be_shrunk:
        _latest_by_target(source)[target] = conversion


@cached
def _latest_by_target(source: OnnxFile) -> dict[str, Float32Conversion]:
    """One for each target, since each holds a temporary file of the model's size."""
    return {}
