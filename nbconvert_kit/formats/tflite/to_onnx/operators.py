"""TFLite's builtin operators, each as the TensorFlow operators that compute the same."""

import struct
from collections.abc import Callable, Sequence

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.formats.tflite.graph import FileTensor
from nbconvert_kit.formats.tflite.to_onnx.as_tensorflow import FLOAT, INT, Body, Operand, Options, restates
from nbconvert_kit.hub.tensorflow.analysis.shapes import BINARY, UNARY

# With the same inputs and the same names for their options.
_CAMEL_CASE = """
ABS ADD ADD_N ARG_MAX ARG_MIN ATAN2 BITWISE_XOR BROADCAST_ARGS BROADCAST_TO CEIL COMPLEX_ABS COS CUMSUM
DEPTH_TO_SPACE DIV ELU EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD GATHER_ND GREATER GREATER_EQUAL
IMAG LEAKY_RELU LESS LESS_EQUAL LOG LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT LOGICAL_OR MAXIMUM MEAN MINIMUM MUL
NEG NOT_EQUAL ONE_HOT PACK PAD POW RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RANGE RANK REAL RELU RELU6
RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2 ROUND RSQRT SCATTER_ND SELECT SELECT_V2
SHAPE SIGN SIN SLICE SPACE_TO_DEPTH SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE SUB SUM TANH TILE TRANSPOSE
UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM WHERE ZEROS_LIKE
"""
_RENAMED = {
    **{f"REDUCE_{kind.upper()}": kind for kind in ("All", "Any", "Max", "Min", "Prod")},
    "BATCH_MATMUL": "BatchMatMulV2",
    "BATCH_TO_SPACE_ND": "BatchToSpaceND",
    "FAKE_QUANT": "FakeQuantWithMinMaxArgs",
    "GELU": "TfliteGelu",
    "HARD_SWISH": "TfliteHardSwish",
    "DYNAMIC_UPDATE_SLICE": "TfliteUpdateSlice",
    "LOGISTIC": "Sigmoid",
    "PADV2": "PadV2",
    "PRELU": "TflitePRelu",
    "RELU_0_TO_1": "TfliteRelu0To1",
    "RELU_N1_TO_1": "TfliteReluN1To1",
    "SPACE_TO_BATCH_ND": "SpaceToBatchND",
    "STABLEHLO_ADD": "AddV2",
    "STABLEHLO_MAXIMUM": "Maximum",
    "STABLEHLO_MINIMUM": "Minimum",
    "STABLEHLO_MULTIPLY": "Mul",
}
_TYPE_OPTIONS = ("output_type", "out_type")


def _renamed(kind: str) -> Callable[..., str]:
    def restate(body: Body, *inputs: FileTensor, attrs: Options) -> str:
        return body.op(kind, *inputs, **{key: attrs[key] for key in attrs if key not in _TYPE_OPTIONS})

    return restate


for _name in _CAMEL_CASE.split():
    restates(_name)(_renamed(_name.title().replace("_", "")))
for _name, _kind in _RENAMED.items():
    restates(_name)(_renamed(_kind))

# Where TFLite has no builtin, its converter leaves TensorFlow's operator, as a Flex or a custom one.
for _kind in set(f"{UNARY} {BINARY}".split()) - {"Cast", "LeakyRelu"}:
    restates(f"{_kind} Flex{_kind}")(_renamed(_kind))

restates("QUANTIZE")(lambda body, x: x)
restates("DENSIFY")(lambda body, x: body.value(x))
restates("CONCATENATION")(lambda body, *parts, axis=0: body.op("ConcatV2", *parts, axis))
restates("EMBEDDING_LOOKUP")(lambda body, ids, table: body.op("GatherV2", table, ids, 0))
restates("RFFT2D")(lambda body, x, lengths: body.op("RFFT2D", x, lengths))
restates("SPLIT")(lambda body, axis, x, *, num_splits: body.ops("Split", axis, x, num_split=num_splits))
restates("SPLIT_V")(lambda body, *inputs, num_splits: body.ops("SplitV", *inputs, num_split=num_splits))
restates("UNPACK")(lambda body, x, *, num, axis: body.ops("Unpack", x, num=num, axis=axis))
restates("UNIQUE")(lambda body, x: body.ops("Unique", x, out_idx=body.operator.outputs[1].spec.dtype))
restates("VAR_HANDLE")(lambda body: np.zeros(()))


