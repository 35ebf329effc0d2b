"""Shows calibration a float32 ONNX graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import NodeProto
from nbconvert_kit.hub.topology import reads, subgraphs
from nbconvert_kit.hub.values import attributes_of, own_tensors
from nbconvert_kit.quantize import network
from nbconvert_kit.quantize.choices import Operand
from nbconvert_kit.quantize.network import Common, Curve, Network, Operation, Passage, Product, Window
from nbconvert_kit.quantize.weight import Weight

CURVES: dict[str, Curve] = {
    "Relu": "relu",
    "HardSwish": "hard swish",
    "Gelu": "gelu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def network_of(file: OnnxFile, constants: Mapping[str, Weight]) -> Network:
    """`constants` are the main graph's float32 ones."""
    return _Reader(file, constants).read()


class _Reader:
    def __init__(self, file: OnnxFile, constants: Mapping[str, Weight]) -> None:
        self._file = file
        self._constants = constants
        self._stored = own_tensors(file.proto.graph)

    def read(self) -> Network:
        file = self._file
        nodes = [node for node in file.proto.graph.node if any(node.output)]
        nodes = [node for node in nodes if node.output[0] not in self._constants]
        computed = [spec.name for spec in file.inputs]
        for node in nodes:
            computed += node.output
        floats = [name for name in computed if self._is_float(name)]
        found = Network(
            operations=[self._operation(node) for node in nodes],
            activations={name: self._sizes(name) for name in floats},
            constants=self._constants,
            inputs=[spec.name for spec in file.inputs],
            outputs=[spec.name for spec in file.outputs],
        )
        return _with_transposed_weights(found, nodes)

    def _is_float(self, name: str) -> bool:
        spec = self._file.tensor_specs.get(name)
        return spec is not None and spec.dtype == np.float32

    def _sizes(self, name: str) -> network.Sizes | None:
        spec = self._file.tensor_specs.get(name)
        return None if spec is None or spec.shape is None else network.known_sizes(spec.shape)

    def _setting(
        self, node: NodeProto, attribute: str, default: object = None, position: int | None = None
    ) -> Any:
        """An attribute, or the input at `position` that newer opsets have for it. None if it is computed."""
        if position is None or position >= len(node.input) or not node.input[position]:
            return attributes_of(node).get(attribute, default)
        stored = self._stored.get(node.input[position])
        return None if stored is None else self._file.array(stored).tolist()

    def _operation(self, node: NodeProto) -> Operation:
        outputs = tuple(filter(None, node.output))
        if node.domain or any(subgraphs(node)):
            return Operation(inputs=tuple(reads(node)), outputs=outputs)
        if node.op_type == "Shape":  # it reads no values
            return Operation(inputs=(), outputs=outputs)
        curve = self._curve(node)
        common = Common(inputs=tuple(node.input), outputs=outputs, curve=curve, is_capped=curve == "relu6")
        is_plain = len(outputs) == 1 and self._is_float(outputs[0])
        known = self._known(node, common) if is_plain else None
        return known or Operation(**common)

    def _curve(self, node: NodeProto) -> Curve | None:
        if node.op_type != "Clip":
            return CURVES.get(node.op_type)
        return network.clip_curve(
            self._setting(node, "min", position=1), self._setting(node, "max", np.inf, position=2)
        )

    def _known(self, node: NodeProto, common: Common) -> Operation | None:
        shape = self._sizes(node.output[0])
        match node.op_type:
            case "Conv" | "ConvTranspose" | "Gemm" | "MatMul":
                return self._product(node, common)
            case "Gather" if node.input[0] in self._constants and not attributes_of(node).get("axis"):
                return network.Lookup(**common)
            case "Add" | "Sub":
                return network.Sum(**common)
            case "Mul":
                return network.Multiplication(**common)
            case "Concat" if shape:
                axis = self._setting(node, "axis")
                return network.Concatenation(**common, axis=network.from_end(axis, len(shape)))
            case "BatchNormalization" if shape and not self._setting(node, "training_mode"):
                return network.Normalization(**common, axis=1 - len(shape), has_learned_mean=True)
            case "LayerNormalization" if attributes_of(node).get("axis", -1) == -1:
                return network.Normalization(**common, axis=-1)
        before = self._sizes(node.input[0]) if node.input else None
        axes = self._kept_axes(node, before, shape) if before and shape else None
        return Passage(**common, axes=axes) if axes else None

    def _kept_axes(
        self, node: NodeProto, before: network.Sizes, after: network.Sizes
    ) -> dict[int, int] | None:
        rank, op = len(before), node.op_type
        if op in ("LeakyRelu", "PRelu", "Identity") or self._curve(node) in ("relu", "relu6"):
            return network.same_axes(rank)
        if op in POOLS:
            return network.same_axes(rank, but=range(2, rank))
        if op in RESHAPES:
            return network.reshaped_axes(before, after)
        if op == "Transpose":
            return network.transposed_axes(self._setting(node, "perm", range(rank)[::-1]))
        if op == "ReduceMean" and (reduced := self._setting(node, "axes", position=1)):
            return network.reduced_axes(rank, reduced, keeps_rank=len(after) == rank)
        return network.unchanged_axes(before, after) if self._only_changes_sizes(node) else None

    def _only_changes_sizes(self, node: NodeProto) -> bool:
        """Whether an axis that keeps its size also keeps its indices."""
        match node.op_type:
            case "Resize":
                return bool(self._setting(node, "coordinate_transformation_mode") != "tf_crop_and_resize")
            case "Slice":
                return set(self._setting(node, "steps", [1], position=4) or ()) == {1}
            case "Pad":  # which may also cut off as much on one side as it adds on the other
                value = self._setting(node, "value", 0, position=2)
                amounts = self._setting(node, "pads", position=1)
                return bool(amounts) and min(amounts) >= 0 and value in (0, [0])
        return False

    def _product(self, node: NodeProto, common: Common) -> Product | None:
        data, weight, bias = (*node.input, "")[:3]
        if data in self._constants or weight not in self._constants:
            return None
        shape, attributes = self._constants[weight].values.shape, attributes_of(node)
        spatial = tuple(range(2, len(shape)))
        if node.op_type == "Conv":
            groups = self._setting(node, "group", 1)
            product = Product(
                **common,
                weight_axes=(0, *spatial, 1),
                axis=1 - len(shape),
                groups=groups,
                window=self._window(node, shape[2:]),
            )
        elif node.op_type == "ConvTranspose" and attributes.get("group", 1) == 1:
            product = Product(**common, weight_axes=(1, *spatial, 0), axis=1 - len(shape), window=None)
        elif len(shape) == 2 and is_plain_dense(node):
            product = Product(**common, weight_axes=(0, 1) if attributes.get("transB") else (1, 0))
        else:
            return None
        if not bias:
            return product
        results = shape[product.weight_axes[0]]
        is_vector = bias in self._constants and self._constants[bias].values.shape == (results,)
        return replace(product, bias_position=2) if is_vector else None

    def _window(self, node: NodeProto, sizes: tuple[int, ...]) -> Window:
        rank = len(sizes)
        pads = self._setting(node, "pads", [0] * 2 * rank)
        is_same = self._setting(node, "auto_pad", "").startswith("SAME")
        return Window(
            sizes,
            strides=tuple(self._setting(node, "strides", [1] * rank)),
            dilations=tuple(self._setting(node, "dilations", [1] * rank)),
            padding=None if is_same else tuple(zip(pads[:rank], pads[rank:], strict=True)),
        )


