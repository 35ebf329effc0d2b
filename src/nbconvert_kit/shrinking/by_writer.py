"""Lower precisions for a target whose writer makes them itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nbconvert_kit.core.artifact import Request, Translation
from nbconvert_kit.formats.onnx.file import OnnxFile
from nbconvert_kit.shrinking.onnx_facts import Facts
from nbconvert_kit.shrinking.plans import Layer, Level, Plan, Shrinker

LEVELS = {"int8": Level.INT8, "int8-weights": Level.STORED_INT8, "float16": Level.FLOAT16}


class WriterShrinker(Shrinker):
    def __init__(
        self, source: OnnxFile, request: Request, write: Callable[[Request], Translation[Any]]
    ) -> None:
        self._facts = Facts(source, request.calibration)
        self._request = request
        self._write = write
        self.ladders = {request.precision: (LEVELS.get(request.precision, Level.STORED_INT8), Level.FLOAT32)}

    @property
    def layers(self) -> Sequence[Layer]:
        return self._facts.layers

    def overflowing(self) -> set[str]:
        return self._facts.overflowing()

    def write(self, plan: Plan) -> Translation[Any]:
        kept = [layer for layer in self.layers if plan[layer.name] is Level.FLOAT32]
        if len(kept) == len(self.layers):
            return self._write(replace(self._request, precision="float32"))
        names = frozenset(name for layer in kept for name in layer.sources)
        return self._write(replace(self._request, keep_float32=names))
