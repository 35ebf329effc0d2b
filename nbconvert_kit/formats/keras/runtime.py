"""Runs a model in Keras."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbconvert_kit.core.runtime import Runtime
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.formats.keras.model import KerasFile
from nbconvert_kit.formats.keras.workers import KERAS, worker

if TYPE_CHECKING:
    from nbconvert_kit.formats.keras.code_file import KerasCode


def start() -> None:
    KERAS.start()


def runtime_for(file: KerasFile | KerasCode) -> Runtime:
    return KerasRuntime(file) if isinstance(file, KerasFile) else file.runtime


class KerasRuntime(Runtime):
    title = "Keras"

    def __init__(self, file: KerasFile) -> None:
        self._file = file
        self._outputs = tuple(file.architecture.outputs)

    def start(self) -> None:
        start()

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        return self._predict(calls, resets=True)

    def run_steps(self, calls: Sequence[Feeds]) -> list[Results]:
        return self._predict(calls, resets=False)

    def _predict(self, calls: Sequence[Feeds], *, resets: bool) -> list[Results]:
        saved = self._file.as_saved()
        arrays = [self._in_order(feeds) for feeds in calls]
        rows = worker.predict(self._file.recipe_for(saved), arrays, resets=resets)
        return [dict(zip(self._outputs, row, strict=True)) for row in rows]

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        arrays = [self._in_order(feeds) for feeds in calls]
        wanted = tuple(tensors or self._outputs)
        return worker.run(self._file.recipe, self._file.inputs, arrays, self._outputs, wanted)

    def latency(self, feeds: Feeds) -> float:
        return worker.latency(self._file.recipe, self._in_order(feeds), self._outputs)

    def _in_order(self, feeds: Feeds) -> list[Array]:
        return [feeds[spec.name] for spec in self._file.inputs]
