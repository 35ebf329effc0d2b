"""Walks a neural network, one layer at a time.

Before iOS 13 every tensor was [sequence, batch, channels, height, width]. With a batch of one, such a
network is read at rank 4, so that its convolutions need no reshaping.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.coreml.network_weights import with_inner_layers
from nbconvert_kit.formats.coreml.proto import ImageType, Message, network_of
from nbconvert_kit.formats.coreml.to_onnx import (
    elementwise,
    layers,  # noqa: F401
    recurrent_layers,  # noqa: F401
    tensor_layers,  # noqa: F401
)
from nbconvert_kit.formats.coreml.to_onnx.builder import Builder, Value
from nbconvert_kit.formats.coreml.to_onnx.table import LAYERS

Known = MutableMapping[str, Value]
"""What each of the network's tensors has become."""
MISSING_AXES = {1: [0, 2, 3], 2: [2, 3], 3: [0]}
"""By its rank, the axes of [sequence, channels, height, width] that an old network's input lacks."""


def read_network(
    builder: Builder, model: Message, inputs: Mapping[str, Value], outputs: frozenset[str]
) -> dict[str, Value]:
    network = network_of(model)
    assert network is not None
    builder.lacks_batch_axis = not network.arrayInputShapeMapping
    known: dict[str, Value] = {}
    for feature in model.description.input:
        with builder.layer(feature.name, "The input"):
            read_input = _image_input if feature.type.HasField("imageType") else _array_input
            known[feature.name] = read_input(builder, network, feature, inputs[feature.name])
    _read_layers(builder, network, known, outputs)
    with builder.layer("outputs", "The output"):
        _shape_outputs(builder, model, network, known)
    return known


def _read_layers(builder: Builder, network: Message, known: Known, outputs: frozenset[str]) -> None:
    for layer in network.layers:
        kind = layer.WhichOneof("layer")
        with builder.layer(layer.name, kind or "An unknown layer"):
            if kind == "branch":
                known.update(_branch(builder, layer, known, outputs))
            elif kind == "loop":
                known.update(_loop(builder, layer, known, outputs))
            else:
                _read_layer(builder, layer, known, outputs)


def _read_layer(builder: Builder, layer: Message, known: Known, outputs: frozenset[str]) -> None:
    kind, first_node = layer.WhichOneof("layer"), builder.node_count
    if kind not in LAYERS:
        raise UnsupportedError("can't be read")
    results = LAYERS[kind](builder, getattr(layer, kind), *(known[name] for name in layer.input))
    for name, result in zip(layer.output, results if isinstance(results, list) else [results], strict=False):
        if not isinstance(result, str):
            builder.folded.add(name)
        elif name not in outputs:
            result = builder.rename(result, name, since=first_node, node_name=layer.name)
        is_scalar = builder.spec(result).shape == ()  # a network has none
        known[name] = builder.reshape(result, [1]) if is_scalar else result


def _assignments(
    builder: Builder, known: Known, outputs: frozenset[str], *networks: Message
) -> dict[str, Value]:
    """A branch or a loop has no results: it assigns to the tensors around it."""
    assigned: dict[str, Value] = {}
    for network in networks:
        _read_layers(builder, network, ChainMap(assigned, known), outputs)
    return assigned


def _as_condition(builder: Builder, value: Value) -> str:
    return builder.reshape(builder.cast(value, bool), [])


def _common_spec(builder: Builder, first: Value, second: Value) -> TensorSpec:
    """The type of a tensor that may be either."""
    sizes = zip(builder.shape(first), builder.shape(second), strict=True)
    shape = tuple(size if size == other else None for size, other in sizes)
    return TensorSpec(builder.scope, np.dtype(np.float32), shape)


def _declared(
    builder: Builder, names: Sequence[str], results: Sequence[str], specs: Sequence[TensorSpec]
) -> dict[str, Value]:
    for result, spec in zip(results, specs, strict=True):
        builder.declare(result, spec)
    return dict(zip(names, results, strict=True))


