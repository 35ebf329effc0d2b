"""LiteRT's GPU accelerator: its rules, and the accelerator itself where a driver is present."""

import sys
from collections.abc import Iterator, Sequence
from ctypes.util import find_library
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

from nbconvert_kit.core.devices import DeviceRun, Survey
from nbconvert_kit.core.errors import ModelError, UnavailableError, attempt
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.formats.tflite.devices.float16 import with_float16_rounding
from nbconvert_kit.formats.tflite.devices.rules import (
    DeviceRules,
    as_findings,
    computed_tensors,
    next_step_after_converting,
)
from nbconvert_kit.formats.tflite.from_graph.gpu_faults import GPU_RANK
from nbconvert_kit.formats.tflite.graph import Operator
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.outline import multiply_adds
from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.formats.tflite.runtime import LiteRT
from nbconvert_kit.formats.tflite.write import build_file
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import FLOAT, Graph, Value
from nbconvert_kit.workers.process import Worker

TITLE = "LiteRT's GPU accelerator"
_WORKER_MODULE = "formats.tflite.devices.gpu_worker"
_CHROMIUM_FOLDERS = (
    "/usr/lib/chromium",
    "/usr/lib/chromium-browser",
    "/usr/lib64/chromium-browser",
    "/opt/google/chrome",
)
_TOLERANCE = 1e-3
"""Vulkan and WebGPU allow a sine an error of 2 ** -11, and long sums go in another order."""
_QUICK_MULTIPLY_ADDS = 10**8
"""SwiftShader takes about a quarter of a second for this many."""
_BUFFER_TYPES = ("float32", "float16", "int32", "int8", "uint8", "bool")
"""What LiteRT's Python package can feed to an accelerator."""

_OPERATORS = """
    ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CAST CEIL CONCATENATION CONV_2D COS CUMSUM DEPTHWISE_CONV_2D
    DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD
    FULLY_CONNECTED GATHER GELU HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR
    LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG PACK PAD PADV2 POW PRELU QUANTIZE
    REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SIGN SIN SLICE SOFTMAX SQRT STRIDED_SLICE SUB
    SUM TANH TILE TOPK_V2 TRANSPOSE TRANSPOSE_CONV
"""
_ON_FLOATS_ONLY = ("BATCH_MATMUL", "CUMSUM", "FULLY_CONNECTED", "MEAN", "MIRROR_PAD", "POW", "TOPK_V2")
_ON_ONE_TENSOR_TWICE = ("ADD", "CONCATENATION", "MUL", "PACK")
_ON_CONSTANTS_TOO = ("ADD", "DEQUANTIZE", "DIV", "MUL", "SUB")


def _objection(operator: Operator) -> str | None:
    tensors = [tensor for tensor in operator.inputs + operator.outputs if tensor]
    if any(len(tensor.stored_shape) > GPU_RANK for tensor in tensors):
        return f"has a tensor with more than {GPU_RANK} axes"
    has_computed_input = len(computed_tensors(operator)) > len(operator.outputs)
    if not has_computed_input and operator.op not in _ON_CONSTANTS_TOO:
        return "reads only constants"
    repeats_operand = len(operator.inputs) == 2 and operator.inputs[0] is operator.inputs[1]
    if repeats_operand and operator.op not in _ON_ONE_TENSOR_TWICE:
        return "has one tensor as both operands"
    is_on_integers = tensors[0].spec.dtype != FLOAT and not tensors[0].quantization
    if operator.op in _ON_FLOATS_ONLY and is_on_integers:
        return "is on integers"
    return None


RULES = DeviceRules("the GPU", frozenset(_OPERATORS.split()), _objection)


class Placement(NamedTuple):
    on_cpu: int
    """The number of operators. The GPU gets only one unbroken part of a graph."""
    reasons: list[str]
    """In the accelerator's own words."""


class Accelerator(LiteRT):
    """In float32, with the CPU for what it doesn't take."""

    title = TITLE

    def __init__(self, file: TfliteFile, worker: Worker) -> None:
        super().__init__(file)
        self._worker = worker

    def placement(self) -> Placement:
        return Placement(*self._worker.call(f"{_WORKER_MODULE}:placement", self._file.blob.path))

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        arguments = (self._file.blob.path, self._file.interface, calls)
        try:
            return cast(list[Results], self._worker.call(f"{_WORKER_MODULE}:run", *arguments))
        except UnavailableError:
            self._worker.stop()  # it is still computing
            raise


def accelerator(file: TfliteFile) -> Accelerator | None:
    """None if this machine has no driver that it works with."""
    worker = _working_driver()
    return None if worker is None else Accelerator(file, worker)


@cache
def _working_driver() -> Worker | None:
    x = Value(FLOAT, (1, 4))
    smallest = build_file(Graph([x], [ops.exp(x)]), ["x"], ["y"], {}, "gpu")
    file = TfliteFile(pack(smallest.model))
    for worker in _drivers():
        with attempt():
            worker.call(f"{_WORKER_MODULE}:require_gpu", file.blob.path)
            return worker
        worker.stop()
    return None


def _drivers() -> Iterator[Worker]:
    """The machine's own, and then SwiftShader, which comes with Chromium and needs no GPU."""
    if sys.platform != "linux" or find_library("vulkan"):
        yield Worker(TITLE, _WORKER_MODULE)
    for folder in map(Path, _CHROMIUM_FOLDERS):
        manifest = folder / "vk_swiftshader_icd.json"
        if manifest.exists():
            loader = folder / "libvulkan.so.1"
            yield Worker(
                TITLE, _WORKER_MODULE, {"VK_ICD_FILENAMES": str(manifest), "LD_PRELOAD": str(loader)}
            )


def survey(file: TfliteFile) -> Survey:
    violations = list(RULES.violations(file))
    by_rules = tuple(as_findings(violations, RULES, next_step_after_converting("gpu")))
    if any(violation.is_fatal for violation in violations):
        return Survey(findings=by_rules)
    in_float16 = DeviceRun("simulated float16 arithmetic", LiteRT(with_float16_rounding(file)), "float16")
    runtime = accelerator(file)
    if runtime is None:
        remark = (
            f"Only the GPU's rules were applied, and {counted(len(violations), 'operator')} broke them. "
            f"To run {TITLE} too, install a Vulkan driver or Chromium."
        )
        return Survey((in_float16,), remark, by_rules)
    try:
        placement = runtime.placement()
    except ModelError as error:
        return Survey(findings=(*by_rules, Finding("device-refusal", "error", str(error))))

    remark, findings = f"{TITLE} takes every operator.", tuple[Finding, ...]()
    if placement.on_cpu:
        total = counted(len(file.main.operators), "operator")
        remark = f"{TITLE} leaves {placement.on_cpu:,} of {total} to the CPU."
        reasons = f"{remark} It says: {listed(placement.reasons, 3)}"
        findings = by_rules or (Finding("cpu-fallback", "warning", reasons),)
    if not all(str(spec.dtype) in _BUFFER_TYPES for spec in file.inputs + file.outputs):
        return Survey(
            (in_float16,), f"{remark} Python can't feed it these types, so it was not run.", findings
        )
    in_float32 = DeviceRun(TITLE, runtime, tolerance=_TOLERANCE, is_slow=_is_slow(file))
    return Survey((in_float32, in_float16), remark, findings)


def _is_slow(file: TfliteFile) -> bool:
    counts = [multiply_adds(operator, lambda tensor: tensor.stored_shape) for operator in file.main.operators]
    return sum(filter(None, counts)) > _QUICK_MULTIPLY_ADDS
