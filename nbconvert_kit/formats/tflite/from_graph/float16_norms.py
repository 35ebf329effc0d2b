"""Keeps a norm within the range of float16, in which a phone's GPU computes.

A square overflows from 256, which the outliers of trained transformers exceed, and an epsilon of 1e-12 is 0.
So the values are first divided by the largest of them, which the norm cancels.

Before:  x * rsqrt(mean(x²) + epsilon)
After:   u / sqrt(mean(u²) + epsilon / s²)      where s = max(|x|) and u = x / s
"""

import math

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.matching import match, op
from nbconvert_kit.lowering.rebuild import Rewriter
from nbconvert_kit.lowering.target import Target

_SMALLEST_SCALE = 2**-13
"""Just above float16's subnormal numbers, which GPUs may read as 0."""

_MEAN_SQUARE = op("ReduceMean", op("Mul", "x", "x"), name="mean")
_INVERSE_ROOT = op("Rsqrt", op("Add", _MEAN_SQUARE, "epsilon"))
_NORMS = (op("Mul", "x", _INVERSE_ROOT), op("Mul", _INVERSE_ROOT, "x"))


def rescale_norms(graph: Graph, target: Target) -> Graph:
    return Rewriter(_rule)(graph)


def _rule(node: Node) -> Value | None:
    found = match(_NORMS[0], node.output) or match(_NORMS[1], node.output)
    epsilon = found and ops.number(found["epsilon"])
    if not found or not epsilon or epsilon < 0:
        return None
    x, mean = found["x"], found["mean"].node
    assert mean
    axes = mean["axes"]
    least = max(math.sqrt(epsilon), _SMALLEST_SCALE)
    scale = ops.maximum(ops.reduce_max(ops.absolute(x), axes), least)
    scaled, ratio = x / scale, least / scale
    scaled_epsilon = ratio * ratio * (epsilon / least**2)
    return scaled / ops.sqrt(ops.reduce_mean(scaled * scaled, axes) + scaled_epsilon)
