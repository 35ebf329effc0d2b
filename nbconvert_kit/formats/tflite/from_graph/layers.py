"""Convolutions, pools, products and control flow."""

import math
from collections.abc import Sequence

import numpy as np

from nbconvert_kit.formats.tflite.from_graph.builder import (
    FreeSize,
    GraphBuilder,
    NewTensor,
    Sizes,
    declared_sizes,
    is_static,
    stored_size,
    writes,
)
from nbconvert_kit.formats.tflite.from_graph.signs import is_non_negative
from nbconvert_kit.formats.tflite.schema import fb
from nbconvert_kit.lowering.graph import BOOL, FLOAT, INT, Graph, Value


def _window_options(same: bool, strides: Sequence[int]) -> dict[str, int]:
    return {
        "padding": fb.Padding.SAME if same else fb.Padding.VALID,
        "strideH": strides[-2],
        "strideW": strides[-1],
    }


def _bias(builder: GraphBuilder, bias: NewTensor | None) -> NewTensor:
    """Convolutions can't go without one."""
    channels = stored_size(builder.result_shape[-1])
    return bias or builder.constant(np.zeros(channels, FLOAT), name=f"{builder.node.name}/bias")


@writes("Conv")
def conv(
    builder: GraphBuilder,
    x: NewTensor,
    weight: NewTensor,
    bias: NewTensor | None,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    same: bool,
    group: int,
    **_: object,
) -> NewTensor:
    x = _apart_from_padding(builder, x)
    window = _window_options(same, strides)
    window.update(dilationHFactor=dilations[-2], dilationWFactor=dilations[-1])
    if len(strides) == 3:
        options = fb.Conv3DOptionsT(**window, strideD=strides[0], dilationDFactor=dilations[0])
        return builder.add("CONV_3D", [x, builder.transpose(weight, (2, 3, 4, 1, 0)), bias], options)
    if group > 1 and weight.shape[1] == 1:
        options = fb.DepthwiseConv2DOptionsT(**window, depthMultiplier=stored_size(weight.shape[0]) // group)
        filters = builder.transpose(weight, (1, 2, 3, 0))
        return builder.add("DEPTHWISE_CONV_2D", [x, filters, _bias(builder, bias)], options)
    filters = builder.transpose(weight, (0, 2, 3, 1))
    return builder.add("CONV_2D", [x, filters, _bias(builder, bias)], fb.Conv2DOptionsT(**window))


@writes("ConvTranspose")
def conv_transpose(
    builder: GraphBuilder,
    x: NewTensor,
    weight: NewTensor,
    bias: NewTensor | None,
    *,
    strides: Sequence[int],
    **_: object,
) -> NewTensor:
    if is_static(builder.result_shape):
        shape = builder.sizes(declared_sizes(builder.result_shape))
    else:
        channels, *spans = map(stored_size, weight.shape[1:])
        growth = [span - stride for span, stride in zip(spans, strides, strict=True)]
        factors, terms = builder.sizes([1, *strides, 0]), builder.sizes([0, *growth, channels])
        scaled = builder.add("MUL", [builder.shape_of(x), factors], fb.MulOptionsT(), shape=[4])
        shape = builder.add("ADD", [scaled, terms], fb.AddOptionsT(), shape=[4])
    inputs = [shape, builder.transpose(weight, (1, 2, 3, 0)), x, _bias(builder, bias)]
    options = fb.TransposeConvOptionsT(**_window_options(False, strides))
    return builder.add("TRANSPOSE_CONV", inputs, options, dtype=FLOAT)


@writes("AveragePool", "MaxPool")
def pool(
    builder: GraphBuilder,
    x: NewTensor,
    *,
    kernel: Sequence[int],
    strides: Sequence[int],
    same: bool,
    **_: object,
) -> NewTensor:
    x = _apart_from_padding(builder, x)
    window = _window_options(same, strides)
    options = fb.Pool2DOptionsT(**window, filterHeight=kernel[0], filterWidth=kernel[1])
    return builder.add("MAX_POOL_2D" if builder.node.op == "MaxPool" else "AVERAGE_POOL_2D", [x], options)


def _apart_from_padding(builder: GraphBuilder, x: NewTensor) -> NewTensor:
    """The input of a convolution or pool, through an identity if the GPU would misread the Pad that makes it.

    The GPU delegate merges a PAD into the window after it. A convolution then pads with zeros, and a pool
    leaves the padding out.
    """
    padded = builder.node.inputs[0]
    while padded.op == "Reshape":
        padded = padded.node.inputs[0]
    if padded.op != "Pad" or padded.node["mode"] != "constant":
        return x
    filling, channels = padded.node["value"], x.shape[-1]
    never_wins = filling == -math.inf or (filling <= 0 and is_non_negative(padded.node.inputs[0]))
    if (builder.node.op == "Conv" and not filling) or (builder.node.op == "MaxPool" and never_wins):
        return x
    if filling or not isinstance(channels, int):
        return builder.add("MAXIMUM", [x, builder.constant(-math.inf, FLOAT)], shape=x.shape)
    # XNNPACK merges the PAD into this one, so it costs no further pass over memory.
    ones = builder.constant(np.ones((1, 1, 1, channels), FLOAT))
    options = fb.DepthwiseConv2DOptionsT(**_window_options(False, (1, 1)), depthMultiplier=1)
    return builder.add("DEPTHWISE_CONV_2D", [x, ones, _bias(builder, None)], options, shape=x.shape)


@writes("Resize")
def resize(
    builder: GraphBuilder, x: NewTensor, *, sizes: Sizes, mode: str, coordinates: str, **_: object
) -> NewTensor:
    flags = {"alignCorners": coordinates == "align_corners", "halfPixelCenters": coordinates == "half_pixel"}
    inputs = [x, builder.sizes(sizes)]
    if mode == "nearest":
        return builder.add("RESIZE_NEAREST_NEIGHBOR", inputs, fb.ResizeNearestNeighborOptionsT(**flags))
    return builder.add("RESIZE_BILINEAR", inputs, fb.ResizeBilinearOptionsT(**flags))


@writes("Dense")
def dense(builder: GraphBuilder, x: NewTensor, weight: NewTensor, bias: NewTensor | None) -> NewTensor:
    options = fb.FullyConnectedOptionsT(keepNumDims=len(x.shape) > 2)
    return builder.add("FULLY_CONNECTED", [x, weight, bias], options)


@writes("MatMul")
def matmul(builder: GraphBuilder, a: NewTensor, b: NewTensor, *, transpose_b: bool) -> NewTensor:
    if a is b:  # XNNPACK folds a transpose into one operand, and so spoils the other
        b = builder.copy(b)
    return builder.add("BATCH_MATMUL", [a, b], fb.BatchMatMulOptionsT(adjY=transpose_b))


def _branch(builder: GraphBuilder, branch: Graph, *, is_lazy: bool) -> int:
    """LiteRT checks the sizes in both branches before it takes one, up to the first result of unknown size.

    A branch may fit only the sizes that its condition lets through. So a lazy one begins with such a result,
    made from one more input: the condition as a vector.
    """
    extra_inputs = [Value(BOOL, [1])] if is_lazy else []
    inner = GraphBuilder(builder.file, [*branch.inputs, *extra_inputs])
    if is_lazy:
        inner.add("WHERE", inner.inputs[-1:], dtype=INT, shape=[FreeSize(), 1])
    inner.finish(inner.write(branch))
    return inner.index


@writes("If")
def if_(
    builder: GraphBuilder, condition: NewTensor, *inputs: NewTensor, then_branch: Graph, else_branch: Graph
) -> list[NewTensor]:
    is_lazy = not all(is_static(tensor.shape) for tensor in inputs)
    extra_inputs = [builder.reshape(condition, [1])] if is_lazy else []
    options = fb.IfOptionsT(
        thenSubgraphIndex=_branch(builder, then_branch, is_lazy=is_lazy),
        elseSubgraphIndex=_branch(builder, else_branch, is_lazy=is_lazy),
    )
    types = [builder.file.type_of(value) for value in builder.node.outputs]
    return builder.add_many("IF", [condition, *inputs, *extra_inputs], types, options)


@writes("While")
def while_(builder: GraphBuilder, *inputs: NewTensor, body: Graph) -> list[NewTensor]:
    condition = GraphBuilder(builder.file, body.inputs)
    condition.finish(condition.inputs[:1])
    step = GraphBuilder(builder.file, body.inputs)
    step.finish(step.write(body), unchanged=step.inputs[len(body.outputs) :])
    options = fb.WhileOptionsT(condSubgraphIndex=condition.index, bodySubgraphIndex=step.index)
    types = [builder.file.type_of(value) for value in body.inputs]
    return builder.add_many("WHILE", inputs, types, options)[: len(body.outputs)]
