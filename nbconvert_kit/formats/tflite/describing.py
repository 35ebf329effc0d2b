"""Carries images, labels, metadata and the initial state into a TFLite file, and fits the model to them."""

import json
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
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.core.translation import Origin, Translation
from nbconvert_kit.formats.onnx import format as onnx
from nbconvert_kit.formats.tflite import initial_state, metadata
from nbconvert_kit.formats.tflite.byte_edits import with_entry
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.hub import describing
from nbconvert_kit.hub.model import OnnxFile

_TO_CHANNELS_LAST = (0, 2, 3, 1)


def prepare(source: OnnxFile, keywords: Mapping[str, object], stated: Description) -> describing.Prepared:
    description = describing.settled(source, keywords, stated)
    notes = []
    if description.labels:
        _check_labels(source, description)
        if not describing.gives_probabilities(source):
            notes.append(describing.logits_note(source))
    fitted = Translation(source)
    if keywords.get("images") is None:
        images, image_notes = _statable(description.images)
        description = replace(description, images=images)
        notes += image_notes
    elif description.images:
        fitted, description = _fitted_to_apps(source, description)
    others = {key: value for key, value in keywords.items() if key not in OPTIONS}
    fitted = replace(fitted, notes=(*fitted.notes, *notes))
    return describing.Prepared(fitted, others, partial(_finished, description, stated.initial_state))


def _finished(
    description: Description, state: Feeds, written: Translation[ModelFile]
) -> Translation[ModelFile]:
    nonzero = {name: value for name, value in state.items() if value.any()}
    if nonzero:
        content = initial_state.written({DEFAULT_SIGNATURE: nonzero})
        blob = with_entry(cast(TfliteFile, written.file).blob, initial_state.ENTRY, content)
        written = replace(written, file=TfliteFile(blob))
    return _with_metadata(description, written) if description else written


def _bgr_problem(name: str) -> str:
    return (
        f"TFLite's metadata can't say that {name!r} is BGR. Make it RGB first: "
        f'model.convert("onnx").patch(nk.fixes.preprocess({name!r}, reverse_channels=True))'
    )


def _statable(images: Mapping[str, Image]) -> tuple[dict[str, Image], list[str]]:
    """Those of the source's own images that the metadata can state, and notes on them.

    They stay as they are, since nobody asked for another interface.
    """
    statable, notes = {}, []
    for name, image in images.items():
        if image.color == "BGR":
            notes.append(_bgr_problem(name))
            continue
        if not image.channels_last:
            notes.append(f"{name} keeps its channels first. For MediaPipe, pass layout='channels_last'.")
        statable[name] = image
    return statable, notes


class _TakingPixels(OnnxFile):
    """A model into which the scaling of some images has been built."""

    def __init__(self, file: OnnxFile, images: Mapping[str, Image]) -> None:
        super().__init__(file.proto, file.blobs)
        self._images = images

    @property
    def pixel_scaling(self) -> dict[str, tuple[Array, Array]]:
        images = self._images.items()
        return {
            name: (np.array(image.scale, np.float32), np.array(image.bias, np.float32))
            for name, image in images
        }


def _fitted_to_apps(source: OnnxFile, description: Description) -> tuple[Translation[OnnxFile], Description]:
    """Apps feed channels last, and MediaPipe scales all channels alike. What differs goes into the model."""
    from nbconvert_kit.hub.layout import transposed

    moves = {name: _TO_CHANNELS_LAST for name, image in description.images.items() if not image.channels_last}
    notes = [f"{name} is now channels_last, as TFLite's images are." for name in moves]
    source = transposed(source, moves) if moves else source
    dtypes = {spec.name: spec.dtype for spec in source.inputs}
    images, built_in = {}, {}
    for name, image in description.images.items():
        if image.color == "BGR":
            raise ModelError(_bgr_problem(name))
        images[name] = replace(image, channels_last=True)
        if not image.is_uniform and dtypes[name] == np.float32:
            scale, bias = np.array(image.scale, np.float32), np.array(image.bias, np.float32)
            source = onnx.edits.preprocess(source, name, scale.dtype, -bias / scale, scale, None)
            images[name], built_in[name] = Image([1.0] * 3, [0.0] * 3, image.color, True), image
            notes.append(
                f"{name} takes pixels from 0 to 255: the model scales each channel, as MediaPipe can't."
            )
    description = replace(description, images=images)
    if built_in:
        source = _TakingPixels(source, built_in)
        scaling = json.dumps({name: [image.scale, image.bias] for name, image in built_in.items()})
        description = replace(description, metadata={**description.metadata, metadata.SCALING_KEY: scaling})
    origins = {name: Origin(name, permutation) for name, permutation in moves.items()}
    return Translation(source, origins, tuple(notes)), description


def _with_metadata(description: Description, written: Translation[ModelFile]) -> Translation[ModelFile]:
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
