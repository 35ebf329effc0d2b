"""A Core ML model's inputs and outputs, as tensors.

An image is its pixel values, channels first. A classifier's dictionary is its probabilities in the
order of the labels, and the winning label is left out.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nbconvert_kit.core.description import Description
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.images import COLOR_CHANNELS, Image
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.formats.coreml import values
from nbconvert_kit.formats.coreml.proto import (
    ArrayType,
    ImageType,
    Message,
    block_of,
    function_of,
    interface_of,
    stages_of,
)
from nbconvert_kit.formats.coreml.shape_limits import image_shape, limits_of

SIZE_NAMES_KEY = "nbconvert_kit.size_names"
"""Metadata that keeps the names of free sizes, for which the format has no place."""
SCALING_KEY = "nbconvert_kit.pixel_scaling"
"""Metadata that tells which of a program's first operations turn pixels into the source's input."""
LABELS_KEY = "nbconvert_kit.labels"
"""Metadata with the labels of a model that is no classifier, as a JSON list."""
OWN_KEYS = (SIZE_NAMES_KEY, SCALING_KEY, LABELS_KEY)
_PROVENANCE_KEYS = "com.github.apple.coremltools."
"""The start of those that say which tool wrote the file."""
_COLORS = {ImageType.RGB: "RGB", ImageType.BGR: "BGR"}
METADATA_FIELDS = {
    "description": "shortDescription",
    "author": "author",
    "license": "license",
    "version": "versionString",
}
ARRAY_CODES: dict[np.dtype, int] = {
    np.dtype(np.float32): ArrayType.FLOAT32,
    np.dtype(np.float16): ArrayType.FLOAT16,
    np.dtype(np.int32): ArrayType.INT32,
    np.dtype(np.int8): ArrayType.INT8,
}
ARRAY_TYPES = {code: dtype for dtype, code in ARRAY_CODES.items()}
ARRAY_TYPES[ArrayType.DOUBLE] = np.dtype(np.float32)  # Core ML takes either, and never computes in float64


def input_specs(model: Message) -> tuple[TensorSpec, ...]:
    return tuple(with_size_names(model, spec_of(feature)) for feature in interface_of(model).input)


def output_features(interface: Message) -> list[Message]:
    kept = [feature for feature in interface.output if feature.name != interface.predictedFeatureName]
    return kept or list(interface.output)


def spec_of(feature: Message) -> TensorSpec:
    kind = feature.type.WhichOneof("Type")
    if kind == "imageType":
        dtype: np.dtype | None = np.dtype(np.float32)
        default = image_shape(feature.type.imageType, feature.type.imageType)
    elif kind in ("multiArrayType", "stateType"):
        array = feature.type.stateType.arrayType if kind == "stateType" else feature.type.multiArrayType
        dtype, default = ARRAY_TYPES.get(array.dataType), tuple(array.shape)
    else:
        return TensorSpec(feature.name, None, None)
    limits = limits_of(feature)
    shape = limits.sizes if limits else tuple(size if size > 0 else None for size in default)
    return TensorSpec(feature.name, dtype, shape or None)


def function_key(model: Message, key: str) -> str:
    """Metadata belongs to the whole package, so with several functions our keys end in a function's name."""
    return f"{key}.{model.description.defaultFunctionName}" if model.description.functions else key


def stored_lists(model: Message, key: str) -> dict[str, list[object]]:
    """An entry of ours in the metadata, which has a list for some of the inputs and outputs."""
    stored = json.loads(model.description.metadata.userDefined.get(function_key(model, key), "{}"))
    if not isinstance(stored, dict) or not all(isinstance(entry, list) for entry in stored.values()):
        raise ModelError(f"This model's metadata {key!r} is damaged. Convert its source again.")
    return stored


def with_size_names(model: Message, spec: TensorSpec) -> TensorSpec:
    size_names = stored_lists(model, SIZE_NAMES_KEY).get(spec.name, ())
    if spec.shape is None or len(size_names) != len(spec.shape):
        return spec
    shape = list(spec.shape)
    for axis, name in enumerate(size_names):
        if shape[axis] is None and isinstance(name, str):
            shape[axis] = name
    return replace(spec, shape=tuple(shape))


def labels_of(model: Message) -> list[str | int]:
    function = function_of(model)
    if function is None:
        classifier = getattr(model, model.WhichOneof("Type"))
        return list(classifier.stringClassLabels.vector or classifier.int64ClassLabels.vector)
    classify = next(operation for operation in block_of(function).operations if operation.type == "classify")
    return list(values.array_of(classify.inputs["classes"].arguments[0].value, {}).tolist())


def description_of(model: Message) -> Description:
    """An image takes the pixels themselves, since the model scales them."""
    interface, stored = interface_of(model), model.description.metadata
    images = {}
    for feature in interface.input:
        if feature.type.HasField("imageType"):
            color = _COLORS.get(feature.type.imageType.colorSpace, "GRAYSCALE")
            channels = COLOR_CHANNELS[color]
            images[feature.name] = Image([1.0] * channels, [0.0] * channels, color, channels_last=False)
    metadata = {
        key: getattr(stored, field) for key, field in METADATA_FIELDS.items() if getattr(stored, field)
    }
    for key in sorted(stored.userDefined):
        if not key.startswith((*OWN_KEYS, _PROVENANCE_KEYS)):
            metadata[key] = stored.userDefined[key]
    return Description(images, _first_outputs_labels(model), metadata)


def _first_outputs_labels(model: Message) -> list[Any]:
    interface = interface_of(model)
    first = [feature.name for feature in output_features(interface)[:1]]
    if first == [interface.predictedProbabilitiesName]:
        with suppress(AttributeError, StopIteration):  # a model of a kind that we don't read
            return labels_of(stages_of(model)[-1])
    with suppress(ValueError):
        stored = json.loads(model.description.metadata.userDefined.get(function_key(model, LABELS_KEY), "[]"))
        return stored if isinstance(stored, list) else []
    return []


def describe_array(feature: Message, spec: TensorSpec) -> None:
    if spec.dtype is None or spec.dtype not in ARRAY_CODES:
        raise ModelError(
            f"{spec} can't be an input or output: Core ML takes only floats and int32 there. "
            "Choose a tensor before or after it."
        )
    feature.type.multiArrayType.dataType = ARRAY_CODES[spec.dtype]
    feature.type.multiArrayType.shape[:] = spec.shape if spec.is_static else ()


def pin(feature: Message, shape: Sequence[Size]) -> None:
    """Fix those sizes of a flexible input that `shape` gives as numbers."""
    array, image = feature.type.multiArrayType, feature.type.imageType
    is_static = all(isinstance(size, int) for size in shape)
    if is_static and feature.type.HasField("imageType"):
        image.ClearField("SizeFlexibility")
        image.height, image.width = shape[-2:]
    elif is_static:
        array.ClearField("ShapeFlexibility")
        array.shape[:] = shape
    elif array.shapeRange.sizeRanges:
        for axis, bounds in enumerate(array.shapeRange.sizeRanges):
            if isinstance(shape[axis], int):
                array.shape[axis] = bounds.lowerBound = bounds.upperBound = shape[axis]
    else:
        raise ModelError(f"Give every size of {feature.name!r}, which may be {limits_of(feature)}.")
