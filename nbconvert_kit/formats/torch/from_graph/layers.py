"""PyTorch's layers with weights, but for convolutions."""

import numpy as np

from nbconvert_kit.codegen import names, patterns
from nbconvert_kit.codegen.expressions import (
    Expression,
    Member,
    Setting,
    Variable,
    call,
    formula,
    method,
    width,
)
from nbconvert_kit.codegen.statements import Assignment
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.torch.from_graph.speller import TorchSpeller, spells
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, INT, Node, Value
from nbconvert_kit.lowering.learned_weights import is_fixed_kernel

_GATE_ORDERS = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
"""ONNX's gates, iofc and zrh, in PyTorch's order, ifco and rzh."""
_KEEPING_SIGN = ("Reshape", "Slice", "Cast", "Expand", "Transpose")


def has_own_weights(speller: TorchSpeller, node: Node) -> bool:
    """Whether a stock layer can hold its weights. Otherwise it is a function, which is handed them."""
    weight, bias = node.inputs[1:]
    if not weight.is_constant or not (bias is None or bias.is_constant) or weight.dtype != FLOAT:
        return False
    return not is_fixed_kernel(weight) and not speller.facts.is_tied(node, weight)


def weights_of(node: Node, kinds: tuple[str, ...] = ("weight", "bias")) -> dict[str, Array]:
    pairs = zip(kinds, node.inputs[1:], strict=True)
    return {kind: value.data for kind, value in pairs if value is not None}


def epsilon_of(value: float, default: object = 1e-5) -> Setting:
    return Setting("eps", float(str(np.float32(value))), default)


@spells("Dense")
def _dense(speller: TorchSpeller, node: Node) -> Expression:
    x, weight, bias = node.inputs
    if not has_own_weights(speller, node):
        return call("F.linear", *(speller.tensor(value) for value in node.inputs if value is not None))
    features = width("in_features", weight.shape[1]), width("out_features", weight.shape[0])
    constructor = call("nn.Linear", *features, bias=Setting("bias", bias is not None, True))
    member = Member("linear", constructor, weights_of(node), names.layer_path(node))
    return call(speller.layer(node, member), speller.tensor(x))


def embedding(speller: TorchSpeller, gather: Node) -> Expression | None:
    table, indices = gather.inputs
    if gather["axis"] or table.rank != 2 or table not in speller.facts.trained:
        return None
    signed = patterns.signed_indices(gather)
    if _are_ids(signed):
        indices = signed
    ids = speller.tensor(indices)
    if indices.dtype not in (INT, np.int32):
        ids = method(ids, "long")
    if not speller.facts.is_private(table):
        return call("F.embedding", ids, speller.tensor(table))
    constructor = call("nn.Embedding", width("count", table.shape[0]), width("out_features", table.shape[1]))
    member = Member("embedding", constructor, {"weight": table.data}, names.weight_path(table))
    return call(formula("{}", member), ids)


def _are_ids(indices: Value) -> bool:
    """Whether they are the caller's own or known positions, and so needn't count from the end."""
    while indices.node and indices.op in _KEEPING_SIGN:
        indices = indices.node.inputs[0]
    if indices.data is not None:
        return bool((indices.data >= 0).all())
    return indices.op in (None, "Range")


@spells("BatchNorm")
def _batch_norm(speller: TorchSpeller, node: Node) -> Expression:
    x, axis = node.inputs[0], node["axis"]
    weights = weights_of(node, ("weight", "bias", "running_mean", "running_var"))
    weights["num_batches_tracked"] = np.zeros((), INT)
    unit = "channels" if x.rank > 2 else "features"
    channels = width(f"out_{unit}", len(weights["weight"]))
    constructor = call(f"nn.BatchNorm{max(x.rank - 2, 1)}d", channels, eps=epsilon_of(node["epsilon"]))
    layer = speller.layer(node, Member("bn", constructor, weights, names.layer_path(node)))
    if axis == 1:
        return call(layer, speller.tensor(x))
    return method(call(layer, method(speller.tensor(x), "movedim", axis, 1)), "movedim", 1, axis)


@spells("LayerNorm")
def _layer_norm(speller: TorchSpeller, node: Node) -> Expression:
    x, scale, bias = node.inputs
    features, epsilon = width("in_features", x.shape[-1]), epsilon_of(node["epsilon"])
    if scale is None:
        normalised = call("F.layer_norm", speller.tensor(x), (features,), eps=epsilon)
        return normalised if bias is None else formula("{} + {}", normalised, speller.tensor(bias))
    constructor = call("nn.LayerNorm", features, eps=epsilon, bias=Setting("bias", bias is not None, True))
    member = Member("norm", constructor, weights_of(node), names.layer_path(node))
    return call(speller.layer(node, member), speller.tensor(x))


@spells("PRelu")
def _prelu(speller: TorchSpeller, node: Node) -> Expression:
    x, slope = node.inputs
    count = slope.data.size if slope.data is not None else 0
    is_per_channel = count == 1 or (count > 1 and x.rank > 1 and slope.shape[1] == count == x.shape[1])
    if not is_per_channel or x.dtype != FLOAT or not speller.facts.is_private(slope) or x.rank < slope.rank:
        return formula("torch.where({} > 0, {}, {} * {})", *[speller.tensor(x)] * 3, speller.operand(slope))
    constructor = call("nn.PReLU", *([width("out_channels", count)] if count > 1 else []))
    member = Member("prelu", constructor, {"weight": slope.data.ravel()}, names.weight_path(slope))
    return call(formula("{}", member), speller.tensor(x))


@spells("Recurrent")
def _recurrent(speller: TorchSpeller, node: Node) -> Assignment:
    """PyTorch's state has an axis for the layers in front, which a statement of its own drops again."""
    x, weight, recurrence, bias, *state = node.inputs
    cell = node["cell"]
    gates = np.arange(weight.shape[0]).reshape(len(_GATE_ORDERS[cell]), -1)[_GATE_ORDERS[cell]].ravel()
    arrays = [weight.data, recurrence.data, *bias.data.reshape(2, -1)]
    kinds = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
    weights = {kind: array[gates] for kind, array in zip(kinds, arrays, strict=True)}
    features = width("in_features", weight.shape[1]), width("out_features", recurrence.shape[1])
    member = Member(cell.lower(), call(f"nn.{cell}", *features), weights, names.layer_path(node))

    arguments: list[object] = [speller.tensor(x)]
    if not all(map(patterns.is_zero, state)):
        start = tuple(speller.tensor(ops.unsqueeze(value, 0)) for value in state)
        arguments.append(start if cell == "LSTM" else start[0])
    sequence, *last = node.outputs
    results = [speller.variable(sequence)]
    for value, role in zip(last, ("hidden", "cell"), strict=False):
        results.append(Variable(role))
        speller.define(value, formula("{}[0]", results[-1]))
    targets = "{}, ({}, {})" if cell == "LSTM" else ""
    return Assignment(results, call(speller.layer(node, member), *arguments), node.op, targets)
