"""A Core ML model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.description import Description
from nbconvert_kit.core.errors import ModelError, UnavailableError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE, Signature
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.coreml import features, network_weights, package, storage, systems, values
from nbconvert_kit.formats.coreml.constants import Constants
from nbconvert_kit.formats.coreml.outline import outline_of, with_shapes
from nbconvert_kit.formats.coreml.proto import (
    Message,
    Model,
    block_of,
    copied,
    default_function_name,
    function_of,
    interface_of,
    keep_function,
    network_of,
    stages_of,
)
from nbconvert_kit.formats.coreml.shape_limits import ListedShapes, ShapeLimits, limits_of


class CoreMLPackage(ModelFile):
    """`proto` is the specification, never to be changed. `files` holds the weight files that it names."""

    format = "coreml"

    def __init__(self, proto: Message, files: Mapping[str, Blob]) -> None:
        self.proto = proto
        self.files = dict(files)
        self.whole: CoreMLPackage | None = None
        """The package that `with_signature` took this function from, which is the one that is run."""

    def __reduce__(self) -> tuple[Callable[..., CoreMLPackage], tuple[object, ...]]:
        return _restore, (self.proto.SerializeToString(), self.files)

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        """One for each function of a package that has several."""
        functions = self.proto.description.functions
        default_name = default_function_name(self.proto) if functions else DEFAULT_SIGNATURE
        found = {default_name: Signature(self.inputs, self.outputs, self.state)}
        for function in functions:
            if function.name not in found:
                sides = function.input, features.output_features(function), function.state
                found[function.name] = Signature(*(tuple(map(features.spec_of, side)) for side in sides))
        return found

    def with_signature(self, name: str) -> CoreMLPackage:
        if len(self.signatures) == 1:
            return self
        proto = copied(self.proto)
        keep_function(proto, name)
        part = CoreMLPackage(proto, self.files)
        part.whole = self
        return part

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return features.input_specs(self.proto)

    @cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        specs = []
        for feature in features.output_features(interface_of(self.proto)):
            described = features.spec_of(feature)
            # A description may lack the shape, or give only the one for the default input.
            computed = self._computed_specs.get(feature.name, described)
            shape = described.shape if computed.shape is None else computed.shape
            spec = TensorSpec(feature.name, described.dtype or computed.dtype, shape)
            specs.append(features.with_size_names(self.proto, spec))
        return tuple(specs)

    @property
    def state(self) -> tuple[TensorSpec, ...]:
        return tuple(map(features.spec_of, interface_of(self.proto).state))

    @cached_property
    def _computed_specs(self) -> dict[str, TensorSpec]:
        """A program declares the types of its results. Those of a neural network have to be inferred."""
        function = function_of(self.proto)
        if function is None:
            from nbconvert_kit.formats.coreml.to_onnx.reading import read

            reading = read(self.proto, self.files, self.inputs, frozenset())
            return {
                name: replace(reading.builder.spec(value), name=name) for name, value in reading.known.items()
            }
        block = block_of(function)
        declared = {value.name: value.type for value in function.inputs}
        for operation in block.operations:
            if operation.type == "classify":
                scores = operation.inputs["probabilities"].arguments[0].name
                declared[interface_of(self.proto).predictedProbabilitiesName] = declared[scores]
            else:
                declared.update((value.name, value.type) for value in operation.outputs)
        return {name: values.spec_of(name, declared[name]) for name in block.outputs if name in declared}

    @cached_property
    def shape_limits(self) -> dict[str, ShapeLimits]:
        """Of each flexible input."""
        found = {feature.name: limits_of(feature) for feature in interface_of(self.proto).input}
        return {name: limits for name, limits in found.items() if limits}

    @property
    def allowed_shapes(self) -> dict[str, Sequence[tuple[int, ...]]]:
        """The examples at one position go together."""
        return {name: limits.examples for name, limits in self.shape_limits.items()}

    def accepts(self, name: str, shape: tuple[int, ...]) -> bool:
        return name not in self.shape_limits or tuple(shape) in self.shape_limits[name]

    def accepts_together(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Core ML pairs the listed shapes of several inputs by position."""
        lists = {
            name: limits.examples
            for name, limits in self.shape_limits.items()
            if isinstance(limits, ListedShapes) and len(limits.examples) > 1
        }
        given = tuple(shapes.get(name) for name in lists)
        is_paired = not lists or given in zip(*lists.values(), strict=False)
        return is_paired and super().accepts_together(shapes)

    @property
    def size(self) -> int:
        return int(self.proto.ByteSize()) + sum(blob.size for blob in self.files.values())

    @cached_property
    def precision(self) -> str:
        computed: set[int] = set()
        for function in filter(None, map(function_of, stages_of(self.proto))):
            for operation in values.all_operations(block_of(function)):
                if not operation.type.startswith("const"):
                    computed.update(value.type.tensorType.dataType for value in operation.outputs)
        type_names = {dtype.name for code, dtype in values.DTYPES.items() if code in computed}
        if type_names & {"int8", "uint8"}:
            return "int8"
        return "float16" if "float16" in type_names else "float32"

    @cached_property
    def pixel_scaling(self) -> dict[str, tuple[Array, Array]]:
        stored = features.stored_lists(self.proto, features.SCALING_KEY)
        pairs = {name: np.array(pair, np.float32).reshape(2, -1, 1, 1) for name, pair in stored.items()}
        return {name: (scale, bias) for name, (scale, bias) in pairs.items()}

    @cached_property
    def app_description(self) -> Description:
        return features.description_of(self.proto)

    @cached_property
    def outline(self) -> Outline:
        return outline_of(self.proto)

    @cached_property
    def detailed_outline(self) -> Outline:
        return self.outline if function_of(self.proto) else with_shapes(self.outline, self._computed_specs)

    def weight(self, name: str) -> Array:
        if function_of(self.proto):
            return self._program_constants[name]
        return network_weights.weight(self._network_weights[name])

    @cached_property
    def _program_constants(self) -> Constants:
        views = {name: blob.view() for name, blob in self.files.items()}
        return Constants(block_of(function_of(self.proto)), views)

    @cached_property
    def _network_weights(self) -> dict[str, Message]:
        return dict(network_weights.by_name(network_of(self.proto)))

    def native(self) -> object:
        if self._needs_folder and not systems.has_compiled_part("libmodelpackage"):
            raise UnavailableError(
                "coremltools can't open a package here, since it was installed without its compiled parts. "
                "Save the model, and open it with coremltools on macOS or on Linux for x86."
            )
        import coremltools

        saved = self.saved_copy()
        can_run = self.proto.specificationVersion <= systems.newest_runnable_version()
        model = coremltools.models.MLModel(str(saved.path), skip_model_load=not can_run)
        model.nbconvert_kit_files = saved  # it reads its weights from there for as long as it lives
        return model

    def saved_copy(self, *, link: bool = False) -> Blob:
        """With `link`, its weight files are hard links to this model's, and must only be read."""
        saved = Blob(".mlpackage" if self._needs_folder else ".mlmodel", is_scratch=True)
        self.save(saved.path, link=link)
        return saved

    def save(self, path: Path, *, link: bool = False) -> None:
        """Core ML goes by the suffix: a package is a folder, and `.mlmodel` one file without weight files."""
        suffix = path.suffix.lower()
        if suffix == ".mlmodel" and self._needs_folder:
            better = path.with_suffix(".mlpackage").name
            raise ModelError(f"An ML Program is a package. Save it as {better!r}.")
        specification = self.proto.SerializeToString(deterministic=True)
        if self._needs_folder:
            # Apple's tools look for the weight file even if nothing is stored in it.
            weight_files = self.files or {storage.FILE_NAME: storage.WeightFile().blob}
            package.write(path, specification, weight_files, link=link)
        elif suffix == ".mlpackage":
            package.write(path, specification, {})
        else:
            path.write_bytes(specification)

    @property
    def _needs_folder(self) -> bool:
        return any(stage.HasField("mlProgram") for stage in stages_of(self.proto))


def _restore(specification: bytes, files: Mapping[str, Blob]) -> CoreMLPackage:
    return CoreMLPackage(Model.FromString(specification), files)
