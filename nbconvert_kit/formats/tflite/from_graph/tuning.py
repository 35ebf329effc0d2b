"""The same computations in forms that XNNPACK, LiteRT's CPU back end, runs faster."""

import math
from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.text import counted
from nbconvert_kit.formats.tflite.from_graph import depthwise, separable
from nbconvert_kit.formats.tflite.from_graph.gpu_forms import with_flat_positions
from nbconvert_kit.formats.tflite.from_graph.subpixel import by_phases
from nbconvert_kit.formats.tflite.from_graph.winograd import by_tiles, tile_heights
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.passes.cropping import crop_early
from nbconvert_kit.lowering.passes.linear_layers import move_linear_layers
from nbconvert_kit.lowering.passes.scales import merge_scales
from nbconvert_kit.lowering.passes.split_layers import split_layers
from nbconvert_kit.lowering.rebuild import Rewriter, build
from nbconvert_kit.lowering.target import Target

_CACHED_SCORES = 2**21
"""Attention scores up to this many stay in the cache between the two products."""
_JOINED_PARTS = 5
"""XNNPACK leaves a concatenation of more to LiteRT's own kernel, which splits its partition."""
_MOST_MIRRORED_ROWS, _MOST_SHIFTED_COPIES = 4, 16
"""Each takes an operator of its own."""
_SCORING = ("MatMul", "Mul", "Add")
_ATTENTION_DEPTH = 4
"""The softmax, the mask, the scale and the product of queries and keys."""


class Tuning:
    """A lowering pass that first saves work, and then picks the forms.

    Winograd's method is only for files that stay in float32, since its sums quantize badly.
    """

    def __init__(self, *, winograd: bool) -> None:
        self._winograd = winograd
        self._tile_heights: dict[Value, int] = {}
        self._rewriter = Rewriter(self._rule)

    def __call__(self, graph: Graph, target: Target) -> Graph:
        for save_work in (split_layers, merge_scales, move_linear_layers, crop_early):
            graph = save_work(graph, target)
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
            case "Conv" if node.output.rank == 4 and node.inputs[1].is_constant:
                return depthwise.in_parts(node) if node["group"] > 1 else separable.narrow_convolution(node)
            case "MaxPool" | "AveragePool" if node.output.rank == 4:
                return separable.pool(node)
            case "ConvTranspose" if node.output.is_static and node.inputs[1].is_constant:
                return by_phases(node)
            case "Pad" if node["mode"] == "reflect" and node.output.dtype == FLOAT:
                return _mirrored_by_slices(node)
            case "Gather" if node.inputs[1].is_constant and node.inputs[1].rank > 1 and node.output.is_static:
                return _windows(node)
        return None


def _windows(gather: Node) -> Value:
    """A few shifted copies, as in `unfold`, are slices. LiteRT's gather would copy a value at a time."""
    x, indices = gather.inputs
    axis, positions = gather["axis"], indices.data
    are_few = positions.ndim == 2 and 0 < len(positions) <= _MOST_SHIFTED_COPIES
    are_ranges = positions.shape[-1] > 1 and (positions >= 0).all() and (np.diff(positions) == 1).all()
    if not (are_few and are_ranges and x.dtype == FLOAT and x.is_static):
        return with_flat_positions(gather)  # which works in any layout, so its channels can stay last
    slices = [ops.slice_axis(x, axis, int(row[0]), int(row[-1]) + 1) for row in positions]
    return ops.reshape(_joined(slices, axis), gather.output.shape)


def _mirrored_by_slices(pad: Node) -> Value | None:
    """LiteRT's own kernel works out the place of each element, which takes twenty times as long."""
    (x,) = pad.inputs
    if not pad.output.is_static or max(pad["before"] + pad["after"]) > _MOST_MIRRORED_ROWS:
        return None
    for axis, (before, size, after) in enumerate(zip(pad["before"], x.shape, pad["after"], strict=True)):
        positions = np.pad(np.arange(size), (before, after), "reflect").tolist()
        rows = [
            ops.slice_axis(x, axis, row, row + 1) for row in positions[:before] + positions[before + size :]
        ]
        x = _joined([*rows[:before], x, *rows[before:]], axis)
    return x


def _joined(parts: Sequence[Value], axis: int) -> Value:
    """As a tree of concatenations that XNNPACK takes."""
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
