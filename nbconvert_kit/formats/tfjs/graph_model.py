"""A graph model is a GraphDef as JSON, whose constants have lost their values to the shards."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from google.protobuf import json_format

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.limits import check_nodes
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tensorflow.format import FORMAT as TENSORFLOW
from nbconvert_kit.formats.tensorflow.model import Source, TensorFlowGraph
from nbconvert_kit.formats.tfjs.unfusing import unfuse
from nbconvert_kit.hub.json_types import Json, typed
from nbconvert_kit.hub.tensorflow.dtypes import DTYPES
from nbconvert_kit.hub.tensorflow.graph import tensor_name
from nbconvert_kit.hub.tensorflow.proto import GraphDef, Message

_NO_VALUES = {"dtype", "tensor_shape"}


def read(model: Json, weights: Mapping[str, Array], trust: bool) -> TensorFlowGraph:
    if model.get("modelInitializer"):
        raise ModelError(
            "This TensorFlow.js model fills lookup tables as it starts, which is not read. "
            "Load the SavedModel that it was converted from."
        )
    graph = _parsed(model["modelTopology"])
    for node in graph.node:
        if node.op == "Const":
            _fill(node, weights.get(node.name))
    unfuse(graph)

    # As a file: TensorFlow's loader takes a live GraphDef for the user's own, and trusts it.
    written = Blob(".pb", is_scratch=True)
    written.path.write_bytes(graph.SerializeToString())
    assert TENSORFLOW.loader
    file = _with_signature(cast(TensorFlowGraph, TENSORFLOW.loader.read(written.path, trust=trust)), model)
    source = Source("TensorFlow.js graph model", written.size, is_trusted=trust)
    return replace(file, source=replace(source, other_outputs=file.source.other_outputs))


def _parsed(topology: Json) -> Message:
    nodes = typed(topology["node"], list)
    check_nodes(len(nodes))
    for node in nodes:
        for attribute in typed(typed(node, dict).get("attr", {}), dict).values():
            text = typed(attribute, dict).get("s")
            if isinstance(text, list):  # the first converters wrote bytes as numbers
                content = bytes(typed(number, int) for number in text)
                attribute["s"] = base64.b64encode(content).decode()
    return json_format.ParseDict(topology, GraphDef(), ignore_unknown_fields=True)


def _fill(node: Message, value: Array | None) -> None:
    tensor = node.attr["value"].tensor
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if value is None:
        if 0 not in shape and all(field.name in _NO_VALUES for field, _ in tensor.ListFields()):
            raise ModelError(f"The weights lack {node.name!r}. Export the model again, with its weights.")
        return
    if shape != list(value.shape):
        raise ModelError(
            f"{node.name!r} has the shape {shape} in the graph, and {list(value.shape)} among the weights. "
            "Take the graph and its weights from one export."
        )
    for field, _ in tensor.ListFields():
        if field.name not in _NO_VALUES:
            tensor.ClearField(field.name)
    if value.dtype.kind == "O":
        tensor.string_val.extend(value.flat)
    else:  # the converter narrows int64 and float64, and leaves the graph's types as they were
        tensor.tensor_content = value.astype(DTYPES[tensor.dtype], copy=False).tobytes()


def _with_signature(file: TensorFlowGraph, model: Json) -> TensorFlowGraph:
    """The inputs and outputs in the order that `predict` has them, under the names of their nodes."""
    metadata = model.get("userDefinedMetadata")
    signature = model.get("signature") or (metadata.get("signature") if isinstance(metadata, dict) else None)

    def tensors(role: str) -> list[str]:
        ends = typed(typed(signature or {}, dict).get(role, {}), dict)
        names = (typed(typed(end, dict).get("name", key), str) for key, end in ends.items())
        return list(dict.fromkeys(map(tensor_name, names)))

    if not tensors("outputs"):
        return file
    assert TENSORFLOW.editor
    file = cast(TensorFlowGraph, TENSORFLOW.editor.select(file, {}, tensors("outputs")))
    # A signature may also list the variables that were frozen.
    inputs = [name for name in tensors("inputs") if name in file.input_names]
    return replace(file, input_names=tuple(dict.fromkeys([*inputs, *file.input_names])))
