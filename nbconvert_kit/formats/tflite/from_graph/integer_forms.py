"""Forms that can stay in int8 on an NPU or a microcontroller, in place of ones that can't."""

import math

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value
from nbconvert_kit.lowering.rebuild import Rewriter, build
from nbconvert_kit.lowering.target import Target


def prefer_integer_forms(graph: Graph, target: Target) -> Graph:
    """Runs after layouts are assigned, so channels are last."""
    return Rewriter(_rule)(graph)


def _rule(node: Node) -> Value | None:
    match node.op:
        case "MaxPool" if node.inputs[0].op == "Pad" and node.inputs[0].is_static and not node["same"]:
            return _pool_on_mirrored_edges(node, node.inputs[0].node)
        case "ReduceMean" if node.inputs[0].is_static and node.output.rank == 4 and node["axes"] == (3,):
            # The NPU takes a mean of the channels only for a single row of positions.
            rows = ops.unsqueeze(ops.flatten(node.inputs[0], 0, 3), 0)
            return ops.reshape(ops.reduce_mean(rows, [2]), node.output.shape)
    return None


def _pool_on_mirrored_edges(pool: Node, pad: Node) -> Value | None:
    """int8 has no minus infinity. Mirrored values serve as well, if each is in its window anyway."""
    (x,) = pad.inputs
    if pad["mode"] != "constant" or pad["value"] != -math.inf:
        return None
    window = (1, *pool["kernel"], 1)
    for size, span, before, after in zip(x.shape, window, pad["before"], pad["after"], strict=True):
        reach = max(before, after)
        if 2 * reach >= span or reach >= size:
            return None
    return build(pool, [build(pad, [x], mode="reflect", value=0)])
