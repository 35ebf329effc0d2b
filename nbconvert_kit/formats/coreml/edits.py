"""Pins the sizes of a Core ML model's inputs, and cuts it at inner tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import InputChoice
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.coreml import features, state, values
from nbconvert_kit.formats.coreml.model import CoreMLPackage
from nbconvert_kit.formats.coreml.network_weights import with_inner_layers
from nbconvert_kit.formats.coreml.proto import (
    Message,
    block_of,
    copied,
    function_of,
    interface_of,
    network_of,
    stages_of,
)
from nbconvert_kit.hub.topology import refill


def select(file: CoreMLPackage, inputs: InputChoice, outputs: Sequence[str] | None) -> CoreMLPackage:
    first, *later = stages_of(file.proto)
    if later and outputs and set(outputs) <= CoreMLPackage(first, file.files).outline.producers.keys():
        return select(CoreMLPackage(first, file.files), inputs, outputs)
    model = copied(file.proto)
    for name, shape in inputs.items():
        _set_input(model, _spec_named(file, name), shape)
    if outputs is not None and list(outputs) != [spec.name for spec in file.outputs]:
        _set_outputs(model, [_spec_named(file, name) for name in outputs])
    if later and model.description != file.proto.description:
        first_outputs = [feature.name for feature in first.description.output]
        raise ModelError(
            "A Core ML pipeline can only be cut in or after its first model: "
            f"nk.load(..., outputs={first_outputs}). For any other change, convert it to ONNX first."
        )
    _prune(model)
    return CoreMLPackage(model, {name: file.files[name] for name in values.stored_values(model)})


def expose_state(file: CoreMLPackage) -> CoreMLPackage:
    return state.exposed(file)


def reset_state(file: CoreMLPackage) -> CoreMLPackage:
    return state.from_zeros(file)


def _spec_named(file: CoreMLPackage, name: str) -> TensorSpec:
    interface = {spec.name: spec for spec in file.inputs + file.outputs}
    spec = interface.get(name) or file.detailed_outline.tensors.get(name)
    if spec is None:
        raise ModelError(
            f"This model has no tensor {name!r}. Its inputs and outputs are {listed(interface)}."
        )
    return spec


def _set_input(model: Message, spec: TensorSpec, shape: tuple[Size, ...] | None) -> None:
    pinned = _pinned(spec, shape)
    present = {feature.name: feature for feature in interface_of(model).input}
    if spec.name not in present:
        _add_input(model, pinned)
    elif pinned != spec:
        features.pin(present[spec.name], pinned.shape or ())
        function = function_of(model)
        for declared in function.inputs if function else ():
            if declared.name == spec.name:
                values.set_shape(declared.type, pinned.shape or ())


def _pinned(spec: TensorSpec, shape: tuple[Size, ...] | None) -> TensorSpec:
    if shape is None or spec.shape is None:
        return replace(spec, shape=shape or spec.shape)
    pairs = list(zip(spec.shape, shape, strict=False))
    changes_fixed_size = any(isinstance(old, int) and new not in (old, None) for old, new in pairs)
    if len(shape) != len(spec.shape) or changes_fixed_size:
        raise ModelError(f"{spec} can't be given the shape {list(shape)}: only its free sizes can be pinned.")
    return replace(spec, shape=tuple(new if isinstance(new, int) else old for old, new in pairs))


def _add_input(model: Message, spec: TensorSpec) -> None:
    if not spec.is_static or not spec.shape:
        example = [size if isinstance(size, int) else 1 for size in spec.shape or [1]]
        raise ModelError(
            f"To cut at {spec}, give its shape, with your own sizes for the free ones: "
            f"inputs={{{spec.name!r}: {example}}}."
        )
    network = network_of(model)
    if network and not network.arrayInputShapeMapping:  # before iOS 13: [channels, height, width]
        spec = replace(spec, shape=spec.shape[-3:])
    features.describe_array(interface_of(model).input.add(name=spec.name), spec)
    function = function_of(model)
    if function and spec.dtype:
        values.set_type(function.inputs.add(name=spec.name).type, spec.dtype, spec.shape or ())


def _set_outputs(model: Message, specs: Sequence[TensorSpec]) -> None:
    interface = interface_of(model)
    present = {feature.name: copied(feature) for feature in interface.output}
    del interface.output[:]
    label = interface.predictedFeatureName
    names = [spec.name for spec in specs]
    if label and (interface.predictedProbabilitiesName or label) not in names:
        _stop_classifying(model)
    elif label and label not in names:
        interface.output.append(present[label])
    for spec in specs:
        if spec.name in present:
            interface.output.append(present[spec.name])
        else:
            features.describe_array(interface.output.add(name=spec.name), replace(spec, shape=None))
    function = function_of(model)
    if function:
        block_of(function).outputs[:] = [feature.name for feature in interface.output]


def _stop_classifying(model: Message) -> None:
    """Make a classifier or regressor a plain model."""
    interface = interface_of(model)
    interface.predictedFeatureName = interface.predictedProbabilitiesName = ""
    if network_of(model) is not None:
        network = copied(network_of(model))
        model.neuralNetwork.layers.extend(network.layers)
        model.neuralNetwork.preprocessing.extend(network.preprocessing)
        model.neuralNetwork.arrayInputShapeMapping = network.arrayInputShapeMapping
        model.neuralNetwork.imageInputShapeMapping = network.imageInputShapeMapping


def _prune(model: Message) -> None:
    """Drop what no output depends on."""
    interface, function, network = interface_of(model), function_of(model), network_of(model)
    given = {feature.name for feature in interface.input}
    needed = {feature.name for feature in interface.output}
    if function:
        _prune_program(function, given, needed)
    elif network:
        if model.HasField("neuralNetworkClassifier"):
            needed.add(network.labelProbabilityLayerName or network.layers[-1].output[0])
        _prune_network(network, given, needed)
    else:
        return
    refill(interface.input, [feature for feature in interface.input if feature.name in needed])
    refill(interface.state, [feature for feature in interface.state if feature.name in needed])


def _prune_program(function: Message, given: set[str], needed: set[str]) -> None:
    """Adds to `needed` all that the remaining operations read."""
    operations = block_of(function).operations
    kept: set[int] = set()
    count = None
    while count != len(kept):  # a state is written after it is read, so one pass backward misses the write
        count = len(kept)
        for index, operation in reversed(list(enumerate(operations))):
            if index not in kept and (_changed_by(operation) & needed) - given:
                kept.add(index)
                needed.update(_read_by(operation))
    refill(operations, [operations[index] for index in sorted(kept)])
    refill(function.inputs, [value for value in function.inputs if value.name in needed])


def _changed_by(operation: Message) -> set[str]:
    """Its results, and the states that it writes."""
    names = {value.name for value in operation.outputs}
    for block in operation.blocks:
        names.update(*map(_changed_by, block.operations))
    if operation.type == "write_state":
        names.add(operation.inputs["input"].arguments[0].name)
    return names


def _read_by(operation: Message) -> Iterator[str]:
    for argument in operation.inputs.values():
        yield from (binding.name for binding in argument.arguments)
    for block in operation.blocks:
        yield from block.outputs
        for inner in block.operations:
            yield from _read_by(inner)


def _prune_network(network: Message, given: set[str], needed: set[str]) -> None:
    """Adds to `needed` all that the remaining layers read."""
    kept = []
    for layer in reversed(network.layers):
        with_inner = list(with_inner_layers(layer))
        assigned = {name for part in with_inner for name in part.output}
        if (assigned & needed) - given:
            kept.append(layer)
            needed.update(*(part.input for part in with_inner))
            needed.update(part.loop.conditionVar for part in with_inner)
    refill(network.layers, reversed(kept))
    images = needed | {""}  # a step without a name is for every image
    refill(network.preprocessing, [step for step in network.preprocessing if step.featureName in images])
