"""Tells a symbol's inputs from its weights, and works out the shapes that MXNet's files seldom state."""

import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Array, Size, TensorSpec
from nbconvert_kit.formats.mxnet.params import DTYPES
from nbconvert_kit.formats.mxnet.symbol import VARIABLE, Symbol
from nbconvert_kit.formats.mxnet.translate import walk

BATCH = "batch"
SIDES = range(1, 1025)
"""The sides of the square images that are tried."""
CUSTOMARY_SIDES = (224, 112, 299)
"""Of photographs, of aligned faces, and of the Inception family."""
_HAS_WEIGHTS = re.compile(
    r"Convolution|Deconvolution|FullyConnected|Embedding|BatchNorm|(Instance|Layer)Norm|LeakyReLU"
)
_WEIGHT_NAME = re.compile(r"_(weight|bias|gamma|beta|parameters|(moving|running)_(mean|var))$")
_KEEPS_AXES = re.compile(
    r"Norm|_scalar$|Scalar$|^(broadcast|elemwise)_(add|sub|mul|div)|^(_copy|Cast|Activation|Dropout|Pad|Pooling|clip)$"
)


@dataclass(frozen=True)
class Inputs:
    specs: tuple[TensorSpec, ...]
    sides: range | None = None
    """If a dense layer needs a certain image size that the file doesn't state: the square ones that fit."""


def inputs_of(symbol: Symbol, weights: Mapping[str, Array]) -> Inputs:
    nodes = symbol.needed(symbol.outputs)
    graph = Outline(tuple(nodes), {}, frozenset())
    variables = {node.name: node for node in nodes if node.op == VARIABLE and _is_input(node, graph, weights)}
    specs = tuple(_spec(node, graph, weights) for node in variables.values())
    images = [
        spec.name
        for spec in specs
        if len(spec.shape or ()) == 4 and not variables[spec.name].attributes.get("__shape__")
    ]

    def with_side(side: int) -> tuple[TensorSpec, ...]:
        return tuple(
            replace(spec, shape=(*spec.shape[:2], side, side)) if spec.shape and spec.name in images else spec
            for spec in specs
        )

    @cache
    def excess(side: int) -> int:
        """The features too many that the first dense layer to miss gets; negative for too few."""
        builder = walk(symbol, weights, with_side(side)).builder
        excesses = [width - wanted for width, wanted in builder.dense_widths if isinstance(width, int)]
        return next(filter(None, excesses), 0) if excesses else -1

    if not images:
        return Inputs(specs)
    dense_widths = walk(symbol, weights, specs).builder.dense_widths
    if all(isinstance(width, int) for width, _ in dense_widths):  # no dense layer depends on the size
        return Inputs(specs)
    first = bisect_left(SIDES, 0, key=excess)
    sides = SIDES[first : bisect_right(SIDES, 0, first, key=excess)]
    if not sides:
        return Inputs(specs, sides)
    if sides[-1] == SIDES[-1]:  # as behind a reshape: it is not the size that decides the width
        return Inputs(specs)
    return Inputs(with_side(_likeliest(sides)), sides)


def _likeliest(sides: range) -> int:
    """A customary size or, failing that, the one that can be halved most often."""
    customary = [side for side in CUSTOMARY_SIDES if side in sides]
    return customary[0] if customary else max(sides, key=lambda side: side & -side)


def _is_input(variable: Node, graph: Outline, weights: Mapping[str, Array]) -> bool:
    """A weight that the .params file lacks must not pass for an input."""
    if variable.name in weights:
        return False
    if _WEIGHT_NAME.search(variable.name) or "__lr_mult__" in variable.attributes:
        return False
    readers = graph.consumers.get(variable.name, ())
    return not any(_HAS_WEIGHTS.search(node.op) and variable.name in node.inputs[1:] for node in readers)


def _spec(variable: Node, graph: Outline, weights: Mapping[str, Array]) -> TensorSpec:
    dtype, shape = _taken_by_first_layer(variable.name, graph, weights)
    stated = variable.attributes.get("__shape__")
    if isinstance(stated, tuple) and stated:
        batch, *others = (size if isinstance(size, int) and size > 0 else None for size in stated)
        shape = (batch or BATCH, *others)
    return TensorSpec(variable.name, DTYPES.get(variable.attributes.get("__dtype__", -1), dtype), shape)


def _taken_by_first_layer(
    name: str, graph: Outline, weights: Mapping[str, Array]
) -> tuple[np.dtype[np.generic], tuple[Size, ...] | None]:
    float32 = np.dtype(np.float32)
    pending, seen = deque([(name, False)]), {name}
    while pending:
        tensor, is_cast = pending.popleft()
        for node in graph.consumers.get(tensor, ()):
            weight = weights.get(node.inputs[1]) if len(node.inputs) > 1 else None
            if node.op == "Embedding":
                return float32, (BATCH, None)
            if weight is not None and weight.ndim > 1 and _HAS_WEIGHTS.match(node.op):
                return float32 if is_cast else weight.dtype, _shape_for(node, weight)
            if _KEEPS_AXES.search(node.op) and node.name not in seen:
                seen.add(node.name)
                pending.append((node.name, is_cast or node.op == "Cast"))
    return float32, None


def _shape_for(layer: Node, weight: Array) -> tuple[Size, ...] | None:
    free = [None] * (weight.ndim - 2)
    groups = layer.attributes.get("num_group", 1)
    if layer.op == "Deconvolution":
        return (BATCH, weight.shape[0], *free)
    if not layer.attributes.get("flatten", True) or not isinstance(groups, int):
        return None  # such a dense layer takes any rank
    return (BATCH, weight.shape[1] * groups, *free)
