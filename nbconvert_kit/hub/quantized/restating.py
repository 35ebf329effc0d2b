"""Restates the ways to write a quantized layer as a float layer behind DequantizeLinear.

The result is for lowering, which then has one form to recognise. Its nodes may be newer than its opset.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import listed
from nbconvert_kit.hub.draft import Draft, become
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import GraphProto, NodeProto, TensorProto
from nbconvert_kit.hub.quantized.ports import rounding_steps
from nbconvert_kit.hub.topology import reads, rename
from nbconvert_kit.hub.values import all_nodes, attribute_of, attributes_of, element_type

_FLOAT_LAYERS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_INTEGER_LAYERS = ("QGemm", "QLinearConv", "QLinearMatMul")
_QUANTIZED_WORDS = ("uantiz", "QLinear", "QGemm", "QAttention", "Integer", "NBits")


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
    if not any(tensor.data_type in (TensorProto.INT8, TensorProto.UINT8) for tensor in file.stored.values()):
        return None
    restating = _Restating(file)
    products = [(graph, node) for graph, node in restating.draft.nodes() if node.op_type == "Mul"]
    changed = [
        restating.expanded_weight(node) or restating.dynamic_layer(graph, node) for graph, node in products
    ]
    return restating.draft.finish() if any(changed) else None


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


def with_real_ports(file: OnnxFile) -> OnnxFile:
    """The model with float32 in place of each input and output that holds quantized integers."""
    dtypes = {spec.name: spec.dtype for spec in file.inputs + file.outputs}
    ports = {name: _parameters(steps, dtypes[name]) for name, steps in file.quantization.items()}
    return _with_converted_ports(file, ports, np.float32, "QuantizeLinear", "DequantizeLinear")


def with_integer_ports(file: OnnxFile, io: str) -> OnnxFile:
    """An int8 model with this type for each input and output that holds real numbers, on its own steps."""
    file = with_real_ports(file)
    stated = rounding_steps(file)
    ends = file.inputs + file.outputs
    unrounded = [spec.name for spec in ends if spec.dtype == np.float32 and spec.name not in stated]
    if unrounded:
        raise ModelError(
            f"The model is quantized, but states no scale for {listed(map(repr, unrounded))}. Leave `io` and "
            "`device` out, or cut it at quantized tensors with nk.load(..., inputs=, outputs=)."
        )
    ports = {name: _parameters(steps.stored_as(np.dtype(io)), io) for name, steps in stated.items()}
    return _with_converted_ports(file, ports, io, "DequantizeLinear", "QuantizeLinear")


def _parameters(steps: Quantization, dtype: DTypeLike | None) -> tuple[Array, Array]:
    return steps.scale.reshape(()), steps.zero_point.astype(dtype).reshape(())


def _with_converted_ports(
    file: OnnxFile,
    ports: Mapping[str, tuple[Array, Array]],
    dtype: DTypeLike,
    on_inputs: str,
    on_outputs: str,
) -> OnnxFile:
    """Each of `ports` gets this type, and an operator that converts it by its scale and zero point."""
    if not ports:
        return file
    draft = Draft(file)
    inner_names = {name: draft.names.claim(f"{name}/inner") for name in ports}
    rename(draft.graph, inner_names)
    inputs = {spec.name for spec in file.inputs}
    for name, inner in inner_names.items():
        if name in inputs:
            draft.add(draft.graph, on_inputs, name, *ports[name], output=inner)
        else:
            draft.add(draft.graph, on_outputs, inner, *ports[name], output=name)
        for info in (*draft.graph.input, *draft.graph.output):
            if info.name == inner:
                info.name = name
                info.type.tensor_type.elem_type = element_type(dtype)
    return draft.finish()
