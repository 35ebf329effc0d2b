"""LiteRT for Microcontrollers: its rules, and its own kernels where tflite-micro is installed."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from nbconvert_kit.core.devices import DeviceRun, Survey
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.core.text import byte_size, listed
from nbconvert_kit.formats.tflite.devices.rules import (
    DeviceRules,
    as_findings,
    float_violations,
    next_step_after_converting,
)
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.runtime import LiteRT
from nbconvert_kit.workers.process import Worker

TITLE = "tflite-micro"
WORKER = Worker(TITLE, "formats.tflite.devices.micro_worker")

if TYPE_CHECKING:
    from nbconvert_kit.formats.tflite.devices import micro_worker
else:
    micro_worker = WORKER.module("formats.tflite.devices.micro_worker")

_OPERATORS = """
    ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO CAST CEIL CONCATENATION CONV_2D COS CUMSUM
    DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD
    FULLY_CONNECTED GATHER HARD_SWISH IF LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR
    LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL PACK PAD PADV2 PRELU QUANTIZE REDUCE_MAX
    REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2
    SIN SLICE SOFTMAX SQRT STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV WHILE
"""
_BYTES_PER_TENSOR = 4096
"""Ample for the records and the scales that the interpreter keeps in its arena."""

RULES = DeviceRules(
    "a microcontroller", frozenset(_OPERATORS.split()), lambda operator: None, has_fallback=False
)


class Micro(LiteRT):
    title = TITLE

    def arena_bytes(self) -> int:
        """The memory that it needs besides the file."""
        return micro_worker.arena_bytes(self._file.blob.path, self._ample_arena())

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        return micro_worker.run(self._file.blob.path, self._ample_arena(), self._file.interface, calls)

    def _ample_arena(self) -> int:
        """Enough to hold every tensor at once, in int32."""
        sizes = (math.prod(tensor.stored_shape) for graph in self._file.subgraphs for tensor in graph.tensors)
        return sum(4 * size + _BYTES_PER_TENSOR for size in sizes)


def survey(file: TfliteFile) -> Survey:
    violations = list(RULES.violations(file))
    findings = as_findings(violations, RULES, next_step_after_converting("micro"))
    if in_float := [violation.layer for violation in float_violations(file, besides=violations)]:
        message = f"Float arithmetic is slow on a microcontroller, and is left in {listed(in_float, 3)}."
        findings.append(Finding("cpu-fallback", "warning", message, tuple(in_float)))
    if violations or not find_spec("tflite_micro"):
        remark = (
            "Only a microcontroller's rules were applied. To run its kernels, install nbconvert-kit[micro]."
        )
        return Survey((), remark, tuple(findings))
    runtime = Micro(file)
    try:
        remark = f"{TITLE} needs an arena of {byte_size(runtime.arena_bytes())} for it."
    except ModelError as error:
        return Survey(findings=(*findings, Finding("device-refusal", "error", str(error))))
    return Survey((DeviceRun(TITLE, runtime),), remark, tuple(findings))
