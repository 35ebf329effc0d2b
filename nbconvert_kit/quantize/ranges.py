"""Chooses which activations become int8, and what the steps of each cover."""

import math

from nbconvert_kit.core.quantization import Range
from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.network import (
    Concatenation,
    Multiplication,
    Network,
    Operation,
    Passage,
    Product,
    Sum,
)
from nbconvert_kit.quantize.statistics import Peaks

EVERYTHING = (-math.inf, math.inf)
FLAT_BEYOND: dict[str | None, Range] = {
    None: EVERYTHING,
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "clip": EVERYTHING,
    "hard swish": (-3.0, math.inf),
    "gelu": (-4.5, math.inf),
    "sigmoid": (-12.0, 12.0),
    "tanh": (-6.0, 6.0),
}
"""For each activation function, the inputs beyond which its result no longer changes in int8."""
SWISH_FLAT_BEYOND = (-6.5, math.inf)
"""Below this, its sigmoid is 0 in int8."""


def range_of_scaled(peaks: Peaks, scales: Array | None) -> Range:
    """From the least value to the greatest, once the channels have these scales.

    Narrower ranges, such as those of least squared error, lose more on new inputs than they gain.
    """
    below, above = (peaks.greatest if scales is None else peaks.greatest * scales).max(1).tolist()
    return -below, above


def distinguished_range(network: Network, tensor: str) -> Range:
    """The values beyond which nothing that reads the tensor can tell a difference."""
    readers = network.readers.get(tensor, [])
    if tensor in network.outputs or tensor in network.inputs or not readers:
        return EVERYTHING
    if len(readers) == 2 and readers[0].curve == "sigmoid":
        sigmoid, product = readers
        is_private = network.readers.get(sigmoid.name) == [product] and sigmoid.name not in network.outputs
        if isinstance(product, Multiplication) and is_private:
            return SWISH_FLAT_BEYOND
    lows, highs = zip(*(FLAT_BEYOND[reader.curve] for reader in readers), strict=True)
    return min(lows), max(highs)


def better_in_float(network: Network) -> set[str]:
    """The activations that a CPU computes about as fast in float, where int8 would lose much."""
    return _after_the_last_products(network) | _dense_results_among_floats(network)


def _after_the_last_products(network: Network) -> set[str]:
    """Decoding boxes or a final softmax is little work, and its errors reach the outputs undiminished."""
    needed: set[str] = set()
    for operation in reversed(network.operations):
        if isinstance(operation, Product):
            readers = network.readers.get(operation.name, [])
            fused = [reader.name for reader in readers if reader.curve in ("relu", "relu6", "clip")]
            needed.update(operation.outputs, fused)
        if not needed.isdisjoint(operation.outputs):
            needed.update(operation.inputs)
    return set(network.activations).difference(needed, network.inputs)


def _dense_results_among_floats(network: Network) -> set[str]:
    """A dense layer whose input must be quantized anyway, as in a transformer, can do that as it runs.

    The steps then fit each row, and its result is not rounded at all.
    """
    in_int8, results = set(network.inputs), set()
    for operation in network.operations:
        are_operands_int8 = in_int8.issuperset(network.activations.keys() & operation.inputs)
        if not isinstance(operation, Product):
            if are_operands_int8 and _computes_in_int8(operation):
                in_int8.add(operation.name)
        elif are_operands_int8 or not operation.is_dense:
            in_int8.add(operation.name)
        elif network.weight(operation).is_large:
            results.add(operation.name)
    return results


def _computes_in_int8(operation: Operation) -> bool:
    if isinstance(operation, Multiplication):
        return len(set(operation.inputs)) > 1  # a square has too wide a range
    return isinstance(operation, Passage | Concatenation | Sum) or operation.curve not in (None, "gelu")
