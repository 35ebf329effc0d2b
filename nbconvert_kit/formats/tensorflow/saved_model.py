"""Reads a SavedModel's folder."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.formats.tensorflow import locating, saved_functions, shared_state, signatures
from nbconvert_kit.formats.tensorflow.assembling import Tensors, assembled, output_name
from nbconvert_kit.formats.tensorflow.checkpoint import Checkpoint, saved_values, with_values
from nbconvert_kit.formats.tensorflow.inlining import inline_calls
from nbconvert_kit.formats.tensorflow.model import (
    OtherSignature,
    SavedSignature,
    SignatureEnd,
    Source,
    TensorFlowGraph,
)
from nbconvert_kit.formats.tensorflow.parsing import functions_from, graph_from, parse
from nbconvert_kit.formats.tensorflow.rewiring import trimmed
from nbconvert_kit.formats.tensorflow.saved_model_writer import CHECKPOINT, TAGS
from nbconvert_kit.hub.tensorflow import proto
from nbconvert_kit.hub.tensorflow.graph import VARIABLES, Graph, Op, tensor_name
from nbconvert_kit.hub.tensorflow.proto import Message
from nbconvert_kit.hub.tensorflow.stored import Shard

_SETUP_SIGNATURE = "__saved_model_init_op"
_SETUP_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


def open_saved_model(
    folder: Blob,
    signature: str | None = None,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    *,
    state: Collection[str] | None = None,
) -> TensorFlowGraph:
    """A signature's inputs and outputs have no order: `inputs` and `outputs` give one, or it is by name.

    With `state`, that of all signatures, the chosen one stays one of several.
    """
    shard, metas = _meta_graphs(folder)
    meta = min(metas, key=lambda meta: _preference(meta, signature))
    names = signatures.names_in(meta)
    name = signatures.chosen_name(names, signature) if names else None
    if name is None:
        return _without_signature(folder, shard, meta, signature)
    input_tensors = _ordered(signatures.tensors_of(meta.signature_def[name].inputs), inputs)
    output_tensors = _ordered(signatures.tensors_of(meta.signature_def[name].outputs), outputs)

    graph, restoring = _graphs(meta, shard, [*input_tensors.values(), *output_tensors.values()])
    graph = _restored(graph, restoring, folder)
    is_servable = not _lacks_values(graph)
    checkpoint = None if is_servable else _checkpoint_in(folder)
    if checkpoint and meta.HasField("object_graph_def"):
        graph = with_values(graph, saved_functions.signature_values(meta, name, checkpoint))

    saved = SavedSignature(
        folder,
        tags=tuple(meta.meta_info_def.tags),
        name=name,
        inputs={key: _end(key, tensor) for key, tensor in input_tensors.items()},
        outputs={
            output_name(key, tensor, input_tensors): _end(key, tensor)
            for key, tensor in output_tensors.items()
        },
        is_servable=is_servable,
        filename_tensor=meta.saver_def.filename_tensor_name,
        restore_op=meta.saver_def.restore_op_name,
        trainable={node.variable.name for node in meta.object_graph_def.nodes if node.variable.trainable},
    )
    # For another signature than the default one, a copy of the folder would not be this model.
    size = folder.size if signature in (None, DEFAULT_SIGNATURE) else None
    source = Source("SavedModel", size, signature_name=name, saved_signature=saved)
    model = assembled(graph, source, input_tensors, output_tensors)
    if state is not None:
        return shared_state.sharing(model, state, folder.name)
    if signature is not None:
        return shared_state.alone(model, shared_state.state_in(meta, shard) if len(names) > 1 else ())
    interfaces = signatures.other_signatures(meta, shard, name)
    state = shared_state.state_in(meta, shard) if interfaces else ()
    others = {
        key: OtherSignature(interface, partial(open_saved_model, folder, key, state=state))
        for key, interface in interfaces.items()
    }
    model = replace(model, source=replace(model.source, other_signatures=others))
    return shared_state.sharing(model, state, folder.name)


def _meta_graphs(folder: Blob) -> tuple[Shard, Sequence[Message]]:
    file = locating.saved_model_file(folder.path)
    assert file, "it was recognised by this file"
    shard = Shard(folder, file.name)
    return shard, parse(proto.SavedModel(), shard).meta_graphs


def _preference(meta: Message, signature: str | None) -> tuple[bool, bool]:
    """Least for the graph that has the wanted signature, and then for the one meant for serving."""
    return (signature or "") not in meta.signature_def, tuple(meta.meta_info_def.tags) != TAGS


def _ordered(tensors: Tensors, order: Sequence[str]) -> Tensors:
    return {key: tensors[key] for key in (*order, *tensors)}


def _end(key: str, tensor: str) -> SignatureEnd:
    return SignatureEnd(key, tensor if ":" in tensor else f"{tensor}:0")


def _without_signature(folder: Blob, shard: Shard, meta: Message, wanted: str | None) -> TensorFlowGraph:
    if meta.HasField("object_graph_def"):
        function = saved_functions.root_function(meta, shard, _checkpoint_in(folder), wanted)
        return assembled(function.graph, Source("SavedModel"), function.inputs, function.outputs)
    signatures.chosen_name([], wanted)  # refuses any
    graph = inline_calls(graph_from(meta.graph_def, shard))
    return assembled(_restored(graph, graph, folder), Source("SavedModel", folder.size), {}, {})


def _graphs(meta: Message, shard: Shard, ends: Sequence[str]) -> tuple[Graph, Graph]:
    """The graph that computes a signature, and one that restores its variables."""
    if not meta.HasField("object_graph_def"):
        graph = inline_calls(graph_from(meta.graph_def, shard))
        return graph, graph
    # In TensorFlow 2 the main graph only calls functions: one for each signature, to save, and to restore.
    serving_roots = [*ends, *_setup_nodes(meta)]
    restoring_roots = [meta.saver_def.restore_op_name]
    main = graph_from(meta.graph_def, shard, serving_roots + restoring_roots)
    serving = inline_calls(main.pruned(serving_roots))
    return trimmed(serving, ends), inline_calls(main.pruned(restoring_roots))


def _setup_nodes(meta: Message) -> list[str]:
    """What a loader runs once the variables are restored, mostly to fill lookup tables."""
    nodes = []
    if _SETUP_SIGNATURE in meta.signature_def:
        nodes += [info.name for info in meta.signature_def[_SETUP_SIGNATURE].outputs.values()]
    for key in _SETUP_COLLECTIONS:
        if key in meta.collection_def:
            nodes += meta.collection_def[key].node_list.value
    if "local_variables" in meta.collection_def:
        for content in meta.collection_def["local_variables"].bytes_list.value:
            nodes.append(proto.VariableDef.FromString(content).initializer_name)
    return [tensor_name(node) for node in nodes]


def _checkpoint_in(folder: Blob) -> Checkpoint | None:
    return Checkpoint(folder, CHECKPOINT) if (folder.path / f"{CHECKPOINT}.index").is_file() else None


def _restored(graph: Graph, restoring: Graph, folder: Blob) -> Graph:
    checkpoint = _checkpoint_in(folder) if graph.of_kind(VARIABLES) else None
    return with_values(graph, saved_values(restoring, checkpoint)) if checkpoint else graph


def _lacks_values(graph: Graph) -> bool:
    return any(op.weight is None for op in graph.of_kind(VARIABLES))


def ops_run_by_loader(saved: SavedSignature, *, with_objects: bool) -> Iterator[Op]:
    """All that TensorFlow may run to open the folder and call the signature, but for reading its checkpoint.

    Python's loader also rebuilds the saved objects, any of whose functions it may then call.
    """
    shard, metas = _meta_graphs(saved.folder)
    for meta in metas:
        if set(meta.meta_info_def.tags) != set(saved.tags):
            continue
        outputs = [tensor_name(end.tensor) for end in saved.outputs.values()]
        roots = [*outputs, *_setup_nodes(meta), tensor_name(meta.saver_def.restore_op_name)]
        graph = inline_calls(graph_from(meta.graph_def, shard, roots))
        filename = graph.behind(tensor_name(meta.saver_def.filename_tensor_name))
        for op in graph.ops.values():
            reads_checkpoint = op.kind == "RestoreV2" and [*map(graph.behind, op.inputs[:1])] == [filename]
            if not reads_checkpoint:
                yield op
        functions = dict(graph.called)
        if with_objects:
            functions |= functions_from(meta.graph_def, shard, meta.object_graph_def.concrete_functions)
        for function in functions.values():
            yield from function.ops.values()
