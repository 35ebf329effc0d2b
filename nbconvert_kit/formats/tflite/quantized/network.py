"""Shows calibration a float32 TFLite graph."""

from collections.abc import Mapping

import numpy as np

from nbconvert_kit.formats.tflite.graph import FileTensor, Operator, Subgraph
from nbconvert_kit.formats.tflite.quantized.kernels import data_position
from nbconvert_kit.quantize import network
from nbconvert_kit.quantize.network import Common, Network, Operation, Passage, Product, Window
from nbconvert_kit.quantize.weight import Weight

CURVES: dict[str, network.Curve] = {
    "RELU": "relu",
    "RELU6": "relu6",
    "HARD_SWISH": "hard swish",
    "GELU": "gelu",
    "LOGISTIC": "sigmoid",
    "TANH": "tanh",
}
SCALABLE_ACTIVATIONS = ("NONE", "RELU", "RELU6")


def network_of(graph: Subgraph, weights: Mapping[FileTensor, Weight]) -> Network:
    computed = list(graph.inputs)
    for operator in graph.operators:
        computed += operator.outputs
    return Network(
        operations=[_operation(operator, weights) for operator in graph.operators],
        activations={tensor.name: _sizes(tensor) for tensor in computed if tensor.spec.dtype == np.float32},
        constants={tensor.name: weight for tensor, weight in weights.items()},
        inputs=[tensor.name for tensor in graph.inputs],
        outputs=[tensor.name for tensor in graph.outputs],
    )


def _sizes(tensor: FileTensor) -> network.Sizes:
    return network.known_sizes(tensor.spec.shape or ())


def _operation(operator: Operator, weights: Mapping[FileTensor, Weight]) -> Operation:
    activation = operator.options.get("fused_activation_function", "NONE")
    common = Common(
        inputs=tuple(tensor.name if tensor else "" for tensor in operator.inputs),
        outputs=tuple(tensor.name for tensor in operator.outputs) or (operator.name,),
        curve=CURVES.get(operator.op),
        is_capped="RELU6" in (operator.op, activation),
    )
    if operator.op == "SHAPE":  # it reads no values
        return Operation(inputs=(), outputs=common["outputs"])
    is_float = [tensor.spec.dtype for tensor in operator.outputs] == [np.float32]
    if not is_float or activation not in SCALABLE_ACTIVATIONS:
        return Operation(**common)
    match operator.op:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED" | "TRANSPOSE_CONV":
            return _product(operator, weights, common) or Operation(**common)
        case "GATHER" if operator.inputs[0] in weights and operator.options["axis"] == 0:
            return network.Lookup(**common)
        case "ADD" | "SUB":
            return network.Sum(**common)
        case "MUL":
            return network.Multiplication(**common)
        case "CONCATENATION":
            rank = len(operator.outputs[0].stored_shape)
            return network.Concatenation(**common, axis=network.from_end(operator.options["axis"], rank))
    return _passage(operator, common) or Operation(**common)


def _product(operator: Operator, weights: Mapping[FileTensor, Weight], common: Common) -> Product | None:
    position = data_position(operator)
    data, weight = operator.inputs[position], operator.inputs[1]
    bias_position = max(position + 1, 2)
    bias = operator.inputs[bias_position] if bias_position < len(operator.inputs) else None
    assert data and weight
    if data in weights or weight not in weights or (bias and bias not in weights):
        return None
    channels, shape = data.stored_shape[-1], weight.stored_shape
    if operator.op == "FULLY_CONNECTED" and channels != shape[1]:
        return None
    axes = (3, 1, 2, 0) if operator.op == "DEPTHWISE_CONV_2D" else tuple(range(len(shape)))
    return Product(
        **common,
        weight_axes=axes,
        data_position=position,
        bias_position=bias_position if bias else None,
        groups=channels // shape[axes[-1]],
        window=_window(operator, shape),
    )


def _window(operator: Operator, weight_shape: tuple[int, ...]) -> Window | None:
    if operator.op == "TRANSPOSE_CONV":
        return None
    if operator.op == "FULLY_CONNECTED":
        return Window()
    options = operator.options
    return Window(
        sizes=weight_shape[1:3],
        strides=(options["stride_h"], options["stride_w"]),
        dilations=(options["dilation_h_factor"], options["dilation_w_factor"]),
        padding=None if options["padding"] == "SAME" else ((0, 0), (0, 0)),
    )


def _passage(operator: Operator, common: Common) -> Passage | None:
    if not operator.inputs or operator.inputs[0] is None:
        return None
    before, after = _sizes(operator.inputs[0]), _sizes(operator.outputs[0])
    rank = len(before)
    settings = [tensor.stored().tolist() for tensor in operator.inputs[1:] if tensor and _is_setting(tensor)]
    match operator.op, settings:
        case "RELU" | "RELU6" | "LEAKY_RELU" | "PRELU", _:
            axes = network.same_axes(rank)
        case "MAX_POOL_2D" | "AVERAGE_POOL_2D" | "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR", _:
            axes = {-1: -1}
        case "RESHAPE" | "EXPAND_DIMS" | "SQUEEZE", _:
            axes = network.reshaped_axes(before, after)
        case "TRANSPOSE", [permutation]:
            axes = network.transposed_axes(permutation)
        case "PAD" | "MIRROR_PAD", [padding]:
            axes = network.same_axes(rank, but=[axis for axis in range(rank) if any(padding[axis])])
        case "MEAN" | "SUM" | "REDUCE_MAX", [reduced]:
            axes = network.reduced_axes(rank, np.ravel(reduced).tolist(), keeps_rank=len(after) == rank)
        case "SLICE", [starts, sizes]:
            ends = [None if size < 0 else start + size for start, size in zip(starts, sizes, strict=True)]
            slices = {axis: slice(starts[axis], ends[axis]) for axis in range(-rank, 0)}
            return Passage(**common, axes=network.same_axes(rank), slices=slices)
        case _:
            return None
    return Passage(**common, axes=axes)


def _is_setting(tensor: FileTensor) -> bool:
    return tensor.content is not None and tensor.spec.dtype in (np.int32, np.int64)
