"""The inputs and outputs of an ONNX model that are quantized integers, or real numbers on their steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.hub.proto import NodeProto
from nbconvert_kit.hub.topology import reads

if TYPE_CHECKING:
    from nbconvert_kit.hub.model import OnnxFile

_REARRANGING = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def stated_steps(file: OnnxFile) -> dict[str, Quantization]:
    """Of each 8-bit input that is only dequantized, and each 8-bit output that QuantizeLinear makes."""
    names = [spec.name for spec in file.inputs + file.outputs if spec.dtype in (np.int8, np.uint8)]
    if not names:
        return {}
    found = _steps_at_ports(file, names, reader="DequantizeLinear", maker="QuantizeLinear")
    # With steps of 1, the two operators are merely casts.
    return {name: steps for name, steps in found.items() if not steps.is_same(Quantization.of(1))}


def rounding_steps(file: OnnxFile) -> dict[str, Quantization]:
    """As for int8: of each float input that is only quantized, and each output that is dequantized."""
    names = [spec.name for spec in file.inputs + file.outputs if spec.dtype == np.float32]
    return _steps_at_ports(file, names, reader="QuantizeLinear", maker="DequantizeLinear", as_int8=True)


def _steps_at_ports(
    file: OnnxFile, names: list[str], *, reader: str, maker: str, as_int8: bool = False
) -> dict[str, Quantization]:
    inputs = {spec.name for spec in file.inputs}
    makers = {name: node for node in file.proto.graph.node for name in node.output}
    readers = defaultdict(list)
    for node in file.proto.graph.node:
        for name in reads(node):
            readers[name].append(node)
    found = {}
    for name in names:
        nodes = _first_readers(name, readers) if name in inputs else _last_maker(name, makers)
        each = [_steps_of(file, node, reader if name in inputs else maker, as_int8) for node in nodes]
        first = next(iter(each), None)
        if first and all(steps and steps.is_same(first) for steps in each):
            found[name] = first
    return found


def _first_readers(name: str, readers: Mapping[str, list[NodeProto]]) -> Iterator[NodeProto]:
    for node in readers.get(name, ()):
        is_narrowing = node.op_type == "Clip" and node.input[0] == name  # to fewer levels than a byte has
        if (node.op_type in _REARRANGING or is_narrowing) and node.output:
            yield from _first_readers(node.output[0], {**readers, name: []})
        elif node.op_type != "Shape":
            yield node


def _last_maker(name: str, makers: Mapping[str, NodeProto]) -> Iterator[NodeProto]:
    for _ in range(len(makers)):  # a damaged graph may have a cycle
        node = makers.get(name)
        if node is None:
            return
        if node.op_type not in _REARRANGING or not node.input:
            yield node
            return
        name = node.input[0]


def _steps_of(file: OnnxFile, node: NodeProto, op: str, as_int8: bool) -> Quantization | None:
    """None unless the node is an `op` with one stored float32 scale and an 8-bit zero point."""
    if node.op_type != op or len(node.input) < 2:
        return None
    scale = file.constant(node.input[1])
    zero_point = file.constant(node.input[2]) if any(node.input[2:]) else None
    if scale is None or scale.size != 1 or scale.dtype != np.float32 or not scale.item() > 0:
        return None
    if zero_point is None:
        return None if as_int8 or any(node.input[2:]) else Quantization.of(scale)
    if zero_point.dtype not in (np.int8, np.uint8):
        return None
    offset = 128 if as_int8 and zero_point.dtype == np.uint8 else 0
    return Quantization.of(scale, zero_point.item() - offset)
