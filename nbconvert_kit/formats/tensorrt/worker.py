"""Runs in a worker: NVIDIA's parser, builder and runtime."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.formats.tensorrt.outcome import Outcome, Profile, Refusal

_BAD_RANGE = "Profile kMAX values are not self-consistent"


@cache
def _has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


@cache
def _tensorrt() -> ModuleType:
    """The full TensorRT can't even start without a GPU. The edition for RTX can build there."""
    if _has_gpu() and find_spec("tensorrt"):
        return import_module("tensorrt")
    if find_spec("tensorrt_rtx"):
        return import_module("tensorrt_rtx")
    raise UnavailableError("TensorRT is installed, but finds no GPU.")


def _is_for_rtx() -> bool:
    return _tensorrt().__name__ == "tensorrt_rtx"


def version() -> tuple[str, bool]:
    """Of the TensorRT that builds here, and whether it is the edition for RTX."""
    return _tensorrt().__version__, _is_for_rtx()


def build(model: Path, profile: Profile, engine: Path) -> Outcome:
    trt = _tensorrt()
    errors: list[str] = []

    class Log(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: object, message: str) -> None:
            # Of a greatest shape that the model can't take, the builder only warns.
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR) or _BAD_RANGE in message:
                errors.append(message)

    log = Log()
    if not _is_for_rtx():
        trt.init_libnvinfer_plugins(log, "")
    builder = trt.Builder(log)
    flags = trt.NetworkDefinitionCreationFlag
    flag = flags.STRONGLY_TYPED if hasattr(flags, "STRONGLY_TYPED") else flags.EXPLICIT_BATCH
    network = builder.create_network(1 << int(flag))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(model)):
        refused = [parser.get_error(index) for index in range(parser.num_errors)]
        return Outcome("parsing", tuple(Refusal(error.node(), error.desc()) for error in refused))

    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    holding_sizes = tuple(tensor.name for tensor in inputs if tensor.is_shape_tensor)
    if holding_sizes:
        return Outcome("parsing", inputs_holding_sizes=holding_sizes)

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # its 10 bits would hide a fault as large as float16's rounding
    if not _has_gpu():
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    if profile:
        ranges = builder.create_optimization_profile()
        for name, shapes in profile.items():
            ranges.set_shape(name, *shapes)
        config.add_optimization_profile(ranges)
    built = builder.build_serialized_network(network, config)
    if built is None or any(_BAD_RANGE in message for message in errors):
        return Outcome("building", (Refusal(None, errors[-1] if errors else "It gave no reason."),))
    can_run = _has_gpu() and find_spec("polygraphy") is not None
    if can_run:
        engine.write_bytes(built)
    return Outcome("building", can_run=can_run)


def run(engine: Path, calls: Sequence[Feeds]) -> list[Results]:
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(_is_for_rtx()))
    from polygraphy.backend.trt import TrtRunner, engine_from_bytes

    results = []
    with TrtRunner(engine_from_bytes(engine.read_bytes())) as runner:
        bindings = runner.get_input_metadata(use_numpy_dtypes=True)
        for feeds in calls:
            # TensorRT 8 binds int64 as int32.
            typed = {name: feeds[name].astype(binding.dtype) for name, binding in bindings.items()}
            results.append({name: value.copy() for name, value in runner.infer(typed).items()})
    return results
