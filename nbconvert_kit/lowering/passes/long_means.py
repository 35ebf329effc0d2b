"""Keeps norms and global pools precise over many positions.

Unless they reduce the last axis, LiteRT and TensorFlow add the terms of a mean one after another in float32.
Over the thousands of steps of a recording, a norm then loses two digits, and later layers amplify that.
A pool loses as many over a flat picture, where every addition rounds the same way.
"""

import math

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.passes.decompose import decompose
from nbconvert_kit.lowering.passes.ranks import reduce_ranks
from nbconvert_kit.lowering.rebuild import Rewriter
from nbconvert_kit.lowering.target import Target

_LONGEST_PLAIN_SUM = 4096
_LARGEST_PLAIN_IMAGE = 1024
"""Lower, since a second stage is only one more operator there."""
_BLOCK = 128


def refine_long_means(graph: Graph, target: Target) -> Graph:
    """Runs after layouts are assigned."""
    norms = {node.name for node in graph.walk() if _is_long_mean(node) and _is_variance(node)}
    centres = {node.inputs[1].node for node in graph.walk() if _is_centring(node)}
    layers = norms | {node.name for node in centres if _is_long_mean(node)}
    # An integer kernel sums exactly, and its source has no scale for a step between.
    layers |= {node.name for node in graph.walk() if _is_large_pool(node) and not _is_quantized(node)}
    if not layers:
        return graph

    def rule(node: Node) -> Value | None:
        return _refined(node) if node.name in layers and _is_long_mean(node) else None

    return decompose(reduce_ranks(Rewriter(rule)(graph), target), target)


def _is_variance(mean: Node) -> bool:
    square = mean.inputs[0].node
    return square is not None and square.op == "Mul" and square.inputs[0] is square.inputs[1]


def _is_centring(node: Node) -> bool:
    if node.op != "Sub" or node.inputs[1].op != "ReduceMean":
        return False
    x, mean = node.inputs
    return mean.node.inputs[0] is x


def _is_large_pool(node: Node) -> bool:
    return _is_long_mean(node) and len(node["axes"]) > 1


def _is_quantized(node: Node) -> bool:
    x = node.inputs[0]
    while x.op in ("Reshape", "Transpose"):
        x = x.node.inputs[0]
    return x.op == "Rounded"


def _is_long_mean(node: Node) -> bool:
    if node.op != "ReduceMean" or node.output.dtype != FLOAT:
        return False
    x = node.inputs[0]
    count = math.prod(x.known_shape[axis] or math.inf for axis in node["axes"])
    limit = _LARGEST_PLAIN_IMAGE if len(node["axes"]) > 1 else _LONGEST_PLAIN_SUM
    return x.rank - 1 not in node["axes"] and count > limit


def _refined(node: Node) -> Value:
    """In two stages, each of which adds few terms."""
    x, axes = node.inputs[0], node["axes"]
    if len(axes) > 1:  # an image, whose rows and columns are each short
        for axis in axes:
            x = ops.reduce_mean(x, [axis])
        return x
    [axis] = axes
    length = x.shape[axis]
    padded = ops.pad_axis(x, axis, 0, -length % _BLOCK)
    blocks = ops.reshape(padded, (*x.shape[:axis], -1, _BLOCK, *x.shape[axis + 1 :]))
    total = ops.reduce_sum(ops.reduce_sum(blocks, [axis + 1]), [axis])
    return ops.squeeze(total, axis) / ops.cast(length, FLOAT)
