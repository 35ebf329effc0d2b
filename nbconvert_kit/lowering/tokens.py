"""Keeps learned tokens, and the layers that they pass through, from being folded into constants.

What happens to a token before it meets the input depends on no input, so lowering would compute it
once and for all. While the graph is lowered, such weights are further inputs.
"""

from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import GraphProto
from nbconvert_kit.hub.topology import reads, refill
from nbconvert_kit.hub.values import info_of
from nbconvert_kit.lowering.graph import Graph, Value, constant
from nbconvert_kit.lowering.learned_weights import is_learned

_LAYERS = {"MatMul", "Gemm", "Conv", "LayerNormalization"}
_SHAPING = {"Expand", "Tile", "Reshape"}
"""Their other inputs only give a shape."""


def tokens_in(source: OnnxFile) -> list[Value]:
    """The learned weights that reach a layer as its data, with nothing of the inputs mixed in."""
    graph = source.proto.graph
    reached = _constant_layer_data(graph)
    tokens = []
    for tensor in graph.initializer:
        if tensor.name in reached and len(tensor.dims) > 1:
            array = source.array(tensor)
            token = constant(array, array.dtype)
            token.weight = tensor.name
            tokens.append(token)
    return list(filter(is_learned, tokens))


def _constant_layer_data(graph: GraphProto) -> set[str]:
    """The constants that layers take as their data, and all that those are made from."""
    made_from: dict[str, tuple[str, ...]] = {tensor.name: () for tensor in graph.initializer}
    pending: list[str] = []
    for node in graph.node:
        data = node.input[:1] if node.op_type in _LAYERS | _SHAPING else reads(node)
        if all(name in made_from for name in data):
            made_from.update(dict.fromkeys(node.output, tuple(data)))
            if node.op_type in _LAYERS:
                pending += data
    reached = set(pending)
    while pending:
        earlier = set(made_from[pending.pop()]) - reached
        reached |= earlier
        pending += earlier
    return reached


def as_inputs(source: OnnxFile, tokens: list[Value]) -> OnnxFile:
    if not tokens:
        return source
    names = {token.weight for token in tokens}
    model = source.draft()
    graph = model.graph
    refill(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in names])
    as_fed = [info_of(TensorSpec(str(token.weight), token.dtype, token.shape)) for token in tokens]
    refill(graph.input, [*(info for info in graph.input if info.name not in names), *as_fed])
    return OnnxFile(model, source.blobs)


def as_weights(graph: Graph, tokens: list[Value]) -> Graph:
    """The way back, after the last rewrite."""
    count = len(graph.inputs) - len(tokens)
    for value, token in zip(graph.inputs[count:], tokens, strict=True):
        value.data, value.weight = token.data, token.weight
    return Graph(graph.inputs[:count], graph.outputs)
