"""The core operators in `keras.ops`. A call records an operation on symbolic tensors, and code on terms."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nbconvert_kit.formats.keras.aliases import Nest, Tensor
from nbconvert_kit.formats.keras.from_graph.terms import ops
from nbconvert_kit.lowering.graph import Node, Value
from nbconvert_kit.lowering.learned_weights import WITH_KERNELS, as_kernel, is_depthwise
from nbconvert_kit.lowering.ops import ELEMENTWISE
from nbconvert_kit.lowering.sizes import same_shape

Ints = Sequence[int]

_NAMED_ALIKE = (
    *("Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Rsqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf"),
    *("Sigmoid", "Softplus", "Elu", "Gelu", "Add", "Mod", "Equal", "Less", "Where", "Softmax", "CumSum"),
)
"""`keras.ops` has these under the same name in lower case."""
PLAIN_NUMBER_TYPES = ("float32", "int32", "int64", "bool")
"""A config keeps no dtype for a lone number, and beside other types Keras may round it or change its sign."""


def applied(node: Node, tensor: Callable[[Value], Tensor], operand: Callable[[Value], Tensor]) -> Nest:
    """A node's results, without a layer. `operand` is as `tensor`, but may give a constant's numbers."""
    if node.op in WITH_KERNELS:
        data, weight, bias = node.inputs
        kernel = as_kernel(node, tensor(weight), ops.transpose, ops.reshape)
        return _with_kernel(node, tensor(data), kernel, None if bias is None else operand(bias))
    inputs = list(map(operand if _takes_numbers(node) else tensor, node.inputs))
    if may_pass_for_a_bias(node):
        return ops.subtract(inputs[0], -inputs[1])
    return OPERATORS[node.op](*inputs, **node.attributes)


def _takes_numbers(node: Node) -> bool:
    """Constants may be plain numbers beside a tensor that gives the result its dtype."""
    if node.op in ("Gather", "TopK"):
        typed = node.inputs[:1]
    elif node.op == "Where":
        typed = node.inputs[1:]
    elif node.op in ELEMENTWISE:
        typed = node.inputs
    else:
        return False
    return any(value.data is None for value in typed)


def connected(result: Tensor, unused: Tensor) -> Tensor:
    """Keras 3.13 and older refuse an input that no output depends on."""
    never = ops.any(ops.ravel(unused)[:0,])
    return ops.where(never, result, result)


def padding(same: bool) -> str:
    return "same" if same else "valid"


def may_pass_for_a_bias(node: Node) -> bool:
    """Whether this is a sum that Keras 3.14 and older may get wrong on TensorFlow.

    They take a second operand with one long axis for a bias, and place it by its size, not by its axis.
    """
    if node.op != "Add" or node.output.dtype.kind not in "fi":
        return False
    first, second = node.inputs
    if first.rank < 2 or same_shape(first.shape, second.shape):
        return False
    long_axes = [axis for axis, size in enumerate(second.known_shape) if (size or 1) > 1]
    if len(long_axes) > 1:
        return False
    long_axes = long_axes or [axis for axis, size in enumerate(second.known_shape) if size is None]
    is_bias = long_axes == [second.rank - 1] and same_shape(first.shape[-1:], second.shape[-1:])
    return bool(long_axes) and not is_bias


def with_known_channels(node: Node, x: Tensor) -> Tensor:
    """A source may leave free the one size that a layer's weights fix. Broadcasting makes it known."""
    axis = node["axis"] if node.op == "BatchNorm" else len(x.shape) - 1
    if node.op not in (*WITH_KERNELS, "BatchNorm", "Recurrent") or x.shape[axis] is not None:
        return x
    weight_axis = 0 if node.op in ("ConvTranspose", "BatchNorm") else 1
    size = (node.inputs[1].known_shape[weight_axis] or 1) * node.attributes.get("group", 1)
    if size == 1:
        return ops.sum(x, axis, keepdims=True)
    later_axes = (1,) * (len(x.shape) - axis - 1)
    return ops.add(x, np.zeros((size, *later_axes), np.float32))


