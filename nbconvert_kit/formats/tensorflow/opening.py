"""From TensorFlow's files to a model that has its own copy of them."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.formats.tensorflow import locating, shared_state, signatures
from nbconvert_kit.formats.tensorflow.assembling import assembled
from nbconvert_kit.formats.tensorflow.checkpoint import Checkpoint, saved_values, with_values
from nbconvert_kit.formats.tensorflow.inlining import inline_calls
from nbconvert_kit.formats.tensorflow.model import OtherSignature, Source, TensorFlowGraph
from nbconvert_kit.formats.tensorflow.parsing import graph_from, parse
from nbconvert_kit.formats.tensorflow.saved_model import open_saved_model
from nbconvert_kit.hub.tensorflow import proto
from nbconvert_kit.hub.tensorflow.graph import Graph
from nbconvert_kit.hub.tensorflow.stored import Shard

_SAVED_MODEL_PARTS = ("variables", "assets", "assets.extra", "fingerprint.pb", "keras_metadata.pb")
NO_CHECKPOINT = (
    "checkpoint= goes with a GraphDef or a .meta file, and this model has weights of its own. "
    "To use others, restore them in TensorFlow and pass the result to nk.load."
)


def open_path(path: Path, signature: str | None, index: Path | None) -> TensorFlowGraph:
    """`index` is that of a checkpoint which the user has chosen."""
    main = locating.main_file(path)
    if main.is_dir():
        path = main
    kind = "SavedModel" if path.is_dir() else locating.kind_of(path)
    if kind == "SavedModel":
        if index:
            raise ModelError(NO_CHECKPOINT)
        return open_saved_model(_copied_saved_model(path), signature)
    if kind == "GraphDef":
        return _open_graph_def(path, signature, index)
    meta, index = _meta_graph_and_index(path, index)
    return _open_meta_graph(meta, signature, index)


def _open_graph_def(path: Path, signature: str | None, index: Path | None) -> TensorFlowGraph:
    signatures.chosen_name([], signature)  # refuses any
    shard = Shard(Blob.copy_of(path))
    graph = inline_calls(graph_from(parse(proto.GraphDef(), shard), shard))
    graph, checkpoint_size = restored(graph, index) if index else (graph, 0)
    return assembled(graph, Source("GraphDef", shard.blob.size + checkpoint_size), {}, {})


def _open_meta_graph(path: Path, signature: str | None, index: Path | None) -> TensorFlowGraph:
    shard = Shard(Blob.copy_of(path))
    meta = parse(proto.MetaGraphDef(), shard)
    graph = inline_calls(graph_from(meta.graph_def, shard))
    graph, checkpoint_size = restored(graph, index) if index else (graph, 0)
    source = Source("checkpoint" if index else "MetaGraphDef", shard.blob.size + checkpoint_size)
    name = signatures.chosen_name(signatures.names_in(meta), signature)
    if name is None:
        return assembled(graph, source, {}, {})
    source = replace(source, signature_name=name)
    state = shared_state.state_in(meta, shard) if len(signatures.names_in(meta)) > 1 else []
    if signature is not None:
        return shared_state.alone(_with_ends(graph, source, meta.signature_def[name]), state)
    opener = partial(_one_of_several, graph, source, state, shard.blob.name)
    others = {
        key: OtherSignature(interface, partial(opener, meta.signature_def[key]))
        for key, interface in signatures.other_signatures(meta, shard, name).items()
    }
    model = opener(meta.signature_def[name])
    return replace(model, source=replace(model.source, other_signatures=others))


def _one_of_several(
    graph: Graph, source: Source, state: list[str], origin: str, signature_def: proto.Message
) -> TensorFlowGraph:
    return shared_state.sharing(_with_ends(graph, source, signature_def), state, origin)


def _with_ends(graph: Graph, source: Source, signature_def: proto.Message) -> TensorFlowGraph:
    inputs = signatures.tensors_of(signature_def.inputs)
    outputs = signatures.tensors_of(signature_def.outputs)
    return assembled(graph, source, inputs, outputs)


def _meta_graph_and_index(path: Path, chosen: Path | None) -> tuple[Path, Path | None]:
    meta, index = locating.checkpoint_files(path)
    if index and index.suffix.lower() != ".index" and index.stat().st_size and not locating.shards(index):
        raise ModelError(
            f"{index.name} is a checkpoint's index without its shards, or a checkpoint from before "
            "TensorFlow 0.12. Open the whole folder, or save the weights again with tf.train.Saver."
        )
    if meta is None:
        problem = (
            "holds weights but no architecture" if index else "belongs to a checkpoint that is not beside it"
        )
        raise ModelError(
            f"{path.name} {problem}. A TF1 checkpoint needs its .meta, .index and .data files together. For "
            "TF2 or Keras weights, build the model in Python, restore them, and pass that model to nk.load."
        )
    if not (chosen or index) and locating.shards(meta):
        raise ModelError(
            f"The checkpoint's {locating.prefix_of(meta)}.index is missing. Put it beside {meta.name}."
        )
    return meta, chosen or index


def restored(graph: Graph, index: Path) -> tuple[Graph, int]:
    """The graph with the checkpoint's values, and the checkpoint's size."""
    folder = Blob.empty_folder()
    prefix = locating.prefix_of(index)
    for file in (index, *locating.shards(index)):
        ending = file.name[len(prefix) :].lower()
        shutil.copyfile(file, folder.path / (prefix + ending))
    return with_values(graph, saved_values(graph, Checkpoint(folder, prefix))), folder.size


def _copied_saved_model(path: Path) -> Blob:
    """Only its own parts: a saved_model.pb can lie in a folder full of other things."""
    file = locating.saved_model_file(path) if path.is_dir() else path
    assert file, "it was recognised by this file"
    blob = Blob.empty_folder()
    shutil.copyfile(file, blob.path / ("saved_model.pbtxt" if locating.is_text(file) else "saved_model.pb"))
    for name in _SAVED_MODEL_PARTS:
        part = locating.entry(file.parent, name)
        if part:
            copy = Blob.copy_of(part)
            copy.path.rename(blob.path / name)
    return blob
