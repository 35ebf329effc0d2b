"""The outline of a Core ML model's own graph."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from nbconvert_kit.core import limits
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.formats.coreml import features, network_weights, values
from nbconvert_kit.formats.coreml.proto import (
    Message,
    block_of,
    enum_name,
    function_of,
    interface_of,
    mil,
    network_of,
    stages_of,
)
from nbconvert_kit.formats.coreml.shape_limits import limits_of
from nbconvert_kit.formats.coreml.systems import OLDEST_SYSTEMS
from nbconvert_kit.hub.weights import int4_dtype

PARAMETER_ORDER = ("x", "input", "data", "cond", "a", "b", "y", "values", "indices", "weight", "bias")
"""The format keeps an operation's inputs in no order; this is the one in which people write them."""
SETTING_BYTES = 256
"""Smaller constants, such as strides, are shown as attributes of the operations that read them."""
COMPRESSED_PARAMETERS = ("quantized_data", "data", "indices")
KIND_TITLES = {"mlProgram": "ML Program", "neuralNetwork": "neural network"}


def outline_of(model: Message) -> Outline:
    builder = _OutlineBuilder(features.input_specs(model))
    function, network = function_of(model), network_of(model)
    if function is not None:
        builder.add_block(block_of(function))
    elif network is not None:
        builder.add_network(network)
    else:
        builder.add_stages(model)
    limits.check_nodes(len(builder.nodes))
    return Outline(tuple(builder.nodes), builder.tensors, frozenset(builder.weights), _facts(model))


def with_shapes(outline: Outline, inferred: Mapping[str, TensorSpec]) -> Outline:
    """A neural network's outline, with the shapes that inference has found and the work that follows."""
    tensors = {**outline.tensors, **inferred}
    nodes = [replace(node, multiply_adds=_layer_multiply_adds(node, tensors)) for node in outline.nodes]
    return replace(outline, nodes=tuple(nodes), tensors=tensors)


class _OutlineBuilder:
    def __init__(self, inputs: tuple[TensorSpec, ...]) -> None:
        self.nodes: list[Node] = []
        self.tensors = {spec.name: spec for spec in inputs}
        self.weights: set[str] = set()
        self._settings: dict[str, Message] = {}

    def add_block(self, block: Message, inside: str | None = None, depth: int = 0) -> None:
        limits.check_nesting(depth)
        self.tensors.update({value.name: values.spec_of(value.name, value.type) for value in block.inputs})
        for operation in block.operations:
            if operation.type.startswith("const"):
                self._add_constant(operation)
                continue
            title = values.title_of(operation)
            self._add_operation(operation, title, inside)
            for index, inner in enumerate(operation.blocks):
                self.add_block(inner, f"{title}/{index}", depth + 1)

    def _add_constant(self, operation: Message) -> None:
        stored = operation.attributes.get("val")
        if stored is not None and not stored.HasField("blobFileValue") and stored.ByteSize() < SETTING_BYTES:
            self._settings.update({result.name: stored for result in operation.outputs})
            return
        for result in operation.outputs:
            spec = values.spec_of(result.name, result.type)
            for key, codes in values.literals(operation):
                if key in COMPRESSED_PARAMETERS:  # a compressed weight shows its stored type
                    is_int4 = codes.type.tensorType.dataType == mil.INT4
                    stored = int4_dtype() if is_int4 else values.spec_of(key, codes.type).dtype
                    spec = replace(spec, dtype=stored)
            self._add_weight(spec)

    def _add_weight(self, spec: TensorSpec) -> None:
        self.tensors[spec.name] = spec
        self.weights.add(spec.name)

    def _add_operation(self, operation: Message, title: str, inside: str | None) -> None:
        results = {value.name: values.spec_of(value.name, value.type) for value in operation.outputs}
        self.tensors.update(results)
        inputs, attributes = [], {}
        for key, name in _operands(operation):
            if name in self._settings:
                value = values.array_of(self._settings[name], {})
                if value.dtype.kind != "f" or value.ndim == 0:
                    attributes[key] = value.tolist()
                    continue
                self._add_weight(TensorSpec(name, value.dtype, value.shape))  # such as a short bias
            inputs.append(name)
        node = Node(title, operation.type, tuple(inputs), tuple(results), attributes, inside=inside)
        work = _operation_multiply_adds(node, self.tensors)
        self.nodes.append(replace(node, multiply_adds=work) if work else node)

    def add_network(self, network: Message, inside: str | None = None, depth: int = 0) -> None:
        limits.check_nesting(depth)
        for layer in network.layers:
            self._add_layer(layer, inside)
            for role, inner in network_weights.inner_networks(layer):
                self.add_network(inner, f"{layer.name}/{role}", depth + 1)

    def _add_layer(self, layer: Message, inside: str | None) -> None:
        inputs, attributes = list(layer.input), {}
        for key, value in network_weights.fields_of(layer):
            if not network_weights.is_weight(value):
                attributes[key] = value
                continue
            name, count = f"{layer.name}/{key}", network_weights.count_of(value)
            if count:
                inputs.append(name)
                self._add_weight(TensorSpec(name, network_weights.stored_type(value), (count,)))
        kind = layer.WhichOneof("layer") or "unknown"
        self.nodes.append(
            Node(layer.name, kind, tuple(inputs), tuple(layer.output), attributes, inside=inside)
        )

    def add_stages(self, model: Message) -> None:
        """One node for each model of a pipeline, or for a model that is no graph."""
        for index, stage in enumerate(stages_of(model)):
            kind = str(stage.WhichOneof("Type"))
            inputs = tuple(feature.name for feature in stage.description.input)
            outputs = tuple(feature.name for feature in stage.description.output)
            self.nodes.append(Node(f"{kind}_{index}", kind, inputs, outputs))


