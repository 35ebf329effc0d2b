"""A quantized source's rounding and weights, as QuantizeLinear and DequantizeLinear that TensorRT takes."""

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import listed
from nbconvert_kit.hub.builder import Builder
from nbconvert_kit.hub.draft import Draft
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import GraphProto
from nbconvert_kit.hub.topology import refill
from nbconvert_kit.hub.values import all_graphs
from nbconvert_kit.hub.weights import as_int4
from nbconvert_kit.lowering.graph import Graph, Node
from nbconvert_kit.lowering.passes.rounding import int8_steps
from nbconvert_kit.lowering.quantized_weights import QuantizedWeights, Stored, has_four_bits

BLOCKS_OPSET = 21
"""From this one on, DequantizeLinear takes four bits and a scale for each block."""


def rounded(builder: Builder, node: Node, x: str, **_: object) -> str:
    steps = int8_steps(node)
    assert steps
    parameters = steps.scale.reshape(()), steps.zero_point.astype(np.int8).reshape(())
    return builder.add("DequantizeLinear", builder.add("QuantizeLinear", x, *parameters), *parameters)


def with_integer_weights(file: OnnxFile, graph: Graph) -> tuple[OnnxFile, list[str]]:
    """`file` was written from `graph`. Its matrices go back to the integers that the source had.

    A note names those that can't.
    """
    weights = QuantizedWeights(graph)
    if not weights:
        return file, []
    draft, in_float = Draft(file), []
    for part in list(all_graphs(draft.graph)):
        replaced = set()
        for tensor in list(part.initializer):
            stored = weights.find(file.array(tensor)) if len(tensor.dims) > 1 else None
            if stored and (
                not stored[0].block or (draft.opset >= BLOCKS_OPSET and _has_whole_blocks(stored))
            ):
                _add_dequantized(draft, part, tensor.name, stored)
                replaced.add(tensor.name)
            elif stored:
                in_float.append(tensor.name)
        refill(part.initializer, [tensor for tensor in part.initializer if tensor.name not in replaced])
    notes = [finding.message for finding in weights.warnings()]
    if in_float:
        notes.append(
            f"Weights in blocks need opset {BLOCKS_OPSET}, 4 bits and whole blocks, so these became float32: "
            f"{listed(in_float, 3)}."
        )
    return draft.finish(), notes


def _has_whole_blocks(stored: Stored) -> bool:
    steps, integers = stored
    return has_four_bits(stored) and integers.shape[steps.axis] % steps.block == 0


def _add_dequantized(draft: Draft, graph: GraphProto, name: str, stored: Stored) -> None:
    """TensorRT takes no zero point, so that becomes a shift of the result."""
    steps, integers = stored
    scale, shift = steps.scale, -steps.zero_point * steps.scale
    output = "" if shift.any() else name
    if steps.block:
        inputs: list[Array] = [as_int4(integers), scale]
        real = draft.add(
            graph, "DequantizeLinear", *inputs, output=output, axis=steps.axis, block_size=steps.block
        )
    else:
        scale = scale if scale.size > 1 else scale.reshape(())
        inputs = [integers, scale, np.zeros(scale.shape, np.int8)]
        real = draft.add(graph, "DequantizeLinear", *inputs, output=output, axis=steps.axis)
    if output:
        return
    if not steps.block:
        draft.add(graph, "Add", real, steps.aligned(shift, integers.ndim), output=name)
        return
    shape = list(shift.shape)
    shape.insert(steps.axis + 1, steps.block)
    blocks = draft.add(graph, "Reshape", real, np.array(shape, np.int64))
    shifted = draft.add(graph, "Add", blocks, np.expand_dims(shift, steps.axis + 1).astype(np.float32))
    draft.add(graph, "Reshape", shifted, np.array(integers.shape, np.int64), output=name)
