"""Runs a module in PyTorch, in the user's own process."""

from collections.abc import Sequence
from functools import partial

from nbconvert_kit.core import heap
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.runtime import Runtime
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.formats.torch import calling
from nbconvert_kit.formats.torch.model import TorchModule


class PyTorchRuntime(Runtime):
    title = "PyTorch"

    def __init__(self, file: TorchModule) -> None:
        self._file = file

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        """A live module has no saved form, so it is its own."""
        return self.run(calls)

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        names = [spec.name for spec in self._file.outputs]
        if not set(tensors or ()) <= set(names):
            raise ModelError("Only the outputs of a PyTorch module can be read.")
        file = self._file
        run = partial(calling.run, file.native(), file.call, copies_weights=file.copies_weights)
        results = list(map(run, calls))
        heap.trim()
        return [{name: result[name] for name in tensors or names} for result in results]
