"""The core operators as TensorFlow's own. Each takes a node's inputs, and its attributes as keywords."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nbconvert_kit.formats.tensorflow.from_graph.builder import FunctionBuilder, Output, Size
from nbconvert_kit.hub.tensorflow.dtypes import DType
from nbconvert_kit.lowering.graph import FLOAT, INT
from nbconvert_kit.lowering.learned_weights import is_depthwise

Ints = Sequence[int]
Sizes = Sequence[Size]
Writer = Callable[..., Output | list[Output]]

_SAME_NAME = (
    "Abs Neg Sign Floor Ceil Round Sqrt Rsqrt Exp Log Sin Cos Atan Tanh Erf Sigmoid Softplus Elu LeakyRelu "
    "Sub Mul FloorDiv Pow Equal Less"
)
_OTHER_NAME = {"Add": "AddV2", "Div": "RealDiv", "Mod": "FloorMod", "Max": "Maximum", "Min": "Minimum"}
_WIDER: dict[DType, DType] = {
    **{np.dtype(name): np.dtype("int32") for name in ("bool", "int8", "uint8", "int16", "uint16")},
    np.dtype("uint32"): np.dtype("int64"),
}


def widened(builder: FunctionBuilder, x: Output) -> Output:
    """In a type that TensorFlow has arithmetic for. The result is cast back to the node's own."""
    return builder.cast(x, _WIDER.get(x.dtype, x.dtype))


def _plain(kind: str) -> Writer:
    """For an operator that takes the node's inputs as they are, and its attributes as floats."""

    def write(builder: FunctionBuilder, *inputs: Output, **attributes: float) -> Output:
        return builder.add(kind, *inputs, **{key: float(value) for key, value in attributes.items()})

    return write


def _reduction(kind: str) -> Writer:
    return lambda builder, x, *, axes: builder.add(kind, x, builder.vector(axes), keep_dims=True)


def _position(kind: str) -> Writer:
    def write(builder: FunctionBuilder, x: Output, *, axis: int) -> Output:
        position = builder.add(kind, x, builder.index(axis))
        return builder.add("ExpandDims", position, builder.index(axis))

    return write


def _clip(builder: FunctionBuilder, x: Output, *, low: float, high: float) -> Output:
    return builder.add("Relu" if high == math.inf else "Relu6", x)


def _reshape(builder: FunctionBuilder, x: Output, *, shape: Sizes) -> Output:
    return builder.add("Reshape", x, builder.vector(shape))


def _pack(builder: FunctionBuilder, *scalars: Output, shape: Sizes) -> Output:
    return _reshape(builder, builder.add("Pack", *scalars, N=len(scalars)), shape=shape)


def _range(builder: FunctionBuilder, count: Output) -> Output:
    return builder.add("Range", builder.index(0, INT), count, builder.index(1, INT), Tidx=INT)


def _random(builder: FunctionBuilder, *, shape: Sizes, normal: bool) -> Output:
    kind = "RandomStandardNormal" if normal else "RandomUniform"
    return builder.add(kind, builder.vector(shape), dtype=FLOAT)


def _slice(
    builder: FunctionBuilder,
    x: Output,
    *,
    starts: Sizes,
    ends: Sequence[Size | None],
    steps: Ints,
    **masks: int,
) -> Output:
    end_mask = sum(1 << axis for axis, end in enumerate(ends) if end is None)
    given_ends = [0 if end is None else end for end in ends]
    bounds = [builder.vector(bound, INT) for bound in (starts, given_ends, steps)]
    return builder.add("StridedSlice", x, *bounds, Index=INT, end_mask=end_mask, **masks)


def _size(builder: FunctionBuilder, x: Output, *, axis: int) -> Output:
    shape = builder.add("Shape", x, out_type=INT)
    return _slice(builder, shape, starts=[axis], ends=[axis + 1], steps=[1], shrink_axis_mask=1)


