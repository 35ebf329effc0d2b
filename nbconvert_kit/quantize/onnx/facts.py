"""What shrinking needs to know about an ONNX graph: its constants, layers, ranges and overflows."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from nbconvert_kit.core.quantization import Range, ranges_over
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.outline import outline
from nbconvert_kit.hub.proto import GraphProto, NodeProto, TensorProto
from nbconvert_kit.hub.runtime import OnnxRuntime
from nbconvert_kit.hub.topology import given, refill
from nbconvert_kit.hub.values import all_graphs, all_nodes, attribute_of, own_tensors
from nbconvert_kit.quantize.plans import FLOAT16_MAX, Layer
from nbconvert_kit.quantize.weight import Weight

LARGEST_SAFE = FLOAT16_MAX / 4
"""Other inputs may give larger values than the samples did."""
FLOAT16_SMALLEST = float(np.finfo(np.float16).smallest_subnormal)
PASSING_MASKS = frozenset(
    {
        *("Add", "Sub", "Mul", "Neg", "Where", "Cast", "CastLike", "Identity", "Trilu", "Concat", "Slice"),
        *("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Pad"),
    }
)
ADDING_EPSILON = frozenset({"Add", "Max", "Clip"})


class Facts:
    def __init__(self, file: OnnxFile, samples: Sequence[Feeds]) -> None:
        self.file = file
        self._samples = samples
        self._outline = outline(file.proto, file.tensor_specs)
        self._weights_by_content: dict[bytes, Weight] = {}
        self._constants: dict[str, Weight] = {}
        self.names: set[str] = set()
        """Of every node and tensor."""
        for graph in all_graphs(file.proto.graph):
            self._constants.update(self.weights(graph))
            self.names.update(given(graph))
        self._nodes = []
        for node in all_nodes(file.proto.graph):
            self.names.update([node.name, *node.output])
            if node.output and node.output[0] not in self._constants:
                self._nodes.append(node)

    def weights(self, graph: GraphProto) -> dict[str, Weight]:
        """The float32 constants of one graph, however they are written."""
        tensors = own_tensors(graph)
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in tensors:
                tensors[node.output[0]] = tensors[node.input[0]]
        floats = (name for name, tensor in tensors.items() if tensor.data_type == TensorProto.FLOAT)
        return {name: self._weight(tensors[name]) for name in floats}

    def _weight(self, tensor: TensorProto) -> Weight:
        key = tensor.SerializeToString()  # not its name, since two branches may use the same one
        if key not in self._weights_by_content:
            self._weights_by_content[key] = Weight(self.file.array(tensor))
        return self._weights_by_content[key]

    def is_float(self, name: str) -> bool:
        spec = self.file.tensor_specs.get(name)
        return name in self._constants or (spec is not None and spec.dtype == np.float32)

    def is_typed(self, name: str) -> bool:
        spec = self.file.tensor_specs.get(name)
        return not name or name in self._constants or (spec is not None and spec.dtype is not None)

    def is_only_clamped(self, name: str) -> bool:
        """Whether nothing reads it but one Relu or Clip in the main graph."""
        readers = self._outline.consumers.get(name, [])
        if len(readers) != 1 or any(spec.name == name for spec in self.file.outputs):
            return False
        [reader] = readers
        return reader.op in ("Relu", "Clip") and reader.inside is None and reader.inputs[0] == name

    def is_only_multiplied(self, name: str) -> bool:
        """Whether nothing reads it but MatMuls in the main graph, as their second operand."""
        readers = self._outline.consumers.get(name, [])
        if any(spec.name == name for spec in self.file.outputs):
            return False
        return all(node.op == "MatMul" and node.inside is None and node.inputs[0] != name for node in readers)

    @cached_property
    def layers(self) -> list[Layer]:
        return [self._layer(node) for node in self._nodes]

    def _layer(self, node: NodeProto) -> Layer:
        name = layer_name(node)
        constants = [self._constants[source] for source in node.input if source in self._constants]
        weight_count = sum(weight.values.size for weight in constants if weight.is_large)
        outlined = self._outline.producers.get(name)
        multiply_adds = outlined.multiply_adds if outlined else None
        return Layer(name, (node.name, *node.output), weight_count, multiply_adds or weight_count or 1)

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """Of the main graph's activations. The graph reduces them itself, so none leaves the runtime."""
        model = self.file.draft()
        names = Names(self.names)
        nodes = []
        probed: dict[str, str] = {}  # the tensor that each new output is the least or greatest value of

        def add_probes(tensors: Iterable[str]) -> None:
            for tensor in tensors:
                if not self.is_float(tensor) or tensor in self._constants:
                    continue
                for op in ("ReduceMin", "ReduceMax"):
                    result = names.fresh(op)
                    probed[result] = tensor
                    keepdims = attribute_of("keepdims", 0)
                    nodes.append(NodeProto(op_type=op, input=[tensor], output=[result], attribute=[keepdims]))
                    model.graph.output.add(name=result)

        add_probes(spec.name for spec in self.file.inputs)
        for node in model.graph.node:
            nodes.append(node)
            add_probes(node.output)  # at once, so that the tensor need not be held
        refill(model.graph.node, nodes)
        if not probed:
            return {}
        runs = OnnxRuntime(OnnxFile(model, self.file.blobs)).run(self._samples, list(probed))
        return ranges_over([(probed[result], value) for result, value in run.items()] for run in runs)

    def overflowing(self) -> set[str]:
        """The layers that read or make a value which float16 can't hold.

        Samples may never trigger a mask or need an epsilon, so those are followed through the graph.
        """
        spans = self.ranges.items()
        large = {name for name, (low, high) in spans if not -LARGEST_SAFE <= low <= high <= LARGEST_SAFE}
        unsafe = large | self._masks() | self._epsilons()
        return {
            layer_name(node) for node in self._nodes if not unsafe.isdisjoint([*node.input, *node.output])
        }

    def _masks(self) -> set[str]:
        """The constants that are too large, and the tensors that may carry their values."""
        masks = {name for name, weight in self._constants.items() if not weight.peak <= FLOAT16_MAX}
        for node in self._nodes:
            if node.op_type == "ConstantOfShape" and node.attribute:
                is_mask = self._weight(node.attribute[0].t).peak > LARGEST_SAFE
            else:
                is_mask = node.op_type in PASSING_MASKS and not masks.isdisjoint(node.input)
            if is_mask:
                masks.update(node.output)
        return masks

    def _epsilons(self) -> set[str]:
        """The constants that would become zero, their sums with other tensors, and the roots of those."""
        constants = {name for name, weight in self._constants.items() if 0 < weight.peak < FLOAT16_SMALLEST}
        epsilons = set(constants)
        for node in self._nodes:
            is_sum = node.op_type in ADDING_EPSILON and not constants.isdisjoint(node.input)
            is_root = node.op_type == "Sqrt" and node.input[0] in epsilons
            if is_sum or is_root:
                epsilons.update(node.output)
        return epsilons


def layer_name(node: NodeProto) -> str:
    """Nodes need no name, but tensors do."""
    return next(filter(None, node.output), "")
