"""Tells learned weights from true constants. ONNX stores both in the same way."""

import re

import numpy as np

from nbconvert_kit.lowering.graph import FLOAT, Graph, Value

_PARAMETER_NAME = re.compile(
    r"(.*[./_])?(weight|bias|kernel|gamma|beta|alpha|lambda|token|embed\w*|parameter)s?\d*(:0)?", re.I
)
_HAVE_WEIGHTS = {"Conv", "ConvTranspose", "Dense", "MatMul", "BatchNorm", "LayerNorm", "Recurrent", "Gather"}
MASK_LEVEL = 1e4
"""No learned number is as large as those that mask attention."""


def is_learned(value: Value) -> bool:
    """Training leaves no round numbers, as in masks and grids. A fresh weight is known by its name."""
    data = value.data
    if data is None or value.dtype != FLOAT or not value.weight or not data.size:
        return False
    sample = data.flat[:: max(data.size // 4096, 1) | 1]
    if not (np.abs(sample) < MASK_LEVEL).all():
        return False
    return bool(_PARAMETER_NAME.fullmatch(value.weight)) or (data.size > 1 and bool((sample * 256 % 1).any()))


def settled_constants(graph: Graph) -> set[Value]:
    """Divisors, and whatever scales the inputs before the first layer, such as an image's mean."""
    raw, settled = set(graph.inputs), set()
    for node in graph.nodes:
        if node.op == "Div":
            settled.add(node.inputs[1])
        computed = [value for value in node.inputs if value is not None and value.data is None]
        if node.op not in _HAVE_WEIGHTS and raw.issuperset(computed):
            raw.update(node.outputs)
            if node.op in ("Add", "Sub", "Mul"):
                settled.update(
                    value for value in node.inputs if value.data is not None and value.data.size <= 4
                )
    return {value for value in settled if not _PARAMETER_NAME.fullmatch(value.weight or "")}
