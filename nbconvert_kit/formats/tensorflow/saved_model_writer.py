"""Writes saved_model.pb and variables/. Every SavedModel that the toolkit makes comes from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.tensorflow.job import write_checkpoint
from nbconvert_kit.formats.tensorflow.rewiring import fresh_scope, table_fillers
from nbconvert_kit.formats.tensorflow.saver import Saver, saver_for
from nbconvert_kit.formats.tensorflow.serializing import Spelling, graph_def
from nbconvert_kit.hub.tensorflow.attributes import write_shape
from nbconvert_kit.hub.tensorflow.dtypes import CODES
from nbconvert_kit.hub.tensorflow.graph import VARIABLES, Graph, Op, Shape, fresh
from nbconvert_kit.hub.tensorflow.op_signatures import dtype_of
from nbconvert_kit.hub.tensorflow.proto import Message, SavedModel, VariableDef

TAGS = ("serve",)
CHECKPOINT = "variables/variables"
"""The prefix of the weights' files in a SavedModel's folder."""

Ends = Mapping[str, TensorSpec]
"""For each key of a signature's inputs or outputs, the tensor behind it."""


@dataclass(frozen=True)
class ObjectGraph:
    """What TensorFlow 2 adds to a SavedModel, so that Python gets objects and not only a graph."""

    keys: Mapping[str, str]
    """Each variable's key in the checkpoint."""
    constants: Mapping[str, Array]
    """The checkpoint's other entries."""
    describe: Callable[[Message], None]
    """Completes the MetaGraphDef."""


def write_saved_model(
    folder: Path,
    graph: Graph,
    signatures: Mapping[str, tuple[Ends, Ends]],
    objects: ObjectGraph | None = None,
) -> None:
    """A signature is its inputs and outputs. The values of the graph's variables go into the checkpoint."""
    (folder / "variables").mkdir(parents=True)
    model = SavedModel(saved_model_schema_version=1)
    meta = model.meta_graphs.add()
    meta.meta_info_def.tags.extend(TAGS)
    graph = _with_table_setup(graph, meta)
    graph = _with_checkpoint(graph, meta, folder, objects)
    graph_def(graph, meta.graph_def)
    for name, (inputs, outputs) in signatures.items():
        _write_signature(meta.signature_def[name], graph, inputs, outputs)
    if objects:
        objects.describe(meta)
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())


def _with_table_setup(graph: Graph, meta: Message) -> Graph:
    fillers = table_fillers(graph, graph.ops)
    if not fillers:
        return graph
    setup = Op(fresh("fill_tables", graph.ops), "NoOp", controls=tuple(fillers))
    meta.collection_def["saved_model_main_op"].node_list.value.append(setup.name)
    return graph.changed([setup])


def _with_checkpoint(graph: Graph, meta: Message, folder: Path, objects: ObjectGraph | None) -> Graph:
    """Write the checkpoint, add the saver that restores it, and tell `meta` about that."""
    variables = [op for op in graph.of_kind(VARIABLES) if op.weight is not None]
    if not variables and not objects:
        return graph
    spelling = Spelling(graph)
    keys = objects.keys if objects else {op.name: spelling.op(op.name) for op in variables}
    constants = objects.constants if objects else {}
    by_key = {keys[op.name]: op for op in variables}
    write_checkpoint({**constants, **{key: op.weight for key, op in by_key.items()}}, folder / CHECKPOINT)

    saver = saver_for(fresh_scope("saver", graph), by_key, constants)
    meta.saver_def.version = meta.saver_def.V2
    meta.saver_def.filename_tensor_name = f"{saver.filename}:0"
    meta.saver_def.save_tensor_name = f"{saver.saved}:0"
    meta.saver_def.restore_op_name = saver.restored
    if not objects:
        _list_variables(meta, variables, saver, spelling)
    return graph.changed(saver.ops)


def _list_variables(meta: Message, variables: list[Op], saver: Saver, spelling: Spelling) -> None:
    """Without objects, this collection is how Python knows to give each loaded copy variables of its own."""
    for variable in variables:
        definition = VariableDef(
            variable_name=spelling.tensor(variable.name),
            snapshot_name=f"{saver.reads[variable.name]}:0",
            initializer_name=saver.assignments[variable.name],
            is_resource=variable.kind == "VarHandleOp",
        )
        meta.collection_def["variables"].bytes_list.value.append(definition.SerializeToString())


def _write_signature(signature: Message, graph: Graph, inputs: Ends, outputs: Ends) -> None:
    signature.method_name = "tensorflow/serving/predict"
    spelling = Spelling(graph)
    for infos, ends in ((signature.inputs, inputs), (signature.outputs, outputs)):
        for key, spec in ends.items():
            infos[key].name = spelling.tensor(spec.name)
            dtype = dtype_of(graph, spec.name)
            if dtype is not None:
                infos[key].dtype = CODES[dtype]
            write_shape(infos[key].tensor_shape, Shape.of(spec.shape))
