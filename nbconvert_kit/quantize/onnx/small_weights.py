"""Layers with float inputs and outputs, whose weights are stored in 16, 8 or 4 bits."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.quantization import Rounded, packed_int4
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.integer_kernels import as_unsigned
from nbconvert_kit.hub.proto import NodeProto
from nbconvert_kit.hub.values import attributes_of
from nbconvert_kit.hub.weights import as_int4
from nbconvert_kit.quantize.block_scales import BLOCK
from nbconvert_kit.quantize.choices import Operand
from nbconvert_kit.quantize.onnx.emitter import Emitter
from nbconvert_kit.quantize.onnx.facts import layer_name
from nbconvert_kit.quantize.onnx.network import is_plain_dense, swaps_two_axes
from nbconvert_kit.quantize.plans import Level

CONTRIB = "com.microsoft"
CHANNEL_AXES = {
    ("Conv", 1): 0,
    ("ConvTranspose", 1): 1,
    ("MatMul", 0): 0,
    ("MatMul", 1): -1,
    ("Gemm", 1): 1,
    ("Gather", 0): 0,
    ("Transpose", 0): 0,
    **{(op, position): 1 for op in ("LSTM", "GRU", "RNN") for position in (1, 2)},
}
"""For an operator and the position of a learned matrix among its inputs, the axis with a scale each."""
_ACCURACY_LEVELS = {Level.DYNAMIC_INT4: 4, Level.STORED_INT4: 1}
"""MatMulNBits computes in int8 at 4, and in float32 at 1."""


class _Matrix(NamedTuple):
    """The weights of a dense layer or an embedding."""

    name: str
    operand: Operand
    channel_axis: int

    @property
    def summed_axis(self) -> int:
        return 1 - self.channel_axis


def channel_axis(node: NodeProto, position: int) -> int | None:
    if node.op_type == "Gemm" and position == 1 and attributes_of(node).get("transB"):
        return 0
    return CHANNEL_AXES.get((node.op_type, position))


class SmallWeights:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._job = emitter.job
        self._dynamic_forms: dict[str, list[str]] = {}
        self._transposes: dict[str, NodeProto] = {}
        """Of weights that only products read, as a tied embedding's. Each is written if it proves needed."""

    def defers(self, node: NodeProto, level: Level) -> bool:
        """Whether the node is a transposed weight, which the layers that read it take care of."""
        if not swaps_two_axes(node) or not level.has_integer_weights or not self._is_matrix(node.input[0]):
            return False
        if self._job.facts.is_only_multiplied(node.output[0]):
            self._transposes[node.output[0]] = node
        return node.output[0] in self._transposes

    def write_deferred(self, reader: NodeProto) -> None:
        for name in reader.input:
            if name in self._transposes:
                self._with_expanded_weights(self._transposes.pop(name), self._job.plan[name])

    def write(self, node: NodeProto, level: Level) -> None:
        matrix = self._matrix(node)
        fits_int4 = matrix and self._emitter.weight(matrix.name).suits_int4(matrix.summed_axis)
        is_dynamic = level.quantizes_inputs and not self._job.for_tensorrt
        if matrix and fits_int4 and level.has_int4_weights:
            self._in_int4(node, matrix, level)
        elif matrix and is_dynamic and node.op_type != "Gather":
            self._in_dynamic_int8(node, matrix)
        else:
            self.write_deferred(node)
            self._with_expanded_weights(node, level)

    def rounded(self, name: str, operand: Operand, axis: int, *, in_int4: bool = False) -> Rounded:
        """`axis` is that of the channels."""
        return self._job.choices.integers(operand, self._emitter.weight(name), axis, in_int4=in_int4)

    def _is_matrix(self, name: str) -> bool:
        if not self._emitter.is_weight(name):
            return False
        weight = self._emitter.weight(name)
        return weight.values.ndim == 2 and weight.is_large and weight.suits_int8

    def _matrix(self, node: NodeProto) -> _Matrix | None:
        """None unless the node is a plain dense layer, or looks up rows."""
        if node.op_type not in ("Gather", "Gemm", "MatMul"):
            return None
        position = 0 if node.op_type == "Gather" else 1
        name = node.input[position]
        if not is_plain_dense(node) or attributes_of(node).get("axis"):
            return None
        if self._emitter.is_weight(node.input[1 - position]):
            return None
        if name in self._transposes:
            return _Matrix(self._transposes[name].input[0], Operand(name, 0), 0)
        if not self._is_matrix(name):
            return None
        axis = 0 if channel_axis(node, position) == 0 else 1
        return _Matrix(name, Operand(layer_name(node), position), axis)

    # Float arithmetic

    def _with_expanded_weights(self, node: NodeProto, level: Level) -> None:
        for position, name in enumerate(node.input):
            if self._emitter.is_weight(name):
                node.input[position] = self._expanded(node, position, level)
        self._emitter.nodes.append(node)

    def _expanded(self, node: NodeProto, position: int, level: Level) -> str:
        """A weight in fewer bytes, behind nodes that a runtime folds when it loads the model."""
        name, axis = node.input[position], channel_axis(node, position)
        owner, weight = self._emitter.owner(name), self._emitter.weight(name)
        size = weight.stored_bytes(level, axis)
        if size == 1 and axis is not None:
            rounded = self.rounded(name, Operand(layer_name(node), position), axis)
            expand = partial(self._from_int8, name, rounded, unsigned=node.op_type == "Gather")
            return owner.once((id(rounded.integers), "expanded"), expand)
        if size == 2:
            half = owner.stored_form(name, weight.float16)
            return owner.once((half, "expanded"), lambda: owner.add("Cast", half, to=np.float32))
        return name

    def _from_int8(self, name: str, rounded: Rounded, *, unsigned: bool) -> str:
        """An embedding is `unsigned`, as is the integer layer that may be tied to it."""
        owner, (steps, integers) = self._emitter.owner(name), rounded
        if self._job.for_tensorrt:  # an int8 constant may feed nothing else there
            stored, zero_points = owner.stored_form(name, integers), steps.zero_point.astype(np.int8)
            return owner.add("DequantizeLinear", stored, steps.scale, zero_points, axis=steps.axis)
        # onnxruntime would run a DequantizeLinear at every call, or quantize the layer's input too.
        stored = owner.stored_form(name, integers, as_unsigned if unsigned else None)
        whole = owner.add("Cast", stored, to=np.float32)
        if unsigned:
            whole = owner.add("Sub", whole, np.array(128, np.float32))
        return owner.add("Mul", whole, steps.aligned(steps.scale, integers.ndim))

    # int8 weights, with the input quantized as the model runs

    def _in_dynamic_int8(self, node: NodeProto, matrix: _Matrix) -> None:
        add, source = self._emitter.add, node.input[0]
        if source not in self._dynamic_forms:
            self._dynamic_forms[source] = [self._job.names.fresh(source) for _ in range(3)]
            add("DynamicQuantizeLinear", source, outputs=self._dynamic_forms[source])
        integers, scale, zero_point = self._dynamic_forms[source]
        steps, content = self.rounded(*matrix)
        weight = self._emitter.stored_form(matrix.name, content, as_unsigned)  # see hub/integer_kernels.py
        if matrix.channel_axis == 0:
            weight = add("Transpose", weight, perm=[1, 0])
        sums = add("MatMulInteger", integers, weight, zero_point, np.array(128, np.uint8))
        product = add("Mul", add("Cast", sums, to=np.float32), add("Mul", scale, steps.scale))
        self._finish_product(node, product)

    def _finish_product(self, node: NodeProto, product: str) -> None:
        """`product` is what the last node makes. Only the layer's bias is left to add."""
        if any(node.input[2:]):
            self._emitter.add("Add", product, node.input[2], outputs=node.output)
        else:
            self._emitter.nodes[-1].output[0] = node.output[0]

    # int4 weights

    def _in_int4(self, node: NodeProto, matrix: _Matrix, level: Level) -> None:
        rounded = self.rounded(*matrix, in_int4=True)
        if self._job.for_tensorrt:
            self._behind_dequantize(node, matrix, rounded)
            return
        emitter, (steps, integers) = self._emitter, rounded
        channels, depth = integers.shape[matrix.channel_axis], integers.shape[matrix.summed_axis]
        if matrix.channel_axis == 0:
            packed = emitter.stored_form(matrix.name, integers, _packed_rows)
            halves = emitter.stored_form(matrix.name, steps.scale, _half_rows)
        else:
            packed = emitter.stored_form(matrix.name, integers, _packed_columns)
            halves = emitter.stored_form(matrix.name, steps.scale, _half_columns)
        scales = emitter.once((halves, "expanded"), lambda: emitter.add("Cast", halves, to=np.float32))
        add = partial(emitter.add, domain=CONTRIB, bits=4, block_size=BLOCK)
        if node.op_type == "Gather":
            rows = emitter.add("Reshape", packed, np.array([channels, depth // 2], np.int64))
            add("GatherBlockQuantized", rows, node.input[1], scales, outputs=node.output)
            return
        accuracy = _ACCURACY_LEVELS[level]
        product = add(
            "MatMulNBits", node.input[0], packed, scales, K=depth, N=channels, accuracy_level=accuracy
        )
        self._finish_product(node, product)

    def _behind_dequantize(self, node: NodeProto, matrix: _Matrix, rounded: Rounded) -> None:
        emitter, (steps, integers) = self._emitter, rounded
        stored = emitter.stored_form(matrix.name, integers, as_int4)
        scales = emitter.stored_form(matrix.name, steps.scale)
        real = emitter.add("DequantizeLinear", stored, scales, axis=steps.axis, block_size=steps.block)
        position = 0 if node.op_type == "Gather" else 1
        is_transposed = node.input[position] in self._transposes
        node.input[position] = emitter.add("Transpose", real, perm=[1, 0]) if is_transposed else real
        emitter.nodes.append(node)


def _packed_rows(integers: Array) -> Array:
    """As MatMulNBits takes them: for each channel its blocks, of bytes that count from -8."""
    return packed_int4(integers + np.int8(8)).reshape(len(integers), -1, BLOCK // 2)


def _packed_columns(integers: Array) -> Array:
    return _packed_rows(integers.T)


def _half_rows(scales: Array) -> Array:
    return scales.astype(np.float16)


def _half_columns(scales: Array) -> Array:
    return _half_rows(scales.T)
