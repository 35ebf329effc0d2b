"""Runs a model in Core ML itself. Imported in a worker, on macOS only."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nbconvert_kit.core import progress
from nbconvert_kit.core.profiling import median_seconds
from nbconvert_kit.core.specs import Array, Feeds, Results, TensorSpec
from nbconvert_kit.formats.coreml.features import labels_of
from nbconvert_kit.formats.coreml.proto import ImageType, Message, interface_of, keep_function

MLModel = Any
Feature = Array | Image.Image | dict[str | int, float]
"""What coremltools takes or gives for one input or output."""
UNNEEDED_FRAMEWORKS = ("tensorflow", "torch", "transformers", "sklearn")


def run(
    path: Path,
    calls: Sequence[Feeds],
    outputs: Sequence[TensorSpec],
    function: str | None = None,
    *,
    resets: bool = True,
) -> list[Results]:
    """With `resets`, each call starts from the initial state."""
    model = _open(path, function)
    proto = model.get_spec()
    if function:
        keep_function(proto, function)
    results = []
    state = None
    for feeds in progress.each(calls):
        if resets or state is None:
            state = _initial_state(model, proto)
        predicted = model.predict(as_features(proto, feeds), state)
        results.append({spec.name: as_tensor(proto, spec, predicted[spec.name]) for spec in outputs})
    return results


def latency(path: Path, feeds: Feeds) -> float:
    model = _open(path)
    proto = model.get_spec()
    given, state = as_features(proto, feeds), _initial_state(model, proto)
    return median_seconds(lambda: model.predict(given, state))


def _open(path: Path, function: str | None = None) -> MLModel:
    if "coremltools" not in sys.modules:  # it takes seconds to import each framework that it finds
        for framework in UNNEEDED_FRAMEWORKS:
            sys.modules.setdefault(framework, None)  # type: ignore[arg-type]
    import coremltools

    if path.is_dir():
        return coremltools.models.MLModel(str(path), function_name=function)
    # Only an ML Program states its types. Off the CPU, a neural network runs in float16.
    return coremltools.models.MLModel(str(path), compute_units=coremltools.ComputeUnit.CPU_ONLY)


def _initial_state(model: MLModel, proto: Message) -> object | None:
    return model.make_state() if interface_of(proto).state else None


def as_features(proto: Message, feeds: Feeds) -> dict[str, Feature]:
    given: dict[str, Feature] = dict(feeds)
    for feature in interface_of(proto).input:
        if feature.type.HasField("imageType"):
            given[feature.name] = _as_image(feeds[feature.name], feature.type.imageType.colorSpace)
    return given


def _as_image(planes: Array, color_space: int) -> Image.Image:
    pixels = np.moveaxis(planes[0], 0, -1)
    if color_space == ImageType.BGR:  # coremltools takes every colour image as RGB
        pixels = pixels[..., ::-1]
    if color_space != ImageType.GRAYSCALE_FLOAT16:
        pixels = pixels.round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def as_tensor(proto: Message, spec: TensorSpec, value: Feature) -> Array:
    if isinstance(value, dict):
        value = np.array([value[label] for label in labels_of(proto)])
    elif isinstance(value, Image.Image):
        feature = next(feature for feature in interface_of(proto).output if feature.name == spec.name)
        value = _as_planes(value, feature.type.imageType.colorSpace)
    # coremltools widens float16, and gives a scalar one axis and an old network's results five.
    array = np.asarray(value, spec.dtype)
    return array.reshape(spec.shape) if spec.is_static else array


def _as_planes(image: Image.Image, color_space: int) -> Array:
    pixels = np.atleast_3d(np.asarray(image))[..., :3]
    if color_space == ImageType.BGR:
        pixels = pixels[..., ::-1]
    return np.moveaxis(pixels, -1, 0)[np.newaxis]