def _pad(
    builder: FunctionBuilder, x: Output, *, before: Sizes, after: Sizes, mode: str, value: float
) -> Output:
    if any(isinstance(width, Output) for width in (*before, *after)):
        widths = builder.add("Pack", builder.vector(before), builder.vector(after), N=2, axis=1)
    else:
        widths = builder.constant(list(zip(before, after, strict=True)), np.int32)
    if mode == "reflect":
        return builder.add("MirrorPad", x, widths, mode="REFLECT")
    return builder.add("PadV2", x, widths, value) if value else builder.add("Pad", x, widths)


def _gather(builder: FunctionBuilder, x: Output, indices: Output, *, axis: int) -> Output:
    along = builder.index(axis)
    return builder.add(
        "GatherV2", x, indices, along, Tparams=x.dtype, Tindices=indices.dtype, Taxis=along.dtype
    )


def _scatter(
    builder: FunctionBuilder, x: Output, indices: Output, updates: Output, *, reduction: str
) -> Output:
    if reduction != "none":
        x, updates = widened(builder, x), widened(builder, updates)
    if reduction == "mul":  # which TensorFlow has no scatter for
        row_count = builder.index(_size(builder, x, axis=0))
        factors = builder.add("UnsortedSegmentProd", updates, indices, row_count, Tindices=indices.dtype)
        return builder.add("Mul", x, factors)
    kind = "TensorScatterUpdate" if reduction == "none" else f"TensorScatter{reduction.title()}"
    coordinates = builder.add("ExpandDims", indices, builder.index(1))
    return builder.add(kind, x, coordinates, updates, Tindices=indices.dtype)


def _suppress(
    builder: FunctionBuilder, boxes: Output, scores: Output, limit: Output, *thresholds: Output
) -> Output:
    count = builder.index(builder.add("Minimum", limit, np.iinfo(np.int32).max))
    return builder.add("NonMaxSuppressionV3", boxes, scores, count, *thresholds)


def _resize(
    builder: FunctionBuilder, x: Output, *, sizes: Sizes, mode: str, coordinates: str, **_: object
) -> Output:
    return builder.add(
        "ResizeNearestNeighbor" if mode == "nearest" else "ResizeBilinear",
        x,
        builder.vector(sizes),
        align_corners=coordinates == "align_corners",
        half_pixel_centers=coordinates == "half_pixel",
    )


def _matmul(builder: FunctionBuilder, a: Output, b: Output, *, transpose_b: bool = False) -> Output:
    if builder.node.output.rank == 2:
        return builder.add("MatMul", a, b, transpose_b=transpose_b)
    return builder.add("BatchMatMulV2", a, b, adj_y=transpose_b)


def _biased(builder: FunctionBuilder, y: Output, bias: Output | None) -> Output:
    return y if bias is None else builder.add("BiasAdd", y, bias)


def _window(strides: Ints, same: bool) -> dict[str, object]:
    return {"strides": [1, *map(int, strides), 1], "padding": "SAME" if same else "VALID"}


def _pool(kind: str) -> Writer:
    def pool(
        builder: FunctionBuilder, x: Output, *, kernel: Ints, strides: Ints, same: bool, **_: object
    ) -> Output:
        name = kind if len(kernel) == 2 else f"{kind}3D"
        return builder.add(name, x, ksize=[1, *map(int, kernel), 1], **_window(strides, same))

    return pool


def _conv(
    builder: FunctionBuilder, x: Output, kernel: Output, bias: Output | None, *, dilations: Ints, **_: object
) -> Output:
    window = _window(builder.node["strides"], builder.node["same"])
    if not is_depthwise(builder.node):
        y = builder.add(f"Conv{len(dilations)}D", x, kernel, dilations=[1, *map(int, dilations), 1], **window)
    elif max(dilations) == 1:
        y = builder.add("DepthwiseConv2dNative", x, kernel, **window)
    else:
        y = _dilated_depthwise(builder, x, kernel, dilations)
    return _biased(builder, y, bias)


