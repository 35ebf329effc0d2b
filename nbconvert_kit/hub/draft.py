"""An ONNX model while it is being edited."""

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub import opsets, shapes, topology
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import GraphProto, NodeProto
from nbconvert_kit.hub.values import AttributeValue, all_graphs, all_nodes, attribute_of
from nbconvert_kit.hub.weights import WeightWriter


class Draft:
    """New nodes go at the end of their graph, and `finish` sorts them into place."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.model = file.draft()
        opsets.allow_unlisted_weights(self.model)
        self.graph = self.model.graph
        self.opset = opsets.opset_of(self.model)
        self.weights = WeightWriter()
        self.names = Names(file.definitions)

    def nodes(self) -> list[tuple[GraphProto, NodeProto]]:
        return [(graph, node) for graph in all_graphs(self.graph) for node in graph.node]

    def add(
        self, graph: GraphProto, op: str, *inputs: str | Array, output: str = "", **attributes: AttributeValue
    ) -> str:
        operands = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        node = graph.node.add(op_type=op, input=operands, output=[output or self.names.fresh(op)])
        node.attribute.extend(attribute_of(key, value) for key, value in attributes.items())
        return node.output[0]

    def constant(self, value: Array, name: str = "") -> str:
        name = name or self.names.fresh("constant")
        self.graph.initializer.append(self.weights.tensor(name, value))
        return name

    def finish(self, *, reshaped: bool = False) -> OnnxFile:
        """Drops what no output needs any more. `reshaped` says that shapes or types may have changed."""
        topology.prune_all(self.graph)
        topology.sort(self.graph)
        if reshaped:
            shapes.refresh(self.model, keep_sizes=False)
        return OnnxFile(self.model, [*self.file.blobs, *self.weights.blobs])


def become(node: NodeProto, op: str, *inputs: str) -> None:
    """Turn a node into one of a single output, under the same names."""
    node.op_type = op
    node.ClearField("domain")
    node.input[:] = inputs
    del node.output[1:], node.attribute[:]


def require_unread(graph: GraphProto, node: NodeProto, refusal: str) -> None:
    """Refuse if any output but the first is in use."""
    extra = set(filter(None, node.output[1:]))
    if not extra:
        return
    read = {info.name for info in graph.output}.union(*(other.input for other in all_nodes(graph)))
    used = sorted(extra & read)
    if used:
        raise ModelError(
            f"{topology.title(node)} {refusal}: its output {used[0]} is in use too. Cut that off first."
        )
