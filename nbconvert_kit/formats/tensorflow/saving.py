"""Saves a loaded or edited graph, with its variables frozen, as a GraphDef or a SavedModel."""

from collections.abc import Sequence
from pathlib import Path

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.tensorflow import serializing
from nbconvert_kit.formats.tensorflow.repair.variables import freezable, frozen
from nbconvert_kit.formats.tensorflow.rewiring import fresh_scope, trimmed
from nbconvert_kit.formats.tensorflow.saved_model_writer import write_saved_model
from nbconvert_kit.hub.tensorflow.attributes import is_large
from nbconvert_kit.hub.tensorflow.graph import VARIABLES, Graph, Op, variable

Specs = Sequence[TensorSpec]


def is_graph_file(path: Path) -> bool:
    return path.suffix.lower() in (".pb", ".pbtxt")


def valued_variables(graph: Graph) -> list[Op]:
    return [op for op in graph.of_kind(VARIABLES) if op.weight is not None]


def as_saved(graph: Graph, inputs: Specs, outputs: Specs) -> Graph:
    """The graph that `save` writes: every variable is a constant, unless each run changes it."""
    if not valued_variables(graph):
        return graph
    graph = trimmed(graph, [spec.name for spec in (*inputs, *outputs)])
    return frozen(graph, freezable(graph, [spec.name for spec in outputs]))


def save(graph: Graph, inputs: Specs, outputs: Specs, path: Path) -> None:
    graph = as_saved(graph, inputs, outputs)
    if is_graph_file(path):
        _write_graph_file(graph, path)
        return
    if not serializing.fits_in_proto(graph):
        graph = with_large_constants_as_variables(graph)
    ends = {spec.name: spec for spec in inputs}, {spec.name: spec for spec in outputs}
    write_saved_model(path, graph, {DEFAULT_SIGNATURE: ends})


def _write_graph_file(graph: Graph, path: Path) -> None:
    state = [op.name for op in valued_variables(graph)]
    if state:
        raise ModelError(
            f"Each run changes {listed(state)}, and a GraphDef holds only constants. "
            f'Save it under a name without "{path.suffix}", as a SavedModel.'
        )
    if path.suffix.lower() == ".pbtxt":
        from google.protobuf import text_format

        # Not str(), which in protobuf 5 leaves backslashes and quotes in the weights unescaped.
        path.write_text(text_format.MessageToString(serializing.graph_def(graph)), encoding="utf-8")
    else:
        path.write_bytes(serializing.serialized(graph))


def with_large_constants_as_variables(graph: Graph) -> Graph:
    scope = fresh_scope("weights", graph)
    spelling = serializing.Spelling(graph)
    ops = []
    for op in graph.of_kind({"Const"}):
        if not op.controls and is_large(op.weight):
            handle = variable(f"{scope}/{spelling.op(op.name)}", op.weight)
            ops += [handle, Op(op.name, "ReadVariableOp", (handle.name,), {"dtype": op.weight.dtype})]
    return graph.changed(ops)