def _dilated_depthwise(builder: FunctionBuilder, x: Output, kernel: Output, dilations: Ints) -> Output:
    """The CPU's kernel ignores dilations, so each phase of the image becomes a sample of its own."""
    kernel_sizes = np.array(builder.node.inputs[1].shape[2:])
    padding = (kernel_sizes - 1) * dilations if builder.node["same"] else np.zeros(2, int)
    # The image must be a whole number of blocks, and what that adds is cropped again.
    sizes = _slice(builder, builder.add("Shape", x), starts=[1], ends=[3], steps=[1])
    missing = builder.add("FloorMod", builder.add("Neg", sizes), dilations)
    crops = builder.add("Pack", builder.vector([0, 0]), missing, N=2, axis=1)
    widths = builder.add("AddV2", crops, np.stack([padding // 2, padding - padding // 2], 1))
    block = builder.vector(dilations)
    phases = builder.add("SpaceToBatchND", x, block, widths)
    y = builder.add("DepthwiseConv2dNative", phases, kernel, **_window((1, 1), same=False))
    return builder.add("BatchToSpaceND", y, block, crops)


def _conv_transpose(
    builder: FunctionBuilder, x: Output, kernel: Output, bias: Output | None, *, strides: Ints, **_: object
) -> Output:
    result, spans = builder.node.output, builder.node.inputs[1].shape[2:]
    if result.is_static:
        shape = builder.vector(result.shape)
    else:  # each size is (size - 1) * stride + span, and the channels are the kernel's
        spread = builder.add("Mul", builder.add("Shape", x), [1, *strides, 0])
        shape = builder.add("AddV2", spread, [0, *np.subtract(spans, strides), result.shape[-1]])
    kind = "Conv2DBackpropInput" if len(strides) == 2 else "Conv3DBackpropInputV2"
    y = builder.add(kind, shape, kernel, x, T=x.dtype, **_window(strides, same=False))
    return _biased(builder, y, bias)


ARITHMETIC: dict[str, Writer] = {
    **{op: _plain(op) for op in _SAME_NAME.split()},
    **{op: _plain(kind) for op, kind in _OTHER_NAME.items()},
    "LessOrEqual": _plain("LessEqual"),
    **{f"Reduce{kind}": _reduction(kind) for kind in ("Sum", "Mean", "Prod", "Max", "Min")},
    **{kind: _position(kind) for kind in ("ArgMax", "ArgMin")},
    "CumSum": lambda builder, x, *, axis: builder.add("Cumsum", x, builder.index(axis)),
    "MatMul": _matmul,
    "MaxPool": _pool("MaxPool"),
}
"""TensorFlow has these for few of the narrow and unsigned types, so their inputs are `widened`."""

TABLE: dict[str, Writer] = ARITHMETIC | {
    **{op: _plain(f"Logical{op}") for op in ("Not", "And", "Or")},
    "Clip": _clip,
    "Cast": lambda builder, x, *, to: builder.cast(x, to),
    "Where": lambda builder, condition, a, b: builder.add("SelectV2", condition, a, b, T=a.dtype),
    "Softmax": lambda builder, x, *, axis: builder.add("Softmax", x),
    "TopK": lambda builder, x, k: builder.add_many("TopKV2", x, builder.index(k)),
    "Size": _size,
    "Range": _range,
    "Random": _random,
    "Reshape": _reshape,
    "Transpose": lambda builder, x, *, perm: builder.add("Transpose", x, builder.vector(perm)),
    "Concat": lambda builder, *parts, axis: builder.add(
        "ConcatV2", *parts, builder.index(axis), N=len(parts)
    ),
    "Pack": _pack,
    "Slice": _slice,
    "Reverse": lambda builder, x, *, axes: builder.add("ReverseV2", x, builder.vector(axes)),
    "Pad": _pad,
    "Expand": lambda builder, x, *, shape: builder.add("BroadcastTo", x, builder.vector(shape)),
    "Tile": lambda builder, x, *, repeats: builder.add("Tile", x, builder.vector(repeats)),
    "Gather": _gather,
    "Scatter": _scatter,
    "NonZero": lambda builder, mask: _reshape(builder, builder.add("Where", mask), shape=[-1]),
    "NonMaxSuppression": _suppress,
    "Resize": _resize,
    "AveragePool": _pool("AvgPool"),
    "Dense": lambda builder, x, kernel, bias: _biased(builder, _matmul(builder, x, kernel), bias),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
}