def is_plain_dense(node: NodeProto) -> bool:
    """For a MatMul or Gemm: whether it neither scales anything nor transposes its data."""
    attributes = attributes_of(node)
    return attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and not attributes.get("transA")


def swaps_two_axes(node: NodeProto) -> bool:
    """For a node that reads a matrix."""
    return node.op_type == "Transpose" and attributes_of(node).get("perm", [1, 0]) == [1, 0]


def _with_transposed_weights(found: Network, nodes: Sequence[NodeProto]) -> Network:
    """A MatMul that alone reads a transposed matrix, as beside a tied embedding, is a dense layer too."""
    operations: dict[str, Operation] = {operation.name: operation for operation in found.operations}
    by_name = {node.output[0]: node for node in nodes}
    for name, node in by_name.items():
        if not swaps_two_axes(node) or node.input[0] not in found.constants or name in found.outputs:
            continue
        readers = found.readers.get(name, [])
        if len(readers) != 1 or found.constants[node.input[0]].values.ndim != 2:
            continue
        [reader] = readers
        if by_name[reader.name].op_type == "MatMul" and reader.inputs[0] in found.activations.keys() - {name}:
            del operations[name]
            operations[reader.name] = Product(
                inputs=(reader.inputs[0], node.input[0]),
                outputs=reader.outputs,
                weight_axes=(0, 1),
                weight_reader=Operand(name, 0),
            )
    gone = by_name.keys() - operations.keys()
    activations = {name: sizes for name, sizes in found.activations.items() if name not in gone}
    return replace(found, operations=list(operations.values()), activations=activations)
