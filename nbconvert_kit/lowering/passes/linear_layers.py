"""Moves each dense layer or 1 by 1 convolution to where it takes the fewest multiply-adds.

It mixes channels and not positions, so it can change places with whatever does the opposite.

Before:  Resize -> Conv      Concat(Resize(a), b) -> Conv     Conv -> AveragePool      Dense -> Dense
After:   Conv -> Resize      Resize(Conv(a)) + Conv(b)        AveragePool -> Conv      Dense
"""

import functools
import math

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.passes.affine import channel_axis, owns_its_weights
from nbconvert_kit.lowering.passes.axes import axis_before
from nbconvert_kit.lowering.rebuild import Rewriter, build, rewritten
from nbconvert_kit.lowering.target import Target

ELEMENT_COST = 15
"""Multiply-adds that take as long as writing one more element to memory."""
_REACH = 8
"""How many nodes a layer may move past."""


def move_linear_layers(graph: Graph, target: Target) -> Graph:
    return rewritten(graph, _rule)


def _rule(node: Node, rewriter: Rewriter) -> Value | None:
    if node.op in ("AveragePool", "ReduceMean"):
        return _after_pool(node, rewriter)
    if not _is_pointwise(node) or not owns_its_weights(node, rewriter):
        return None
    x, weight, bias = node.inputs
    mover = _Mover(rewriter, outputs=weight.shape[0])
    if not mover.saving(x, channel_axis(node), _REACH):
        return None
    return mover.applied(ops.flatten(weight, 1), bias, x, channel_axis(node), _REACH)


def _is_pointwise(layer: Node) -> bool:
    if layer.op != "Conv":
        return layer.op == "Dense"
    is_padded = any(layer["before"] + layer["after"])
    return layer["group"] == 1 and not is_padded and {*layer.inputs[1].shape[2:], *layer["strides"]} == {1}


def _after_pool(pool: Node, rewriter: Rewriter) -> Value | None:
    (x,) = pool.inputs
    layer = x.node
    if layer is None or not _is_pointwise(layer) or not rewriter.is_private(x) or not x.is_static:
        return None
    pooled_axes = pool["axes"] if pool.op == "ReduceMean" else range(2, x.rank)
    if channel_axis(layer) in pooled_axes or 2 * math.prod(pool.output.shape) > math.prod(x.shape):
        return None
    source, weight, bias = layer.inputs
    return build(layer, [build(pool, [source]), weight, bias])


def _positions(x: Value, axis: int) -> int:
    """A free size counts as 1."""
    return math.prod(size or 1 for other, size in enumerate(x.known_shape) if other != axis)


class _Mover:
    """Applies a matrix with `outputs` rows to the channels of `x`, which are on `axis`, as early as pays."""

    def __init__(self, rewriter: Rewriter, outputs: int) -> None:
        self._rewriter, self._outputs = rewriter, outputs

    def saving(self, x: Value, axis: int, reach: int) -> float:
        """In multiply-adds, against applying it to `x` itself. It is 0 where that is best."""
        node, channels, outputs = x.node, x.known_shape[axis], self._outputs
        if node is None or not channels or not reach or not self._rewriter.is_private(x):
            return 0
        saving: float = 0
        match node.op:
            case "Reshape" | "Transpose" if (earlier_axis := axis_before(node, axis)) is not None:
                saving = self.saving(node.inputs[0], earlier_axis, reach - 1)
            case "Resize" if axis == 1 and None not in x.known_shape[1:] + node.inputs[0].known_shape[1:]:
                added_positions = _positions(x, axis) - _positions(node.inputs[0], axis)
                saving = added_positions * channels * outputs + self.saving(node.inputs[0], axis, reach - 1)
                saving -= ELEMENT_COST * _positions(x, axis) * (outputs - channels)
            case "Concat" if node["axis"] == axis:
                cost_of_sum = ELEMENT_COST * _positions(x, axis) * outputs
                saving = sum(max(self.saving(part, axis, reach - 1) - cost_of_sum, 0) for part in node.inputs)
            case "Conv" | "Dense" if axis == channel_axis(node) and node.attributes.get("group", 1) == 1:
                if owns_its_weights(node, self._rewriter):
                    terms = math.prod(node.inputs[1].shape[1:])
                    saving = _positions(x, axis) * (channels * (terms + outputs) - terms * outputs)
        return max(saving, 0)

    def applied(self, matrix: Value, bias: Value | None, x: Value, axis: int, reach: int) -> Value:
        node = x.node
        if node is None or not self.saving(x, axis, reach):
            return ops.move_axis(ops.dense(ops.move_axis(x, axis, -1), matrix, bias), -1, axis)
        if node.op == "Concat":
            return self._summed(matrix, bias, node, reach - 1)
        if node.op in ("Conv", "Dense"):
            return _merged(node, matrix, bias)
        earlier_axis = axis if node.op == "Resize" else axis_before(node, axis)
        assert earlier_axis is not None
        y = self.applied(matrix, bias, node.inputs[0], earlier_axis, reach - 1)
        if node.op != "Reshape":
            return build(node, [y])
        return ops.reshape(y, (*node["shape"][:axis], self._outputs, *node["shape"][axis + 1 :]))

    def _summed(self, matrix: Value, bias: Value | None, concat: Node, reach: int) -> Value:
        """The parts that gain get their own columns of the matrix. The others stay joined."""
        axis, start = concat["axis"], 0
        terms, other_parts, other_columns = [], [], []
        for part in concat.inputs:
            columns = ops.slice_axis(matrix, 1, start, start + part.shape[axis])
            start += part.shape[axis]
            if self.saving(part, axis, reach):
                terms.append((columns, part))
            else:
                other_parts.append(part)
                other_columns.append(columns)
        if other_parts:
            terms.append((ops.concat(*other_columns, axis=1), ops.concat(*other_parts, axis=axis)))
        biases = [bias, *[None] * (len(terms) - 1)]
        products = [
            self.applied(columns, shift, part, axis, reach)
            for (columns, part), shift in zip(terms, biases, strict=True)
        ]
        return functools.reduce(ops.add, products)


def _merged(layer: Node, matrix: Value, bias: Value | None) -> Value:
    """One layer that does what `layer` and then the matrix do."""
    x, weight, own_bias = layer.inputs
    merged = ops.reshape(matrix @ ops.flatten(weight, 1), (matrix.shape[0], *weight.shape[1:]))
    if own_bias is not None:
        bias = ops.flatten(ops.dense(ops.unsqueeze(own_bias, 0), matrix, bias))
    return build(layer, [x, merged, bias])
