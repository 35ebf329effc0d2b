"""Elementwise operators and reductions."""

import math
from collections.abc import Callable, Sequence

from nbconvert_kit.formats.tflite.from_graph.builder import (
    INT32,
    WRITERS,
    GraphBuilder,
    NewTensor,
    is_static,
    writes,
)
from nbconvert_kit.formats.tflite.from_graph.kernel_types import restored, widened
from nbconvert_kit.formats.tflite.schema import TENSOR_TYPES, SchemaObject, fb
from nbconvert_kit.lowering.graph import BOOL, DOUBLE, FLOAT, INT, Dtype

Writer = Callable[..., NewTensor]

_ACTIVATIONS: dict[tuple[float, float], str] = {
    (0, math.inf): "RELU",
    (0, 6): "RELU6",
    (-1, 1): "RELU_N1_TO_1",
}
_FUSING_ACTIVATIONS = frozenset(
    {
        *("ADD", "SUB", "MUL", "DIV", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
        *("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"),
    }
)
"""CONCATENATION ignores a fused activation, and so does TRANSPOSE_CONV on a GPU. XNNPACK fuses the latter."""
_FLOAT64_KERNELS = {
    "ADD": "STABLEHLO_ADD",
    "MUL": "STABLEHLO_MULTIPLY",
    "MAXIMUM": "STABLEHLO_MAXIMUM",
    "MINIMUM": "STABLEHLO_MINIMUM",
}


def _elementwise(op: str, options: SchemaObject = None, *, int64: bool = True) -> Writer:
    """`options` is the class of the operator's options, and `int64` whether its kernel has that type."""

    def write(builder: GraphBuilder, *operands: NewTensor) -> NewTensor:
        if operands[0].dtype == DOUBLE:
            return _in_float64(builder, op, *operands)
        dtype = builder.node.output.dtype
        inputs = [widened(builder, x, int64=int64) for x in operands]
        result = builder.add(op, inputs, options and options(), dtype=BOOL if dtype == BOOL else None)
        return builder.cast(result, dtype)

    return write


def _in_float64(builder: GraphBuilder, op: str, *operands: NewTensor) -> NewTensor:
    """Only the StableHLO kernels have float64. They don't broadcast, negate or subtract."""
    if op == "NEG":
        return _in_float64(builder, "MUL", *operands, builder.constant(-1, DOUBLE))
    first, second = operands
    if op == "SUB":
        return _in_float64(builder, "ADD", first, _in_float64(builder, "NEG", second))
    if not (is_static(first.shape) and tuple(first.shape) == tuple(second.shape)):
        first, second = _broadcast(builder, first, second)
    return builder.add(_FLOAT64_KERNELS[op], [first, second], shape=first.shape)


def _broadcast(builder: GraphBuilder, first: NewTensor, second: NewTensor) -> tuple[NewTensor, NewTensor]:
    """Each has the result's rank, or is a scalar."""
    if not first.shape or not second.shape:
        shape = first.shape or second.shape
        sizes = builder.shape_of(first if first.shape else second)
    else:
        shape = builder.result_shape
        both = [builder.shape_of(first), builder.shape_of(second)]
        sizes = builder.add("BROADCAST_ARGS", both, shape=[len(shape)])
    return (
        builder.add("BROADCAST_TO", [first, sizes], shape=shape),
        builder.add("BROADCAST_TO", [second, sizes], shape=shape),
    )


def _reduction(op: str) -> Writer:
    def write(builder: GraphBuilder, x: NewTensor, *, axes: Sequence[int]) -> NewTensor:
        inputs = [widened(builder, x), builder.sizes(axes)]
        return builder.cast(builder.add(op, inputs, fb.ReducerOptionsT(keepDims=True)), x.dtype)

    return write


def _position(op: str, options: SchemaObject) -> Writer:
    def write(builder: GraphBuilder, x: NewTensor, *, axis: int) -> NewTensor:
        inputs = [widened(builder, x, int64=False), builder.sizes([axis])]
        without_axis = [*x.shape[:axis], *x.shape[axis + 1 :]]
        dtype = builder.file.held(INT)
        found = builder.add(
            op, inputs, options(outputType=TENSOR_TYPES[dtype]), dtype=dtype, shape=without_axis
        )
        if is_static(without_axis):
            return builder.reshape(found, builder.result_shape)
        return builder.add("EXPAND_DIMS", [found, builder.scalar(axis)])

    return write


_SAME_NAME = "Abs Ceil Cos Elu Equal Exp Floor Less Log Neg Round Rsqrt Sign Sin Sqrt Tanh"
WRITERS.update({op: _elementwise(op.upper()) for op in _SAME_NAME.split()})
WRITERS.update(
    Add=_elementwise("ADD", fb.AddOptionsT),
    And=_elementwise("LOGICAL_AND"),
    ArgMax=_position("ARG_MAX", fb.ArgMaxOptionsT),
    ArgMin=_position("ARG_MIN", fb.ArgMinOptionsT),
    Div=_elementwise("DIV", fb.DivOptionsT),
    FloorDiv=_elementwise("FLOOR_DIV", int64=False),
    HardSwish=_elementwise("HARD_SWISH"),
    LessOrEqual=_elementwise("LESS_EQUAL"),
    Max=_elementwise("MAXIMUM"),
    Min=_elementwise("MINIMUM"),
    Mod=_elementwise("FLOOR_MOD"),
    Mul=_elementwise("MUL", fb.MulOptionsT),
    Not=_elementwise("LOGICAL_NOT"),
    Or=_elementwise("LOGICAL_OR"),
    Pow=_elementwise("POW", int64=False),
    ReduceMax=_reduction("REDUCE_MAX"),
    ReduceMean=_reduction("MEAN"),
    ReduceMin=_reduction("REDUCE_MIN"),
    ReduceProd=_reduction("REDUCE_PROD"),
    ReduceSum=_reduction("SUM"),
    Sigmoid=_elementwise("LOGISTIC"),
    Sub=_elementwise("SUB", fb.SubOptionsT),
)


@writes("Cast")
def cast(builder: GraphBuilder, x: NewTensor, *, to: Dtype) -> NewTensor:
    return builder.cast(x, to)


@writes("Where")
def where(builder: GraphBuilder, condition: NewTensor, a: NewTensor, b: NewTensor) -> NewTensor:
    choices = [widened(builder, a), widened(builder, b)]
    chosen = builder.add("SELECT_V2", [condition, *choices], dtype=choices[0].dtype)
    return restored(builder, chosen, a.dtype)


def can_clip(low: float, high: float) -> bool:
    return (low, high) in _ACTIVATIONS or low == 0


@writes("Clip")
def clip(builder: GraphBuilder, x: NewTensor, *, low: float, high: float) -> NewTensor:
    if (low, high) in _ACTIVATIONS:
        return _activated(builder, x, _ACTIVATIONS[low, high])
    # No GPU or NPU has RELU_0_TO_1.
    return builder.add("MINIMUM", [_activated(builder, x, "RELU"), builder.constant(high, FLOAT)])


def _activated(builder: GraphBuilder, x: NewTensor, activation: str) -> NewTensor:
    can_fuse = (
        x.producer in _FUSING_ACTIVATIONS
        and x.producer_options.fusedActivationFunction == fb.ActivationFunctionType.NONE
        and builder.has_one_reader(builder.node.inputs[0])
    )
    if not can_fuse:
        return builder.add(activation, [x])
    x.producer_options.fusedActivationFunction = getattr(fb.ActivationFunctionType, activation)
    x.origin = None
    return x


@writes("LeakyRelu")
def leaky_relu(builder: GraphBuilder, x: NewTensor, *, alpha: float) -> NewTensor:
    return builder.add("LEAKY_RELU", [x], fb.LeakyReluOptionsT(alpha=alpha))


@writes("PRelu")
def prelu(builder: GraphBuilder, x: NewTensor, slope: NewTensor) -> NewTensor:
    return builder.add("PRELU", [x, slope])


@writes("Gelu")
def gelu(builder: GraphBuilder, x: NewTensor, *, approximate: bool) -> NewTensor:
    return builder.add("GELU", [x], fb.GeluOptionsT(approximate=approximate))


@writes("Softmax")
def softmax(builder: GraphBuilder, x: NewTensor, *, axis: int) -> NewTensor:
    return builder.add("SOFTMAX", [x], fb.SoftmaxOptionsT(beta=1.0))


@writes("CumSum")
def cumsum(builder: GraphBuilder, x: NewTensor, *, axis: int) -> NewTensor:
    inputs = [widened(builder, x), builder.scalar(axis)]
    return builder.cast(builder.add("CUMSUM", inputs, fb.CumsumOptionsT()), x.dtype)


@writes("TopK")
def top_k(builder: GraphBuilder, x: NewTensor, k: NewTensor) -> list[NewTensor]:
    wide, shape = widened(builder, x), builder.result_shape
    types = [(wide.dtype, shape), (INT32, shape)]
    values, positions = builder.add_many("TOPK_V2", [wide, builder.scalar(k)], types)
    return [builder.cast(values, x.dtype), builder.cast(positions, INT)]
