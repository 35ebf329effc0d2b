"""The processes that hold onnxruntime and ONNX's own C++ tools."""

from typing import Any

from nbconvert_kit.worker import Worker

WORKER = Worker("onnxruntime", "formats.onnx.runtime")
_TOOLCHAIN = Worker("ONNX", "formats.onnx.toolchain")


def toolchain(function: str, *args: Any) -> Any:
    return _TOOLCHAIN.call(f"formats.onnx.toolchain:{function}", *args)
