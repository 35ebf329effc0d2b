"""Runs generated code in PyTorch, in a worker."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from nbconvert_kit.codegen.code_file import CodeRuntime
from nbconvert_kit.core.runtime import Call, Result
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.formats.torch.code_file import TorchCode
from nbconvert_kit.formats.torch.workers import PYTORCH

if TYPE_CHECKING:
    from nbconvert_kit.formats.torch import code_worker as worker
else:
    worker = PYTORCH.module("formats.torch.code_worker")


class TorchCodeRuntime(CodeRuntime):
    def __init__(self, file: TorchCode) -> None:
        super().__init__("PyTorch", file, worker, PYTORCH.start)

    def drive(self, driver: Callable[[Call], Result]) -> Result:
        return worker.drive(self._file.script(), driver)

    def latency(self, feeds: Feeds) -> float:
        return worker.latency(self._file.script(), feeds)
