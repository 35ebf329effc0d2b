"""A quantized source's rounding, as marks in a float32 file, which `quantized.from_source` replaces."""

from dataclasses import replace

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.formats.tflite.from_graph.builder import GraphBuilder, NewTensor, writes
from nbconvert_kit.formats.tflite.schema import fb
from nbconvert_kit.hub.quantized.weights import has_four_bits
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Graph, Node, Value, constant
from nbconvert_kit.lowering.passes.rounding import int8_steps
from nbconvert_kit.lowering.quantized_weights import finder_for, real_weight
from nbconvert_kit.lowering.rebuild import Rewriter, build
from nbconvert_kit.lowering.target import Target

BLOCK_MULTIPLE = 32
"""XNNPACK takes blocks of a multiple of this many weights."""


@writes("Rounded")
def rounded(builder: GraphBuilder, x: NewTensor, *, scale: float, low: int, high: int) -> NewTensor:
    least, greatest = _bounds(builder.node)
    return builder.add("FAKE_QUANT", [x], fb.FakeQuantOptionsT(min=least, max=greatest, numBits=8))


@writes("RoundedAsItRuns")
def rounded_as_it_runs(builder: GraphBuilder, x: NewTensor) -> NewTensor:
    """The layer that reads it does that itself."""
    return x


def _bounds(node: Node) -> tuple[float, float]:
    return float(np.float32(node["low"] * node["scale"])), float(np.float32(node["high"] * node["scale"]))


def steps_by_bounds(graph: Graph) -> dict[tuple[float, float], Quantization]:
    """FAKE_QUANT states only its `min` and `max`, which don't give the scale to the last bit."""
    found = {_bounds(node): int8_steps(node) for node in graph.walk() if node.op == "Rounded"}
    return {bounds: steps for bounds, steps in found.items() if steps}


def spelling_out_rounding(target: Target) -> Target:
    """The target for a file that stays in float32, and rounds as the source does."""
    operators = set(target.operators) - {"Rounded", "RoundedAsItRuns"}
    return replace(
        target, operators=operators, fallback=target.fallback and spelling_out_rounding(target.fallback)
    )


def keeping_rounding(target: Target) -> Target:
    """The target for a file whose 8-bit roundings are to become integer tensors."""

    def objection(node: Node) -> str | None:
        is_too_wide = node.op == "Rounded" and int8_steps(node) is None
        return "has other than 8 bits" if is_too_wide else target.objection(node)

    fallback = target.fallback and keeping_rounding(target.fallback)
    return replace(target, objection=objection, passes=(centre_blocks, *target.passes), fallback=fallback)


def centre_blocks(graph: Graph, target: Target) -> Graph:
    """TFLite's 4-bit blocks have no zero point. What one shifts is a small product of its own.

    Before:  Dense(x, (w - zero) * scale)
    After:   Dense(x, w * scale) + Dense(the sum of x over each block, -zero * scale)
    """
    weights = finder_for(graph)
    if not weights:
        return graph

    def rule(node: Node) -> Value | None:
        if node.op != "Dense":
            return None
        x, weight, bias = node.inputs
        is_in_blocks = weight.data is not None and weight.quantization and weight.quantization.block
        stored = weights.find(weight.data) if is_in_blocks else None
        if stored is None or not has_four_bits(stored):
            return None
        steps, integers = stored
        is_centred = not steps.zero_point.any()
        if is_centred or steps.axis != 1 or steps.block % BLOCK_MULTIPLE or weight.shape[1] % steps.block:
            return None
        centred = real_weight(integers, steps.centred(), weight.weight)
        blocks = ops.reshape(x, (*x.shape[:-1], weight.shape[1] // steps.block, steps.block))
        sums = ops.squeeze(ops.reduce_sum(blocks, [x.rank]), -1)
        shifts = constant(-steps.zero_point * steps.scale)
        return build(node, [x, centred, bias]) + build(node, [sums, shifts, None])

    return Rewriter(rule)(graph)
