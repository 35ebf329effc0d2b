"""Runs TFLite models on LiteRT's GPU accelerator. Imported in a worker only."""

import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator
from ai_edge_litert.environment import Environment
from ai_edge_litert.options import Options
from ai_edge_litert.tensor_buffer import TensorBuffer

from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.formats.tflite.devices.native_log import native_log
from nbconvert_kit.formats.tflite.ports import Interface

_TIMED_OUT = "code=7,"
_ON_CPU = re.compile(r"(\d+) operations will run on the CPU")
_REASON = re.compile(r"^(?!INFO|WARNING|ERROR)[A-Z_0-9]+: \S.*", re.MULTILINE)


def require_gpu(path: Path) -> None:
    """Raises unless the accelerator runs the whole file."""
    _compile(path, HardwareAccelerator.GPU).close()


def placement(path: Path) -> tuple[int, list[str]]:
    """How many operators stay on the CPU, and why. `is_fully_accelerated` would count XNNPACK's too."""
    log = _with_cpu_fallback(path)[1]
    on_cpu = _ON_CPU.search(log)
    return (int(on_cpu[1]), _REASON.findall(log)) if on_cpu else (0, [])


def run(path: Path, interface: Interface, calls: Sequence[Feeds]) -> list[Results]:
    model, key = _with_cpu_fallback(path)[0], interface.signature
    inputs = {
        port.spec.name: model.create_input_buffer_by_name(key, port.spec.name) for port in interface.inputs
    }
    outputs = {
        port.spec.name: model.create_output_buffer_by_name(key, port.spec.name) for port in interface.outputs
    }
    details = model.get_output_tensor_details(key)

    def result(name: str) -> Array:
        shape = details[name]["shape"]
        return np.reshape(_read(outputs[name], math.prod(shape), details[name]["dtype"]), shape)

    results = []
    for feeds in progress.each(calls):
        for name, buffer in inputs.items():
            buffer.write(np.asarray(feeds[name]))
        model.run_by_name(key, inputs, outputs)
        results.append({name: result(name) for name in outputs})
    return results


def _read(buffer: TensorBuffer, count: int, dtype: str) -> Array:
    try:
        return np.asarray(buffer.read(count, np.dtype(dtype)))
    except RuntimeError as error:
        if _TIMED_OUT not in str(error):
            raise
        raise UnavailableError(
            "LiteRT waits two minutes for a GPU's result, and this machine took longer. "
            "Convert again when it is less busy, or on one with a GPU."
        ) from error


@lru_cache(maxsize=1)
def _with_cpu_fallback(path: Path) -> tuple[CompiledModel, str]:
    """The model and its log. The last one is kept, since compiling its shaders takes longer than a run."""
    return native_log(lambda: _compile(path, HardwareAccelerator.GPU | HardwareAccelerator.CPU))


def _compile(path: Path, hardware: HardwareAccelerator) -> CompiledModel:
    options = Options(hardware_accelerators=hardware)
    options.gpu_options.enforce_f32 = True
    return CompiledModel.from_file(str(path), options=options, environment=_environment())


@cache
def _environment() -> Environment:
    return Environment.create()
