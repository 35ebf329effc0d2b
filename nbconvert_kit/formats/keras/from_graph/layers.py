"""The stock layer for a node, where Keras has one. Those with weights must be layers to train."""

import math
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.table import Table
from nbconvert_kit.formats.keras.aliases import Config
from nbconvert_kit.formats.keras.from_graph.operators import may_pass_for_a_bias, padding
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Node, Value
from nbconvert_kit.lowering.learned_weights import as_kernel, is_depthwise, is_fixed_kernel


class Layer(NamedTuple):
    kind: str
    """The name of its class in `keras.layers`."""
    settings: Config
    weights: tuple[Array, ...] = ()


LAYERS = Table()
"""Functions from a node to its Layer, or to None if this use of the operator has none."""
_layer_for = LAYERS.entry
MERGES = {"Add": "Add", "Sub": "Subtract", "Mul": "Multiply", "Concat": "Concatenate"}
_CHANNELS_LAST = {"data_format": "channels_last"}


def layer_for(node: Node) -> Layer | None:
    if node.op == "ReshapeSamples":
        return Layer("Reshape", {"target_shape": node["shape"], **_keeping_dtype(node.output)})
    return LAYERS[node.op](node) if node.op in LAYERS and node.output.dtype == FLOAT else None


def embedding(table: Array, *, trainable: bool) -> Layer:
    return Layer(
        "Embedding", {"input_dim": len(table), "output_dim": table.shape[1], "trainable": trainable}, (table,)
    )


def identity(value: Value) -> Layer:
    return Layer("Identity", _keeping_dtype(value))


def _keeping_dtype(value: Value) -> Config:
    """A layer casts floats to its own type."""
    return {"dtype": value.dtype.name} if value.dtype.kind == "f" else {}


def _constants(node: Node) -> list[Array]:
    return [value.data for value in node.inputs[1:] if value is not None]


def _spatial(node: Node, pattern: str) -> str:
    return pattern.format(node.output.rank - 2)


@_layer_for("Conv", "ConvTranspose")
def _convolution(node: Node) -> Layer | None:
    if any(value is not None and value.data is None for value in node.inputs[1:]):
        return None
    weight, *bias = _constants(node)
    kernel = as_kernel(node, node.inputs[1], ops.transpose, ops.reshape).data
    filters = node.output.shape[-1]
    settings = {
        "kernel_size": weight.shape[2:],
        "strides": node["strides"],
        "use_bias": bool(bias),
        "trainable": not is_fixed_kernel(node.inputs[1]),
        **_CHANNELS_LAST,
    }
    if node.op == "ConvTranspose":
        return Layer(_spatial(node, "Conv{}DTranspose"), settings | {"filters": filters}, (kernel, *bias))
    settings |= {"padding": padding(node["same"]), "dilation_rate": node["dilations"]}
    if is_depthwise(node):
        settings["depth_multiplier"] = filters // node["group"]
        return Layer(_spatial(node, "DepthwiseConv{}D"), settings, (kernel, *bias))
    settings |= {"filters": filters, "groups": node["group"]}
    return Layer(_spatial(node, "Conv{}D"), settings, (kernel, *bias))


@_layer_for("Dense")
def _dense(node: Node) -> Layer:
    weight, *bias = _constants(node)
    settings = {
        "units": len(weight),
        "use_bias": bool(bias),
        "trainable": not is_fixed_kernel(node.inputs[1]),
    }
    return Layer("Dense", settings, (weight.T, *bias))


@_layer_for("BatchNorm")
def _batch_norm(node: Node) -> Layer:
    return Layer("BatchNormalization", dict(node.attributes), tuple(_constants(node)))


@_layer_for("LayerNorm")
def _layer_norm(node: Node) -> Layer:
    _, scale, bias = node.inputs
    settings = node.attributes | {"scale": scale is not None, "center": bias is not None}
    return Layer("LayerNormalization", settings, tuple(_constants(node)))


