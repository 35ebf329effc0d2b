"""Convolutions, pools, resizes, products, norms and recurrent layers."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.coreml.from_graph.movement import interleaved
from nbconvert_kit.formats.coreml.from_graph.program import Argument, Program, Var
from nbconvert_kit.formats.coreml.from_graph.table import writes
from nbconvert_kit.formats.coreml.op_names import GATE_ORDERS
from nbconvert_kit.lowering.graph import Node
from nbconvert_kit.lowering.sizes import factors

Ints = Sequence[int]
SAMPLING_MODES = {
    "asymmetric": "DEFAULT",
    "half_pixel": "UNALIGN_CORNERS",
    "align_corners": "STRICT_ALIGN_CORNERS",
}


def _padding(before: Ints, after: Ints, same: bool) -> dict[str, Argument]:
    amounts = interleaved(before, after)
    if same:
        return {"pad_type": "same", "pad": amounts}
    return {"pad_type": "custom" if any(amounts) else "valid", "pad": amounts}


def _biased(program: Program, kind: str, x: Var, bias: Var | None, **parameters: Argument) -> Var:
    """A convolution takes only a constant bias, so a computed one is added afterwards."""
    if bias is None or bias.data is not None:
        return program.add(kind, x=x, bias=bias, **parameters)
    ones = [1] * (x.rank - 2)
    per_channel = program.add("reshape", [bias.shape[0], *ones], x=bias, shape=[-1, *ones])
    return program.add("add", x=program.add(kind, x=x, **parameters), y=per_channel)


def _computed_weights(node: Node) -> str | None:
    weight = node.inputs[1]
    is_plain = node.op == "Conv" and weight.rank < 5 and max(node["dilations"]) == 1
    may_be_computed = is_plain and weight.is_static
    return "of this kind needs constant weights" if weight.data is None and not may_be_computed else None


@writes("Conv", unless=_computed_weights)
def conv(
    program: Program,
    x: Var,
    weight: Var,
    bias: Var | None,
    *,
    strides: Ints,
    dilations: Ints,
    before: Ints,
    after: Ints,
    same: bool,
    group: int,
    channels_last: bool,
) -> Var:
    window = {"strides": strides, "dilations": dilations, **_padding(before, after, same)}
    return _biased(program, "conv", x, bias, weight=weight, groups=group, **window)


@writes("ConvTranspose", unless=_computed_weights)
def conv_transpose(
    program: Program, x: Var, weight: Var, bias: Var | None, *, strides: Ints, channels_last: bool
) -> Var:
    zeros = [0] * len(strides)
    window = {"strides": strides, "dilations": [1] * len(strides), **_padding(zeros, zeros, False)}
    shape = None if None in program.shape else np.array(program.shape)
    return _biased(program, "conv_transpose", x, bias, weight=weight, groups=1, output_shape=shape, **window)


def _pool(kind: str, **constants: bool) -> Callable[..., Var]:
    def rule(
        program: Program,
        x: Var,
        *,
        kernel: Ints,
        strides: Ints,
        before: Ints,
        after: Ints,
        same: bool,
        channels_last: bool,
    ) -> Var:
        padding = _padding(before, after, same)
        return program.add(
            kind, x=x, kernel_sizes=kernel, strides=strides, ceil_mode=False, **padding, **constants
        )

    return rule


writes("MaxPool")(_pool("max_pool"))
writes("AveragePool")(_pool("avg_pool", exclude_padding_from_average=True))


def _whole_factors(node: Node) -> list[int] | None:
    """By how much a Resize enlarges its two axes, if these are provably whole numbers."""
    found = []
    for old_size, new_size in zip(node.inputs[0].shape[2:], node["sizes"], strict=True):
        old_number, old_unknowns = factors([old_size])
        new_number, new_unknowns = factors([new_size])
        if old_unknowns != new_unknowns or not old_number or new_number % old_number:
            return None
        found.append(new_number // old_number)
    return found


def _samples_on_edges(node: Node) -> bool:
    """Whether the middle of a new element may lie just between two old ones, where rounding decides."""
    sizes = zip(node.inputs[0].known_shape[2:], node["sizes"], strict=True)
    return any(old is None or old // math.gcd(old, new) % 2 == 0 for old, new in sizes)


def _resize_operator(node: Node) -> str | None:
    """The MIL operator that is known to sample just as this node does."""
    if node.output.dtype.kind != "f":
        return None
    coordinates = node["coordinates"]
    is_whole = bool(_whole_factors(node))
    is_fixed = all(type(size) is int for size in node["sizes"])
    has_size_one = 1 in node.output.known_shape[2:]
    if node["mode"] == "nearest":
        if is_whole and coordinates != "align_corners":
            return "upsample_nearest_neighbor"
        if is_fixed and coordinates == "half_pixel" and not has_size_one and not _samples_on_edges(node):
            return "resize_nearest_neighbor"
    elif is_whole and coordinates != "asymmetric":
        return "upsample_bilinear"
    elif is_fixed and not (coordinates == "align_corners" and has_size_one):
        return "resize_bilinear"
    return None


@writes("Resize", unless=lambda node: None if _resize_operator(node) else "of this kind has no counterpart")
def resize(program: Program, x: Var, *, sizes: Ints, mode: str, coordinates: str, channels_last: bool) -> Var:
    assert program.node
    kind = _resize_operator(program.node) or ""
    if kind in ("resize_nearest_neighbor", "resize_bilinear"):
        sampling = SAMPLING_MODES[coordinates] if mode == "linear" else None
        return program.add(
            kind, x=x, target_size_height=sizes[0], target_size_width=sizes[1], sampling_mode=sampling
        )
    height, width = _whole_factors(program.node) or (1, 1)
    corners = coordinates == "align_corners" if mode == "linear" else None
    return program.add(kind, x=x, scale_factor_height=height, scale_factor_width=width, align_corners=corners)


@writes("MatMul")
def matmul(program: Program, a: Var, b: Var, *, transpose_b: bool) -> Var:
    return program.add("matmul", x=a, y=b, transpose_x=False, transpose_y=transpose_b)


@writes("Dense", unless=lambda node: None if node.output.dtype.kind == "f" else "takes only floats")
def dense(program: Program, x: Var, weight: Var, bias: Var | None) -> Var:
    if bias is None:
        bias = program.number(np.zeros(weight.shape[0] or 0), x.dtype)
    return program.add("linear", x=x, weight=weight, bias=bias)


@writes(
    "BatchNorm",
    unless=lambda node: None if node["axis"] == 1 and node.output.rank >= 3 else "needs channels first",
)
def batch_norm(
    program: Program, x: Var, scale: Var, bias: Var, mean: Var, variance: Var, *, axis: int, epsilon: float
) -> Var:
    return program.add(
        "batch_norm", x=x, mean=mean, variance=variance, gamma=scale, beta=bias, epsilon=float(epsilon)
    )


@writes("LayerNorm")
def layer_norm(
    program: Program, x: Var, scale: Var | None, bias: Var | None, *, axis: int, epsilon: float
) -> Var:
    if scale is None and bias is not None:  # coremltools takes the bias's shape from the scale
        scale = program.number(np.ones_like(bias.data), x.dtype)
    return program.add(
        "layer_norm", x=x, axes=[axis - x.rank], gamma=scale, beta=bias, epsilon=float(epsilon)
    )


def _gates(cell: str, weights: Array) -> Array:
    """In Core ML's order."""
    order = GATE_ORDERS[cell]
    parts = np.split(weights, len(order))
    return np.concatenate([parts[gate] for gate in np.argsort(order)])


@writes(
    "Recurrent",
    unless=lambda node: "resets after the product" if node["cell"] == "GRU" and node["reset_after"] else None,
)
def recurrent(
    program: Program,
    x: Var,
    weight: Var,
    recurrence: Var,
    bias: Var,
    *state: Var,
    cell: str,
    reset_after: bool,
) -> list[Var]:
    assert weight.data is not None and recurrence.data is not None and bias.data is not None
    return program.add_many(
        cell.lower(),
        [(program.shape, x.dtype), *[(program.shape[1:], x.dtype)] * len(state)],
        x=x,
        initial_h=state[0],
        initial_c=state[1] if cell == "LSTM" else None,
        weight_ih=_gates(cell, weight.data),
        weight_hh=_gates(cell, recurrence.data),
        bias=_gates(cell, bias.data.reshape(2, -1).sum(0)),
        direction="forward",
        output_sequence=True,
        activation="tanh",
        recurrent_activation=None if cell == "RNN" else "sigmoid",
        cell_activation="tanh" if cell == "LSTM" else None,
    )
