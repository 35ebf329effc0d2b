"""Each core operator of `lowering.ops`, as ONNX that both onnxruntime and TensorRT read."""

import math
from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.table import Table
from nbconvert_kit.hub.builder import Builder, Value
from nbconvert_kit.hub.values import AttributeValue
from nbconvert_kit.lowering.graph import BOOL, Dtype, Node
from nbconvert_kit.lowering.ops import same_padding, spans
from nbconvert_kit.lowering.passes.rounding import int8_steps
from nbconvert_kit.lowering.to_onnx.quantized import rounded

END = 2**63 - 1
Ints = Sequence[int]
Sizes = Sequence[int | str]
"""A free size is the name of an int64 scalar."""
WRITERS = Table()
writes = WRITERS.entry
FIRST_OPSETS = {"HardSwish": 14, "LayerNorm": 17}
"""The operators that opset 13 lacks."""


def held(dtype: Dtype) -> Dtype:
    """Runtimes have few kernels for integers narrower than 32 bits, and TensorRT has none."""
    return np.dtype("int32") if dtype.kind in "iu" and dtype.itemsize < 4 else dtype


def objection(node: Node) -> str | None:
    is_float = node.output.dtype.kind == "f"
    match node.op:
        case "Mod" if is_float:
            return "is on floats"
        case "PRelu" | "Sign" if not is_float:
            return "is on integers"
        case "Resize" if node["mode"] == "nearest" and not _repeats_elements(node):
            return "may round to other elements"
        case "Rounded" if int8_steps(node) is None:
            return "has other than 8 bits"
        case "Scatter" if node["reduction"] != "none":
            return "has a reduction"
    return None


def _repeats_elements(node: Node) -> bool:
    sizes = zip(node.inputs[0].known_shape[2:], node.output.known_shape[2:], strict=True)
    are_multiples = all(old and new and new % old == 0 for old, new in sizes)
    return are_multiples and node["coordinates"] != "align_corners"


def _vector(builder: Builder, sizes: Sizes) -> Value:
    parts = (builder.add("Unsqueeze", size, [0]) if isinstance(size, str) else size for size in sizes)
    return builder.join(*parts)


