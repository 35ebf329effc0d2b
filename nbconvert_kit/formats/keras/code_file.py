"""A Keras model as source code."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.codegen import interface
from nbconvert_kit.codegen.code_file import CodeFile, CodeRuntime
from nbconvert_kit.codegen.files import SourceCode
from nbconvert_kit.codegen.interface import Specs
from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.formats.keras import write
from nbconvert_kit.formats.keras.from_graph.script import draft
from nbconvert_kit.formats.keras.workers import KERAS
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import naming
from nbconvert_kit.lowering.graph import Graph

if TYPE_CHECKING:
    from nbconvert_kit.formats.keras import code_worker as worker
else:
    worker = KERAS.module("formats.keras.code_worker")


class KerasCode(CodeFile):
    """It lives only while it is checked and saved. The Model stays the `.keras` file."""

    format = "keras"

    @staticmethod
    def lowered(source: OnnxFile) -> Graph:
        return write.lower(source)[0]

    @staticmethod
    def written(graph: Graph, inputs: Specs, outputs: Specs) -> SourceCode:
        names = naming.accepted(outputs, write.INTERFACE_NAME, [spec.name for spec in inputs])
        text, weights = draft(graph, inputs, _renamed(outputs, names))
        blob = Blob(".npz")
        np.savez(blob.path, **weights)  # type: ignore[arg-type]
        return SourceCode(text, blob)

    @property
    def runtime(self) -> CodeRuntime:
        return CodeRuntime("Keras", self, worker, KERAS.start)


def as_code(source: OnnxFile) -> KerasCode:
    graph = KerasCode.lowered(source)
    return KerasCode.of(source, graph, *_interface(graph, source))


def text_of(source: OnnxFile) -> str:
    """The code alone, with no weights written."""
    graph = KerasCode.lowered(source)
    return draft(graph, *_interface(graph, source)).text


def _interface(graph: Graph, source: OnnxFile) -> tuple[Specs, Specs]:
    inputs, outputs = map(_renamed, interface.specs_of(graph, source), write.interface_names(source))
    return inputs, outputs


def _renamed(specs: Specs, names: list[str]) -> Specs:
    return tuple(replace(spec, name=name) for spec, name in zip(specs, names, strict=True))
