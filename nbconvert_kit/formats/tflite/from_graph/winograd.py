"""Winograd's method along one axis: m rows of a convolution of height r from m + r - 1 products, not m r.

The kernel's rows are a polynomial, evaluated here at m + r - 1 points. Each point has a depthwise
convolution that mixes the input's rows and a convolution of height 1, and sums give a tile of m rows.
"""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tflite.from_graph.separable import OUTPUTS_AT_ONCE
from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.formulas.windows import padding_of
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Shape, Value, constant
from nbconvert_kit.lowering.passes.linear_layers import ELEMENT_COST

MOST_GROWTH = 0.2
"""The share by which a model's weights may grow."""
_TILE_HEIGHTS = (2, 4)
"""Four rows at a time save more than two, and add three rows to the kernel where two add one."""
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
"""Infinity is one more. Further points would cost float32 its precision."""
_FEWEST_TILES = 40
"""With fewer uses of each weight, reading the weights is what takes the time."""
_PRODUCT_COST = 250_000
"""Multiply-adds that take as long as starting the operators that one product needs."""


class _Option(NamedTuple):
    """One way to transform a layer."""

    weight: Value
    tile_height: int
    saving: float
    """In multiply-adds, less the cost of the added operators."""
    growth: int
    """In weights."""


def tile_heights(graph: Graph) -> dict[Value, int]:
    """For each kernel to transform. Those come first that save the most for the weights that they add."""
    uses: Counter[Value] = Counter()
    for node in graph.walk():
        uses.update(value for value in node.reads() if value.data is not None)
    options: list[_Option] = []
    for node in graph.walk():
        if _is_plain_convolution(node) and uses[node.inputs[1]] == 1:
            options += filter(None, (_option(node, height) for height in _TILE_HEIGHTS))

    room = MOST_GROWTH * sum(math.prod(value.shape) for value in uses)
    chosen: dict[Value, _Option] = {}
    for option in sorted(options, key=lambda option: option.saving / option.growth, reverse=True):
        earlier = chosen.get(option.weight, _Option(option.weight, 1, saving=0, growth=0))
        if option.saving > earlier.saving and option.growth - earlier.growth <= room:
            room -= option.growth - earlier.growth
            chosen[option.weight] = option
    return {weight: option.tile_height for weight, option in chosen.items()}


def _is_plain_convolution(node: Node) -> bool:
    if node.op != "Conv" or node.output.rank != 4 or None in node.inputs[0].known_shape[1:]:
        return False
    return bool(node["group"] == 1 and node["strides"] == node["dilations"] == (1, 1))


def _axis(layer: Node) -> int:
    """A 1-D convolution has a single row, and goes by its columns."""
    x, weight, _ = layer.inputs
    return 3 if x.shape[2] == weight.shape[2] == 1 else 2


def _option(layer: Node, tile_height: int) -> _Option | None:
    weight = layer.inputs[1]
    outputs, inputs = weight.shape[:2]
    taps, rows = weight.shape[_axis(layer)], layer.output.shape[_axis(layer)]
    columns = math.prod(layer.output.shape[2:]) // rows
    tiles = math.ceil(rows / tile_height) * columns
    products = tile_height + taps - 1
    if taps < 3 or products > len(_POINTS) + 1 or tiles < _FEWEST_TILES:
        return None
    if outputs < OUTPUTS_AT_ONCE or not inputs:
        return None

    weights_in_row = math.prod(weight.shape) // taps
    multiply_adds_saved = (taps * rows * columns - products * tiles) * weights_in_row
    sums = tiles * tile_height * (products - 2)
    copies = rows * columns * (2 if rows % tile_height else 1)
    elements_written = tiles * products * inputs + (sums + copies) * outputs
    saving = multiply_adds_saved - ELEMENT_COST * elements_written - _PRODUCT_COST * products
    return _Option(weight, tile_height, saving, growth=(tile_height - 1) * weights_in_row)


def by_tiles(layer: Node, tile_height: int) -> Value:
    x, weight, bias = layer.inputs
    before, after = padding_of(layer)
    if _axis(layer) == 2:
        return _convolved(x, weight, bias, before, after, tile_height)
    x, weight = (ops.move_axis(value, 3, 2) for value in (x, weight))
    return ops.move_axis(_convolved(x, weight, bias, before[::-1], after[::-1], tile_height), 3, 2)


def _convolved(
    x: Value, weight: Value, bias: Value | None, before: Shape, after: Shape, tile_height: int
) -> Value:
    taps = weight.shape[2]
    rows = before[0] + x.shape[2] + after[0] - taps + 1
    spare_rows = -rows % tile_height
    points = _POINTS[: tile_height + taps - 2]

    kernels = _powers(points, taps).astype(FLOAT) @ np.asarray(weight.data)
    mixtures = np.linalg.inv(_powers(points, len(points) + 1)).T.round(12)
    products = {}
    for index, point in enumerate((*points, math.inf)):
        mixed = _mixed_rows(x, mixtures[index], tile_height, before[0], after[0] + spare_rows)
        kernel = constant(kernels[:, :, index : index + 1], sources=[weight])
        shift = bias if point == 1 else None  # every row takes this product once
        products[point] = ops.conv(
            mixed, kernel, shift, strides=(1, 1), dilations=(1, 1), before=(0, before[1]), after=(0, after[1])
        )

    side_by_side = ops.concat(*_tile_rows(products, tile_height), axis=3)
    interleaved = ops.reshape(side_by_side, (*side_by_side.shape[:2], -1, products[0].shape[3]))
    return ops.slice_axis(interleaved, 2, 0, rows)


def _powers(points: Sequence[float], count: int) -> Array:
    """Evaluates a polynomial of `count` coefficients at each point, and then at infinity."""
    return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])


def _mixed_rows(x: Value, mixture: Array, stride: int, top: int, bottom: int) -> Value:
    """A weighted sum of the rows of each tile. Zeros at the mixture's ends cancel against the padding."""
    used = np.flatnonzero(mixture)
    cut_top, cut_bottom = min(int(used[0]), top), min(len(mixture) - 1 - int(used[-1]), bottom)
    channels = x.shape[1]
    mixer = constant(np.tile(mixture[cut_top : len(mixture) - cut_bottom, None], (channels, 1, 1, 1)))
    before, after = (top - cut_top, 0), (bottom - cut_bottom, 0)
    return ops.conv(
        x, mixer, strides=(stride, 1), dilations=(1, 1), before=before, after=after, group=channels
    )


def _tile_rows(products: Mapping[float, Value], tile_height: int) -> list[Value]:
    """Row n is the sum of `product * point ** n`. Opposite points share a sum and a difference."""
    terms: list[list[Value]] = [[] for _ in range(tile_height)]
    terms[0].append(products[0])
    terms[-1].append(products[math.inf])
    for point, product in products.items():
        if not 0 < point < math.inf:
            continue
        even = odd = product
        if -point in products:
            even, odd = product + products[-point], product - products[-point]
        for row in range(tile_height):
            terms[row].append((odd if row % 2 else even) * point**row)
    return [functools.reduce(ops.add, row_terms) for row_terms in terms]
