"""Puts right what a file declares about itself, so that ONNX's checker and the oldest runtimes accept it."""

from nbconvert_kit.core.refusals import Refusals
from nbconvert_kit.core.text import counted
from nbconvert_kit.hub import requirements, shapes
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.operators import plain
from nbconvert_kit.hub.opsets import opset_of
from nbconvert_kit.hub.proto import ModelProto, ValueInfoProto
from nbconvert_kit.hub.topology import refill, title
from nbconvert_kit.hub.values import all_graphs, all_nodes
from nbconvert_kit.hub.workers import toolchain


def require_complete_nodes(file: OnnxFile) -> None:
    """Raises BlockedError if a standard operator lacks an input, an output or an attribute that it needs."""
    nodes = [node for node in all_nodes(file.proto.graph) if not plain(node.domain)]
    schemas = toolchain.schemas(sorted({node.op_type for node in nodes}), opset_of(file.proto))
    refusals = Refusals(advise=lambda refusal: "Export the model again, or mend it with nk.fixes.apply.")
    for node in nodes:
        schema = schemas[node.op_type]
        if schema is None:
            continue
        if not schema.min_inputs <= len(node.input) <= schema.max_inputs:
            refusals.add(node.op_type, title(node), f"can't take {counted(len(node.input), 'input')}")
        if not node.output:
            refusals.add(node.op_type, title(node), "has no output")
        for name in schema.required_attributes:
            if all(attribute.name != name for attribute in node.attribute):
                refusals.add(node.op_type, title(node), f"lacks the attribute {name}")
    refusals.raise_if_any()


def with_true_shapes(file: OnnxFile) -> OnnxFile:
    """Every output has a type and, if it can be known, a rank. No declared shape contradicts the graph.

    An optimizer trusts declared shapes, so one that is left from an earlier batch size changes results.
    """
    is_stale = shapes.are_stale(file.proto)
    if not is_stale and not any(map(is_undeclared, file.proto.graph.output)):
        return file
    model = file.draft()
    shapes.refresh(model, keep_sizes=not is_stale, find_computed=True)
    return OnnxFile(model, file.blobs)


def is_undeclared(info: ValueInfoProto) -> bool:
    """Whether it lacks the type or the rank that ONNX's checker asks of an input or an output."""
    kind = info.type.WhichOneof("value")
    tensor = info.type.tensor_type
    return kind is None or (kind == "tensor_type" and not (tensor.elem_type and tensor.HasField("shape")))


def stamped(file: OnnxFile, *, tensorrt: str | None = None) -> OnnxFile:
    """With names for its graphs, the opsets that it uses, the lowest IR version, and whom it is for."""
    model = file.draft()
    for index, graph in enumerate(all_graphs(model.graph)):
        graph.name = graph.name or f"graph_{index}"
    _import_used_opsets(model)
    model.ir_version = requirements.lowest_ir_version(model)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    metadata.pop(requirements.TENSORRT_KEY, None)
    if tensorrt:
        metadata[requirements.TENSORRT_KEY] = tensorrt
    refill(model.metadata_props, [])
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    return file if model == file.proto else OnnxFile(model, file.blobs)


def _import_used_opsets(model: ModelProto) -> None:
    """A runtime refuses an opset that it doesn't know, even if no node uses it."""
    versions = {"": opset_of(model)}
    declared = {entry.domain: entry.version for entry in model.opset_import}
    nodes = list(all_nodes(model.graph))
    for node in nodes:
        if node.domain and not plain(node.domain):
            node.ClearField("domain")
    used = [node.domain for node in nodes]
    used += [plain(entry.domain) for function in model.functions for entry in function.opset_import]
    for domain in used:
        versions.setdefault(domain, declared.get(domain, 1))
    if versions != declared:
        refill(model.opset_import, [])
        for domain, version in versions.items():
            model.opset_import.add(domain=domain, version=version)
