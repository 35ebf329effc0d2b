"""A Caffe or Darknet model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.hub.layered import opencv
from nbconvert_kit.hub.layered.layer import FLOAT32, Layer, Shape, StoredWeight
from nbconvert_kit.hub.layered.step import Rule
from nbconvert_kit.hub.layered.tracing import Trace


def text_of(description: Blob) -> str:
    return description.path.read_text("utf-8-sig", errors="replace")


@dataclass(frozen=True, eq=False, repr=False)
class LayeredFile(ModelFile):
    rules: ClassVar[Mapping[str, Rule]]
    """By the kind of layer that each translates."""
    suffixes: ClassVar[tuple[str, str]]
    """Of the description, and of the weights file."""
    can_start_anywhere: ClassVar[bool] = False
    """Whether its description can make an inner tensor an input."""

    description: Blob
    weights: Blob
    layers: tuple[Layer, ...]
    input_shapes: Mapping[str, Shape | None]
    output_names: tuple[str, ...]
    facts: Mapping[str, str]
    remarks: tuple[Finding, ...] = ()
    """What users should know of how the files were read."""
    is_edited: bool = False
    """Whether it was cut or resized, so that the two files no longer describe it."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def trace(self) -> Trace:
        """For its shapes and refusals. Its graph is never finished."""
        return Trace(self.layers, self.input_shapes, self.rules, self.weights)

    def spec(self, name: str) -> TensorSpec:
        tensor = self.trace.tensors.get(name)
        return TensorSpec(name, FLOAT32, tensor.shape if tensor else None)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self.spec, self.input_shapes))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self.spec, self.output_names))

    @property
    def size(self) -> int:
        return self.description.size + self.weights.size

    @cached_property
    def outline(self) -> Outline:
        names = [*self.input_shapes, *(name for layer in self.layers for name in layer.outputs)]
        tensors = {name: self.spec(name) for name in names}
        tensors |= {name: TensorSpec(name, FLOAT32, stored.shape) for name, stored in self._stored.items()}
        return Outline(tuple(map(self._node, self.layers)), tensors, frozenset(self._stored), self.facts)

    def _node(self, layer: Layer) -> Node:
        weights = map(layer.weight_name, range(len(layer.weights)))
        attributes = {key: ", ".join(values) for key, values in layer.settings.items()}
        step = self.trace.steps.get(layer.name)
        multiply_adds = step.multiply_adds if step else None
        inputs = (*layer.inputs, *weights)
        return Node(layer.name, layer.kind, inputs, layer.outputs, attributes, multiply_adds=multiply_adds)

    @cached_property
    def _stored(self) -> Mapping[str, StoredWeight]:
        stored: dict[str, StoredWeight] = {}
        for layer in self.layers:
            stored |= {layer.weight_name(index): weight for index, weight in enumerate(layer.weights)}
        return stored

    def weight(self, name: str) -> Array:
        return self._stored[name].array(self.weights.view())

    def native(self) -> object:
        """OpenCV's `cv2.dnn.Net`, since neither framework installs any more."""
        self._check_is_unedited()
        return opencv.read_net(self.format, self.description.path, self.weights.path)

    def save(self, path: Path) -> None:
        """Both files, of which `path` names either."""
        self._check_is_unedited()
        description_suffix, weights_suffix = self.suffixes
        names_weights = path.suffix.lower() == weights_suffix
        self.description.copy_to(path.with_suffix(description_suffix) if names_weights else path)
        self.weights.copy_to(path if names_weights else path.with_suffix(weights_suffix))

    def _check_is_unedited(self) -> None:
        if self.is_edited:
            raise ModelError(
                "This model was cut or resized, and its format is only read, not written. "
                'Convert it first, as in model.convert("onnx").'
            )
