"""Forms that give the source's results at the values where LiteRT's own kernels don't."""

import numpy as np

from nbconvert_kit.formats.tflite.from_graph.signs import is_positive
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value, are_fixed, constant
from nbconvert_kit.lowering.rebuild import Built, Rewriter, build
from nbconvert_kit.lowering.target import Target

_FLOAT32 = np.finfo(FLOAT)
_OVER_HALF_A_STEP = 1.001 * 2.0**-24
"""Adding this share of a float32 to it gives the next float32."""
_FAR_AWAY = 1e30


def correct_edge_values(graph: Graph, target: Target) -> Graph:
    if not any(node.op in ("Log", "NonMaxSuppression", "While") for node in graph.walk()):
        return graph
    return Rewriter(_rule)(graph)


def _rule(node: Node) -> Built | None:
    match node.op:
        case "Log":
            return _logarithm(*node.inputs)
        case "NonMaxSuppression":
            return _suppression(*node.inputs)
        case "While":
            return _with_spare_rows(node)
    return None


def _with_spare_rows(loop: Node) -> list[Value] | None:
    """LiteRT checks that a step's row fits into its buffer, even if the loop is to take no step."""
    body = loop["body"]
    readers = body.readers()
    buffers = [
        index
        for index, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=False))
        if after.operands("Scatter")[:1] == (before,)
        and len(readers[before]) == len(readers[after]) == 1
        and not are_fixed(before.shape[0])
    ]
    if not buffers:
        return None
    inputs = [ops.pad_axis(x, 0, 0, 1) if index in buffers else x for index, x in enumerate(loop.inputs)]
    results = build(loop, inputs)
    return [ops.slice_axis(y, 0, 0, -1) if index in buffers else y for index, y in enumerate(results)]


def _logarithm(x: Value) -> Value:
    """XNNPACK's logarithm of infinity is 88.4. On a GPU, that of 0 or less may be finite too.

    What is added and taken away here is 0 for every finite number above 0.
    """
    logarithm = ops.log(x) + ops.relu(x - float(_FLOAT32.max))
    if is_positive(x):
        return logarithm
    whole_root = ops.ceil(ops.absolute(ops.sqrt(x)))  # NaN below 0, and at least 1 above
    return logarithm - ops.floor(0.5 / whole_root)


def _suppression(boxes: Value, scores: Value, limit: Value, overlap: Value, threshold: Value) -> Value:
    """LiteRT takes boxes of equal score in no set order, so it is given their ranks as scores.

    Sorting keeps the first of equals first. Only the boxes over the threshold are sorted.
    """
    candidates = ops.non_zero(scores > threshold)
    _, order = ops.top_k(ops.gather(scores, candidates, axis=0), candidates.shape[0])
    ranked = ops.gather(candidates, order, axis=0)
    ranks = ops.cast(ops.arange(ranked.shape[0]), FLOAT)
    ranked_boxes = _overlapping_themselves(ops.gather(boxes, ranked, axis=0), ranks, overlap)
    # LiteRT also drops a box whose IoU equals the limit, and ONNX keeps it.
    just_over = overlap + ops.maximum(overlap * _OVER_HALF_A_STEP, float(_FLOAT32.smallest_normal))
    kept = ops.suppress(ranked_boxes, -ranks, limit, ops.minimum(just_over, 1), ops.cast(-np.inf, FLOAT))
    return ops.gather(ranked, kept, axis=0)


def _overlapping_themselves(boxes: Value, ranks: Value, overlap: Value) -> Value:
    """LiteRT picks a box again and again unless it suppresses itself, which one without an area doesn't.

    So each box that can't suppress or be suppressed becomes a strip of its own, far from all others.
    """
    low, high = ops.split(boxes, 1, 2)
    areas = ops.multiply(*ops.split(high - low, 1, 2))
    takes_part = (areas >= float(_FLOAT32.smallest_normal)) & (areas < _FAR_AWAY) & (overlap < 1)
    strips = ops.unsqueeze(ranks, 1) * constant([1.0, 0, 1, 0]) + constant([0, _FAR_AWAY, 1, 2 * _FAR_AWAY])
    return ops.where(takes_part, boxes, strips)
