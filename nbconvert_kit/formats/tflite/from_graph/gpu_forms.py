"""Forms that the GPU accelerator takes, in place of ones that it would leave to the CPU."""

import math

from nbconvert_kit.formats.tflite.from_graph.gpu_faults import GPU_RANK
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas import arithmetic
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.passes.ranks import merge_axes_where_free
from nbconvert_kit.lowering.rebuild import Rewriter, build
from nbconvert_kit.lowering.target import Target

_MOST_ONES = 4096


def prefer_gpu_forms(graph: Graph, target: Target) -> Graph:
    """The forms that cost a CPU nothing, which every file gets."""
    return merge_axes_where_free(Rewriter(_at_no_cost)(graph), GPU_RANK)


def require_gpu_forms(graph: Graph, target: Target) -> Graph:
    """The forms that take further operators, which only a file for the GPU gets."""
    return Rewriter(_at_a_cost)(graph)


def _at_no_cost(node: Node) -> Value | None:
    if node.op == "PRelu":
        return _without_prelu(*node.inputs)
    if not node.output.is_static:
        return None
    match node.op:
        case "Gather" if node.inputs[1].rank != 1:
            return with_flat_positions(node)
        case "Equal" if node.inputs[0] is node.inputs[1] and node.inputs[0].dtype == FLOAT:
            return node.inputs[0] <= math.inf  # a test for NaN, without one tensor as both operands
        case "Max" | "Min" if node.inputs[0] is node.inputs[1]:
            return node.inputs[0]
        case "MatMul":
            return _with_shared_axes_as_rows(node)
        case "Expand" if node.output.dtype == FLOAT and node.inputs[0].is_static:
            return _broadcast_by_product(node)
    return None


def with_flat_positions(gather: Node) -> Value:
    x, indices = gather.inputs
    return ops.reshape(ops.gather(x, ops.flatten(indices), axis=gather["axis"]), gather.output.shape)


def _without_prelu(x: Value, slope: Value) -> Value | None:
    """The GPU has it only with a stored slope for each channel, and fails on some others."""
    number = ops.number(slope)
    if number is not None:
        return ops.leaky_relu(x, alpha=number)
    is_by_channel = slope.is_constant and slope.rank > 1 and math.prod(slope.shape[:-1]) == 1
    return None if is_by_channel else arithmetic.prelu(x, slope)


def _with_shared_axes_as_rows(node: Node) -> Value | None:
    """The GPU broadcasts no batch axes, as where several heads share their keys.

    Before:  [groups, heads, rows, n] @ [groups, 1, n, m]    After:  [groups, heads rows, n] @ [groups, n, m]
    """
    left, right = node.inputs
    first_shared = left.rank - 2
    while first_shared and right.shape[first_shared - 1] == 1:
        first_shared -= 1
    if not left.is_static or math.prod(left.shape[first_shared:-2]) == 1:
        return None
    rows = ops.flatten(left, first_shared, left.rank - 1)
    matrices = ops.squeeze(right, *range(first_shared, right.rank - 2))
    return ops.reshape(build(node, [rows, matrices]), node.output.shape)


def _broadcast_by_product(node: Node) -> Value | None:
    """Neither XNNPACK nor the GPU has BROADCAST_TO."""
    (x,) = node.inputs
    repeats = [new if old == 1 else 1 for old, new in zip(x.shape, node.output.shape, strict=True)]
    if x.is_constant or not 1 < math.prod(repeats) <= _MOST_ONES or (x.rank == GPU_RANK and repeats[0] > 1):
        return None
    return x * ops.full(repeats, 1, FLOAT)


def _at_a_cost(node: Node) -> Value | None:
    if node.op == "MatMul" and node.output.is_static:
        return _plain_product(node)
    if node.op == "Where" and node.output.is_static:
        condition, *choices = node.inputs
        whole = [x if x.is_constant and not x.rank else ops.expand(x, node.output.shape) for x in choices]
        if whole != choices:
            return ops.where(ops.with_rank(condition, node.output.rank), *whole)
    if node.op in ops.ELEMENTWISE and node.output.rank:
        computed_scalars = {value for value in node.inputs if not value.rank and not value.is_constant}
        if computed_scalars:
            rank = node.output.rank
            return build(node, [ops.with_rank(x, rank) if x in computed_scalars else x for x in node.inputs])
    return None


def _plain_product(node: Node) -> Value | None:
    """With equal batch axes, and a constant only on the right."""
    batch = node.output.shape[:-2]
    left, right = (ops.expand(value, (*batch, *value.shape[-2:])) for value in node.inputs)
    if left.is_constant:
        rows = right if node["transpose_b"] else ops.move_axis(right, -1, -2)
        return ops.move_axis(ops.matmul(rows, left, transpose_b=True), -1, -2)
    return None if (left, right) == node.inputs else build(node, [left, right])
