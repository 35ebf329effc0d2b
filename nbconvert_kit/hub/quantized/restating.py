"""Restates the ways to write a quantized layer as a float layer behind DequantizeLinear.

The result is for lowering, which then has one form to recognise. Its nodes may be newer than its opset.
"""

import numpy as np

from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.draft import Draft, become
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import GraphProto, NodeProto, TensorProto
from nbconvert_kit.hub.topology import reads
from nbconvert_kit.hub.values import all_nodes, attribute_of, attributes_of

_FLOAT_LAYERS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_INTEGER_LAYERS = ("QGemm", "QLinearConv", "QLinearMatMul")
_QUANTIZED_WORDS = ("uantiz", "QLinear", "QGemm", "QAttention", "Integer", "NBits")
"""Parts of operators' names. The first is in both Quantize and Dequantize."""


@cached
def is_quantized(file: OnnxFile) -> bool:
    ops = {node.op_type for node in all_nodes(restated(file).proto.graph)}
    return any(word in op for op in ops for word in _QUANTIZED_WORDS)


def is_int8(file: OnnxFile) -> bool:
    """Whether it has quantized weights, and rounds activations to steps that it states."""
    varying, nodes = fed_by_inputs(file), [node for node in file.proto.graph.node if node.input]
    rounds = any(node.op_type == "QuantizeLinear" and node.input[0] in varying for node in nodes)
    has_weights = any(
        node.op_type in _INTEGER_LAYERS
        or (node.op_type == "DequantizeLinear" and node.input[0] not in varying)
        for node in nodes
    )
    return has_weights and (rounds or bool(file.quantization))


def fed_by_inputs(file: OnnxFile) -> set[str]:
    """The main graph's tensors that are no constants."""
    varying = {spec.name for spec in file.inputs}
    for node in file.proto.graph.node:
        if node.op_type.startswith("Random") or not varying.isdisjoint(reads(node)):
            varying.update(node.output)
    return varying


def restated(file: OnnxFile) -> OnnxFile:
    return _restated(file) or file


@cached
def _restated(file: OnnxFile) -> OnnxFile | None:
    """None if nothing changes, since a file that cached itself would not be freed at once."""
    if not any(tensor.data_type in (TensorProto.INT8, TensorProto.UINT8) for tensor in file.stored.values()):
        return None
    restating = _Restating(file)
    products = [(graph, node) for graph, node in restating.draft.nodes() if node.op_type == "Mul"]
    is_changed = False
    for graph, node in products:
        is_changed |= restating.expanded_weight(node) or restating.dynamic_layer(graph, node)
    return restating.draft.finish() if is_changed else None


class _Restating:
    """Each method takes the Mul that its pattern ends in, and says whether it restated it."""

    def __init__(self, file: OnnxFile) -> None:
        self.draft = Draft(file)
        self._file = file
        nodes = [node for _, node in self.draft.nodes() if node.output and not node.domain]
        self._makers = {name: node for node in nodes for name in node.output if file.definitions[name] == 1}

    def _maker(self, name: str, *ops: str) -> NodeProto | None:
        node = self._makers.get(name)
        return node if node is not None and node.op_type in ops and node.input else None

    def _cast_from(self, name: str) -> str:
        """The tensor that is cast to this float32 one, if there is one."""
        cast = self._maker(name, "Cast")
        return cast.input[0] if cast and attributes_of(cast).get("to") == TensorProto.FLOAT else ""

    def expanded_weight(self, node: NodeProto) -> bool:
        """Before: Cast(w) -> Sub(zero point) -> Mul(scale)    After: DequantizeLinear(w)"""
        if len(node.input) != 2:
            return False
        shift = self._maker(node.input[0], "Sub")
        name = self._cast_from(shift.input[0] if shift else node.input[0])
        stored, scale = self._file.constant(name), self._file.constant(node.input[1])
        zero_point = self._file.constant(shift.input[-1]) if shift else np.zeros((), np.float32)
        if stored is None or scale is None or zero_point is None:
            return False
        if stored.dtype not in (np.int8, np.uint8) or stored.ndim < max(2, scale.ndim, zero_point.ndim):
            return False
        axes = {*_long_axes(scale), *_long_axes(zero_point)}
        limits = np.iinfo(stored.dtype)
        is_whole = np.array_equal(zero_point, np.rint(zero_point).clip(limits.min, limits.max))
        if len(axes) > 1 or not is_whole or any(stored.shape[axis] == 1 for axis in axes):
            return False
        parameters = scale.ravel(), zero_point.astype(stored.dtype).ravel()
        become(node, "DequantizeLinear", name, *map(self.draft.constant, parameters))
        node.attribute.append(attribute_of("axis", min(axes, default=0)))
        return True

    def dynamic_layer(self, graph: GraphProto, node: NodeProto) -> bool:
        """Before: MatMulInteger(x, w) -> Cast -> Mul(x's scale * w's scale)
        After:  MatMul(DequantizeLinear(x), DequantizeLinear(w))
        """
        if len(node.input) != 2:
            return False
        layer = self._maker(self._cast_from(node.input[0]), *_FLOAT_LAYERS)
        scales = self._maker(node.input[1], "Mul")
        rounding = self._maker(layer.input[0], "DynamicQuantizeLinear") if layer else None
        if not (layer and scales and rounding) or len(rounding.output) != 3:
            return False
        _, input_scale, input_zero_point = rounding.output
        others = [name for name in scales.input if name != input_scale]
        scale = self._file.constant(others[0]) if len(others) == 1 else None
        if scale is None or layer.input[2:3] != [input_zero_point]:
            return False
        if scale.ndim > 1 or (scale.size > 1 and layer.op_type != "MatMulInteger"):
            return False
        data = self.draft.add(graph, "DequantizeLinear", *rounding.output)
        axis = -1 if layer.op_type == "MatMulInteger" else 0
        weight = self.draft.add(
            graph, "DequantizeLinear", layer.input[1], *others, *layer.input[3:], axis=axis
        )
        become(node, _FLOAT_LAYERS[layer.op_type], data, weight)
        node.attribute.extend(layer.attribute)
        return True


def _long_axes(values: Array) -> list[int]:
    """Counted from the end, as broadcasting does."""
    return [axis - values.ndim for axis, size in enumerate(values.shape) if size > 1]
