"""From a Graph to TensorFlow's protos."""

import re

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.text import byte_size
from nbconvert_kit.hub.tensorflow.attributes import is_splat, write_attribute
from nbconvert_kit.hub.tensorflow.dtypes import CODES
from nbconvert_kit.hub.tensorflow.graph import SAVED_VALUE, SHARED_STATE, Function, Graph, Op, fresh
from nbconvert_kit.hub.tensorflow.op_signatures import dtype_of, output_at
from nbconvert_kit.hub.tensorflow.proto import GraphDef, Message

_LEGAL = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*")
LARGEST_PROTO = 2**31 - 2**24
_UNWRITTEN = frozenset({SAVED_VALUE, SHARED_STATE, "_output_shapes"})


class Spelling:
    """How a GraphDef names a graph's tensors: it allows fewer characters than users and signatures do."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._changed: dict[str, str] = {}
        taken = set(graph.ops)
        for name in graph.ops:
            if not _LEGAL.fullmatch(name):
                stem = re.sub(r"[^A-Za-z0-9_./]", "_", name).lstrip("_/") or "node"
                self._changed[name] = fresh(stem, taken)
                taken.add(self._changed[name])

    def op(self, name: str) -> str:
        return self._changed.get(name, name)

    def tensor(self, tensor: str) -> str:
        name, index = self._graph.locate(tensor)
        return f"{self.op(name)}:{index}"

    def input(self, tensor: str) -> str:
        """As a node's input, where the first output needs no index."""
        return self.tensor(tensor).removesuffix(":0")


def stored_bytes(graph: Graph) -> int:
    """What its constants take in a file."""
    values = (op.weight for op in graph.all_ops() if op.kind == "Const")
    return sum(value.nbytes for value in values if not is_splat(value))


def fits_in_proto(graph: Graph) -> bool:
    return stored_bytes(graph) <= LARGEST_PROTO


def serialized(graph: Graph) -> bytes:
    return bytes(graph_def(graph).SerializeToString())


def graph_def(graph: Graph, proto: Message | None = None) -> Message:
    """Fills `proto`, if one is given."""
    size = stored_bytes(graph)
    if size > LARGEST_PROTO:
        raise ModelError(
            f"A TensorFlow graph holds at most 2 GB of constants, and this one has {byte_size(size)}. "
            'Save it under a name without ".pb", as a SavedModel, or use model.convert("onnx").'
        )
    if proto is None:
        proto = GraphDef()
    spelling = Spelling(graph)
    proto.versions.producer = graph.producer or 0
    for op in graph.ops.values():
        _write_node(proto.node.add(), op, spelling, [spelling.input(tensor) for tensor in op.inputs])
    for name, function in graph.called.items():
        _write_function(proto.library.function.add(), name, function, graph.body(function))
    return proto


def _write_node(node: Message, op: Op, spelling: Spelling, inputs: list[str]) -> None:
    node.name, node.op = spelling.op(op.name), op.kind
    node.input.extend(inputs + [f"^{spelling.op(name)}" for name in op.controls])
    for key, value in op.attrs.items():
        if value is not None and key not in _UNWRITTEN:
            write_attribute(node.attr[key], value)


def _write_function(proto: Message, name: str, function: Function, body: Graph) -> None:
    spelling, signature, params = Spelling(body), proto.signature, set(function.params)

    def reference(tensor: str) -> str:
        """Inside a function, a tensor is "node:argument:place"."""
        source, index = body.locate(tensor)
        if source in params:
            return spelling.op(source)
        argument, place, _ = output_at(body.source(tensor), index)
        return f"{spelling.op(source)}:{argument}:{place}"

    def type_code(tensor: str) -> int:
        return CODES[np.dtype(dtype_of(body, tensor))]

    signature.name = name
    signature.is_stateful = bool(function.targets)
    for param in function.params:
        signature.input_arg.add(name=spelling.op(param), type=type_code(param))
    for index, result in enumerate(function.results):
        argument = signature.output_arg.add(name=fresh(f"result_{index}", body.ops), type=type_code(result))
        proto.ret[argument.name] = reference(result)
    for target in map(spelling.op, function.targets):
        signature.control_output.append(target)
        proto.control_ret[target] = target
    for op in function.ops.values():
        if op.name not in params:
            _write_node(proto.node_def.add(), op, spelling, [reference(tensor) for tensor in op.inputs])
