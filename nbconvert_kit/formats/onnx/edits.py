"""Carries out `nk.fixes` on an ONNX model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.state import fed_back
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.onnx.load import read, recognises
from nbconvert_kit.formats.onnx.modes import keep_batch_statistics as keep_batch_statistics
from nbconvert_kit.formats.onnx.modes import keep_dropout as keep_dropout
from nbconvert_kit.formats.onnx.modes import remove_dropout as remove_dropout
from nbconvert_kit.formats.onnx.modes import use_learned_statistics as use_learned_statistics
from nbconvert_kit.hub import topology
from nbconvert_kit.hub.draft import Draft, become, require_unread
from nbconvert_kit.hub.flags import Flags
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import AttributeProto, GraphProto, ModelProto, NodeProto
from nbconvert_kit.hub.selecting import select as select
from nbconvert_kit.hub.topology import refill, title
from nbconvert_kit.hub.values import (
    AttributeValue,
    attribute_of,
    attributes_of,
    drop_attributes,
    element_type,
    stored_tensors,
)
from nbconvert_kit.hub.workers import toolchain


def rename(file: OnnxFile, old: str, new: str) -> OnnxFile:
    draft = Draft(file)
    new = _text(new, "a tensor")
    topology.rename(draft.graph, {new: draft.names.fresh(new), old: new})
    return draft.finish()


def reorder(file: OnnxFile, inputs: Sequence[str], outputs: Sequence[str]) -> OnnxFile:
    model = file.draft()
    for field, names in ((model.graph.input, inputs), (model.graph.output, outputs)):
        places = {name: place for place, name in enumerate(names)}
        refill(field, sorted(field, key=lambda info: places.get(info.name, len(places))))
    return OnnxFile(model, file.blobs)


def bind(file: OnnxFile, name: str, value: Array) -> OnnxFile:
    resolve(name, [spec.name for spec in file.inputs], "input")
    draft = Draft(file)
    refill(draft.graph.input, [info for info in draft.graph.input if info.name != name])
    draft.constant(value, name)
    while _fold_flags(draft, draft.graph, Flags(draft.graph)):
        pass  # an inlined branch may hold the flag of another
    return draft.finish()


def _fold_flags(draft: Draft, graph: GraphProto, flags: Flags) -> bool:
    """Replace each If on a constant by its branch, and turn off each Dropout whose flag is constant.

    Returns whether an If was replaced.
    """
    has_inlined = False
    for node in list(graph.node):
        if node.op_type == "Dropout" and any(node.input[2:]) and flags.value(node.input[2]) is False:
            del node.input[1:]
        condition = flags.value(node.input[0]) if node.op_type == "If" else None
        if condition is None:
            for inner in topology.subgraphs(node):
                has_inlined |= _fold_flags(draft, inner, flags)
        else:
            _inline(draft, graph, node, attributes_of(node)["then_branch" if condition else "else_branch"])
            has_inlined = True
    return has_inlined


def _inline(draft: Draft, graph: GraphProto, node: NodeProto, branch: GraphProto) -> None:
    clashing = (name for name in topology.defined_in(branch) if draft.file.definitions[name] > 1)
    topology.rename(branch, {name: draft.names.fresh(name) for name in list(clashing)})
    for inner in branch.node:
        inner.name = inner.name and draft.names.fresh(inner.name)
    graph.node.extend(branch.node)
    graph.initializer.extend(branch.initializer)
    for result, name in zip(branch.output, node.output, strict=True):
        draft.add(graph, "Identity", result.name, output=name)
    node.Clear()  # with no outputs left, it is pruned


def set_dtype(file: OnnxFile, name: str, dtype: np.dtype[Any]) -> OnnxFile:
    draft = Draft(file)
    input_dtypes = {spec.name: spec.dtype for spec in file.inputs}
    inner = _split_off(draft, name, dtype)
    if name in input_dtypes:
        draft.add(draft.graph, "Cast", name, output=inner, to=input_dtypes[name])
    else:
        draft.add(draft.graph, "Cast", inner, output=name, to=dtype)
    return draft.finish()


def expose_state(file: OnnxFile) -> OnnxFile:
    """ONNX hides none, and a PyTorch module's is exposed on loading."""
    return file


def reset_state(file: OnnxFile) -> OnnxFile:
    if pairs := fed_back(file):
        raise ModelError(
            f"The state is exposed already ({listed(pairs)}). To start every call afresh, make it constant: "
            "model.patch(*(nk.fixes.bind(*item) for item in model.initial_state.items()))"
        )
    return file


def add_softmax(file: OnnxFile, name: str, axis: int) -> OnnxFile:
    """Before opset 13 it spans all later axes too, which have the size 1."""
    draft = Draft(file)
    dtype = next(spec.dtype for spec in file.outputs if spec.name == name)
    draft.add(draft.graph, "Softmax", _split_off(draft, name, np.dtype(dtype)), output=name, axis=axis)
    return draft.finish()


def preprocess(
    file: OnnxFile, name: str, dtype: np.dtype[Any], mean: Array, scale: Array, reverse_axis: int | None
) -> OnnxFile:
    draft = Draft(file)
    graph = draft.graph
    inner = _split_off(draft, name, dtype)
    x = name
    if dtype != mean.dtype:
        x = draft.add(graph, "Cast", x, to=mean.dtype)
    if reverse_axis is not None:
        channels = next(spec.shape or () for spec in file.inputs if spec.name == name)[reverse_axis]
        if not isinstance(channels, int):
            raise ModelError(f"The number of channels in {name} is free. Set it first: nk.fixes.set_shape.")
        x = draft.add(graph, "Gather", x, np.arange(channels)[::-1], axis=reverse_axis)
    if mean.any():
        x = draft.add(graph, "Sub", x, mean)
    if (scale != 1).any():
        draft.add(graph, "Mul", x, scale, output=inner)
    else:
        draft.add(graph, "Identity", x, output=inner)
    return draft.finish()