@writes(
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Sin", "Cos", "Atan", "Tanh"),
    *("Erf", "Sigmoid", "Softplus", "Elu", "HardSwish", "LeakyRelu", "Not"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow"),
    *("Max", "Min", "PRelu", "Equal", "Less", "LessOrEqual", "And", "Or", "Transpose", "Concat", "Gather"),
    *("Softmax", "ArgMax", "ArgMin"),
)
def same_operator(builder: Builder, node: Node, *inputs: str, **attributes: AttributeValue) -> str:
    return builder.add(node.op, *inputs, **attributes)


writes("Rounded")(rounded)


@writes("Where")
def where(builder: Builder, node: Node, condition: str, if_true: str, if_false: str) -> str:
    if node.output.dtype != BOOL:
        return builder.add("Where", condition, if_true, if_false)
    first = builder.add("And", condition, if_true)
    second = builder.add("And", builder.add("Not", condition), if_false)
    return builder.add("Or", first, second)


@writes("Clip")
def clip(builder: Builder, node: Node, x: str, *, low: float, high: float) -> str:
    if (low, high) == (0, math.inf):
        return builder.add("Relu", x)
    # Clip's own default bounds are finite, and would change an infinity.
    return builder.add("Clip", x, float(low), float(high))


@writes("FloorDiv")
def floor_divide(builder: Builder, node: Node, dividend: str, divisor: str) -> str:
    """Div rounds towards zero, which is upwards just where its remainder is not Mod's."""
    truncated = builder.add("Div", dividend, divisor)
    rest = builder.add("Sub", dividend, builder.add("Mul", truncated, divisor))
    is_floored = builder.add("Equal", rest, builder.add("Mod", dividend, divisor))
    return builder.add(
        "Where", is_floored, truncated, builder.add("Sub", truncated, np.array(1, held(node.output.dtype)))
    )


@writes("Size")
def size(builder: Builder, node: Node, x: str, *, axis: int) -> str:
    return builder.add("Gather", builder.once(("Shape", x), lambda: builder.add("Shape", x)), axis)


@writes("Pack")
def pack(builder: Builder, node: Node, *scalars: str, shape: Ints) -> str:
    joined = builder.operand(_vector(builder, scalars))
    return joined if len(shape) == 1 else builder.reshape(joined, shape)


@writes("Reshape")
def reshape(builder: Builder, node: Node, x: str, *, shape: Sizes) -> str:
    """Without `allowzero`, which came in opset 14, a size of 0 copies that of the input."""
    if 0 in shape:
        return builder.full(_vector(builder, shape), np.zeros((), held(node.output.dtype)))
    free_count = sum(isinstance(size, str) or size == -1 for size in shape)
    if free_count <= 1:
        return builder.reshape(x, [-1 if isinstance(size, str) else size for size in shape])
    allowzero = 1 if builder.opset >= 14 and -1 not in shape else None
    return builder.add("Reshape", x, _vector(builder, shape), allowzero=allowzero)


@writes("Expand")
def expand(builder: Builder, node: Node, x: str, *, shape: Sizes) -> str:
    return builder.add("Expand", x, _vector(builder, shape))


@writes("Tile")
def tile(builder: Builder, node: Node, x: str, *, repeats: Sizes) -> str:
    return builder.add("Tile", x, _vector(builder, repeats))


@writes("Slice")
def crop(
    builder: Builder, node: Node, x: str, *, starts: Sizes, ends: Sequence[int | str | None], steps: Ints
) -> str:
    stops = [END if end is None else end for end in ends]
    axes = list(range(len(steps)))
    return builder.add("Slice", x, _vector(builder, starts), _vector(builder, stops), axes, list(steps))


@writes("Reverse")
def reverse(builder: Builder, node: Node, x: str, *, axes: Ints) -> str:
    count = len(axes)
    return builder.add("Slice", x, [-1] * count, [-END] * count, list(axes), [-1] * count)


@writes("Pad")
def pad(builder: Builder, node: Node, x: str, *, before: Sizes, after: Sizes, mode: str, value: float) -> str:
    filling = np.array(value, held(node.output.dtype)) if value else None
    return builder.add("Pad", x, _vector(builder, [*before, *after]), filling, mode=mode)


@writes("Range")
def arange(builder: Builder, node: Node, count: str) -> str:
    return builder.add("Range", 0, count, 1)


@writes("Random")
def random(builder: Builder, node: Node, *, shape: Sizes, normal: bool) -> str:
    zeros = builder.add("ConstantOfShape", _vector(builder, shape))
    return builder.add("RandomNormalLike" if normal else "RandomUniformLike", zeros)


@writes("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin")
def reduce(builder: Builder, node: Node, x: str, *, axes: Ints) -> str:
    if node.output.dtype != BOOL:
        return _reduced(builder, node.op, x, axes)
    return builder.cast(_reduced(builder, node.op, builder.cast(x, np.int32), axes), BOOL)


def _reduced(builder: Builder, op: str, x: str, axes: Ints) -> str:
    if op == "ReduceSum" or builder.opset >= 18:
        return builder.add(op, x, list(axes))
    return builder.add(op, x, axes=axes)


@writes("CumSum")
def cumsum(builder: Builder, node: Node, x: str, *, axis: int) -> str:
    return builder.add("CumSum", x, axis)


@writes("TopK")
def top_k(builder: Builder, node: Node, x: str, k: str) -> list[str]:
    count = node.output.known_shape[-1]
    return builder.add_many("TopK", x, _vector(builder, [k if count is None else count]), outputs=2)


@writes("Scatter")
def scatter(builder: Builder, node: Node, x: str, indices: str, updates: str, *, reduction: str) -> str:
    rows = builder.add("Unsqueeze", builder.cast(indices, np.int64), [1])
    return builder.add("ScatterND", x, rows, updates)


@writes("NonZero")
def non_zero(builder: Builder, node: Node, mask: str) -> str:
    return builder.add("Squeeze", builder.add("NonZero", mask), [0])


@writes("NonMaxSuppression")
def suppress(builder: Builder, node: Node, boxes: str, scores: str, limit: str, *thresholds: str) -> str:
    boxes = builder.add("Unsqueeze", boxes, [0])
    scores = builder.add("Unsqueeze", scores, [0, 1])
    kept = builder.add("NonMaxSuppression", boxes, scores, builder.cast(limit, np.int64), *thresholds)
    return builder.add("Gather", kept, 2, axis=1)  # each row is a batch, a class and a box


def _padding(node: Node, window: Ints) -> dict[str, AttributeValue]:
    if not node["same"]:
        return {"pads": [*node["before"], *node["after"]]}
    sizes = node.inputs[0].known_shape[2:]
    if any(size is None and stride > 1 for size, stride in zip(sizes, node["strides"], strict=True)):
        return {"auto_pad": "SAME_UPPER"}
    before, after = same_padding(sizes, window, node["strides"])
    return {"pads": [*before, *after]}


@writes("Conv")
def conv(
    builder: Builder, node: Node, *inputs: str, strides: Ints, dilations: Ints, group: int, **_: object
) -> str:
    padding = _padding(node, spans(node.inputs[1].shape[2:], dilations))
    return builder.add("Conv", *inputs, strides=strides, dilations=dilations, group=group, **padding)


@writes("ConvTranspose")
def conv_transpose(builder: Builder, node: Node, *inputs: str, strides: Ints, channels_last: bool) -> str:
    return builder.add("ConvTranspose", *inputs, strides=strides)


@writes("MaxPool", "AveragePool")
def pool(builder: Builder, node: Node, x: str, *, kernel: Ints, strides: Ints, **_: object) -> str:
    return builder.add(node.op, x, kernel_shape=kernel, strides=strides, **_padding(node, kernel))


@writes("Resize")
def resize(
    builder: Builder, node: Node, x: str, *, sizes: Sizes, mode: str, coordinates: str, **_: object
) -> str:
    batch_and_channels = builder.add("Slice", builder.add("Shape", x), [0], [2])
    shape = builder.join(batch_and_channels, _vector(builder, sizes))
    mapping = "asymmetric" if mode == "nearest" else coordinates  # `objection` lets only repeats through
    return builder.add(
        "Resize",
        x,
        None,
        None,
        shape,
        mode=mode,
        coordinate_transformation_mode=mapping,
        nearest_mode="floor",
    )


@writes("MatMul")
def matmul(builder: Builder, node: Node, left: str, right: str, *, transpose_b: bool) -> str:
    rank = node.output.rank
    if transpose_b:
        right = builder.add("Transpose", right, perm=[*range(rank - 2), rank - 1, rank - 2])
    if node.output.dtype.kind == "f":
        return builder.add("MatMul", left, right)
    # TensorRT multiplies matrices of floats only.
    products = builder.add(
        "Mul", builder.add("Unsqueeze", left, [rank]), builder.add("Unsqueeze", right, [rank - 2])
    )
    return builder.add("ReduceSum", products, [rank - 1], keepdims=0)


@writes("Dense")
def dense(builder: Builder, node: Node, x: str, weight: str, bias: str | None) -> str:
    transposed = builder.once(
        ("transposed", weight), lambda: builder.constant(builder.constants[weight].T, f"{weight}/transposed")
    )
    product = builder.add("MatMul", x, transposed)
    return product if bias is None else builder.add("Add", product, bias)


@writes("LayerNorm")
def layer_norm(
    builder: Builder, node: Node, x: str, scale: str | None, bias: str | None, *, axis: int, epsilon: float
) -> str:
    factor = scale or np.ones(node.output.shape[axis], np.float32)
    return builder.add("LayerNormalization", x, factor, bias, epsilon=float(epsilon))


@writes("Recurrent")
def recurrent(builder: Builder, node: Node, x: str, *inputs: str, cell: str, reset_after: bool) -> list[str]:
    """ONNX has an axis for the direction in the weights, the state and the results."""
    kernel, recurrence, bias = (builder.constants[name][None] for name in inputs[:3])
    state = [builder.add("Unsqueeze", name, [0]) for name in inputs[3:]]
    steps, *last_state = builder.add_many(
        cell,
        *(x, kernel, recurrence, bias, None, *state),
        outputs=1 + len(state),
        hidden_size=recurrence.shape[-1],
        linear_before_reset=reset_after if cell == "GRU" else None,
    )
    return [builder.add("Squeeze", steps, [1]), *(builder.add("Squeeze", name, [0]) for name in last_state)]