def _branch(builder: Builder, layer: Message, known: Known, outputs: frozenset[str]) -> dict[str, Value]:
    condition = _as_condition(builder, known[layer.input[0]])
    then_branch, else_branch = builder.subgraph(), builder.subgraph()
    then_assigned = _assignments(then_branch, known, outputs, layer.branch.ifBranch)
    else_assigned = _assignments(else_branch, known, outputs, layer.branch.elseBranch)
    after_then, after_else = ChainMap(then_assigned, known), ChainMap(else_assigned, known)
    names = [name for name in then_assigned | else_assigned if name in after_then and name in after_else]
    specs = [_common_spec(builder, after_then[name], after_else[name]) for name in names]
    for name in names:
        then_branch.output(after_then[name])
        else_branch.output(after_else[name])
    results = builder.add_many(
        "If", condition, outputs=len(names), then_branch=then_branch, else_branch=else_branch
    )
    return _declared(builder, names, results, specs)


def _loop(builder: Builder, layer: Message, known: Known, outputs: frozenset[str]) -> dict[str, Value]:
    loop = layer.loop
    most_steps = loop.maxLoopIterations or None
    if layer.input:
        most_steps = builder.reshape(builder.cast(known[layer.input[0]], np.int64), [])
    known.update(_assignments(builder, known, outputs, loop.conditionNetwork))
    condition = _as_condition(builder, known[loop.conditionVar]) if loop.conditionVar else None
    names = [name for name in dict.fromkeys(_assigned_names(layer)) if name in known]
    initial = [known[name] for name in names]

    # Each size that the body changes becomes free, and that may free others: read it until none does.
    specs = [_common_spec(builder, value, value) for value in initial]
    previous_specs = None
    while specs != previous_specs:
        previous_specs = specs
        body, state = builder.loop_body(specs)
        after: Known = ChainMap(dict(zip(names, state, strict=True)), known)
        after.update(_assignments(body, after, outputs, loop.bodyNetwork, loop.conditionNetwork))
        specs = [_common_spec(body, before, after[name]) for name, before in zip(names, state, strict=True)]

    body.output(_as_condition(body, after[loop.conditionVar]) if loop.conditionVar else True)
    for name in names:
        body.output(after[name])
    results = builder.add_many("Loop", most_steps, condition, *initial, outputs=len(names), body=body)
    return _declared(builder, names, results, specs)


def _assigned_names(layer: Message) -> Iterator[str]:
    for inner in with_inner_layers(layer):
        yield from inner.output


def _array_input(builder: Builder, network: Message, feature: Message, array: Value) -> Value:
    if builder.spec(array).dtype != np.float32:
        array = builder.cast(array, np.float32)
    if network.arrayInputShapeMapping:
        return array
    return builder.add("Unsqueeze", array, MISSING_AXES[builder.rank(array)])


def _image_input(builder: Builder, network: Message, feature: Message, image: Value) -> Value:
    for step in network.preprocessing:
        if step.featureName in ("", feature.name):
            image = _preprocessed(builder, step, feature.type.imageType.colorSpace, image)
    has_rank_five = network.arrayInputShapeMapping and not network.imageInputShapeMapping
    return builder.add("Unsqueeze", image, [0]) if has_rank_five else image


def _preprocessed(builder: Builder, step: Message, color_space: int, image: Value) -> Value:
    if step.HasField("meanImage"):
        mean = np.array(step.meanImage.meanImage, np.float32).reshape(builder.fixed_sizes(image))
        return builder.add("Sub", image, mean)
    scaler = step.scaler
    rgb = [scaler.redBias, scaler.greenBias, scaler.blueBias]
    by_channel = {ImageType.RGB: rgb, ImageType.BGR: rgb[::-1]}.get(color_space, [scaler.grayBias])
    bias = np.array(by_channel, np.float32).reshape(-1, 1, 1)
    scaled = elementwise.linear_activation(builder, image, alpha=scaler.channelScale or 1.0)
    return builder.add("Add", scaled, bias) if bias.any() else scaled


def _shape_outputs(builder: Builder, model: Message, network: Message, known: Known) -> None:
    """Give the outputs the shapes in which Core ML returns them."""
    description = model.description
    if model.HasField("neuralNetworkClassifier"):
        scores = known[network.labelProbabilityLayerName or network.layers[-1].output[0]]
        name = description.predictedProbabilitiesName or description.predictedFeatureName
        known[name] = builder.reshape(scores, [-1])
    if network.arrayInputShapeMapping:
        return
    for feature in description.output:
        if feature.type.HasField("multiArrayType"):
            result = known[feature.name]
            rank = min(len(feature.type.multiArrayType.shape) or 3, 4)
            known[feature.name] = builder.reshape(result, [-1], builder.sizes(result, 5 - rank))
