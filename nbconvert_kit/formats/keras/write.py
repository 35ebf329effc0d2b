"""Keras 3 as a target: a functional model of stock layers and operations."""

import json
from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.formats.keras import storage, versions
from nbconvert_kit.formats.keras.from_graph.layers import LAYERS
from nbconvert_kit.formats.keras.from_graph.operators import OPERATORS
from nbconvert_kit.formats.keras.model import KerasFile
from nbconvert_kit.formats.keras.passes.branches import without_branches
from nbconvert_kit.formats.keras.passes.free_sizes import whole_factors, without_computed_shapes
from nbconvert_kit.formats.keras.shared_pickle import SharedPickle
from nbconvert_kit.formats.keras.workers import KERAS
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import naming, pipeline, tokens
from nbconvert_kit.lowering.free_batch import NOTE, with_free_batch
from nbconvert_kit.lowering.graph import BUILDERS, Graph, Node
from nbconvert_kit.lowering.passes.expanded_norms import fuse_expanded_norms
from nbconvert_kit.lowering.target import Target
from nbconvert_kit.lowering.tensorflow_limits import kernel_objection, require_float32

if TYPE_CHECKING:
    from nbconvert_kit.formats.keras.from_graph import worker
else:
    worker = KERAS.module("formats.keras.from_graph.worker")

WRITTEN_FROM: WeakKeyDictionary[KerasFile, OnnxFile] = WeakKeyDictionary()
"""Spares a converted model the way back to ONNX when its source code is asked for."""

INTERFACE_NAME = r"[A-Za-z0-9][\w.-]*"
_NO_INPUTS = Finding("no-inputs", "error", "A Keras model needs an input, and this one has none.")


def _objection(node: Node) -> str | None:
    has_computed_attributes = len(node.reads()) > len(node.inputs)
    if node.op == "Resize" and not whole_factors(node):
        if has_computed_attributes or (node["mode"], node["coordinates"]) != ("linear", "half_pixel"):
            return "places its samples as no Keras layer does"
    elif node.op == "TopK" and node.inputs[1].data is None and node.inputs[0].known_shape[-1] is None:
        return "takes a count and a size that are known only at run time"
    elif node.op == "AveragePool" and node.output.rank == 5 and _may_overhang(node):
        return "has a window that may be larger than its input, which the torch back end refuses"
    elif node.op == "Tile" and has_computed_attributes:
        return "takes counts that are known only at run time"
    elif node.op == "Pad" and node["mode"] != "constant":
        return "reflects, which the torch back end does along some axes only"
    needed, reason = versions.needed_for(node)
    if needed > versions.installed():
        return f'{reason}, which needs a newer Keras: pip install "keras>={needed}"'
    return kernel_objection(node)


def _may_overhang(pool: Node) -> bool:
    shape = pool.inputs[0].known_shape
    sizes = shape[1:-1] if pool["channels_last"] else shape[2:]
    is_padded = pool["same"] or any(pool["before"] + pool["after"])
    return is_padded and any((size or 1) < span for size, span in zip(sizes, pool["kernel"], strict=True))


TARGET = Target(
    "Keras",
    {*OPERATORS, *LAYERS, "If"},
    _objection,
    passes=(*pipeline.SIMPLIFYING, fuse_expanded_norms, *pipeline.FITTING),
    trainable=True,
    float64_operators=BUILDERS.keys(),
)


def blockers(source: OnnxFile) -> list[Finding]:
    return pipeline.blockers(source, TARGET) if source.inputs else [_NO_INPUTS]


def write(source: OnnxFile, request: Request) -> Translation[KerasFile]:
    require_float32(request, "Keras")
    if not source.inputs:
        raise BlockedError([_NO_INPUTS])
    KERAS.start()
    graph, notes = lower(source)
    inputs, outputs = interface_names(source)
    renamed, renaming_notes = naming.renamings(source.inputs + source.outputs, inputs + outputs)
    oldest = str(versions.oldest_for(graph))

    weights_file = Blob(".h5")
    shared = SharedPickle(graph)
    config, keras_version, weights, origins = worker.write_model(
        cast(Graph, shared), inputs, outputs, weights_file.path
    )
    stored = storage.as_archive(json.loads(config), keras_version, weights_file, weights, oldest)
    notes += [*renaming_notes, f"It opens in Keras {oldest} or later."]
    file = KerasFile(stored)
    WRITTEN_FROM[file] = source
    return Translation(file, origins | renamed, tuple(notes))


def interface_names(source: OnnxFile) -> tuple[list[str], list[str]]:
    inputs = naming.accepted(source.inputs, INTERFACE_NAME)
    return inputs, naming.accepted(source.outputs, INTERFACE_NAME, inputs)


def lower(source: OnnxFile) -> tuple[Graph, list[str]]:
    """A graph that the worker can write node by node, and what users should know of it."""
    learned = tokens.tokens_in(source)
    lowered = pipeline.lower(tokens.as_inputs(source, learned), TARGET)
    notes = list(lowered.notes)
    graph = without_branches(lowered)
    batched = with_free_batch(graph, len(source.inputs))
    if batched is not None:
        graph = batched
        notes.append(NOTE)
    return tokens.as_weights(without_computed_shapes(graph), learned), notes
