"""What lowering aims for: LiteRT on a CPU, which is the default, and each kind of device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.formats.tflite.from_graph import (
    arithmetic,
    gpu_faults,
    layers,  # noqa: F401  (it adds writers)
    movement,  # noqa: F401  (it adds writers)
)
from nbconvert_kit.formats.tflite.from_graph.builder import INT32, WRITERS
from nbconvert_kit.formats.tflite.from_graph.edge_values import correct_edge_values
from nbconvert_kit.formats.tflite.from_graph.exact_integers import exact_integers
from nbconvert_kit.formats.tflite.from_graph.float16_norms import rescale_norms
from nbconvert_kit.formats.tflite.from_graph.gpu_faults import (
    GPU_RANK,
    avoid_gpu_faults,
    correct_powers,
)
from nbconvert_kit.formats.tflite.from_graph.gpu_forms import prefer_gpu_forms, require_gpu_forms
from nbconvert_kit.formats.tflite.from_graph.gpu_lanes import clear_spare_lanes
from nbconvert_kit.formats.tflite.from_graph.integer_forms import prefer_integer_forms
from nbconvert_kit.formats.tflite.from_graph.signs import is_positive
from nbconvert_kit.lowering import pipeline
from nbconvert_kit.lowering.graph import FLOAT, Node
from nbconvert_kit.lowering.passes.decompose import decompose
from nbconvert_kit.lowering.passes.long_means import refine_long_means
from nbconvert_kit.lowering.passes.masks import simplify_masks, soften_masks
from nbconvert_kit.lowering.sizes import same_shape
from nbconvert_kit.lowering.target import Pass, Target

_SIMPLIFYING = (simplify_masks, *pipeline.SIMPLIFYING)
_FITTING = (*pipeline.FITTING, refine_long_means, prefer_gpu_forms)
_SAFE_FOR_GPU = (decompose, avoid_gpu_faults, clear_spare_lanes)
_MOST_COMPARISONS = 2**20
"""The formula for a scatter compares every row with every update."""


def _objection(node: Node) -> str | None:
    match node.op:
        case "Conv" if node.inputs[0].rank == 5:
            # Up to TFLite 2.16 at least, CONV_3D can be wrong with both strides and dilations.
            is_strided_and_dilated = max(node["strides"]) > 1 and max(node["dilations"]) > 1
            if node["group"] > 1 or is_strided_and_dilated:
                return "is three-dimensional, and grouped or both strided and dilated"
        case "Conv" | "ConvTranspose" | "MaxPool" | "AveragePool" if node.inputs[0].rank != 4:
            return "is not two-dimensional"
        case "Clip" if not arithmetic.can_clip(node["low"], node["high"]):
            return "has other bounds than a ReLU"
        case "PRelu" if node.output.dtype != FLOAT or not same_shape(node.output.shape, node.inputs[0].shape):
            return "is on integers, or broadcasts its input"
        case "Abs" | "Sign" if node.output.dtype != FLOAT:
            return "is not on float32"
        case "Rsqrt" if not is_positive(node.inputs[0]):
            return "may be given 0, for which XNNPACK's result is NaN"
    return gpu_faults.objection(node)


def _default_passes(*tuning: Pass) -> tuple[Pass, ...]:
    exact = (exact_integers, correct_powers, correct_edge_values)
    return (*_SIMPLIFYING, *exact, *tuning, *_FITTING, *_SAFE_FOR_GPU)


TARGET = Target(
    "TFLite",
    WRITERS,
    _objection,
    passes=_default_passes(),
    last_axis_only={"Softmax"},
    max_rank=5,
    max_ranks={
        "Transpose": 6,
        "Gather": 8,
        **dict.fromkeys(("Equal", "Less", "LessOrEqual", "And", "Or", "PRelu", "Pow", "Mod", "FloorDiv"), 4),
    },
    float64_operators={
        *("Abs", "Add", "Cast", "Max", "Min", "Mul", "Neg", "Sub", "Where"),
        *("Concat", "Expand", "Gather", "Pack", "Reshape", "Reverse", "Size", "Slice", "Transpose"),
    },
)


def with_tuning(target: Target, tuning: Pass) -> Target:
    return replace(target, passes=_default_passes(tuning))


def _gpu_objection(node: Node) -> str | None:
    match node.op:
        case "CumSum" if node.output.dtype != FLOAT:
            return "is on integers"
        case "Pad" if node["mode"] == "reflect" and node.output.dtype != FLOAT:
            return "mirrors integers"
        case "Scatter" if _is_small_scatter(node):
            return "writes several rows"
    return _objection(node)


def _is_small_scatter(node: Node) -> bool:
    x, indices, _ = node.inputs
    if node["reduction"] == "none" and indices.shape == (1,):
        return False
    return x.is_static and indices.is_static and math.prod(x.shape + indices.shape) <= _MOST_COMPARISONS


def _integer_objection(node: Node) -> str | None:
    if node.op == "Div" and node.inputs[1].is_constant and np.all(node.inputs[1].data):
        return "has no int8 kernel"
    if node.op == "Clip" and node["low"] != 0:
        return "has other bounds than a ReLU"
    return _objection(node)


def _for_device(lacking: set[str], objection: Callable[[Node], str | None], passes: Sequence[Pass]) -> Target:
    """`lacking` is what is better built from other operators. Without loops, fixed ones are unrolled."""
    return Target(
        "TFLite for a device",
        set(WRITERS) - lacking - {"While"},
        objection,
        passes=passes,
        fallback=TARGET,
        last_axis_only=TARGET.last_axis_only,
        max_rank=GPU_RANK,
        integer_types={INT32},
        float64_operators=(),
    )


_GPU_PASSES = (
    *_SIMPLIFYING,
    soften_masks,
    rescale_norms,
    correct_powers,
    correct_edge_values,
    *_FITTING,
    require_gpu_forms,
    *_SAFE_FOR_GPU,
)
_INTEGER_PASSES = (*_SIMPLIFYING, *pipeline.FITTING, prefer_integer_forms)
DEVICE_TARGETS = {
    "gpu": _for_device({"ArgMax", "ArgMin"}, _gpu_objection, _GPU_PASSES),
    "npu": _for_device({"ArgMin", "Neg"}, _integer_objection, _INTEGER_PASSES),
    "micro": _for_device({"ArgMin", "Gelu", "Neg", "Sign", "Tile"}, _integer_objection, _INTEGER_PASSES),
}
