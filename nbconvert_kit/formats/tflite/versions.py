"""The version of each operator that we write, and the oldest TFLite release that runs a file.

An operator's version rises with the features that it uses. A runtime refuses a version that it doesn't
know, and a delegate leaves it to the CPU. So a version that is too high shuts out runtimes for nothing, and
one that is too low lets them ignore the feature. The numbers are those of TFLite's `op_version.cc` and
`runtime_version.cc`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nbconvert_kit.formats.tflite.interface import stored_shape
from nbconvert_kit.formats.tflite.schema import (
    OperatorCodes,
    SchemaObject,
    fb,
    metadata_entries,
    operator_name,
    text_of,
)

Release = tuple[int, int]
OLDEST_RELEASE: Release = (1, 14)
"""It has the first version of every operator that the table doesn't list under `_always`."""

RELEASE_ENTRY = "min_runtime_version"
_RELEASE_BYTES = 16
_Type = fb.TensorType


@dataclass(frozen=True)
class Use:
    """One operator with its tensors. An omitted input is None."""

    inputs: Sequence[SchemaObject]
    outputs: Sequence[SchemaObject]
    options: SchemaObject


Feature = Callable[[Use], object]


def _always(use: Use) -> bool:
    return True


def _takes(tensor_type: int, position: int = 0) -> Feature:
    return lambda use: use.inputs[position].type == tensor_type


def _casts(*tensor_types: int) -> Feature:
    return lambda use: use.inputs[0].type in tensor_types or use.outputs[0].type in tensor_types


def _has_rank_over(rank: int) -> Feature:
    return lambda use: len(stored_shape(use.inputs[0])) > rank


def _broadcasts_rank_five(use: Use) -> bool:
    first, second = map(stored_shape, use.inputs)
    return first != second and max(len(first), len(second)) > 4


def _broadcasts_inner_axes_of_five(use: Use) -> bool:
    smaller = min(map(stored_shape, use.inputs), key=math.prod)
    return _broadcasts_rank_five(use) and math.prod(smaller[:-1]) > 1


def _has_rank_five_result(use: Use) -> bool:
    return len(stored_shape(use.outputs[0])) > 4


def _has_scale_by_channel(position: int) -> Feature:
    def has_them(use: Use) -> bool:
        quantization = use.inputs[position].quantization
        return quantization is not None and np.size(quantization.scale) > 1

    return has_them


def _is_dynamic_range(use: Use) -> bool:
    return bool(use.inputs[0].type == _Type.FLOAT32 and use.inputs[1].type == _Type.INT8)


def _is_dynamic_range_by_channel(use: Use) -> bool:
    return _is_dynamic_range(use) and bool(_has_scale_by_channel(1)(use))


def _is_grouped(use: Use) -> bool:
    return stored_shape(use.inputs[0])[-1] != stored_shape(use.inputs[1])[-1]


def _is_dilated(use: Use) -> bool:
    return (use.options.dilationHFactor, use.options.dilationWFactor) != (1, 1)


def _scales_up(use: Use) -> bool:
    if use.inputs[0].type != _Type.INT8:
        return False
    product = math.prod(tensor.quantization.scale[0] for tensor in use.inputs)
    return bool(product >= use.outputs[0].quantization.scale[0])


