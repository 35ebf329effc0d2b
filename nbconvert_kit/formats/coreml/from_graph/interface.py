"""Gives a program its inputs, outputs and description."""

import json
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from nbconvert_kit.core.description import Labels
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.images import Image
from nbconvert_kit.core.specs import Array, Size, TensorSpec
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.formats.coreml import features
from nbconvert_kit.formats.coreml.from_graph import movement
from nbconvert_kit.formats.coreml.from_graph.options import Options, Shape, Shapes
from nbconvert_kit.formats.coreml.from_graph.program import FLOAT, INT, MAX_RANK, Program, Var, narrowed
from nbconvert_kit.formats.coreml.proto import ImageType, Message, copied
from nbconvert_kit.formats.coreml.shape_limits import ListedShapes, SizeRange, limits_of
from nbconvert_kit.formats.coreml.values import TYPE_CODES, set_type, set_value
from nbconvert_kit.lowering.graph import Value

LARGEST_BATCH, LARGEST_SIZE = 64, 2048
"""An ML Program must bound every free size. These hold for the first axis and the others."""
USUAL_SIZE = 128
SEVERAL_LISTS_VERSION = 9
LABEL_NAME = "classLabel"

AnySize = TypeVar("AnySize")


def outer_type(dtype: np.dtype) -> np.dtype:
    """The type of an input or output that holds such numbers."""
    return FLOAT if narrowed(dtype) == FLOAT else INT


