"""A PyTorch model is a user's module or code that we wrote. This hands each to what runs or translates it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbconvert_kit.core.lazy import lazy_modules
from nbconvert_kit.core.runtime import Runtime
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.formats.torch.model import TorchModule
from nbconvert_kit.formats.torch.workers import PYTORCH

if TYPE_CHECKING:
    from nbconvert_kit.formats.torch import code_runtime, code_to_onnx, runtime
    from nbconvert_kit.formats.torch.code_file import TorchCode
    from nbconvert_kit.hub.model import OnnxFile
else:
    code_runtime, code_to_onnx, runtime = lazy_modules(__package__, "code_runtime", "code_to_onnx", "runtime")


def start() -> None:
    """For code that is about to be written. A user's module runs in their own process."""
    PYTORCH.start()


def runtime_for(file: TorchModule | TorchCode) -> Runtime:
    if isinstance(file, TorchModule):
        return runtime.PyTorchRuntime(file)
    return code_runtime.TorchCodeRuntime(file)


def to_onnx(file: TorchModule | TorchCode, *, trainable: bool) -> Translation[OnnxFile]:
    if isinstance(file, TorchModule):
        return Translation(file.onnx)  # it was exported when it was loaded
    return code_to_onnx.to_onnx(file)
