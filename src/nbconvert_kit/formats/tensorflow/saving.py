"""Writes a graph as a GraphDef or a SavedModel that stock TensorFlow runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.tensorflow.attributes import write_shape
from nbconvert_kit.formats.tensorflow.dtypes import CODES
from nbconvert_kit.formats.tensorflow.graph import SAVED_VALUE, VARIABLES, Graph, Op, Shape, fresh
from nbconvert_kit.formats.tensorflow.proto import SavedModel
from nbconvert_kit.formats.tensorflow.repair.variables import freezable, frozen
from nbconvert_kit.formats.tensorflow.serializing import Spelling, graph_def
from nbconvert_kit.formats.tensorflow.signatures import dtype_of
from nbconvert_kit.formats.tensorflow.surgery import table_fillers, trimmed


def is_graph_file(path: Path) -> bool:
    return path.suffix.lower() in (".pb", ".pbtxt")


def save(graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], path: Path) -> None:
    if any(SAVED_VALUE in op.attrs for op in graph.of_kind(VARIABLES)):
        graph = _frozen(trimmed(graph, [spec.name for spec in (*inputs, *outputs)]), outputs)
    if path.suffix.lower() == ".pbtxt":
        path.write_text(str(graph_def(graph)), encoding="utf-8")
    elif is_graph_file(path):
        path.write_bytes(graph_def(graph).SerializeToString())
    else:
        (path / "variables").mkdir(parents=True)
        (path / "saved_model.pb").write_bytes(_saved_model(graph, inputs, outputs).SerializeToString())


def _frozen(graph: Graph, outputs: Sequence[TensorSpec]) -> Graph:
    graph = frozen(graph, freezable(graph, [spec.name for spec in outputs]))
    if state := [op.name for op in graph.of_kind(VARIABLES) if SAVED_VALUE in op.attrs]:
        raise ModelError(
            f"Each run changes {listed(state)}, and a saved graph holds only constants. "
            "Make that state an input and an output first: model.patch(nk.fixes.expose_state())."
        )
    return graph


def _saved_model(graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Any:
    model = SavedModel(saved_model_schema_version=1)
    meta = model.meta_graphs.add()
    meta.meta_info_def.tags.append("serve")
    if fillers := table_fillers(graph, set(graph.ops)):
        graph = graph.changed([start := Op(fresh("fill_tables", graph.ops), "NoOp", controls=tuple(fillers))])
        meta.collection_def["saved_model_main_op"].node_list.value.append(start.name)
    graph_def(graph, meta.graph_def)
    signature, spelling = meta.signature_def["serving_default"], Spelling(graph)
    signature.method_name = "tensorflow/serving/predict"
    for infos, specs in ((signature.inputs, inputs), (signature.outputs, outputs)):
        for spec in specs:
            info = infos[spec.name]
            info.name, info.dtype = spelling.tensor(spec.name), CODES.get(dtype_of(graph, spec.name), 0)  # type: ignore[arg-type]
            write_shape(
                info.tensor_shape,
                Shape.of(spec.shape),
            )
    return model
