"""A quantized source's weights, which lowering holds as real numbers, and the way back to their integers."""

import math
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.quantization import SMALLEST_SCALE, Quantization
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.lowering.graph import FLOAT, Graph, Value, constant, current_layer

Stored = tuple[Quantization, Array]
"""Steps, and int8 integers. In blocks, those of a 4-bit source are from -8 to 7."""
_FLOAT32_ROUNDING = 1e-6
_NOTABLE_SIZE = 1024


def real_weight(integers: Array, steps: Quantization, name: str | None = None) -> Value:
    """A constant that remembers its steps, if it has 8 bits or fewer."""
    weight = constant(steps.dequantize(integers), FLOAT)
    is_narrow = integers.itemsize == 1
    if integers.ndim:
        role = "weight" if integers.ndim > 1 else "constant"
        weight.weight = name or f"{current_layer.get()}/{role if is_narrow else 'bias'}"
    if is_narrow and integers.size:
        weight.quantization = _signed(steps, integers)
    return weight


def _signed(steps: Quantization, integers: Array) -> Quantization:
    """The same real numbers as signed integers with positive scales, which is all that runtimes take."""
    zero_points = steps.zero_point.astype(np.int16) - _middle(steps, integers)
    mirrored = np.where(steps.scale < 0, -1 - zero_points, zero_points)
    scales = np.where(steps.scale == 0, SMALLEST_SCALE, abs(steps.scale)).astype(FLOAT)
    return Quantization(scales, mirrored, steps.axis, steps.block)


def _middle(steps: Quantization, integers: Array) -> int:
    """What unsigned integers count from. Four bits arrive in whole bytes, so their values must tell."""
    largest = max(integers.max(), steps.zero_point.max())
    if steps.block and largest < 16 and min(integers.min(), steps.zero_point.min()) >= 0:
        return 8 if largest > 7 else 0
    return 128 if integers.dtype == np.uint8 else 0


class QuantizedWeights:
    """Lowering moves a weight's axes, so a constant's steps are those of the source that give it exactly."""

    def __init__(self, graph: Graph) -> None:
        self._candidates: dict[int, list[Value]] = defaultdict(list)
        """By the number of values."""
        self._unmatched: dict[Value, None] = {}
        self._found: dict[Hashable, Stored] = {}
        for node in graph.walk():
            for value in node.reads():
                if value.data is not None and value.quantization:
                    self._candidates[value.data.size].append(value)
                    self._unmatched[value] = None

    def __bool__(self) -> bool:
        return bool(self._candidates)

    def find(self, values: Array, axis: int = 0) -> Stored | None:
        """`axis` is where a scale for each channel is expected. Equal weights give the same object."""
        if values.dtype != np.float32 or not values.size:
            return None
        for candidate in self._candidates.get(values.size, ()):
            assert candidate.quantization
            for steps in _placed(candidate.quantization, values.shape, axis):
                if _integers(*_first_row(steps, values)) is None:  # which soon settles most
                    continue
                integers = _integers(steps, values)
                if integers is not None:
                    self._note_match(candidate.quantization, values.size)
                    return self._shared(steps, integers)
        return None

    def _note_match(self, steps: Quantization, size: int) -> None:
        for value in self._candidates[size]:
            if value.quantization and value.quantization.is_same(steps):
                self._unmatched.pop(value, None)

    def warnings(self) -> list[Finding]:
        """Once a writer has asked for all that it stores: about the matrices that were never found."""
        large = [
            value for value in self._unmatched if value.rank > 1 and math.prod(value.shape) >= _NOTABLE_SIZE
        ]
        if not large:
            return []
        names = listed([value.weight or "" for value in large], 3)
        message = (
            f"{counted(len(large), 'quantized weight')} ({names}) had to be rearranged or rescaled, and "
            "so became float32."
        )
        return [Finding("quantization-lost", "warning", message)]

    def _shared(self, steps: Quantization, integers: Array) -> Stored:
        first = self._found.setdefault((integers.shape, steps.axis, zlib.crc32(integers)), (steps, integers))
        is_equal = first[0].is_same(steps) and np.array_equal(first[1], integers)
        return first if is_equal else (steps, integers)


def has_four_bits(stored: Stored) -> bool:
    steps, integers = stored
    return all(numbers.min() >= -8 and numbers.max() <= 7 for numbers in (integers, steps.zero_point))


def _placed(steps: Quantization, shape: tuple[int, ...], axis: int) -> Iterator[Quantization]:
    """The ways in which the steps fit a tensor of this shape."""
    if steps.block:
        if steps.scale.ndim != 2 or len(shape) != 2:
            return
        for placed in (steps, steps.transposed()):
            blocks = -(-shape[placed.axis] // steps.block)
            if (
                placed.scale.shape[placed.axis] == blocks
                and placed.scale.size == blocks * shape[1 - placed.axis]
            ):
                yield placed
    elif steps.scale.size == 1:
        yield replace(steps, axis=0)
    elif shape:
        for index in dict.fromkeys([axis % len(shape), *range(len(shape))]):
            if shape[index] == steps.scale.size:
                yield replace(steps, axis=index)


def _first_row(steps: Quantization, values: Array) -> tuple[Quantization, Array]:
    if steps.block or steps.axis == 0:
        steps = replace(steps, scale=steps.scale[:1], zero_point=steps.zero_point[:1])
    return steps, np.atleast_1d(values)[:1]


def _integers(steps: Quantization, values: Array) -> Array | None:
    with np.errstate(all="ignore"):
        integers = np.asarray(steps.quantize(values), order="C")
        differences = abs(steps.dequantize(integers) - values)
    return integers if (differences <= _FLOAT32_ROUNDING * abs(values)).all() else None