def _split_off(draft: Draft, name: str, dtype: np.dtype[Any]) -> str:
    """Part an input or an output from the graph, and give it `dtype`. Returns the graph's side of the gap."""
    inner = draft.names.fresh(name)
    is_input = any(info.name == name for info in draft.graph.input)
    if is_input and any(info.name == name for info in draft.graph.output):
        raise ModelError(f"{name} is both an input and an output. Cut that output off first.")
    topology.rename(draft.graph, {name: inner})
    for info in draft.graph.input if is_input else draft.graph.output:
        if info.name == inner:
            if not info.type.HasField("tensor_type"):
                raise ModelError(f"{name} is no tensor, so it has no dtype to change.")
            info.name = name
            info.type.tensor_type.elem_type = element_type(dtype)
    return inner


def remove_node(file: OnnxFile, name: str) -> OnnxFile:
    draft = Draft(file)
    graph, node = _node(draft, name)
    source = next((tensor for tensor in node.input if tensor and tensor not in file.stored), None)
    if source is None:
        raise ModelError(f"{name} has no computed input to pass on. Use nk.fixes.cut or set_weight.")
    require_unread(graph, node, "can't be removed")
    result = node.output[0]
    outputs = {info.name for info in graph.output}
    if result not in outputs:
        node.Clear()
        refill(graph.value_info, [])
        topology.rename(graph, {result: source})
    elif source not in outputs and any(source in other.output for other in graph.node):
        node.Clear()
        topology.rename(graph, {source: result})
    else:
        become(node, "Identity", source)
    return draft.finish(reshaped=True)


def replace_node(file: OnnxFile, name: str, op: str, attributes: Mapping[str, AttributeValue]) -> OnnxFile:
    draft = Draft(file)
    graph, node = _node(draft, name)
    schema = toolchain.schema(_text(op, "an operator"), draft.opset)
    if schema is None:
        raise ModelError(f"{op!r} is no operator of ONNX opset {draft.opset}. Names are like 'LeakyRelu'.")
    if len(node.input) < schema.min_inputs:
        raise ModelError(f"{op} needs {schema.min_inputs} inputs, and {name} has {len(node.input)}.")
    if len(node.output) > schema.max_outputs:
        require_unread(graph, node, f"can't become {op}")
    outputs = node.output[: schema.max_outputs]
    become(node, op, *node.input[: schema.max_inputs])
    node.output[:] = outputs
    node.attribute.extend(_attribute(draft, node, key, value) for key, value in attributes.items())
    return draft.finish(reshaped=True)


def set_attribute(file: OnnxFile, name: str, key: str, value: AttributeValue) -> OnnxFile:
    """None takes the attribute away."""
    draft = Draft(file)
    _, node = _node(draft, name)
    drop_attributes(node, _text(key, "an attribute"))
    if value is not None:
        node.attribute.append(_attribute(draft, node, key, value))
    return draft.finish(reshaped=True)


def _attribute(draft: Draft, node: NodeProto, key: str, value: AttributeValue) -> AttributeProto:
    """Of the type that the operator's schema asks for, so that `alpha=1` is a float."""
    key = _text(key, "an attribute")
    schema = None if node.domain else toolchain.schema(node.op_type, draft.opset)
    if schema and key not in schema.attribute_types:
        known = listed(sorted(schema.attribute_types), 12) or "none"
        raise ModelError(f"{node.op_type} has no attribute {key!r}. It has {known}.")
    kind = schema.attribute_types[key] if schema else None
    with suppress(TypeError, ValueError, OverflowError):
        attribute = attribute_of(key, _as_type(draft, value, kind))
        if kind in (None, attribute.type):
            return attribute
    wanted = AttributeProto.AttributeType.Name(kind).lower() if kind else "number, text or a list"
    raise ModelError(f"{key} of {node.op_type} must be of type {wanted}, and {value!r} is not.")


def _as_type(draft: Draft, value: AttributeValue, kind: int | None) -> AttributeValue:
    if kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
        return np.asarray(value, float).tolist()
    if kind == AttributeProto.TENSOR:
        array = np.asarray(value)
        return draft.weights.tensor("value", array.astype(np.float32) if array.dtype == float else array)
    return value


def set_weight(file: OnnxFile, name: str, value: Array) -> OnnxFile:
    draft = Draft(file)
    tensor = stored_tensors(draft.graph)[name]
    tensor.CopyFrom(draft.weights.tensor(tensor.name, value))
    # A stored shape or axis decides the shapes that follow.
    return draft.finish(reshaped=value.dtype == np.int64 or value.size <= 8)


def apply(file: OnnxFile, function: Callable[[ModelProto], object]) -> OnnxFile:
    native = file.native()
    returned = function(native)
    if returned is not None and not recognises(returned):
        raise ModelError(f"The function must return an ONNX model or None, not a {type(returned).__name__}.")
    return read(native if returned is None else returned)


def _text(name: object, kind: str) -> str:
    with suppress(UnicodeEncodeError):
        if isinstance(name, str):
            return name.encode().decode()  # protobuf holds UTF-8 only
    raise ModelError(f"The name of {kind} is text, not {name!r}.")


def _node(draft: Draft, name: str) -> tuple[GraphProto, NodeProto]:
    found = [(graph, node) for graph, node in draft.nodes() if title(node) == name]
    if not found:
        raise ModelError(f"{name!r} lies in a function, which is shared. Edit it with nk.fixes.apply.")
    if len(found) > 1:
        raise ModelError(f"{name!r} names several nodes. Call patch(nk.fixes.number_nodes()) first.")
    return found[0]
