"""Forms that the GPU accelerator takes, in place of ones that it leaves to the CPU, at no cost to the CPU."""

import math

from nbconvert_kit.formats.tflite.from_graph.gpu_faults import GPU_RANK
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.passes.ranks import merge_axes_where_free
from nbconvert_kit.lowering.rebuild import Rewriter
from nbconvert_kit.lowering.target import Target


def prefer_gpu_forms(graph: Graph, target: Target) -> Graph:
    return merge_axes_where_free(Rewriter(_rule)(graph), GPU_RANK)


def _rule(node: Node) -> Value | None:
    match node.op:
        case "Gather" if node.inputs[1].rank != 1 and node.output.is_static:
            x, indices = node.inputs
            return ops.reshape(ops.gather(x, ops.flatten(indices), axis=node["axis"]), node.output.shape)
        case "Equal" if node.inputs[0] is node.inputs[1] and node.inputs[0].dtype == FLOAT:
            return (
                node.inputs[0] <= math.inf
            )  # a test for NaN; the GPU can't read one tensor as both operands
    return None
