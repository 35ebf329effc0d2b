"""Pins the sizes of an ONNX model's inputs, and cuts it at inner tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import InputChoice
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.hub import shapes
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.opsets import allow_unlisted_weights
from nbconvert_kit.hub.proto import GraphProto, ModelProto, ValueInfoProto
from nbconvert_kit.hub.topology import given, prune, refill
from nbconvert_kit.hub.values import drop_attributes, info_of, inline_tensor, spec_of


def select(file: OnnxFile, inputs: InputChoice, outputs: Sequence[str] | None) -> OnnxFile:
    model = file.draft()
    graph = model.graph
    known = _tensor_names(file)
    chosen = {_tensor(name, known, graph): shape for name, shape in inputs.items()}
    old_outputs = [spec.name for spec in file.outputs]
    new_outputs = [_tensor(name, known, graph) for name in outputs or ()] or old_outputs

    is_cut = new_outputs != old_outputs or not chosen.keys() <= {spec.name for spec in file.inputs}
    if is_cut:
        allow_unlisted_weights(model)
        _cut(file, graph, list(chosen), new_outputs)
    new_shapes = {}
    for spec in map(spec_of, graph.input):
        shape = chosen.get(spec.name)
        if shape is not None and shape != spec.shape:
            new_shapes[spec] = shape
    if new_shapes:
        _resize(file, model, new_shapes)
    return OnnxFile(model, file.blobs) if is_cut or new_shapes else file


def _tensor_names(file: OnnxFile) -> Collection[str]:
    """Also those that are read and never made, which can become inputs."""
    graph = file.proto.graph
    names = [spec.name for spec in file.inputs + file.outputs]
    names += (name for node in graph.node for name in (*node.output, *node.input) if name)
    return dict.fromkeys([*names, *given(graph)])


def _tensor(name: str, known: Collection[str], graph: GraphProto) -> str:
    """A node's name stands for its first output."""
    if name not in known:
        name = next((node.output[0] for node in graph.node if node.name == name and node.output), name)
    return resolve(name, known, "tensor")


def _cut(file: OnnxFile, graph: GraphProto, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    old_inputs = [spec.name for spec in file.inputs]
    inner = [name for name in inputs if name not in old_inputs]
    infos = {info.name: info for info in (*graph.output, *graph.input) if info.name not in inner}
    infos |= {name: _inner_info(file, name) for name in (*inner, *outputs) if name not in infos}
    refill(graph.output, [infos[name] for name in outputs])
    refill(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in inner])
    del graph.input[:]
    used = prune(graph, stop_at=inner)
    unused = [name for name in inner if name not in used]
    if unused:
        raise ModelError(f"The outputs don't depend on {unused[0]!r}, so it can't be an input. Cut earlier.")
    for node in graph.node:  # one may still be needed for another of its outputs
        node.output[:] = [f"{name}__replaced" if name in inner else name for name in node.output]
    order = dict.fromkeys([*inputs, *old_inputs] if inner else old_inputs)
    graph.input.extend(infos[name] for name in order if name in used)
    refill(graph.value_info, [info for info in graph.value_info if info.name not in (*inner, *outputs)])


def _inner_info(file: OnnxFile, name: str) -> ValueInfoProto:
    spec = file.detailed_outline.tensors.get(name) or TensorSpec(name, None, None)
    if spec.dtype is None:  # nothing is known after a custom operator, and that is just where people cut
        spec = replace(spec, dtype=np.dtype("float32"))
    return info_of(spec)


def _resize(file: OnnxFile, model: ModelProto, new_shapes: Mapping[TensorSpec, tuple[Size, ...]]) -> None:
    graph = model.graph
    infos = {spec.name: info_of(_resized(spec, shape)) for spec, shape in new_shapes.items()}
    refill(graph.input, [infos.get(info.name, info) for info in graph.input])
    for spec, shape in new_shapes.items():
        batch = spec.shape[0] if spec.shape else None
        if isinstance(batch, int) and shape[0] != batch:
            allow_unlisted_weights(model)
            _let_batch_through(file, graph, batch)
    only_pins = all(_only_pins(spec, shape) for spec, shape in new_shapes.items())
    shapes.refresh(model, keep_sizes=only_pins, find_computed=True)
    contradiction = None if only_pins else shapes.contradiction(model)
    if contradiction and not shapes.contradiction(file.proto):
        exported = ", ".join(map(str, new_shapes))
        raise ModelError(f"The model can't take that shape: {contradiction}\nIt was exported for {exported}.")


def _let_batch_through(file: OnnxFile, graph: GraphProto, batch: int) -> None:
    """Exporters write the batch size into each Reshape. A 0 there copies it from the Reshape's input."""
    outline = file.detailed_outline
    names = Names([*outline.tensors, *outline.producers, *given(graph)])
    for node in graph.node:
        if node.op_type != "Reshape" or len(node.input) < 2 or node.input[1] not in outline.weights:
            continue
        sizes = file.weight(node.input[1]).ravel().tolist()
        [source] = outline.specs(node.input[:1])
        if sizes[:1] == [batch] and (source.shape or ())[:1] == (batch,) and all(sizes):
            node.input[1] = names.fresh(node.input[1])
            graph.initializer.append(inline_tensor(node.input[1], np.array([0, *sizes[1:]], np.int64)))
            drop_attributes(node, "allowzero")


def _resized(spec: TensorSpec, shape: tuple[Size, ...]) -> TensorSpec:
    if spec.shape is None:
        return replace(spec, shape=shape)
    if len(shape) != len(spec.shape):
        raise ModelError(f"{list(shape)} has {len(shape)} axes, but the input has {len(spec.shape)}: {spec}.")
    pairs = zip(spec.shape, shape, strict=True)
    sizes = (old if new is None and isinstance(old, str) else new for old, new in pairs)  # names are kept
    return replace(spec, shape=tuple(sizes))


def _only_pins(spec: TensorSpec, shape: tuple[Size, ...]) -> bool:
    pairs = zip(spec.shape or (), shape, strict=False)
    return all(old == new or not isinstance(old, int) for old, new in pairs)
