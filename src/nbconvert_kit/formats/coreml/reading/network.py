"""Walks a neural network, one layer at a time.

Before iOS 13 every tensor was [sequence, batch, channels, height, width]. With a batch of one, such a
network is read at rank 4, so that its convolutions need no reshaping.
"""

from collections.abc import Mapping

import numpy as np

from nbconvert_kit.formats.coreml.proto import ImageType, Message, network_of
from nbconvert_kit.formats.coreml.reading import elementwise, layers, recurrent_layers, tensor_layers  # noqa: F401
from nbconvert_kit.formats.coreml.reading.graph import Graph, Unsupported, Value
from nbconvert_kit.formats.coreml.reading.table import LAYERS


def read_network(
    g: Graph, model: Message, inputs: Mapping[str, Value], outputs: frozenset[str]
) -> dict[str, Value]:
    """What each of the network's tensors has become."""
    network = network_of(model)
    assert network is not None
    known = {}
    for feature in model.description.input:
        with g.layer(feature.name, "The input"):
            known[feature.name] = _entering(g, network, feature, inputs[feature.name])
    for layer in network.layers:
        kind, start = layer.WhichOneof("layer"), len(g.graph.node)
        with g.layer(layer.name, kind or "An unknown layer"):
            if kind not in LAYERS:
                raise Unsupported("can't be read")
            result = LAYERS[kind](g, getattr(layer, kind), *(known[name] for name in layer.input))
            for name, value in zip(
                layer.output, result if isinstance(result, list) else [result], strict=False
            ):
                g.folded.update(() if isinstance(value, str) else [name])
                value = (
                    value if name in outputs or not isinstance(value, str) else g.named(value, name, start)
                )
                known[name] = g.reshape(value, [1]) if g.spec(value).shape == () else value
    with g.layer("outputs", "The output"):
        _leave(g, model, known)
    return known


def _entering(g: Graph, network: Message, feature: Message, x: Value) -> Value:
    if not feature.type.HasField("imageType"):
        x = x if g.spec(x).dtype == np.float32 else g.cast(x, np.float32)
        if network.arrayInputShapeMapping:
            return x
        return g.add("Unsqueeze", x, {1: [0, 2, 3], 2: [2, 3], 3: [0]}[g.rank(x)])
    for step in network.preprocessing:
        if step.featureName in ("", feature.name):
            x = _preprocessed(g, step, feature.type.imageType.colorSpace, x)
    rank_five = network.arrayInputShapeMapping and not network.imageInputShapeMapping
    return g.add("Unsqueeze", x, [0]) if rank_five else x


def _preprocessed(g: Graph, step: Message, colours: int, x: Value) -> Value:
    if step.HasField("meanImage"):
        return g.add("Sub", x, np.array(step.meanImage.meanImage, np.float32).reshape(g.sizes(x)))
    scaler = step.scaler
    rgb = [scaler.redBias, scaler.greenBias, scaler.blueBias]
    bias = np.array(
        {ImageType.RGB: rgb, ImageType.BGR: rgb[::-1]}.get(colours, [scaler.grayBias]), np.float32
    )
    x = elementwise.linear_activation(g, x, alpha=scaler.channelScale or 1.0)
    return g.add("Add", x, bias.reshape(-1, 1, 1)) if bias.any() else x


def _leave(g: Graph, model: Message, known: dict[str, Value]) -> None:
    """Give the outputs the shapes in which Core ML returns them."""
    network, description = network_of(model), model.description
    assert network is not None
    if model.HasField("neuralNetworkClassifier"):
        scores = known[network.labelProbabilityLayerName or network.layers[-1].output[0]]
        known[description.predictedProbabilitiesName or description.predictedFeatureName] = g.reshape(
            scores, [-1]
        )
    for feature in () if network.arrayInputShapeMapping else description.output:
        if feature.type.HasField("multiArrayType"):
            rank = len(feature.type.multiArrayType.shape) or 3
            x = known[feature.name]
            known[feature.name] = g.reshape(x, [-1], g.sizes(x, 4 - min(rank - 1, 3)) if rank > 1 else [])
