"""Why a network's description and its weights don't make a model. MXNet's reader uses them too."""

from typing import ClassVar

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.refusals import UnsupportedError


class WeightsError(UnsupportedError):
    """The weights file doesn't fit a layer."""

    code: ClassVar[str] = "weights-do-not-fit"


class InvalidLayerError(UnsupportedError):
    """The layer's own framework would refuse it too."""

    code: ClassVar[str] = "invalid-layer"


def unknown_shape(name: str) -> Finding:
    message = (
        f"The file doesn't give the shape of the input {name!r}. Give the one that the model was trained on, "
        f"as in nk.load(..., inputs={{{name!r}: [1, 3, 224, 224]}})."
    )
    return Finding("unknown-input-shape", "error", message)
