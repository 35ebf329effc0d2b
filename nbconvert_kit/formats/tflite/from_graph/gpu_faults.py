"""Writes around the forms that LiteRT's GPU accelerator takes, and then gets wrong or crashes on.

Every file gets these, since an app may hand any file to the GPU. `benchmarks/devices.py` finds such forms.

Most faults have one cause. The accelerator holds a tensor of lower rank as [batch, 1, width, channels], with
its first axis as the batch, but reads constants and axes as if they were aligned to the right. The two agree
once the first axis has size 1.
"""

from collections.abc import Callable

import numpy as np

from nbconvert_kit.formats.tflite.from_graph.signs import is_non_negative
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas import movement
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.rebuild import Built, Rewriter, build
from nbconvert_kit.lowering.sizes import are_fixed, same_shape
from nbconvert_kit.lowering.target import Target

GPU_RANK = 4
CHANNELS_AT_ONCE = 4
_EXACT_IN_FLOAT32 = 2**24
_LARGEST_SQUARED_POWER = 64
_BINARY = frozenset(
    {
        *("Add", "Div", "FloorDiv", "Max", "Min", "Mod", "Mul", "Pow", "Sub"),
        *("And", "Equal", "Less", "LessOrEqual", "Or"),
    }
)


def objection(node: Node) -> str | None:
    """The faults that the usual decomposition of an operator avoids."""
    if node.op == "LeakyRelu" and not 0 <= node["alpha"] <= 1:
        return "has a slope outside 0 to 1, which the GPU gets wrong"
    if node.op == "Mod" and node.output.dtype == FLOAT:
        return "is on floats, where the GPU rounds twice"
    if node.op == "Conv" and node["group"] > 1:
        weight = node.inputs[1]
        if not weight.is_constant and weight.is_static and weight.shape[1] > 1:
            return "is grouped and has computed weights, which the GPU gets wrong"
    return None


def correct_powers(graph: Graph, target: Target) -> Graph:
    """The accelerator drops the sign of a negative base, so POW is given none where that matters."""
    if not any(node.op == "Pow" for node in graph.walk()):
        return graph
    return Rewriter(lambda node: _power(*node.inputs) if node.op == "Pow" else None)(graph)


def _power(base: Value, exponent: Value) -> Value | None:
    if base.dtype != FLOAT:
        return None
    number = ops.number(exponent)
    if number and number % 1 == 0 and abs(number) <= _LARGEST_SQUARED_POWER:
        product = _whole_power(ops.with_rank(base, max(base.rank, exponent.rank)), int(abs(number)))
        return product if number > 0 else 1 / product
    is_never_odd = exponent.data is not None and not (exponent.data % 2 == 1).any()
    if is_never_odd or is_non_negative(base):
        return None
    is_odd = ops.equal(exponent - ops.floor(exponent * 0.5) * 2, 1)
    is_undefined = (ops.floor(exponent) < exponent) & (base > -np.inf)
    sign = ops.where(is_undefined, np.nan, 1 - ops.cast(is_odd, FLOAT) * 2)
    return ops.absolute(base) ** exponent * ops.where(base < 0, sign, 1)


def _whole_power(base: Value, exponent: int) -> Value:
    """By repeated squaring, as POW does it. But POW's products stop at the largest finite float."""
    if exponent == 1:
        return base
    root = _whole_power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def avoid_gpu_faults(graph: Graph, target: Target) -> Graph:
    """Runs last, since the faults depend on layouts and ranks."""
    in_pools = _padded_max_pools(graph)

    def rule(node: Node) -> Built | None:
        return None if node.op == "Pad" and node.name in in_pools else _rule(node)

    return Rewriter(rule)(graph)


def _padded_max_pools(graph: Graph) -> set[str]:
    """The layers whose own padding the accelerator merges back into them, whatever its filling."""
    pools = [node for node in graph.walk() if node.op == "MaxPool" and node.inputs[0].op == "Pad"]
    return {pool.name for pool in pools if pool.inputs[0].node.name == pool.name}


def _rule(node: Node) -> Built | None:
    if node.output.rank > GPU_RANK:  # it stays on the CPU
        return None
    if node.op in _BINARY:
        return _binary(node)
    rule = _RULES.get(node.op)
    return rule(node) if rule else None


def _with_unit_batch(node: Node, inputs: list[Value], **changes: object) -> Value:
    """Before: [a, b] -> node    After: [1, a, b] -> node -> [a, b]"""
    batched = [ops.unsqueeze(value, 0) if value.rank else value for value in inputs]
    return ops.squeeze(build(node, batched, **changes), 0)


def _is_misaligned(x: Value) -> bool:
    """Whether the accelerator would take its first axis for a batch, as the top of this file explains."""
    return 0 < x.rank < GPU_RANK and x.shape[0] != 1


def _binary(node: Node) -> Value | None:
    inputs = [_safe_operand(node, position) for position in range(2)]
    constants = [value for value in inputs if value.is_constant and value.rank]
    if any(map(_is_misaligned, constants)):
        return _with_unit_batch(node, inputs)
    for batch in {value.shape[0] for value in constants} - {1}:  # it won't broadcast over a constant's batch
        inputs = [_with_batch(value, batch) for value in inputs]
    is_unchanged = all(new is old for new, old in zip(inputs, node.inputs, strict=True))
    return None if is_unchanged else build(node, inputs)


def _with_batch(x: Value, batch: int) -> Value:
    x = ops.with_rank(x, GPU_RANK)
    return ops.expand(x, (batch, *x.shape[1:])) if x.shape[0] == 1 else x


