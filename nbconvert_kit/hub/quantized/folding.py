"""Stores the integers of weights that a graph would round on every call, as after training."""

from collections.abc import Sequence

from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.specs import Results
from nbconvert_kit.hub.draft import Draft
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.quantized.restating import fed_by_inputs
from nbconvert_kit.hub.runtime import OnnxRuntime
from nbconvert_kit.hub.topology import prune, refill


def with_stored_integers(file: OnnxFile) -> OnnxFile:
    """Stores each integer weight, scale and zero point that is computed from constants alone."""
    nodes = file.proto.graph.node
    converting = [node for node in nodes if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    read = [name for node in converting for name in node.input]
    if not read:
        return file
    unrounded = {node.input[0] for node in converting if node.op_type == "QuantizeLinear" and node.input}
    results = {node.output[0] for node in nodes if len(node.output) == 1 and node.op_type != "Constant"}
    storable = results - unrounded - {spec.name for spec in file.outputs}
    values = constant_values(file, [name for name in read if name in storable])
    if not values:
        return file
    draft = Draft(file)
    refill(draft.graph.node, [node for node in draft.graph.node if values.keys().isdisjoint(node.output)])
    for name, value in values.items():
        draft.constant(value, name)
    return draft.finish()


def constant_values(file: OnnxFile, names: Sequence[str]) -> Results:
    """Of those among these tensors of the main graph that no input reaches. onnxruntime computes them."""
    varying = fed_by_inputs(file) if names else set()
    stored = {name: file.constant(name) for name in names if name not in varying}
    values = {name: value for name, value in stored.items() if value is not None}
    computed = [name for name in stored if name not in values]
    if computed:
        with attempt():
            values.update(OnnxRuntime(_computing_only(file, computed)).run([{}], computed)[0])
    return values


def _computing_only(file: OnnxFile, names: list[str]) -> OnnxFile:
    draft = Draft(file)
    del draft.graph.input[:], draft.graph.output[:]
    for name in names:
        draft.graph.output.add(name=name)
    prune(draft.graph)
    return OnnxFile(draft.model, file.blobs)
