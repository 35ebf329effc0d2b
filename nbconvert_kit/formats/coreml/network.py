"""Shows calibration the lowered graph from which a Core ML program is written."""

from collections.abc import Mapping

from nbconvert_kit.formats.coreml.from_graph.quantized import QUANTIZED_ELEMENTS, has_int8_input, name_of
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.quantize import network
from nbconvert_kit.quantize.network import Common, Curve, Network, Operation, Passage, Product, Window
from nbconvert_kit.quantize.weight import Weight

CURVES: Mapping[str, Curve] = {
    "HardSwish": "hard swish",
    "Gelu": "gelu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}


def network_of(graph: Graph) -> Network:
    values: dict[Value, None] = dict.fromkeys(graph.inputs)
    for node in graph.nodes:
        values |= dict.fromkeys([*node.reads(), *node.outputs])
    floats = [value for value in values if value.dtype == FLOAT]
    return Network(
        operations=[_operation(node) for node in graph.nodes if node.op != "Size"],
        activations={name_of(value): value.known_shape for value in floats if value.data is None},
        constants={name_of(value): Weight(value.data) for value in floats if value.data is not None},
        inputs=[*map(name_of, graph.inputs)],
        outputs=[*map(name_of, graph.outputs)],
    )


def _operation(node: Node) -> Operation:
    curve = network.clip_curve(node["low"], node["high"]) if node.op == "Clip" else CURVES.get(node.op)
    common = Common(
        inputs=tuple("" if value is None else name_of(value) for value in node.inputs),
        outputs=tuple(map(name_of, node.outputs)),
        curve=curve,
        is_capped=curve == "relu6",
    )
    if [value.dtype for value in node.outputs] != [FLOAT]:
        return Operation(**common)
    match node.op:
        case "Conv" | "ConvTranspose" | "Dense" if _has_constant_weights(node):
            return _product(node, common)
        case "Gather" if node.inputs[0].is_constant and node["axis"] == 0:
            return network.Lookup(**common)
        case "Add" | "Sub":
            return network.Sum(**common)
        case "Mul":
            return network.Multiplication(**common)
        case "Concat":
            return network.Concatenation(**common, axis=network.from_end(node["axis"], node.output.rank))
        case "BatchNorm" | "LayerNorm":
            axis = network.from_end(node["axis"], node.output.rank)
            return network.Normalization(**common, axis=axis, has_learned_mean=node.op == "BatchNorm")
    axes = _kept_axes(node, curve)
    return Passage(**common, axes=axes) if axes else Operation(**common)


def _has_constant_weights(node: Node) -> bool:
    return has_int8_input(node) and all(value is None or value.is_constant for value in node.inputs[1:])


def _product(node: Node, common: Common) -> Product:
    _, weight, bias = node.inputs
    spatial = tuple(range(2, weight.rank))
    return Product(
        **common,
        weight_axes=(1, *spatial, 0) if node.op == "ConvTranspose" else (0, *spatial, 1),
        bias_position=None if bias is None else 2,
        axis=1 - weight.rank,
        groups=node.attributes.get("group", 1),
        window=_window(node) if weight.data.size >= QUANTIZED_ELEMENTS else None,
    )


def _window(node: Node) -> Window | None:
    if node.op != "Conv":
        return Window() if node.op == "Dense" else None
    padding = None if node["same"] else tuple(zip(node["before"], node["after"], strict=True))
    return Window(node.inputs[1].shape[2:], tuple(node["strides"]), tuple(node["dilations"]), padding)


def _kept_axes(node: Node, curve: Curve | None) -> dict[int, int] | None:
    rank = node.output.rank
    match node.op:
        case "LeakyRelu" | "PRelu":
            return network.same_axes(rank)
        case "Clip" if curve != "clip":
            return network.same_axes(rank)
        case "MaxPool" | "AveragePool" | "Resize":
            return network.same_axes(rank, but=range(2, rank))
        case "ReduceMean" | "ReduceSum" | "ReduceMax":
            return network.same_axes(rank, but=node["axes"])
        case "Transpose":
            return network.transposed_axes(node["perm"])
        case "Reshape":
            return network.reshaped_axes(node.inputs[0].known_shape, node.output.known_shape)
        case "Slice" | "Pad" if not node.attributes.get("value"):
            return network.unchanged_axes(node.inputs[0].known_shape, node.output.known_shape)
    return None