def _safe_operand(node: Node, position: int) -> Value:
    operand = node.inputs[position]
    if _is_misread_scalar(node, position):
        long_axes = [axis for axis, size in enumerate(node.output.known_shape) if size not in (None, 1)]
        if long_axes:
            row = ops.expand(operand, [node.output.shape[long_axes[-1]]])
            return ops.along(row, long_axes[-1], node.output.rank)
    if node.op == "Add" and operand.op == "Pad" and not same_shape(operand.shape, node.output.shape):
        # The accelerator merges padded channels into the sum, which then can't broadcast them.
        return movement.pad(*operand.operands("Pad"), **operand.node.attributes)
    return operand


def _is_misread_scalar(node: Node, position: int) -> bool:
    """A scalar goes through float32, and is taken for a power's exponent. A row of the same number isn't."""
    number = ops.number(node.inputs[position])
    if number is None:
        return False
    if node.op == "Pow":
        return position == 0 and node.output.dtype == FLOAT
    return node.inputs[position].dtype == np.int32 and abs(number) > _EXACT_IN_FLOAT32


def _pads(pad: Node, axis: int) -> bool:
    return bool(pad["before"][axis] != 0 or pad["after"][axis] != 0)


def _pad(node: Node) -> Value | None:
    (x,) = node.inputs
    if not are_fixed(*node["before"], *node["after"]):  # it stays on the CPU
        return None
    if node["mode"] == "constant" and _is_misread_padding(node):
        return movement.pad(x, **node.attributes)
    is_aligned = x.rank == GPU_RANK - 1 and x.shape[0] == 1 and not _pads(node, 0)
    if x.rank == GPU_RANK or is_aligned:
        return None
    zeros = (0,) * (GPU_RANK - x.rank)
    padded = build(
        node, [ops.with_rank(x, GPU_RANK)], before=zeros + node["before"], after=zeros + node["after"]
    )
    return ops.squeeze(padded, *range(len(zeros)))


def _is_misread_padding(node: Node) -> bool:
    """The filling is pasted into a shader as a finite float, and lost where a later layer absorbs the pad."""
    filling = node["value"]
    if node.output.dtype.kind != "f":
        return node.output.dtype != np.int64
    if not np.isfinite(filling):
        return True
    pads_batch = node.output.rank == GPU_RANK and _pads(node, 0)
    return pads_batch or (bool(filling) and _pads(node, -1))


def _along_axis(node: Node) -> Value | None:
    (x,) = node.inputs
    is_misread = _is_misaligned(x) and (node.op == "CumSum" or x.rank == 1)
    return _with_unit_batch(node, [x], axis=node["axis"] + 1) if is_misread else None


def _reverse(node: Node) -> Value | None:
    """Channels come out right only in whole groups."""
    (x,) = node.inputs
    *others, last = node["axes"]
    if last != x.rank - 1 or not are_fixed(x.shape[last]) or not x.shape[last] % CHANNELS_AT_ONCE:
        return None
    return movement.reverse(ops.reverse(x, axes=others), axes=[last])


def _top_k(node: Node) -> list[Value] | None:
    """It too needs whole groups of channels. What is added comes last, and so loses every tie."""
    x, count = node.inputs
    if x.dtype != FLOAT or not are_fixed(x.shape[-1]) or not x.shape[-1] % CHANNELS_AT_ONCE:
        return None
    filling = ops.full((*x.shape[:-1], -x.shape[-1] % CHANNELS_AT_ONCE), -np.inf, FLOAT)
    return ops.top_k(ops.concat(x, filling, axis=x.rank - 1), count)


def _scatter(node: Node) -> Value | None:
    """One row is written by DYNAMIC_UPDATE_SLICE, which misreads the start of a batch."""
    x, indices, update = node.inputs
    is_one_row = node["reduction"] == "none" and indices.shape == (1,)
    if not (is_one_row and _is_misaligned(x) and x.is_static and x.dtype in (FLOAT, np.int32)):
        return None
    starts = movement.pad(
        ops.cast(indices, np.int32), before=[1], after=[x.rank - 1], mode="constant", value=0
    )
    return ops.squeeze(ops.update_slice(ops.unsqueeze(x, 0), ops.unsqueeze(update, 0), starts, axis=1), 0)


def _conv(node: Node) -> Value | None:
    """It can't take a computed bias, nor several filters for a channel that are computed or 1 by 1."""
    x, weight, bias = node.inputs
    has_computed_bias = bias is not None and not bias.is_constant
    is_depthwise = node["group"] > 1 and weight.is_static and weight.shape[1] == 1
    multiplier = weight.shape[0] // node["group"] if is_depthwise else 1
    if multiplier > 1 and (weight.shape[2:] == (1, 1) or not weight.is_constant):
        x = ops.gather(x, ops.arange(weight.shape[0]) // multiplier, axis=GPU_RANK - 1)
        changes = {"group": weight.shape[0]}
    elif has_computed_bias:
        changes = {}
    else:
        return None
    if has_computed_bias:
        return build(node, [x, weight, None], **changes) + bias
    return build(node, [x, weight, bias], **changes)


def _conv_transpose(node: Node) -> Value | None:
    x, weight, bias = node.inputs
    return None if bias is None or bias.is_constant else build(node, [x, weight, None]) + bias


_RULES: dict[str, Callable[[Node], Built | None]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "CumSum": _along_axis,
    "Pad": _pad,
    "Reverse": _reverse,
    "Scatter": _scatter,
    "Softmax": _along_axis,
    "TopK": _top_k,
}
