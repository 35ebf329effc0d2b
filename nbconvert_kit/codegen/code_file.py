"""A model that is source code, and what runs it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol, Self

from nbconvert_kit.codegen.files import SourceCode
from nbconvert_kit.codegen.graph_view import GraphView
from nbconvert_kit.codegen.interface import Specs
from nbconvert_kit.codegen.running import Script, as_module
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.runtime import Runtime
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering.graph import Graph


class CodeFile(ModelFile):
    """Runs as its code does. Its outline is that of the lowered graph that the code was written from."""

    def __init__(self, source: OnnxFile, inputs: Specs, outputs: Specs, code: SourceCode) -> None:
        self.source, self.code = source, code
        self._inputs, self._outputs = inputs, outputs
        self._probes: dict[tuple[str, ...], SourceCode] = {}

    @classmethod
    def of(cls, source: OnnxFile, graph: Graph, inputs: Specs, outputs: Specs) -> Self:
        file = cls(source, inputs, outputs, cls.written(graph, inputs, outputs))
        file.view = GraphView(graph, inputs, outputs)
        return file

    @staticmethod
    @abstractmethod
    def lowered(source: OnnxFile) -> Graph: ...

    @staticmethod
    @abstractmethod
    def written(graph: Graph, inputs: Specs, outputs: Specs) -> SourceCode: ...

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.source, self._inputs, self._outputs, self.code)

    @property
    def inputs(self) -> Specs:
        return self._inputs

    @property
    def outputs(self) -> Specs:
        return self._outputs

    @property
    def size(self) -> int:
        return self.code.size

    @cached_property
    def view(self) -> GraphView:
        return GraphView(self.lowered(self.source), self._inputs, self._outputs)

    @property
    def outline(self) -> Outline:
        return self.view.outline

    def weight(self, name: str) -> Array:
        data = self.view.values[name].data
        assert data is not None, "the outline lists it as a weight"
        return data

    def native(self) -> object:
        weights = self.code.weights.path
        return as_module(self.code.text, weights.with_suffix(".py")).load(weights)

    def save(self, path: Path) -> None:
        self.code.save(path)

    def script(self, tensors: Sequence[str] | None = None) -> Script:
        """Its own code or, for inner `tensors`, the code of the same graph with those as its outputs."""
        names = tuple(spec.name for spec in self._outputs)
        code = self.code
        if not set(tensors or ()) <= set(names):
            names = tuple(resolve(name, self.view.values, "tensor") for name in tensors or ())
            code = self._probe(names)
        return Script(code.text, code.weights.path, tuple(spec.name for spec in self._inputs), names)

    def _probe(self, tensors: tuple[str, ...]) -> SourceCode:
        if tensors not in self._probes:  # only the last is kept: a check asks for the same ones again
            graph = Graph(self.view.graph.inputs, [self.view.values[name] for name in tensors])
            self._probes = {tensors: self.written(graph, self._inputs, self.outline.specs(tensors))}
        return self._probes[tensors]


class ScriptRunner(Protocol):
    """A worker's module."""

    def run(self, script: Script, calls: Sequence[Feeds], /) -> list[Results]: ...


class CodeRuntime(Runtime):
    def __init__(self, title: str, file: CodeFile, worker: ScriptRunner, start: Callable[[], object]) -> None:
        self.title, self._file, self._worker, self._start = title, file, worker, start

    def start(self) -> None:
        self._start()

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        return self.run(calls)

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        rows = self._worker.run(self._file.script(tensors), calls)
        return [{name: results[name] for name in tensors or results} for results in rows]