def _with_kernel(node: Node, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """A Dense, Conv or ConvTranspose, given its weight `as_kernel`."""
    x = with_known_channels(node, x)
    if node.op == "Dense":
        y = _matmul(x, kernel)
    elif node.op == "ConvTranspose":
        y = ops.conv_transpose(x, kernel, node["strides"], data_format="channels_last")
    else:
        convolve = ops.depthwise_conv if is_depthwise(node) else ops.conv
        y = convolve(x, kernel, node["strides"], padding(node["same"]), "channels_last", node["dilations"])
    return y if bias is None else ops.add(y, bias)


def _matmul(a: Tensor, b: Tensor, *, transpose_b: bool = False) -> Tensor:
    """Keras's own multiplies integers in float32, which rounds sums over 2**24."""
    if transpose_b:
        b = ops.swapaxes(b, -1, -2)
    dtype = np.dtype(a.dtype)
    if dtype.kind == "f":
        return ops.matmul(a, b)
    if dtype.itemsize <= 4:
        product = ops.matmul(ops.cast(a, "float64"), ops.cast(b, "float64"))
        return ops.cast(product, "int64")
    return ops.sum(ops.multiply(ops.expand_dims(a, -1), ops.expand_dims(b, -3)), -2)


def _clip(x: Tensor, *, low: float, high: float) -> Tensor:
    if low == 0 and high in (6, math.inf):
        return ops.relu6(x) if high == 6 else ops.relu(x)
    return ops.clip(x, low, high)


def _hard_swish(x: Tensor) -> Tensor:
    """TensorFlow fuses Keras's own into a convolution before it, and loses a scale near 1 that follows."""
    return ops.multiply(x, ops.clip(ops.add(ops.multiply(x, 1 / 6), 0.5), 0.0, 1.0))


def _pool(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def pool(x: Tensor, *, kernel: Ints, strides: Ints, same: bool, **_: object) -> Tensor:
        return function(x, kernel, strides, padding(same), "channels_last")

    return pool


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, axes: function(x, axis=axes, keepdims=True)


def _arg_reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Before Keras 3.14, `keepdims` gives the symbolic result a wrong shape."""
    return lambda x, *, axis: ops.expand_dims(function(x, axis), axis)


def _pad(x: Tensor, *, before: Ints, after: Ints, mode: str, value: float) -> Tensor:
    widths = list(zip(before, after, strict=True))
    return ops.pad(x, widths, mode, value if mode == "constant" else None)


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    rows = ops.expand_dims(indices, 1)
    if reduction == "none":
        return ops.scatter_update(x, rows, updates)
    if reduction == "add" and None not in x.shape:  # which older versions of Keras can do too
        return ops.add(x, ops.scatter(rows, updates, x.shape))
    return ops.scatter_update(x, rows, updates, reduction=reduction)


def _reverse(x: Tensor, *, axes: Ints) -> Tensor:
    for axis in axes:
        x = ops.flip(x, axis)
    return x


def _ones_along(x: Tensor, axis: int) -> Tensor:
    """A vector as long as this axis, made without reading any element."""
    others = tuple(other for other in range(len(x.shape)) if other != axis)
    if others:
        emptied = x[tuple(slice(None if other == axis else 0) for other in range(len(x.shape)))]
        x = ops.any(emptied, others)
    return ops.ones_like(x, "int64")


def _positions(x: Tensor, *, axis: int) -> Tensor:
    return ops.subtract(ops.cumsum(_ones_along(x, axis), 0), 1)


def _range(count: Tensor) -> Tensor:
    """`bincount` is the one stock operation whose result is as long as a number says, plus one."""
    bins = ops.bincount(ops.reshape(count, (1,)))
    return _positions(bins[1:,], axis=0)


def _move_unit_axes(x: Tensor, *, removed: Ints, added: Ints) -> Tensor:
    if removed:
        x = ops.squeeze(x, removed)
    for axis in added:
        x = ops.expand_dims(x, axis)
    return x


OPERATORS: dict[str, Callable[..., Nest]] = {
    **{op: getattr(ops, op.lower()) for op in _NAMED_ALIKE},
    "Neg": ops.negative,
    "Atan": ops.arctan,
    "HardSwish": _hard_swish,
    "LeakyRelu": lambda x, *, alpha: ops.leaky_relu(x, alpha),
    "Clip": _clip,
    "Not": ops.logical_not,
    "Sub": ops.subtract,
    "Mul": ops.multiply,
    "Div": ops.divide,
    "FloorDiv": ops.floor_divide,
    "Pow": ops.power,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "PRelu": lambda x, slope: ops.where(ops.greater(x, 0), x, ops.multiply(x, slope)),
    "LessOrEqual": ops.less_equal,
    "And": ops.logical_and,
    "Or": ops.logical_or,
    "Cast": lambda x, *, to: ops.cast(x, to.name),
    "ReduceSum": _reduction(ops.sum),
    "ReduceMean": _reduction(ops.mean),
    "ReduceProd": _reduction(ops.prod),
    "ReduceMax": _reduction(ops.max),
    "ReduceMin": _reduction(ops.min),
    "ArgMax": _arg_reduction(ops.argmax),
    "ArgMin": _arg_reduction(ops.argmin),
    "TopK": ops.top_k,
    "Reshape": lambda x, *, shape: ops.reshape(x, shape),
    "Transpose": lambda x, *, perm: ops.transpose(x, perm),
    "Concat": lambda *parts, axis: ops.concatenate(parts, axis),
    "Pack": lambda *scalars, shape: ops.reshape(ops.stack(scalars), shape),
    "Slice": lambda x, *, starts, ends, steps: x[tuple(map(slice, starts, ends, steps))],
    "Reverse": _reverse,
    "Pad": _pad,
    "Expand": lambda x, *, shape: ops.broadcast_to(x, shape),
    "Tile": lambda x, *, repeats: ops.tile(x, repeats),
    "Gather": ops.take,
    "Scatter": _scatter,
    "NonZero": lambda mask: ops.nonzero(mask)[0],
    "MatMul": _matmul,
    "MaxPool": _pool(ops.max_pool),
    "AveragePool": _pool(ops.average_pool),
    "Size": lambda x, *, axis: ops.sum(_ones_along(x, axis)),
    "Range": _range,
    # These two come from passes/free_sizes.py.
    "Positions": _positions,
    "MoveUnitAxes": _move_unit_axes,
}
"""Each takes a node's inputs, and its attributes as keywords."""