@_layer_for("Recurrent")
def _recurrent(node: Node) -> Layer:
    weight, recurrence, bias = (value.data for value in node.inputs[1:4])
    settings = {"units": recurrence.shape[1], "return_sequences": True, "return_state": True}
    weights = [weight.T, recurrence.T, bias.reshape(2, -1)]
    if node["cell"] == "GRU":
        settings["reset_after"] = bool(node["reset_after"])
    if not settings.get("reset_after"):  # then Keras has one bias where ONNX has two
        weights[2] = weights[2].sum(0)
    if node["cell"] == "LSTM":  # ONNX orders the gates i, o, f, c and Keras i, f, c, o
        gates = np.arange(len(weight)).reshape(4, -1)[[0, 2, 3, 1]].ravel()
        weights = [array[..., gates] for array in weights]
    kind = {"LSTM": "LSTM", "GRU": "GRU", "RNN": "SimpleRNN"}[node["cell"]]
    return Layer(kind, settings, tuple(weights))


@_layer_for("MaxPool", "AveragePool")
def _pool(node: Node) -> Layer:
    settings = {"pool_size": node["kernel"], "strides": node["strides"], "padding": padding(node["same"])}
    return Layer(_spatial(node, node.op + "ing{}D"), settings | _CHANNELS_LAST)


@_layer_for("ReduceMean", "ReduceMax")
def _global_pool(node: Node) -> Layer | None:
    if node.output.rank != 4 or node["axes"] != (1, 2):
        return None
    kind = "GlobalAveragePooling2D" if node.op == "ReduceMean" else "GlobalMaxPooling2D"
    return Layer(kind, {"keepdims": True, **_CHANNELS_LAST})


@_layer_for("UpSample")
def _up_sample(node: Node) -> Layer:
    interpolation = "nearest" if node["mode"] == "nearest" else "bilinear"
    return Layer("UpSampling2D", {"size": node["factors"], "interpolation": interpolation, **_CHANNELS_LAST})


@_layer_for("Resize")
def _resize(node: Node) -> Layer:
    return Layer("Resizing", {"height": node["sizes"][0], "width": node["sizes"][1], **_CHANNELS_LAST})


@_layer_for("Pad")
def _zero_padding(node: Node) -> Layer | None:
    edges = list(zip(node["before"], node["after"], strict=True))
    if len(edges) != 4 or any(edges[0] + edges[-1]) or (node["mode"], node["value"]) != ("constant", 0):
        return None
    return Layer("ZeroPadding2D", {"padding": tuple(edges[1:-1]), **_CHANNELS_LAST})


@_layer_for("Sigmoid", "Tanh", "Softplus", "Elu", "Gelu")
def _activation(node: Node) -> Layer | None:
    if node.attributes.get("approximate"):
        return None
    return Layer("Activation", {"activation": node.op.lower()})


@_layer_for("Clip")
def _relu(node: Node) -> Layer | None:
    if node["low"] != 0 or node["high"] <= 0:
        return None
    return Layer("ReLU", {"max_value": None if node["high"] == math.inf else node["high"]})


@_layer_for("LeakyRelu")
def _leaky_relu(node: Node) -> Layer | None:
    return Layer("LeakyReLU", {"negative_slope": node["alpha"]}) if node["alpha"] >= 0 else None


@_layer_for("Softmax")
def _softmax(node: Node) -> Layer:
    return Layer("Softmax", dict(node.attributes))


@_layer_for(*MERGES)
def _merge(node: Node) -> Layer | None:
    """These layers take the first axis for the batch, and don't broadcast it."""
    if any(value.data is not None for value in node.inputs) or may_pass_for_a_bias(node):
        return None
    batch_sizes = {value.known_shape[:1] for value in (*node.inputs, node.output)}
    if len(batch_sizes) > 1 or node.output.rank < 2 or node.attributes.get("axis") == 0:
        return None
    return Layer(MERGES[node.op], dict(node.attributes))


@_layer_for("Transpose")
def _permute(node: Node) -> Layer | None:
    return Layer("Permute", {"dims": node["perm"][1:]}) if node["perm"][0] == 0 else None