_Row = tuple[Feature, int, Release, str]
_TABLE: Sequence[_Row] = (
    # feature, version, release, operators
    (_always, 1, (1, 15), "HARD_SWISH IF WHILE"),
    (_always, 1, (2, 1), "NON_MAX_SUPPRESSION_V4"),
    (_always, 1, (2, 2), "SELECT_V2"),
    (_always, 1, (2, 3), "BATCH_MATMUL"),
    (_always, 3, (2, 3), "TRANSPOSE_CONV"),  # for its bias, which we always write
    (_always, 1, (2, 4), "CUMSUM"),
    (_always, 2, (2, 5), "BROADCAST_TO"),
    (_always, 1, (2, 5), "CONV_3D"),
    (_always, 1, (2, 6), "BROADCAST_ARGS"),
    (_always, 1, (2, 8), "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM"),
    (_always, 1, (2, 9), "DYNAMIC_UPDATE_SLICE GELU"),
    (_always, 1, (2, 10), "UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM"),
    (_always, 1, (2, 11), "SIGN UNSORTED_SEGMENT_MIN"),
    (_always, 1, (2, 13), "BITCAST"),
    (_always, 1, (2, 16), "STABLEHLO_ADD STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY"),
    (_takes(_Type.INT8), 2, (1, 14), "ADD SUB MUL MEAN REDUCE_MAX RELU6 LOGISTIC TANH SOFTMAX DEQUANTIZE"),
    (_takes(_Type.INT8), 2, (1, 14), "AVERAGE_POOL_2D MAX_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"),
    (_takes(_Type.INT8), 2, (1, 14), "CONCATENATION GATHER PAD SLICE STRIDED_SLICE TRANSPOSE"),
    (_takes(_Type.INT8), 3, (1, 14), "CONV_2D DEPTHWISE_CONV_2D"),
    (_takes(_Type.INT8), 4, (1, 14), "FULLY_CONNECTED"),
    (_takes(_Type.INT8), 2, (2, 1), "RELU"),
    (_takes(_Type.INT8), 2, (2, 3), "MIRROR_PAD"),
    (_takes(_Type.INT8), 3, (2, 5), "BROADCAST_TO"),
    (_takes(_Type.INT8), 2, (1, 14), "ARG_MAX ARG_MIN EQUAL GREATER LESS LESS_EQUAL MAXIMUM MINIMUM"),
    (_takes(_Type.INT8), 2, (1, 14), "PACK PADV2 REDUCE_MIN SPACE_TO_DEPTH TOPK_V2 UNPACK"),
    (_takes(_Type.INT8), 2, (1, 15), "SUM"),
    (_takes(_Type.INT8), 2, (2, 3), "BATCH_MATMUL SPLIT_V"),
    (_takes(_Type.INT8), 2, (2, 5), "ABS DEPTH_TO_SPACE RSQRT SQUARED_DIFFERENCE"),
    (_takes(_Type.INT8), 3, (2, 5), "REVERSE_V2"),
    (_takes(_Type.INT8), 3, (2, 8), "TILE"),
    (_takes(_Type.INT8), 2, (2, 9), "GELU"),
    (_takes(_Type.INT8), 2, (2, 15), "EXP LOG"),
    (_has_scale_by_channel(1), 4, (2, 18), "EMBEDDING_LOOKUP"),
    (_takes(_Type.INT4, 1), 4, (2, 20), "EMBEDDING_LOOKUP"),  # in blocks, which came later than its version
    (_takes(_Type.INT16), 3, (2, 5), "BROADCAST_TO"),
    (_takes(_Type.BOOL), 3, (1, 15), "GATHER TRANSPOSE"),
    (_takes(_Type.BOOL), 3, (2, 1), "STRIDED_SLICE"),
    (_takes(_Type.BOOL), 2, (2, 2), "REVERSE_V2"),
    (_takes(_Type.BOOL), 3, (2, 9), "ARG_MAX ARG_MIN"),
    (_takes(_Type.INT32), 2, (2, 12), "SIGN"),
    (_takes(_Type.INT64), 4, (2, 4), "SUB"),
    (_takes(_Type.INT64), 4, (2, 6), "ADD"),
    (_takes(_Type.INT64), 5, (2, 6), "MUL"),
    (_takes(_Type.FLOAT16), 3, (1, 15), "DEQUANTIZE"),
    (_casts(_Type.UINT32), 2, (2, 7), "CAST"),
    (_casts(_Type.INT8), 3, (2, 8), "CAST"),
    (_casts(_Type.UINT16), 4, (2, 9), "CAST"),
    (_casts(_Type.FLOAT16, _Type.FLOAT64), 5, (2, 12), "CAST"),
    (_has_rank_over(4), 4, (2, 2), "STRIDED_SLICE"),
    (_has_rank_over(4), 4, (2, 3), "TRANSPOSE"),
    (_has_rank_over(4), 5, (2, 5), "SLICE"),
    (_has_rank_over(4), 4, (2, 6), "PAD PADV2"),
    (_has_rank_over(5), 6, (2, 12), "TRANSPOSE"),
    (_broadcasts_rank_five, 2, (2, 3), "DIV"),
    (_broadcasts_rank_five, 3, (2, 3), "MAXIMUM MINIMUM SUB"),
    (_has_scale_by_channel(0), 5, (2, 7), "DEQUANTIZE"),
    (_is_dynamic_range, 2, (1, 14), "CONV_2D"),
    (_is_dynamic_range, 9, (2, 3), "FULLY_CONNECTED"),  # we always quantize its inputs asymmetrically
    (_is_dynamic_range_by_channel, 5, (2, 4), "CONV_2D"),
    (_is_dynamic_range_by_channel, 12, (2, 17), "FULLY_CONNECTED"),
    (_is_grouped, 6, (2, 9), "CONV_2D"),
    (_is_dilated, 2, (1, 14), "DEPTHWISE_CONV_2D"),
    (_scales_up, 3, (1, 15), "MUL"),
    (lambda use: use.options.keepNumDims, 5, (2, 0), "FULLY_CONNECTED"),
    (lambda use: use.options.halfPixelCenters, 3, (2, 2), "RESIZE_BILINEAR"),
    (lambda use: use.options.halfPixelCenters, 3, (2, 3), "RESIZE_NEAREST_NEIGHBOR"),
    (lambda use: use.options.alignCorners, 3, (2, 3), "RESIZE_NEAREST_NEIGHBOR"),
    # Kernels gained these without a new version. Each release is the oldest that was seen to compute it.
    (_has_scale_by_channel(1), 1, (2, 10), "FULLY_CONNECTED"),
    (_takes(_Type.INT4, 1), 1, (2, 20), "FULLY_CONNECTED"),
    (_takes(_Type.INT8), 1, (2, 20), "DIV SQRT"),
    (_has_rank_five_result, 1, (2, 10), "BATCH_MATMUL SELECT_V2"),
    (_broadcasts_inner_axes_of_five, 1, (2, 13), "ADD"),
    (_broadcasts_inner_axes_of_five, 1, (2, 15), "MUL"),
)