@restates("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5")
def suppression(
    body: Body,
    boxes: FileTensor,
    scores: FileTensor,
    limit: FileTensor,
    overlap: FileTensor,
    *rest: FileTensor,
) -> list[str]:
    """LiteRT also drops a box whose IoU equals the threshold, and TensorFlow keeps it."""
    if body.is_constant(overlap) and body.value(overlap) <= 0:
        raise UnsupportedError("with an IoU threshold of 0")
    just_under = body.op("Mul", overlap, np.float32(1 - 2**-24), T=FLOAT)
    kind = f"NonMaxSuppression{body.operator.op[-2:]}"
    return body.ops(kind, boxes, scores, limit, just_under, *rest, T=FLOAT, pad_to_max_output_size=True)


@restates("GATHER")
def gather(body: Body, x: FileTensor, indices: FileTensor, *, axis: int = 0, batch_dims: int = 0) -> str:
    return body.op("GatherV2", x, indices, axis, batch_dims=batch_dims)


@restates("MIRROR_PAD")
def mirror_pad(body: Body, x: FileTensor, pads: FileTensor, *, mode: int) -> str:
    return body.op("MirrorPad", x, pads, mode=("REFLECT", "SYMMETRIC")[mode])


@restates("TOPK_V2")
def top_k(body: Body, x: FileTensor, k: FileTensor) -> list[str]:
    return body.ops("TopKV2", x, k, index_type=body.operator.outputs[1].spec.dtype)


@restates("DEQUANTIZE")
def dequantize(body: Body, x: FileTensor) -> Operand:
    if body.is_constant(x):
        return body.value(x).astype(np.float32, copy=False)
    return x if x.quantization else body.op("Cast", x)


@restates("CAST")
def cast(body: Body, x: FileTensor) -> str:
    """LiteRT's casts of floats saturate, where onnxruntime's wrap around."""
    source, dtype = body.stored(x), body.operator.outputs[0].spec.dtype
    if x.spec.dtype == FLOAT and dtype is not None and dtype.kind in "iu" and dtype.itemsize < 4:
        limits = np.iinfo(dtype)
        source = body.op("Maximum", source, np.float32(limits.min), T=FLOAT)
        source = body.op("Minimum", source, np.float32(limits.max), T=FLOAT)
    return body.op("Cast", source)


@restates("BITCAST")
def bitcast(body: Body, x: FileTensor) -> Operand:
    source, result = np.dtype(body.real_type(x)), np.dtype(body.real_type(body.operator.outputs[0]))
    if source == result:
        return x
    if {source.kind, result.kind} != {"i", "u"} or source.itemsize != result.itemsize:
        raise UnsupportedError(f"from {source} to {result}")
    return body.op("Cast", body.stored(x))


@restates("READ_VARIABLE")
def read_variable(body: Body, handle: FileTensor) -> Operand:
    name = body.variable(handle)
    if name in body.state:
        return body.state[name]
    value = body.restatement.variables.constant(name)
    if value is None:
        raise UnsupportedError("of a variable whose value is computed when the model is opened")
    return value


@restates("ASSIGN_VARIABLE")
def assign_variable(body: Body, handle: FileTensor, value: FileTensor) -> list[Operand]:
    body.state[body.variable(handle)] = body.operand(value)
    return []


@restates("RESHAPE")
def reshape(
    body: Body, x: FileTensor, shape: FileTensor | None = None, *, new_shape: Sequence[int] = ()
) -> str:
    if shape and len(shape.spec.shape or ()) == 1 and shape.spec.dtype == np.int32:
        return body.op("Reshape", x, shape)
    return body.op("Reshape", x, [] if new_shape == [0] else new_shape)  # old files write a scalar so


