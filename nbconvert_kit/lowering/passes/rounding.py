"""Fits a quantized source's rounding to the target: it is kept, spelled out in float32, or left out.

Before:  x -> Rounded
After:   x -> Rounded                        where the target has it
         x -> Div -> Round -> Clip -> Mul    where it has not
         x -> Clip                           where the result is to be trained
"""

import math
from collections.abc import Sequence

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.quantization import Quantization, Range
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas import rounding
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.rebuild import Rewriter
from nbconvert_kit.lowering.target import Target

_ROUNDING = ("Integers", "Rounded", "RoundedAsItRuns")
_BOUNDS = {"Sigmoid": (0.0, 1.0), "Softmax": (0.0, 1.0), "Tanh": (-1.0, 1.0)}
_WITHIN_BOUNDS = (
    *("AveragePool", "MaxPool", "ReduceMax", "ReduceMean", "Resize"),
    *("Expand", "Gather", "Reshape", "Reverse", "Slice", "Tile", "Transpose"),
)


def int8_steps(node: Node) -> Quantization | None:
    """Those of a Rounded node; None unless it has 8 bits."""
    is_8_bit = node["high"] - node["low"] == 255
    return Quantization.of(node["scale"], -128 - node["low"]) if is_8_bit else None


def fit_rounding(graph: Graph, target: Target) -> tuple[Graph, list[Finding]]:
    """The graph, and a warning for what the target can't hold."""
    nodes = list(graph.walk())
    has_rounding = any(node.op in _ROUNDING for node in nodes)
    if not has_rounding and not any(value.quantization for node in nodes for value in node.reads()):
        return graph, []
    in_float: list[str] = []
    integers = [node.inputs[0] for node in nodes if node.op == "Cast" and node.output.dtype == FLOAT]
    inner_integers = [value.node.name for value in integers if value.op == "Integers"]

    def rule(node: Node) -> Value | None:
        if node.op == "Integers":
            return node.inputs[0]
        if node.op not in _ROUNDING:
            return None
        if target.trainable:
            return _clipped(node) if node.op == "Rounded" else node.inputs[0]
        if not target.objection_to(node):
            return None
        in_float.append(node.name)
        formula = rounding.rounded if node.op == "Rounded" else rounding.rounded_as_it_runs
        return formula(*node.inputs, **node.attributes)

    graph = Rewriter(rule)(graph)
    message = _warning(target, list(dict.fromkeys([*in_float, *inner_integers])))
    return graph, [Finding("quantization-lost", "warning", message)] if message else []


def unstated_scales(source: OnnxFile, target: Target) -> list[Finding]:
    """About the quantized inputs and outputs of a model that is lowered with them as plain integers."""
    formulas = [
        f"{name!r} has scale {steps.scale.item():.9g} and zero point {steps.zero_point.item()}"
        for name, steps in source.quantization.items()
    ]
    message = f"{target.title} gets the same integers, but can't state their scales: {listed(formulas)}."
    return [Finding("quantization-lost", "warning", message)] if formulas else []


def _warning(target: Target, layers: Sequence[str]) -> str:
    if target.trainable:
        return (
            "The quantization is left out, so that the layers can be trained. Weights and quantized inputs "
            "and outputs become float32, and of each rounding only the clip to its range stays."
        )
    if "Rounded" not in target.operators:
        return (
            f"{target.title} gets no integer layers: the weights become float32, at four times the size or "
            "more, and any rounding is done in float32. TFLite, ONNX and Core ML keep them."
        )
    if not layers:
        return ""
    return (
        f"{target.title} has no integer form for {counted(len(layers), 'rounding')} of the source "
        f"({listed(layers, 3)}), so float32 arithmetic gives the same steps there."
    )


def _clipped(node: Node) -> Value:
    """Quantizers leave out a ReLU that the range implies, and training may have relied on the range."""
    [x], scale = node.inputs, node["scale"]
    low, high = node["low"] * scale, node["high"] * scale
    least, greatest = _bounds(x)
    slack = 1.01 * scale  # a softmax in int8 ends one step short of 1
    if least >= low - slack and greatest <= high + slack:
        return x
    return ops.clip(x, low=low, high=high)


def _bounds(x: Value) -> Range:
    while x.node and x.op in _WITHIN_BOUNDS:
        x = x.node.inputs[0]
    if x.node and x.op == "Clip":
        return x.node["low"], x.node["high"]
    return _BOUNDS.get(x.op or "", (-math.inf, math.inf))
