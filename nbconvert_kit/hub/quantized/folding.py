"""Training with quantization leaves float weights, which a graph rounds anew on every call."""

from nbconvert_kit.core.errors import attempt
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
    varying = fed_by_inputs(file) | {spec.name for spec in file.outputs}
    unrounded = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear" and node.input}
    results = {node.output[0] for node in nodes if len(node.output) == 1 and node.op_type != "Constant"}
    names = [name for name in dict.fromkeys(read) if name in results - varying - unrounded]
    if not names:
        return file
    with attempt():
        [values] = OnnxRuntime(_computing_only(file, names)).run([{}], names)
        draft = Draft(file)
        refill(draft.graph.node, [node for node in draft.graph.node if values.keys().isdisjoint(node.output)])
        for name, value in values.items():
            draft.constant(value, name)
        return draft.finish()
    return file


def _computing_only(file: OnnxFile, names: list[str]) -> OnnxFile:
    draft = Draft(file)
    del draft.graph.input[:], draft.graph.output[:]
    for name in names:
        draft.graph.output.add(name=name)
    prune(draft.graph)
    return OnnxFile(draft.model, file.blobs)
