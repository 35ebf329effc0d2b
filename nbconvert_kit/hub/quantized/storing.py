"""Stores the float weights of an ONNX model as the integers that they were in its source."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.quantization import Rounded
from nbconvert_kit.core.text import listed
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.hub.draft import Draft
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.opset_conversion import OpsetError, in_opset
from nbconvert_kit.hub.opsets import opset_of
from nbconvert_kit.hub.proto import GraphProto, TensorProto
from nbconvert_kit.hub.quantized.weights import WeightFinder, has_four_bits
from nbconvert_kit.hub.topology import refill
from nbconvert_kit.hub.values import all_graphs, all_nodes
from nbconvert_kit.hub.weights import as_int4

BLOCKS_OPSET = 21
"""From this one on, DequantizeLinear takes four bits and a scale for each block."""
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "PRelu"})


def as_read(translation: Translation[OnnxFile], weights: WeightFinder) -> Translation[OnnxFile]:
    """A reader's last step. It may raise the opset."""
    if weights.has_blocks and opset_of(translation.file.proto) < BLOCKS_OPSET:
        with suppress(OpsetError):
            translation = replace(translation, file=in_opset(translation.file, BLOCKS_OPSET))
    return with_integer_weights(translation, weights, has_zero_points=True)


def with_integer_weights(
    translation: Translation[OnnxFile], weights: WeightFinder, *, has_zero_points: bool
) -> Translation[OnnxFile]:
    """Without `has_zero_points`, which TensorRT lacks, each becomes a shift of the result."""
    if not weights:
        return translation
    file = translation.file
    draft, in_float = Draft(file), []
    add_weight = _add_dequantized if has_zero_points else _add_shifted
    readers = defaultdict(set)
    for node in all_nodes(draft.graph):
        for name in node.input:
            readers[name].add(node.op_type)
    for graph in list(all_graphs(draft.graph)):
        replaced = set()
        for tensor in list(graph.initializer):
            # A scale or a bound may happen to lie on some weight's steps.
            is_operand = len(tensor.dims) > 1 or (has_zero_points and readers[tensor.name] <= _ARITHMETIC)
            is_float = tensor.data_type == TensorProto.FLOAT
            found = weights.find(file.array(tensor)) if is_float and is_operand else None
            if found and _can_hold(found, draft.opset):
                add_weight(draft, graph, tensor.name, found)
                replaced.add(tensor.name)
            elif found:
                in_float.append(tensor.name)
        refill(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in replaced])
    notes = [finding.message for finding in weights.warnings()]
    if in_float:
        notes.append(
            f"Weights in blocks need opset {BLOCKS_OPSET}, 4 bits and whole blocks, so these became float32: "
            f"{listed(in_float, 3)}."
        )
    return replace(translation, file=draft.finish(), notes=(*translation.notes, *notes))


def _can_hold(weight: Rounded, opset: int) -> bool:
    steps, integers = weight
    if not steps.block:
        return True
    return opset >= BLOCKS_OPSET and has_four_bits(weight) and integers.shape[steps.axis] % steps.block == 0


def _add_dequantized(draft: Draft, graph: GraphProto, output: str, weight: Rounded) -> str:
    steps, integers = weight
    if steps.block:
        zero_points = [as_int4(steps.zero_point)] if steps.zero_point.any() else []
        inputs = [as_int4(integers), steps.scale, *zero_points]
        return draft.add(
            graph, "DequantizeLinear", *inputs, output=output, axis=steps.axis, block_size=steps.block
        )
    shape = (-1,) if steps.scale.size > 1 else ()
    inputs = [integers, steps.scale.reshape(shape), steps.zero_point.astype(np.int8).reshape(shape)]
    return draft.add(graph, "DequantizeLinear", *inputs, output=output, axis=steps.axis)


def _add_shifted(draft: Draft, graph: GraphProto, output: str, weight: Rounded) -> str:
    steps, integers = weight
    if not steps.zero_point.any():
        return _add_dequantized(draft, graph, output, weight)
    real = _add_dequantized(draft, graph, "", Rounded(steps.centred(), integers))
    shift = (-steps.zero_point * steps.scale).astype(np.float32)
    if not steps.block:
        return draft.add(graph, "Add", real, steps.aligned(shift, integers.ndim), output=output)
    shape = list(shift.shape)
    shape.insert(steps.axis + 1, steps.block)
    blocks = draft.add(graph, "Reshape", real, np.array(shape, np.int64))
    shifted = draft.add(graph, "Add", blocks, np.expand_dims(shift, steps.axis + 1))
    return draft.add(graph, "Reshape", shifted, np.array(integers.shape, np.int64), output=output)