def _operands(operation: Message) -> Iterator[tuple[str, str]]:
    """Each parameter with the name of a tensor that it takes."""
    usual = [key for key in PARAMETER_ORDER if key in operation.inputs]
    others = sorted(set(operation.inputs) - set(usual))
    for key in usual + others:
        yield from ((key, binding.name) for binding in operation.inputs[key].arguments if binding.name)


def _product(sizes: tuple[Size, ...] | None) -> int | None:
    """None unless all are known."""
    known = [size for size in sizes or () if isinstance(size, int)]
    return math.prod(known) if sizes is not None and len(known) == len(sizes) else None


def _operation_multiply_adds(node: Node, tensors: Mapping[str, TensorSpec]) -> int | None:
    if node.op not in ("conv", "conv_transpose", "linear", "matmul"):
        return None
    specs = [tensors.get(name) for name in (*node.inputs[:2], *node.outputs[:1])]
    shapes = [spec.shape for spec in specs if spec and spec.shape]
    if len(shapes) < 3:
        return None
    input_shape, weight_shape, output_shape = shapes
    if node.op == "matmul":
        is_transposed = node.attributes.get("transpose_x") and len(input_shape) > 1
        return _product((*output_shape, input_shape[-2 if is_transposed else -1]))
    positions = input_shape if node.op == "conv_transpose" else output_shape
    return _product(positions + weight_shape[1:])


def _layer_multiply_adds(node: Node, tensors: Mapping[str, TensorSpec]) -> int | None:
    if node.op.startswith("embedding") or node.attributes.get("isDeconvolution") or not node.outputs:
        return None
    weights, result = tensors.get(f"{node.name}/weights"), tensors.get(node.outputs[0])
    channels = node.attributes.get("outputChannels") or node.attributes.get("weightMatrixSecondDimension")
    if weights is None or result is None or not channels:
        return None
    weight_count, result_count = _product(weights.shape), _product(result.shape)
    if weight_count is None or result_count is None:
        return None
    return int(result_count // channels * weight_count)


def _facts(model: Message) -> dict[str, str]:
    kind, metadata, interface = model.WhichOneof("Type"), model.description.metadata, interface_of(model)
    facts = {"kind": KIND_TITLES.get(kind, kind), "needs": OLDEST_SYSTEMS.get(model.specificationVersion)}
    for feature in interface.input:
        if feature.type.HasField("imageType"):
            color_space = enum_name(feature.type.imageType, "colorSpace")
            facts[f"image {feature.name}"] = f"{color_space} pixels, 0 to 255"
        facts[f"shapes of {feature.name}"] = limits_of(feature)
    facts |= {
        "predicted label": interface.predictedFeatureName,
        "description": metadata.shortDescription,
        "author": metadata.author,
        "licence": metadata.license,
        "version": metadata.versionString,
    }
    return {title: str(fact) for title, fact in facts.items() if fact}
