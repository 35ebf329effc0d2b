"""Folds constant scales and shifts into the weights of the layer before or after them."""

import numpy as np

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas.arithmetic import batch_norm_terms
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.learned_weights import WITH_KERNELS
from nbconvert_kit.lowering.passes.affine import (
    AFFINE,
    Affine,
    affine_of,
    channel_axis,
    is_moderate,
    owns_its_weights,
)
from nbconvert_kit.lowering.passes.axes import axis_after
from nbconvert_kit.lowering.quantized_weights import steps_times
from nbconvert_kit.lowering.rebuild import Rewriter, build, rewritten
from nbconvert_kit.lowering.target import Target

_FARTHEST = 6
"""How many nodes may lie between a scale and the weights that take it."""


def fold_weights(graph: Graph, target: Target) -> Graph:
    return graph if target.trainable else rewritten(graph, _rule)


def _rule(node: Node, rewriter: Rewriter) -> Value | None:
    if node.op in (*AFFINE, "BatchNorm"):
        folded = _into_layer_before(node, rewriter)
        return _into_distant_weights(node, rewriter) if folded is None else folded
    if node.op in ("Conv", "Dense") and owns_its_weights(node, rewriter):
        if node.inputs[1].quantization:  # a scale of its inputs would take it off its steps
            return None
        return _into_layer_after(node, rewriter)
    return None


def _foldable_layer(x: Value, rewriter: Rewriter) -> Node | None:
    """The layer that makes `x`, if its weights may change."""
    layer = x.node
    if layer is None or layer.op not in WITH_KERNELS:
        return None
    steps = layer.inputs[1].quantization
    if steps and steps.block:
        return None
    return layer if owns_its_weights(layer, rewriter) and rewriter.is_private(x) else None


def _with_output(layer: Node, affine: Affine) -> Value:
    x, weight, bias = layer.inputs
    if affine.scale is not None:
        output_axis = 1 if layer.op == "ConvTranspose" else 0
        scaled = weight * ops.along(affine.scale, output_axis, weight.rank)
        scaled.quantization = steps_times(weight.quantization, affine.scale)
        weight = scaled
        bias = None if bias is None else bias * affine.scale
    if affine.shift is not None:
        bias = affine.shift if bias is None else bias + affine.shift
    return build(layer, [x, weight, bias])


def _into_layer_before(node: Node, rewriter: Rewriter) -> Value | None:
    """Also across reshapes and transposes that leave the layer's channels an axis of their own.

    Before:  Conv(w, b) -> Transpose -> Mul(s)
    After:   Conv(w * s, b * s) -> Transpose
    """
    x, moves = node.inputs[0], list[Node]()
    while x.op in ("Reshape", "Transpose") and rewriter.is_private(x) and len(moves) < _FARTHEST:
        moves.insert(0, x.node)
        x = x.node.inputs[0]
    layer = _foldable_layer(x, rewriter)
    if layer is None:
        return None

    axis = channel_axis(layer)
    for move in moves:
        moved_axis = axis_after(move, axis)
        if moved_axis is None:
            return None
        axis = moved_axis
    affine = _applied_by(node, axis)
    if affine == Affine():
        return None

    y = _with_output(layer, affine)
    for move in moves:
        y = build(move, [y])
    return y


def _applied_by(node: Node, axis: int) -> Affine:
    if node.op != "BatchNorm" or node["axis"] != axis:
        return affine_of(node, axis)
    scale, bias, mean, variance = node.inputs[1:]
    return Affine(*batch_norm_terms(scale, bias, mean, variance, node["epsilon"]))


def _into_distant_weights(node: Node, rewriter: Rewriter) -> Value | None:
    """One number passes through products too, as from attention's scores to its queries.

    Before:  Dense(w) -> Reshape -> MatMul -> Mul(s)
    After:   Dense(w * s) -> Reshape -> MatMul
    """
    x, operand = node.inputs[:2]
    number = ops.number(operand)
    if node.op not in ("Mul", "Div") or x.dtype != FLOAT or operand.rank:
        return None
    if not number or not np.isfinite(number):
        return None
    return _scaled(x, number if node.op == "Mul" else 1 / number, rewriter, _FARTHEST)


def _scaled(x: Value, factor: float, rewriter: Rewriter, reach: int) -> Value | None:
    """`x * factor` at no cost, if weights within `reach` nodes can take it."""
    node = x.node
    if node is None or not reach or not rewriter.is_private(x):
        return None
    if _foldable_layer(x, rewriter):
        return _with_output(node, Affine(scale=ops.full([1], factor, FLOAT)))
    reads_free_sizes = len(node.reads()) > len(node.inputs)
    if node.op not in ("Reshape", "Transpose", "MatMul") or reads_free_sizes:
        return None
    for index, operand in enumerate(node.inputs):
        scaled = _scaled(operand, factor, rewriter, reach - 1)
        if scaled is not None:
            return build(node, [*node.inputs[:index], scaled, *node.inputs[index + 1 :]])
    return None


def _into_layer_after(layer: Node, rewriter: Rewriter) -> Value | None:
    """Take in a scale and a shift of the input, such as the end of a layer norm.

    Before:  Mul(s) -> Add(t) -> Dense(w, b)
    After:   Dense(w * s, b + w @ t)
    or:      Add(t / s) -> Conv(w * s, b)       where the shift must stay outside
    """
    x, weight, bias = layer.inputs
    axis = channel_axis(layer)
    if not rewriter.is_read_only_by(x, layer.op):
        return None
    scale, shift = affine_of(x.node, axis)
    if shift is not None:
        x = x.node.inputs[0]
        scale = affine_of(x.node, axis).scale if rewriter.is_private(x) else None
    if scale is not None:
        x = x.node.inputs[0]

    if shift is not None and _can_take_shift(layer, shift):
        gained = _response_to(layer, shift)
        bias = gained if bias is None else bias + gained
    elif scale is None:
        return None
    elif shift is not None:
        if not is_moderate(shift / scale):
            return None
        x = x + ops.along(shift / scale, axis, x.rank)
    return build(layer, [x, weight if scale is None else weight * _by_input(layer, scale), bias])


def _can_take_shift(layer: Node, shift: Value) -> bool:
    """Not if it pads, since the padding must stay zero."""
    is_padded = layer.op == "Conv" and (layer["same"] or any(layer["before"] + layer["after"]))
    return not is_padded and is_moderate(shift)


def _by_input(layer: Node, vector: Value) -> Value:
    """A vector over input channels, shaped to multiply the weight."""
    weight, group = layer.inputs[1], layer.attributes.get("group", 1)
    rows_in_group = weight.shape[0] // group if group > 1 else 1
    rows = ops.expand(ops.reshape(vector, (group, 1, -1)), (group, rows_in_group, weight.shape[1]))
    return ops.reshape(rows, (-1, weight.shape[1]) + (1,) * (weight.rank - 2))


def _response_to(layer: Node, vector: Value) -> Value:
    """What the layer gives, without its bias, for an input that is `vector` everywhere."""
    weight, group = layer.inputs[1], layer.attributes.get("group", 1)
    matrices = ops.reshape(ops.reduce_sum(weight, range(2, weight.rank)), (group, -1, weight.shape[1]))
    return ops.flatten(matrices @ ops.reshape(vector, (group, -1, 1)))