class Interface:
    def __init__(self, program: Program, options: Options, examples: Mapping[str, Sequence[int]]) -> None:
        """`examples` has a shape that each input is known to run at."""
        self.program = program
        self.options = options
        self.origins: dict[str, Origin] = {}
        self.notes: list[str] = []
        self._examples = examples
        self._description = program.model.description
        self._size_names: dict[str, Sequence[Size]] = {}
        self._pixel_scaling: dict[str, list[list[float]]] = {}
        self._usual_sizes: dict[str, int] = {}

    def claim(self, specs: Sequence[TensorSpec]) -> list[str]:
        """Core ML's names for these tensors."""
        names = self.program.names.claim_interface([spec.name for spec in specs])
        for spec, name in zip(specs, names, strict=True):
            self.origins[name] = Origin(spec.name)
            if name != spec.name:
                self.notes.append(f"{spec.name!r} is named {name!r}, as Core ML requires.")
        return names

    def add_input(self, spec: TensorSpec, value: Value, name: str) -> Var:
        """Declare an input, and return it in the form that the graph expects."""
        if value.rank > MAX_RANK:
            raise ModelError(
                f"{spec} has a rank over Core ML's {MAX_RANK}. Merge two of its axes in the source."
            )
        self.program.layer = name
        feature = self._description.input.add(name=name)
        if spec.name in self.options.images:
            x = self._image_input(feature, spec, value, self.options.images[spec.name])
        else:
            x = self._array_input(feature, spec, value)
        if not value.is_static and spec.name not in self.options.shapes:
            self.notes.append(f"{name!r} may be {limits_of(feature)}. Set other bounds with `shapes=`.")
        return self.program.cast(x, narrowed(value.dtype))

    def _array_input(self, feature: Message, spec: TensorSpec, value: Value) -> Var:
        x = self.program.input(feature.name, outer_type(value.dtype), value.known_shape or (1,))
        self._note_type(spec, x)
        if value.rank == 0:  # Core ML takes no scalars
            _describe_array(feature, x, [(1,)], (1,))
            return movement.reshape(self.program, x, shape=())
        _describe_array(feature, x, self._allowed_shapes(spec, value), self._example(spec, value))
        self._keep_size_names(x, spec.shape)
        return x

    def _image_input(self, feature: Message, spec: TensorSpec, value: Value, image: Image) -> Var:
        program, axes = self.program, image.permutation
        x = program.input(feature.name, FLOAT, _permuted(value.known_shape, axes))
        allowed = [_permuted(shape, axes) for shape in self._allowed_shapes(spec, value)]
        _describe_image(feature.type.imageType, image, allowed, _permuted(self._example(spec, value), axes))
        self._keep_size_names(x, spec.shape and _permuted(spec.shape, axes))
        self._pixel_scaling[x.name] = [image.scale, image.bias]
        if set(image.scale) != {1}:
            x = program.add("mul", x.shape, x=x, y=_per_channel(image.scale))
        if set(image.bias) != {0}:
            x = program.add("add", x.shape, x=x, y=_per_channel(image.bias))
        if image.channels_last:
            self.origins[feature.name] = Origin(spec.name, axes)
            x = program.add("transpose", value.known_shape, x=x, perm=[0, 2, 3, 1])
        return x

    def _example(self, spec: TensorSpec, value: Value) -> Sequence[int]:
        """Where none is known, sizes of one name still agree, or Core ML could not compile the default."""
        usual = [1 if _is_batch(axis, value) else USUAL_SIZE for axis in range(value.rank)]
        for axis, size in enumerate(spec.shape or ()):
            if isinstance(size, str):
                usual[axis] = self._usual_sizes.setdefault(size, usual[axis])
        return self._examples.get(spec.name, usual)

    def _allowed_shapes(self, spec: TensorSpec, value: Value) -> Shapes:
        if spec.name in self.options.shapes:
            return self.options.shapes[spec.name]
        example = self._example(spec, value)
        sizes: list[int | range] = []
        for axis, size in enumerate(value.known_shape):
            largest = max(LARGEST_BATCH if _is_batch(axis, value) else LARGEST_SIZE, 2 * example[axis])
            sizes.append(range(1, largest + 1) if size is None else size)
        return [tuple(sizes)]

    def _keep_size_names(self, x: Var, named_shape: Sequence[Size] | None) -> None:
        if None in x.shape and named_shape:
            self._size_names[x.name] = named_shape

    def _note_type(self, spec: TensorSpec, x: Var) -> None:
        shape = tuple(x.shape) if spec.shape == () else spec.shape
        is_retyped = spec.dtype is not None and spec.dtype != x.dtype
        if is_retyped or shape != spec.shape:
            written = TensorSpec(x.name, x.dtype, shape).type_text
            self.notes.append(
                f"{x.name!r} is {written}, not {spec.type_text}, which Core ML can't take or give."
            )

    def add_output(self, spec: TensorSpec, x: Var, name: str) -> None:
        program = self.program
        program.layer, program.float = name, FLOAT
        if x.name != name or x.data is not None:
            x = program.as_new_result(x, outer_type(x.dtype))
            program.rename(x, name)
        feature = self._description.output.add(name=name)
        features.describe_array(feature, TensorSpec(name, x.dtype, tuple(x.shape)))
        program.main.outputs.append(name)
        self._note_type(spec, x)
        self._keep_size_names(x, spec.shape)

    def add_classifier(self, scores: Var, name: str, labels: Labels) -> None:
        """Put the likeliest label first among the outputs, and then `scores` as the dictionary `name`."""
        if scores.dtype.kind != "f" or [size for size in scores.shape if size != 1] != [len(labels)]:
            raise ModelError(
                f"{len(labels)} labels need a first output with that many probabilities and a batch of 1, "
                f"but {name!r} is {TensorSpec(name, scores.dtype, tuple(scores.shape)).type_text}."
            )
        label = self._classify(scores, name, labels)
        description = self._description
        others = [copied(feature) for feature in description.output]
        del description.output[:]
        kind = "string" if label.dtype.kind == "U" else "int64"
        getattr(description.output.add(name=label.name).type, f"{kind}Type").SetInParent()
        getattr(description.output.add(name=name).type.dictionaryType, f"{kind}KeyType").SetInParent()
        description.output.extend(others)
        description.predictedFeatureName = label.name
        description.predictedProbabilitiesName = name
        self.program.main.outputs[:] = [feature.name for feature in description.output]
        self.notes.append(
            f"In an app, {name!r} is a dictionary by label, and {label.name!r} is the likeliest."
        )

    def _classify(self, scores: Var, name: str, labels: Labels) -> Var:
        """The one operation with results and parameters that are no tensors. Returns the likeliest label."""
        program = self.program
        program.layer, program.float = "classify", FLOAT
        key_type = np.dtype(str if isinstance(labels[0], str) else np.int64)
        operands = {"probabilities": [program.operand(scores)]}
        (label,) = program.emit(program.main, "classify", LABEL_NAME, [((), key_type)], operands)
        operation = program.main.operations[-1]
        dictionary = operation.outputs.add(name=name).type.dictionaryType
        set_type(dictionary.keyType, key_type, ())
        dictionary.valueType.tensorType.dataType = TYPE_CODES[np.dtype(np.float64)]
        classes = operation.inputs["classes"].arguments.add().value
        set_type(classes.type.listType.type, key_type, ())
        classes.type.listType.length.constant.size = len(labels)
        for item in labels:
            set_value(classes.immediateValue.list.values.add(), np.asarray(item, key_type))
        return label

    def finish(self) -> None:
        """Write the metadata, once all inputs and outputs are there."""
        self._check_listed_shapes()
        metadata = self._description.metadata
        for key, text in self.options.metadata.items():
            if key in features.METADATA_FIELDS:
                setattr(metadata, features.METADATA_FIELDS[key], text)
            else:
                metadata.userDefined[key] = text
        if self._size_names:
            metadata.userDefined[features.SIZE_NAMES_KEY] = json.dumps(self._size_names)
        if self._pixel_scaling:
            metadata.userDefined[features.SCALING_KEY] = json.dumps(self._pixel_scaling)

    def _check_listed_shapes(self) -> None:
        limits = list(filter(None, map(limits_of, self._description.input)))
        list_count = sum(isinstance(shapes, ListedShapes) for shapes in limits)
        is_mixed = 0 < list_count < len(limits)
        if is_mixed or (list_count > 1 and self.program.version < SEVERAL_LISTS_VERSION):
            raise ModelError(
                "Core ML can't mix listed shapes with ranges, and before iOS 18 only one input has a list. "
                "Give every flexible input ranges, or all lists and minimum_deployment_target='iOS18'."
            )


