"""Keeps NaN out of sums on the GPU, where the number of channels is not a multiple of four.

The accelerator holds channels in groups of four, and computes on the spare lanes of the last group too. A
division makes 0 / 0 there. A sum over the channels then multiplies that by 0, which leaves it NaN. A reshape
that moves elements clears those lanes.

Before:  x -> Div -> Conv
After:   x -> Div -> Reshape -> Mul(1) -> Reshape back -> Conv
"""

import math

from nbconvert_kit.formats.tflite.from_graph.gpu_faults import CHANNELS_AT_ONCE, GPU_RANK
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value, constant, make
from nbconvert_kit.lowering.rebuild import Rewriter, build
from nbconvert_kit.lowering.target import Target

_PARTIAL = ("Exp", "Log", "Pow", "Rsqrt", "Sqrt")
"""Some finite numbers make these infinite or NaN."""


def clear_spare_lanes(graph: Graph, target: Target) -> Graph:
    spoiled: set[Value] = set()

    def rule(node: Node) -> Value | None:
        sources = [value for value in node.inputs if value in spoiled]
        if sources and _sums_channels(node):
            cleared = {value: _repacked(value) for value in sources}
            return build(node, [cleared.get(value, value) for value in node.inputs])
        is_inherited = any(_keeps_lanes(node, value) for value in sources)
        if _has_spare_lanes(node.output) and (is_inherited or _spoils_lanes(node)):
            spoiled.add(node.output)
        return None

    return Rewriter(rule)(graph)


def _has_spare_lanes(x: Value) -> bool:
    channels = x.known_shape[-1] if x.rank else None
    is_on_gpu = x.dtype == FLOAT and x.rank <= GPU_RANK and x.known_shape.count(None) < 2
    return is_on_gpu and channels is not None and channels % CHANNELS_AT_ONCE != 0


def _spoils_lanes(node: Node) -> bool:
    if node.op == "Div":  # a divisor that is broadcast over the channels fills every lane
        return node.inputs[1].known_shape[-1:] == node.output.known_shape[-1:]
    numbers = [ops.number(value) for value in node.inputs] if node.op in ("Add", "Sub", "Where") else []
    return node.op in _PARTIAL or any(number is not None and not math.isfinite(number) for number in numbers)


def _keeps_lanes(node: Node, x: Value) -> bool:
    """Not if it is broadcast over the channels, or reshaped to another number of them."""
    has_same_channels = x.known_shape[-1:] == node.output.known_shape[-1:]
    return has_same_channels or (node.op not in ops.ELEMENTWISE and node.op != "Reshape")


def _sums_channels(node: Node) -> bool:
    if node.op in ("ReduceMean", "ReduceProd", "ReduceSum"):
        return node.output.rank - 1 in node["axes"]
    return node.op in ("Conv", "ConvTranspose", "Dense", "MatMul")


def _repacked(x: Value) -> Value:
    """The product with 1 keeps the accelerator from merging the reshapes. Its builder would fold it away."""
    channels, rows = x.shape[-1], math.prod(x.shape[:-1])
    if rows == channels == 1:  # it has no other shape
        return ops.slice_axis(ops.concat(x, x, axis=x.rank - 1), x.rank - 1, 1)
    view = ops.reshape(x, (1, channels, rows, 1) if rows == channels else (channels, rows))
    return ops.reshape(make("Mul", [view, constant(1.0)], FLOAT, view.shape), x.shape)
