"""A Keras file as a TensorFlow graph, through which it is cut, edited and translated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.formats.keras.workers import worker
from nbconvert_kit.formats.tensorflow import format as tensorflow
from nbconvert_kit.formats.tensorflow.model import TensorFlowGraph

if TYPE_CHECKING:
    from nbconvert_kit.formats.keras.model import KerasFile


@dataclass(frozen=True)
class Trace:
    graph: TensorFlowGraph
    names: dict[str, str]
    """The name in the graph of each layer's result."""


def trace(file: KerasFile, *, fused_layers: bool = False, allow_tables: bool = False) -> Trace:
    """`fused_layers` gives a graph that can only be translated, and `allow_tables` one that must be cut."""
    folder = Blob()
    outputs = tuple(file.architecture.outputs)
    names = worker.write_trace(
        file.recipe, folder.path, file.inputs, outputs, fused_layers=fused_layers, allow_tables=allow_tables
    )
    return Trace(tensorflow.load.open_trace(folder), names)


@cached
def plain_trace(file: KerasFile) -> Trace:
    return trace(file)