def _permuted(sizes: Sequence[AnySize], axes: Sequence[int]) -> tuple[AnySize, ...]:
    return tuple(sizes[axis] for axis in axes)


def _per_channel(numbers: list[float]) -> float | Array:
    return numbers[0] if len(set(numbers)) == 1 else np.reshape(numbers, (1, -1, 1, 1))


def _is_batch(axis: int, value: Value) -> bool:
    return axis == 0 and value.rank > 1


def _bounds(size: int | range) -> tuple[int, int]:
    return (size[0], size[-1]) if isinstance(size, range) else (size, size)


def _default_shape(allowed: Shape, example: Sequence[int]) -> tuple[int, ...]:
    """The shape that Core ML compiles for first: the example's as far as the ranges allow."""
    ranges = [SizeRange(*_bounds(size)) for size in allowed]
    return tuple(span.nearest(size) for span, size in zip(ranges, example, strict=True))


def _set_range(target: Message, size: int | range) -> None:
    target.lowerBound, target.upperBound = _bounds(size)


def _describe_array(feature: Message, x: Var, allowed: Shapes, example: Sequence[int]) -> None:
    features.describe_array(feature, TensorSpec(x.name, x.dtype, _default_shape(allowed[0], example)))
    array = feature.type.multiArrayType
    if len(allowed) > 1:
        for shape in allowed:
            array.enumeratedShapes.shapes.add(shape=shape)
    elif None in x.shape:
        for size in allowed[0]:
            _set_range(array.shapeRange.sizeRanges.add(), size)


def _describe_image(target: Message, image: Image, allowed: Shapes, example: Sequence[int]) -> None:
    target.colorSpace = getattr(ImageType, image.color)
    target.height, target.width = _default_shape(allowed[0], example)[2:]
    if len(allowed) > 1:
        for _, _, height, width in allowed:
            target.enumeratedSizes.sizes.add(height=height, width=width)
    elif any(isinstance(size, range) for size in allowed[0]):
        _, _, height, width = allowed[0]
        _set_range(target.imageSizeRange.heightRange, height)
        _set_range(target.imageSizeRange.widthRange, width)
