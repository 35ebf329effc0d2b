"""Work that the layer beside it can do by itself."""

import numpy as np

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Node, Value
from nbconvert_kit.lowering.learned_weights import WITH_KERNELS
from nbconvert_kit.lowering.matching import match, op
from nbconvert_kit.lowering.passes.affine import channel_axis, per_channel
from nbconvert_kit.lowering.rebuild import Rewriter, build
from nbconvert_kit.lowering.sizes import are_fixed, same_shape

_ONE_HOT = op("Cast", op("Equal", "ids", "classes"))
_DENSE_ON_ROWS = op("Dense", op("Reshape", "x"))


def take_parameter(node: Node, rewriter: Rewriter) -> Value | None:
    """A constant per channel becomes the bias of a layer that has none, or a bare layer norm's scale.

    Before:  Conv(w) -> Add(b)      LayerNorm -> Mul(s)
    After:   Conv(w, b)             LayerNorm(s)
    """
    x, parameter = node.inputs
    layer = x.node
    if layer is None or layer.op not in (*WITH_KERNELS, "LayerNorm"):
        return None
    source, weight, bias = layer.inputs
    if bias is not None or not rewriter.is_private(x) or ops.number(parameter) is not None:
        return None
    vector = per_channel(parameter, x, channel_axis(layer))
    if vector is None:
        return None
    if node.op == "Add":
        return build(layer, [source, weight, vector])
    return build(layer, [source, vector, None]) if weight is None else None


def take_padding(node: Node, rewriter: Rewriter) -> Value | None:
    """Before: Pad(zeros, on spatial axes) -> Conv    After: Conv(before, after)"""
    pad = node.inputs[0].node
    if pad is None or pad.op != "Pad" or node["same"] or (pad["mode"], pad["value"]) != ("constant", 0):
        return None
    pads_batch_or_channels = any(amount != 0 for amount in pad["before"][:2] + pad["after"][:2])
    if pads_batch_or_channels or not are_fixed(*pad["before"], *pad["after"]):
        return None

    def total(side: str) -> tuple[int, ...]:
        return tuple(outer + own for outer, own in zip(pad[side][2:], node[side], strict=True))

    return build(node, [pad.inputs[0], *node.inputs[1:]], before=total("before"), after=total("after"))


def drop_expand(node: Node, rewriter: Rewriter) -> Value | None:
    """Where the operator broadcasts to the same shape by itself.

    Before:  Add(x, Expand(y))    After:  Add(x, y)
    """
    for index, operand in enumerate(node.inputs):
        if operand.op != "Expand":
            continue
        inputs = list(node.inputs)
        (inputs[index],) = operand.operands("Expand")
        if same_shape(ops.broadcast_shape(*(value.shape for value in inputs)), node.output.shape):
            return build(node, inputs)
    return None


def one_hot_as_gather(node: Node, rewriter: Rewriter) -> Value | None:
    """A one-hot vector times a matrix is a row of it, or zeros for an id out of range.

    Before:  Equal(ids, [0, 1, ...]) -> Cast -> Dense(w)
    After:   Gather(the rows of w between two rows of zeros, clamped ids + 1)
    """
    x, weight, bias = node.inputs
    found = match(_ONE_HOT, x)
    if not found:
        return None
    ids, classes, count = found["ids"], found["classes"].data, weight.shape[1]
    if ids.dtype.kind != "i" or ids.shape[-1:] != (1,):
        return None
    if classes is None or not np.array_equal(classes.ravel(), np.arange(count)):
        return None
    rows = ops.pad_axis(ops.transpose(weight, (1, 0)), 0, 1, 1)
    positions = ops.minimum(ops.maximum(ops.squeeze(ids, -1), -1), count) + 1
    return ops.gather(rows if bias is None else rows + bias, positions, axis=0)


def dense_on_any_rank(node: Node, rewriter: Rewriter) -> Value | None:
    """Exporters flatten to a matrix before a dense layer, and restore the shape after it.

    Before:  Reshape -> Dense -> Reshape    After:  Dense
    """
    (product,) = node.inputs
    found = match(_DENSE_ON_ROWS, product)
    if not found or not rewriter.is_private(product):
        return None
    x, (_, weight, bias) = found["x"], product.operands("Dense")
    if x.rank < 2 or x.shape[-1] != weight.shape[1]:
        return None
    is_restored = same_shape((*x.shape[:-1], weight.shape[0]), node.output.shape)
    return build(product.node, [x, weight, bias]) if is_restored else None