def _rows_by_operator() -> dict[str, list[_Row]]:
    rows = defaultdict(list)
    for row in _TABLE:
        for op in row[-1].split():
            rows[op].append(row)
    return dict(rows)


_ROWS = _rows_by_operator()


def requirement(op: str, use: Use) -> tuple[int, Release]:
    """The operator's version, and the first release that runs it."""
    version, release = 1, OLDEST_RELEASE
    for feature, row_version, row_release, _ in _ROWS.get(op, ()):
        if feature(use):
            version = max(version, row_version)
            release = max(release, row_release)
    return version, release


def stamp_versions(model: SchemaObject) -> str:
    """Give the operators of an `fb.ModelT` their versions, and the model its `min_runtime_version`.

    Returns a note that names the release, and the operators that need it.
    """
    names = [operator_name(code) for code in model.operatorCodes]
    codes = OperatorCodes()
    needing: dict[Release, set[str]] = defaultdict(set)
    for graph in model.subgraphs:
        for operator in graph.operators:
            op = names[operator.opcodeIndex]
            inputs = [graph.tensors[index] if index >= 0 else None for index in operator.inputs]
            outputs = [graph.tensors[index] for index in operator.outputs]
            version, release = requirement(op, Use(inputs, outputs, operator.builtinOptions))
            operator.opcodeIndex = codes.builtin(op, version)
            needing[release].add(op)
    model.operatorCodes = codes.codes
    newest = max(needing, default=OLDEST_RELEASE)
    release_text = f"{newest[0]}.{newest[1]}"
    content = f"{release_text}.0".encode().ljust(_RELEASE_BYTES, b"\0")
    model.metadata = [fb.MetadataT(name=RELEASE_ENTRY, buffer=len(model.buffers))]
    model.buffers.append(fb.BufferT(data=np.frombuffer(content, np.uint8)))
    reason = "" if newest == OLDEST_RELEASE else f", for {' and '.join(sorted(needing[newest]))}"
    return f"Needs TFLite {release_text} or later{reason}."


def stated_release(model: SchemaObject) -> str | None:
    """What the `min_runtime_version` of an `fb.ModelT` says, such as "2.14"."""
    content = metadata_entries(model).get(RELEASE_ENTRY)
    if content is None:
        return None
    return text_of(content[:_RELEASE_BYTES].tobytes()).rstrip("\0").removesuffix(".0")
