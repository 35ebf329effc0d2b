"""Which of TFLite's operators have an 8-bit kernel, and what each asks of its tensors' scales."""

import math
from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator
from nbconvert_kit.formats.tflite.model import TfliteFile

INTEGER_ONLY_DEVICES = ("npu", "micro")
WEIGHTED = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"})
MOVING = frozenset(
    {
        *("MAX_POOL_2D", "REDUCE_MAX", "RESIZE_NEAREST_NEIGHBOR"),
        *("PAD", "MIRROR_PAD", "SLICE", "STRIDED_SLICE", "TRANSPOSE", "RESHAPE", "EXPAND_DIMS"),
    }
)
"""Each value of the result is a value of the input, or zero."""
KEEPING_SCALE = MOVING | {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
FLOAT_IN_XNNPACK = frozenset({"HARD_SWISH", "PRELU"})
"""LiteRT's own int8 kernels for these are several times slower, and each splits XNNPACK's partition."""
RESCALING = FLOAT_IN_XNNPACK | {
    *("ADD", "SUB", "MUL", "MEAN", "CONCATENATION"),
    *("RELU", "RELU6", "LEAKY_RELU", "LOGISTIC", "TANH", "SOFTMAX"),
}
FIXED_STEPS = {
    "LOGISTIC": Quantization.of(1 / 256, -128),
    "SOFTMAX": Quantization.of(1 / 256, -128),
    "TANH": Quantization.of(1 / 128),
}
JOINING = frozenset(
    {"CONCATENATION", "MAXIMUM", "MINIMUM", "PACK", "PADV2", "SELECT_V2", "DYNAMIC_UPDATE_SLICE"}
)
"""All their inputs must have the steps of their result."""

# On a CPU these are no faster or lose too much in int8, so only an integer-only model takes them.
RARELY_KEEPING_SCALE = frozenset(
    {"BROADCAST_TO", "GATHER", "REDUCE_MIN", "REVERSE_V2", "TILE", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"}
    | {"SPLIT", "SPLIT_V", "SQUEEZE", "UNPACK", "TOPK_V2"}
)
RARELY_RESCALING = frozenset(
    {"ABS", "BATCH_MATMUL", "ELU", "EXP", "GELU", "LOG", "RELU_N1_TO_1", "RSQRT", "SQRT", "SUM"}
    | {"SQUARED_DIFFERENCE"}
)
"""DIV has an int8 kernel too, which is wrong in LiteRT."""
DECIDING = frozenset({"ARG_MAX", "ARG_MIN", "EQUAL", "GREATER", "LESS", "LESS_EQUAL"})
"""They read real numbers, and give positions or bools."""

CHANNEL_AXES = {
    ("CONV_2D", 1): 0,
    ("DEPTHWISE_CONV_2D", 1): 3,
    ("FULLY_CONNECTED", 1): 0,
    ("TRANSPOSE_CONV", 1): 0,
    ("CONV_3D", 1): 4,
    ("BATCH_MATMUL", 1): -1,
    ("GATHER", 0): 0,
}
"""The operands that are learned matrices, and the axis that gets a scale for each index."""

FEWEST_INT8_CHANNELS = 8
"""XNNPACK's int8 convolution pads its input to so many, so on an image's three the float one is faster."""
LARGEST_GAIN = 127
SMALLEST_PRODUCT_GAIN = 2**-15
"""XNNPACK's kernels take only so much of a change of scale."""


def avoided_on(device: str | None) -> frozenset[str]:
    """The int8 kernels that it lacks. On a CPU, only the newest runtimes have SQRT's."""
    if device == "micro":
        return frozenset({"EXP", "LOG", "SQRT"})
    return frozenset() if device == "npu" else frozenset({"SQRT"})


def floats(tensors: Sequence[FileTensor | None]) -> list[FileTensor]:
    return [tensor for tensor in tensors if tensor and tensor.spec.dtype == np.float32]


def activations(operator: Operator) -> list[FileTensor]:
    return [tensor for tensor in floats(operator.inputs) if tensor.content is None]


def biases(operator: Operator) -> list[FileTensor]:
    """For one of `WEIGHTED` with constant weights: its bias, if it has one."""
    return [tensor for tensor in floats(operator.inputs[2:]) if tensor.content is not None]


def data_position(operator: Operator) -> int:
    """For one of `WEIGHTED`: which of its inputs it multiplies by its weights."""
    return 2 if operator.op == "TRANSPOSE_CONV" else 0


def has_constant_weights(operator: Operator) -> bool:
    """For one of `WEIGHTED`: whether all but its data is stored."""
    return activations(operator) == [operator.inputs[data_position(operator)]]


def can_rescale(op: str, inputs: Sequence[Quantization], result: Quantization) -> bool:
    scales = [steps.scale.item() for steps in inputs]
    if op == "MUL":
        return SMALLEST_PRODUCT_GAIN < math.prod(scales) / result.scale.item() < LARGEST_GAIN
    return all(1 / LARGEST_GAIN < scale / result.scale.item() < LARGEST_GAIN for scale in scales)


def can_quantize_its_input(operator: Operator) -> bool:
    """Whether it takes integer weights with a float32 input, which it quantizes as it runs."""
    if operator.op not in ("CONV_2D", "FULLY_CONNECTED"):
        return False
    data, kernel = operator.inputs[:2]
    if data is None or kernel is None or kernel.content is None:
        return False
    is_grouped = operator.op == "CONV_2D" and data.stored_shape[-1] != kernel.stored_shape[-1]
    return not is_grouped


def is_dynamic_int8(operator: Operator) -> bool:
    """Whether it multiplies a float32 input by quantized weights, other than those in blocks."""
    weights = [tensor for tensor in operator.inputs if tensor and tensor.content is not None]
    has_integers = any(tensor.quantization and not tensor.quantization.block for tensor in weights)
    is_product = operator.op in WEIGHTED or operator.op.endswith(("MATMUL", "LSTM"))
    return is_product and has_integers and bool(activations(operator))


def is_embedding(operator: Operator) -> bool:
    """Whether it looks up rows of a stored float matrix."""
    if operator.op != "GATHER" or operator.options["axis"] or operator.options.get("batch_dims"):
        return False
    table = operator.inputs[0]
    return table in floats([table]) and table.content is not None and len(table.stored_shape) == 2


def float_operators(file: TfliteFile) -> list[Operator]:
    """Those that compute on floats, without the conversions to and from integers around them."""
    return [
        operator
        for operator in file.operators
        if operator.op not in ("QUANTIZE", "DEQUANTIZE") and floats(operator.inputs + operator.outputs)
    ]
