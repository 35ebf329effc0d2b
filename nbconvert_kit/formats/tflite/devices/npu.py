"""Arm's Ethos-U55 and U65: their rules, and Vela, Arm's compiler, where it is installed."""

import math
from importlib.util import find_spec
from typing import TYPE_CHECKING

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.devices import Survey
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.text import counted
from nbconvert_kit.formats.tflite.devices.rules import (
    DeviceRules,
    Violation,
    as_findings,
    computed_tensors,
    float_violations,
    next_step_after_converting,
)
from nbconvert_kit.formats.tflite.graph import Operator
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.workers.process import Worker

WORKER = Worker("Arm's compiler", "formats.tflite.devices.npu_worker")

if TYPE_CHECKING:
    from nbconvert_kit.formats.tflite.devices import npu_worker
else:
    npu_worker = WORKER.module("formats.tflite.devices.npu_worker")

_OPERATORS = """
    ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D ELU EXP
    FULLY_CONNECTED GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL
    PACK PAD PADV2 PRELU QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE
    TRANSPOSE_CONV
"""
_WINDOWS = ("AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D")
_LONGEST_STRIDE = 3
_WIDEST_PADDED_AVERAGE = 8
_MOST_CLASSES = 127
_RESIZE_FACTORS = (2, 4, 8)


def _objection(operator: Operator) -> str | None:
    """The limits of `vela --supported-ops-report` that ordinary models meet."""
    options, tensors = operator.options, computed_tensors(operator)
    before, after = tensors[0].stored_shape, tensors[-1].stored_shape
    is_padded = options.get("padding") == "SAME"
    stride = max(options.get("stride_h", 1), options.get("stride_w", 1))
    match operator.op:
        case op if op in _WINDOWS and stride > _LONGEST_STRIDE and (is_padded or op == "DEPTHWISE_CONV_2D"):
            return f"has a stride over {_LONGEST_STRIDE}"
        case "AVERAGE_POOL_2D" if is_padded:
            if max(options["filter_height"], options["filter_width"]) > _WIDEST_PADDED_AVERAGE:
                return f"is padded, and has a window over {_WIDEST_PADDED_AVERAGE}"
        case "TRANSPOSE_CONV" if stride > 2:
            return "has a stride over 2"
        case "STRIDED_SLICE" if _skips_batch_or_channels(operator):
            return "skips along the batch or the channels"
        case "MEAN" if len(before) == 4 and before[0] > 1:
            return "has a batch over 1"
        case "ARG_MAX" if math.prod(before) > _MOST_CLASSES * math.prod(after):
            return f"chooses among more than {_MOST_CLASSES}"
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if not _is_plain_resize(operator, before, after):
            return (
                "enlarges by another factor than 2, 4 or 8, or than 2 if it is bilinear between pixel centres"
            )
    return None


def _skips_batch_or_channels(operator: Operator) -> bool:
    strides = operator.inputs[3]
    steps = strides.stored().tolist() if strides else [1]
    return bool(max(steps[:-3] + steps[-1:]) > 1)


def _is_plain_resize(operator: Operator, before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    if before[1:3] == (1, 1):
        return True
    is_centred = operator.op == "RESIZE_BILINEAR" and operator.options["half_pixel_centers"]
    ends = int(operator.options["align_corners"])
    grown = [tuple((size - ends) * factor + ends for size in before[1:3]) for factor in _RESIZE_FACTORS]
    return after[1:3] in (grown[:1] if is_centred else grown)


RULES = DeviceRules("the NPU", frozenset(_OPERATORS.split()), _objection)


def survey(file: TfliteFile) -> Survey:
    violations = list(RULES.violations(file))
    violations += float_violations(file, besides=violations)
    if any(violation.is_fatal for violation in violations) or not find_spec("ethosu"):
        remark = (
            f"Only the NPU's rules were applied, and {counted(len(violations), 'operator')} broke them. "
            "To have Arm's compiler take the file, install nbconvert-kit[npu]."
        )
        return Survey((), remark, _findings(violations))
    compiled = Blob(".tflite")
    try:
        title = npu_worker.compile_model(file.blob.path, compiled.path)
    except ModelError as error:
        return Survey(findings=(*_findings(violations), Finding("device-refusal", "error", str(error))))
    reasons = {violation.layer: violation.reason for violation in violations}
    on_cpu = [
        Violation(operator.op, operator.name, reasons.get(operator.name, "is beyond the NPU's limits"))
        for operator in TfliteFile(compiled).main.operators
        if not operator.is_custom  # each run of operators on the NPU has become one custom operator
    ]
    share = f"leaves {counted(len(on_cpu), 'operator')} to the CPU" if on_cpu else "takes every operator"
    return Survey((), f"{title} {share}. It can't run them, so the results are LiteRT's.", _findings(on_cpu))


def _findings(violations: list[Violation]) -> tuple[Finding, ...]:
    return tuple(as_findings(violations, RULES, next_step_after_converting("npu")))
