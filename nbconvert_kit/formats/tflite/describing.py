"""Carries the source's images, labels and metadata into a TFLite file, and fits the model to them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from nbconvert_kit.core.description import OPTIONS, Description
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.images import Image
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.translation import Origin, Translation
from nbconvert_kit.formats.tflite import metadata
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.hub import describing
from nbconvert_kit.hub.model import OnnxFile

_TO_CHANNELS_LAST = (0, 2, 3, 1)


def prepare(source: OnnxFile, keywords: Mapping[str, object], stated: Description) -> describing.Prepared:
    """An input that the user calls an image gets its channels last, as every app feeds them."""
    description = describing.settled(source, keywords, stated)
    is_asked = keywords.get("images") is not None
    images, moves, notes = {}, {}, []
    for name, image in description.images.items():
        if image.color == "BGR":
            problem = (
                f"TFLite's metadata can't say that {name!r} is BGR. Make it RGB first: "
                f'model.convert("onnx").patch(nk.fixes.preprocess({name!r}, reverse_channels=True))'
            )
            if is_asked:
                raise ModelError(problem)
            notes.append(problem)
            continue
        images[name] = replace(image, channels_last=True) if is_asked else image
        if is_asked and not image.channels_last:
            moves[name] = _TO_CHANNELS_LAST
            notes.append(f"{name} is now channels_last, as TFLite's images are.")
        elif not image.channels_last:
            notes.append(f"{name} keeps its channels first. For MediaPipe, pass layout='channels_last'.")
    description = replace(description, images=images)
    if description.labels:
        _check_labels(source, description)
        if not describing.gives_probabilities(source):
            notes.append(describing.logits_note(source))
    if moves:
        from nbconvert_kit.hub.layout import transposed

        source = transposed(source, moves)
    origins = {name: Origin(name, permutation) for name, permutation in moves.items()}
    others = {key: value for key, value in keywords.items() if key not in OPTIONS}
    prepared = Translation(source, origins, tuple(notes))
    return describing.Prepared(prepared, others, partial(_with_metadata, description))


def _with_metadata(description: Description, written: Translation[ModelFile]) -> Translation[ModelFile]:
    if not description:
        return written
    file = cast(TfliteFile, written.file)
    notes = [
        f"MediaPipe feeds a quantized input the pixels themselves, and {name!r} has other steps. "
        "For MediaPipe, leave `io` out."
        for name, image in description.images.items()
        if name in file.quantization and not _takes_pixels(file.quantization[name], image)
    ]
    described = TfliteFile(metadata.described(file.blob, file.interface, description))
    return replace(written, file=described, notes=(*notes, *written.notes))


def _takes_pixels(steps: Quantization, image: Image) -> bool:
    """Whether black is stored as 0 and white as 255, give or take one."""
    black, white = np.array(image.bias), np.array(image.bias) + 255 * np.array(image.scale)
    stored = np.array([black, white]) / steps.scale + steps.zero_point
    return np.allclose(stored, [[0], [255]], atol=1)


def _check_labels(source: OnnxFile, description: Description) -> None:
    scores, labels = source.outputs[0], description.labels
    if scores.shape is not None and not describing.fits(labels, scores):
        raise ModelError(
            f"{len(labels)} labels need a first output with that many scores on its last axis, "
            f"but it is {scores}. Give one for each class, or put another output first: nk.fixes.reorder."
        )
