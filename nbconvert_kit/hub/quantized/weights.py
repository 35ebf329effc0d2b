"""Finds the integers behind a quantized source's weights.

Readers and lowering hold those as real numbers, which they reshape and transpose like any others. A
constant's steps are then those of the source that give it exactly.
"""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.quantization import SMALLEST_SCALE, Quantization, Rounded
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import counted, listed

_FLOAT32_ROUNDING = 1e-6
_NOTABLE_SIZE = 1024


class KnownWeight(NamedTuple):
    name: str
    size: int
    """Its number of values."""
    steps: Quantization
    """As `signed` gives them."""


def signed(steps: Quantization, integers: Array) -> Quantization:
    """The steps of the same real numbers as signed integers with positive scales, which all runtimes take."""
    zero_points = steps.zero_point.astype(np.int16) - _middle(steps, integers)
    mirrored = np.where(steps.scale < 0, -1 - zero_points, zero_points)
    scales = np.where(steps.scale == 0, SMALLEST_SCALE, abs(steps.scale.astype(np.float32)))
    return Quantization(scales.astype(np.float32), mirrored, steps.axis, steps.block)


def _middle(steps: Quantization, integers: Array) -> int:
    """What unsigned integers count from. Four bits arrive in whole bytes, so their values must tell."""
    if steps.block:
        largest = max(integers.max(), steps.zero_point.max())
        if largest < 16 and min(integers.min(), steps.zero_point.min()) >= 0:
            return 8 if largest > 7 else 0
    return 128 if integers.dtype == np.uint8 else 0


def has_four_bits(weight: Rounded) -> bool:
    return all(
        numbers.min() >= -8 and numbers.max() <= 7 for numbers in (weight.integers, weight.steps.zero_point)
    )


class WeightFinder:
    def __init__(self, known: Iterable[KnownWeight]) -> None:
        self._by_size: dict[int, list[KnownWeight]] = defaultdict(list)
        for weight in known:
            self._by_size[weight.size].append(weight)
        self._matched: dict[int, list[Quantization]] = defaultdict(list)
        self._found: dict[Hashable, Rounded] = {}

    def __bool__(self) -> bool:
        return bool(self._by_size)

    @property
    def has_blocks(self) -> bool:
        return any(weight.steps.block for weights in self._by_size.values() for weight in weights)

    def find(self, values: Array, axis: int = 0) -> Rounded | None:
        """`axis` is where a scale for each channel is expected. Equal weights give the same object."""
        if values.dtype != np.float32 or not values.size:
            return None
        for known in self._by_size.get(values.size, ()):
            for steps in _placed(known.steps, values.shape, axis):
                if _integers(*_first_row(steps, values)) is None:  # one row rules out most steps
                    continue
                integers = _integers(steps, values)
                if integers is not None:
                    self._matched[values.size].append(known.steps)
                    return self._shared(Rounded(steps, integers))
        return None

    def _shared(self, weight: Rounded) -> Rounded:
        steps, integers = weight
        first = self._found.setdefault((integers.shape, steps.axis, zlib.crc32(integers.data)), weight)
        if first is not weight and first.steps.is_same(steps) and np.array_equal(first.integers, integers):
            return first
        return weight

    def warnings(self) -> list[Finding]:
        """About the large weights that were never found, once a writer has asked for all that it stores."""
        lost: dict[str, None] = {}
        for weight in chain.from_iterable(self._by_size.values()):
            is_found = any(map(weight.steps.is_same, self._matched[weight.size]))
            if weight.size >= _NOTABLE_SIZE and not is_found:
                lost[weight.name] = None
        message = (
            f"{counted(len(lost), 'quantized weight')} ({listed(lost, 3)}) had to be cut or rescaled, and so "
            'became float32. To round them anew, pass precision="int8-weights".'
        )
        return [Finding("quantization-lost", "warning", message)] if lost else []


def _placed(steps: Quantization, shape: tuple[int, ...], axis: int) -> Iterator[Quantization]:
    """The ways in which the steps fit a tensor of this shape."""
    if steps.block:
        if steps.scale.ndim != 2 or len(shape) != 2:
            return
        for placed in (steps, steps.transposed()):
            fitting = list(shape)
            fitting[placed.axis] = -(-shape[placed.axis] // steps.block)
            if list(placed.scale.shape) == fitting:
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
    """None unless the values lie on these steps."""
    with np.errstate(all="ignore"):
        integers = np.asarray(steps.quantize(values), order="C")
        differences = abs(steps.dequantize(integers) - values)
    return integers if (differences <= _FLOAT32_ROUNDING * abs(values)).all() else None
