"""The same computations in forms that XNNPACK, LiteRT's CPU back end, runs faster."""

import functools
import math
from collections.abc import Sequence

from nbconvert_kit.core.text import counted
from nbconvert_kit.formats.tflite.from_graph.winograd import by_tiles, tile_heights
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.rebuild import Rewriter, build
from nbconvert_kit.lowering.target import Target

_DEPTHWISE_TAPS = 25
"""Past this, a depthwise convolution falls to a general kernel that is many times slower."""
_CACHED_SCORES = 2**21
"""Attention scores up to this many stay in the cache between the two products."""
_JOINED_PARTS = 5
"""XNNPACK leaves a concatenation of more to LiteRT's own kernel, which splits its partition."""
_SCORING = ("MatMul", "Mul", "Add")
_ATTENTION_DEPTH = 4
"""The softmax, the mask, the scale and the product of queries and keys."""


class Tuning:
    """A lowering pass. Winograd's method is for files that stay in float32: its sums quantize badly."""

    def __init__(self, *, winograd: bool) -> None:
        self._winograd = winograd
        self._tile_heights: dict[Value, int] = {}
        self._rewriter = Rewriter(self._rule)

    def __call__(self, graph: Graph, target: Target) -> Graph:
        if self._winograd:
            self._tile_heights = tile_heights(graph)
        return self._rewriter(graph)

    @property
    def notes(self) -> list[str]:
        note = (
            f"Sped up {counted(len(self._tile_heights), 'convolution')} for the CPU by Winograd's method. "
            "For a GPU, convert with device='gpu', and to quantize this file later, with tune=False."
        )
        return [note] if self._tile_heights else []

    def _rule(self, node: Node) -> Value | None:
        match node.op:
            case "MatMul":
                return _attention_by_heads(node, self._rewriter)
            case "Concat" if len(node.inputs) > _JOINED_PARTS and node.output.dtype == FLOAT:
                return _joined(node.inputs, node["axis"])
            case "Conv" if node.inputs[1] in self._tile_heights:
                return by_tiles(node, self._tile_heights[node.inputs[1]])
            case "Conv" | "ConvTranspose" if node.output.rank == 4 and node.inputs[1].data is not None:
                return _depthwise_by_rows(node) if node.op == "Conv" else _upsampling_as_product(node)
        return None


def _depthwise_by_rows(node: Node) -> Value | None:
    """The kernel's three middle rows, plus each pair of outer rows as a dilated kernel of its own."""
    x, weight, bias = node.inputs
    height, width = weight.shape[2:]
    middle = height // 2
    is_depthwise = weight.shape[:2] == (node["group"], 1) and node["group"] > 1
    if not is_depthwise or height * width <= _DEPTHWISE_TAPS or 3 * width > _DEPTHWISE_TAPS:
        return None
    is_centred = node["same"] or node["before"][0] == node["after"][0] == middle
    if not (height % 2 and is_centred and node["strides"][0] == node["dilations"][0] == 1):
        return None
    parts: list[Value] = []
    for reach in range(1, middle + 1):
        step = 1 if reach == 1 else 2 * reach
        rows = ops.slice_axis(weight, 2, middle - reach, middle + reach + 1, step)
        padding = {} if node["same"] else {side: (reach, node[side][1]) for side in ("before", "after")}
        inputs = [x, rows, bias if reach == 1 else None]
        parts.append(build(node, inputs, dilations=(step, node["dilations"][1]), **padding))
    return functools.reduce(ops.add, parts)


def _upsampling_as_product(node: Node) -> Value | None:
    """Where windows don't overlap, each pixel makes its own block of the result."""
    x, weight, bias = node.inputs
    channels, down, across = weight.shape[1:]
    if (down, across) != node["strides"] or not x.is_static:
        return None
    filters = ops.reshape(ops.transpose(weight, (2, 3, 1, 0)), (-1, weight.shape[0]))
    biases = None if bias is None else ops.tile(bias, repeats=[down * across])
    blocks = ops.dense(ops.move_axis(x, 1, -1), filters, biases)
    rows = ops.transpose(ops.reshape(blocks, (-1, x.shape[3], down, across * channels)), (0, 2, 1, 3))
    return ops.move_axis(ops.reshape(rows, (x.shape[0], *node.output.shape[2:], channels)), -1, 1)


def _joined(parts: Sequence[Value], axis: int) -> Value:
    while len(parts) > _JOINED_PARTS:
        starts = range(0, len(parts), _JOINED_PARTS)
        parts = [ops.concat(*parts[start : start + _JOINED_PARTS], axis=axis) for start in starts]
    return ops.concat(*parts, axis=axis)


def _attention_by_heads(product: Node, rewriter: Rewriter) -> Value | None:
    """Long sequences a few heads at a time, which also divides the memory that the scores take.

    softmax(q @ k + mask) @ v   ->   concat(softmax(q[h] @ k[h] + mask) @ v[h] for h in heads)
    """
    weights, values = product.inputs
    if weights.op != "Softmax" or weights.rank < 3 or not weights.is_static:
        return None
    scores, head_axis = weights.node.inputs[0], weights.rank - 3
    if not rewriter.is_private(weights) or scores.op not in _SCORING or weights.node["axis"] == head_axis:
        return None
    heads = weights.shape[head_axis]
    scores_per_head = math.prod(weights.shape) // max(heads, 1)
    step = max(_CACHED_SCORES // max(scores_per_head, 1), 1)
    if step >= heads or values.known_shape[head_axis] not in (1, heads):
        return None

    def part(value: Value, start: int, depth: int) -> Value:
        """The heads from `start`, computed by themselves for up to `depth` operators back."""
        if not value.rank or value.shape[head_axis] == 1:
            return value
        node = value.node
        if (
            not depth
            or node is None
            or node.op not in ("Softmax", *_SCORING)
            or not rewriter.is_private(value)
        ):
            return ops.slice_axis(value, head_axis, start, start + step)
        next_depth = 0 if node.op == "MatMul" else depth - 1
        return build(node, [part(operand, start, next_depth) for operand in node.inputs])

    parts = [
        build(product, [part(weights, start, _ATTENTION_DEPTH), part(values, start, 0)])
        for start in range(0, heads, step)
    ]
    return _joined(parts, head_axis)