@restates("STRIDED_SLICE")
def strided_slice(
    body: Body, x: FileTensor, begin: FileTensor, end: FileTensor, strides: FileTensor, *, attrs: Options
) -> str:
    stop = body.op("AddV2", begin, end, T=end.spec.dtype) if attrs.get("offset") else end
    return body.op("StridedSlice", x, begin, stop, strides, **attrs)


@restates("SEGMENT_SUM")
def segment_sum(body: Body, x: FileTensor, segments: FileTensor) -> str:
    last = body.op("Max", segments, 0, T=segments.spec.dtype)
    return body.op("UnsortedSegmentSum", x, segments, body.op("AddV2", last, 1, T=segments.spec.dtype))


@restates("SOFTMAX")
def softmax(body: Body, x: FileTensor, *, beta: float = 1.0) -> str:
    return body.op("Softmax", x if beta == 1 else body.op("Mul", x, beta))


@restates("L2_NORMALIZATION")
def l2_normalization(body: Body, x: FileTensor) -> str:
    return body.op("RealDiv", x, body.op("Maximum", body.op("EuclideanNorm", x, -1, keep_dims=True), 1e-6))


@restates("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(body: Body, x: FileTensor, *, radius: int, attrs: Options) -> str:
    return body.op("LRN", x, depth_radius=radius, **attrs)


def _sliding(options: Options, axes: str = "hw") -> dict[str, object]:
    return {
        "padding": options["padding"],
        "strides": [1, *(options[f"stride_{axis}"] for axis in axes), 1],
        "dilations": [1, *(options.get(f"dilation_{axis}_factor", 1) for axis in axes), 1],
        "data_format": f"N{axes.upper()}C",
    }


@restates("CONV_2D DEPTHWISE_CONV_2D")
def convolution(
    body: Body, x: FileTensor, kernel: FileTensor, bias: FileTensor | None = None, *, attrs: Options
) -> str:
    """LiteRT divides the input's channels into as many groups as the filters' depth allows."""
    order = (1, 2, 3, 0) if body.operator.op == "CONV_2D" else (1, 2, 0, 3)
    depth, outputs = (kernel.stored_shape[axis] for axis in order[2:])
    declared = x.spec.shape[-1] if x.spec.shape else None
    channels = declared or body.restatement.channels.get(x)
    filters = body.weight(kernel, order)
    if isinstance(channels, int):
        group = channels // depth
    else:
        body.restatement.with_free_channels.append(x)
        filters, group = _for_any_groups(body, x, filters, depth, outputs), 1
    return body.biased(body.op("Conv2D", x, filters, group=group, **_sliding(attrs)), bias)


def _for_any_groups(body: Body, x: FileTensor, filters: str, depth: int, outputs: int) -> str:
    """ONNX fixes the number of groups. These filters span every channel, with zeros outside their group."""
    channels = body.op("GatherV2", body.op("Shape", x, T=INT), 3, 0, T=INT)
    groups = body.op("FloorDiv", channels, depth, T=INT)
    input_groups = body.op("FloorDiv", body.op("Range", 0, channels, 1, T=INT), depth, T=INT)
    scaled = body.op("Mul", np.arange(outputs, dtype=INT), groups, T=INT)
    output_groups = body.op("FloorDiv", scaled, outputs, T=INT)
    is_same_group = body.op("Equal", body.op("ExpandDims", input_groups, 1, T=INT), output_groups, T=INT)
    repeated = body.op("Tile", filters, body.op("Pack", 1, 1, groups, 1, T=INT))
    return body.op("SelectV2", is_same_group, repeated, 0.0)


@restates("CONV_3D")
def convolution_3d(
    body: Body, x: FileTensor, kernel: FileTensor, bias: FileTensor | None = None, *, attrs: Options
) -> str:
    return body.biased(body.op("Conv3D", x, kernel, **_sliding(attrs, "dhw")), bias)


@restates("TRANSPOSE_CONV")
def transposed(
    body: Body,
    shape: Operand,
    kernel: FileTensor,
    x: FileTensor,
    bias: FileTensor | None = None,
    *,
    attrs: Options,
) -> str:
    spread = body.op("Conv2DBackpropInput", shape, body.weight(kernel, (1, 2, 0, 3)), x, **_sliding(attrs))
    return body.biased(spread, bias)


@restates("CONV_3D_TRANSPOSE")
def transposed_3d(
    body: Body,
    shape: FileTensor,
    kernel: FileTensor,
    x: FileTensor,
    bias: FileTensor | None = None,
    *,
    attrs: Options,
) -> str:
    return body.biased(body.op("Conv3DBackpropInputV2", shape, kernel, x, **_sliding(attrs, "dhw")), bias)


@restates("Convolution2DTransposeBias")
def mediapipe_transposed(
    body: Body, x: FileTensor, kernel: FileTensor, bias: FileTensor, *, custom_options: bytes
) -> str:
    padding, stride_w, stride_h = struct.unpack_from("<3i", custom_options)
    options = {"padding": "SAME" if padding == 1 else "VALID", "stride_w": stride_w, "stride_h": stride_h}
    result = body.operator.outputs[0]
    if not result.spec.is_static:
        raise UnsupportedError("with free sizes")
    return transposed(body, result.stored_shape, kernel, x, bias, attrs=options)


@restates("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D")
def pool(body: Body, x: FileTensor, *, filter_height: int, filter_width: int, attrs: Options) -> str:
    window = {"ksize": [1, filter_height, filter_width, 1], **_sliding(attrs)}
    if body.operator.op == "L2_POOL_2D":
        return body.op("Sqrt", body.op("AvgPool", body.op("Square", x), **window))
    return body.op("MaxPool" if body.operator.op == "MAX_POOL_2D" else "AvgPool", x, **window)


@restates("FULLY_CONNECTED")
def dense(
    body: Body, x: FileTensor, kernel: FileTensor, bias: FileTensor | None = None, *, attrs: Options
) -> str:
    if attrs.get("weights_format"):
        raise UnsupportedError("with shuffled weights")
    matrix, sizes = body.weight(kernel, (1, 0)), x.spec.shape or ()
    if attrs.get("keep_num_dims") and len(sizes) > 2:
        product = body.op("BatchMatMulV2", x, matrix)
        return product if bias is None else body.op("AddV2", product, bias)
    depth = kernel.stored_shape[1]
    rows = x if sizes[1:] == (depth,) else body.op("Reshape", x, [-1, depth])
    result = body.biased(body.op("MatMul", rows, matrix), bias)
    return body.op("Reshape", result, [-1]) if attrs.get("keep_num_dims") and len(sizes) == 1 else result


def _calling(body: Body, /, kind: str, *inputs: Operand, **subgraphs: int) -> list[str]:
    """Subgraphs take and give tensors as they are stored."""
    operands = [body.stored(value) if isinstance(value, FileTensor) else value for value in inputs]
    outputs = body.operator.outputs
    state = body.restatement.variables.state if body.restatement.carries_state(body.operator) else {}
    operands += [body.state[name] for name in state]
    types = [spec.dtype for spec in (*(tensor.spec for tensor in outputs), *state.values())]
    callees: Options = {key: body.callee(number) for key, number in subgraphs.items()}
    results = body.ops(kind, *operands, count=len(types) if state else None, T=types, **callees)
    body.state.update(zip(state, results[len(outputs) :], strict=True))
    return [body.real(name, tensor) for name, tensor in zip(results, outputs, strict=False)]


@restates("IF")
def branch(body: Body, *inputs: FileTensor, then_subgraph_index: int, else_subgraph_index: int) -> list[str]:
    return _calling(body, "If", *inputs, then_branch=then_subgraph_index, else_branch=else_subgraph_index)


@restates("WHILE")
def loop(body: Body, *inputs: FileTensor, cond_subgraph_index: int, body_subgraph_index: int) -> list[str]:
    return _calling(body, "While", *inputs, cond=cond_subgraph_index, body=body_subgraph_index)


@restates("STABLEHLO_COMPOSITE")
def composite(body: Body, *inputs: FileTensor, decomposition_subgraph_index: int) -> list[str]:
    """A branch that is always taken is written out in place."""
    branches = dict.fromkeys(("then_branch", "else_branch"), decomposition_subgraph_index)
    return _calling(body, "If", True, *inputs, **branches)
