"""Evaluates operators while the graph is built: on constants, and on short vectors of sizes."""

import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nbconvert_kit.core.blobs import release
from nbconvert_kit.core.specs import Array
from nbconvert_kit.lowering.graph import BUILDERS, Attribute, Dtype, Shape, Value, constant, core, make
from nbconvert_kit.lowering.sizes import are_fixed

FOLDED_ELEMENTS = 2**20
"""A constant that is larger than this and than its operands is left for run time to compute."""
PACKED_ELEMENTS = 32
"""A tensor of up to this many sizes is followed element by element."""
_OWN_PAGES_BYTES = 2**18

OnArrays: TypeAlias = Callable[..., Any]
"""An operator written in NumPy: it takes an array for each input, and gives an array or a scalar."""


def fold(function: OnArrays, inputs: Sequence[Value], dtype: Dtype, shape: Shape) -> Value | None:
    """The result as a constant, if all inputs are constants and it is not too large."""
    arrays = []
    for value in inputs:
        if value.data is None:
            return None
        arrays.append(value.data)
    if not are_fixed(*shape) or math.prod(shape) > max(FOLDED_ELEMENTS, sum(array.size for array in arrays)):
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(function(*arrays), dtype)
    if result.base is None and result.nbytes >= _OWN_PAGES_BYTES:
        result = _on_own_pages(result)
        for array in arrays:
            release(array)
    return constant(result, dtype, inputs)


def fold_or_make(
    op: str,
    function: OnArrays,
    inputs: Sequence[Value],
    dtype: Dtype,
    shape: Shape,
    /,
    **attributes: Attribute,
) -> Value:
    folded = fold(function, inputs, dtype, shape)
    return make(op, inputs, dtype, shape, **attributes) if folded is None else folded


def _on_own_pages(array: Array) -> Array:
    """On the heap, the memory of a new weight would stay with the user's kernel once it is freed."""
    if sys.platform == "linux":  # all pages at once, which is quicker than a fault for each
        pages = mmap.mmap(-1, array.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    else:
        pages = mmap.mmap(-1, array.nbytes, access=mmap.ACCESS_COPY)
    moved = np.ndarray(array.shape, array.dtype, pages, strides=array.strides)
    moved[...] = array
    return moved


def move(function: OnArrays, inputs: Sequence[Value], shape: Shape) -> Value | None:
    """Fold an operator that only moves elements, even if some of them are free sizes."""
    folded = fold(function, inputs, inputs[0].dtype, shape)
    if folded is not None or not _can_be_packed(inputs, shape):
        return folded
    moved = function(*map(elements, inputs))
    scalars = moved.flat if isinstance(moved, np.ndarray) else [moved]
    return pack(*scalars, shape=shape)


def move_or_make(
    op: str, function: OnArrays, inputs: Sequence[Value], shape: Shape, /, **attributes: Attribute
) -> Value:
    moved = move(function, inputs, shape)
    return make(op, inputs, inputs[0].dtype, shape, **attributes) if moved is None else moved


def _can_be_packed(inputs: Sequence[Value], shape: Shape) -> bool:
    return all(map(_has_elements, inputs)) and are_fixed(*shape) and 0 < math.prod(shape) <= PACKED_ELEMENTS


def _has_elements(value: Value) -> bool:
    if value.data is not None:
        return value.data.size <= PACKED_ELEMENTS
    return value.op == "Pack" or (not value.shape and value.dtype.kind == "i")


def elements(value: Value) -> Array:
    """The scalars of a small constant, a Pack or a scalar, as an array of Values."""
    if value.data is not None:
        scalars: Sequence[Value] = [constant(item, value.dtype) for item in value.data.flat]
    else:
        scalars = value.operands("Pack") or [value]
    return np.fromiter(scalars, object, len(scalars)).reshape(value.shape)


@core("Pack")
def pack(*scalars: Value, shape: Shape) -> Value:
    """A small tensor of fixed `shape` from its scalars, in row-major order."""
    dtype = scalars[0].dtype
    arrays = [scalar.data for scalar in scalars if scalar.data is not None]
    if len(arrays) == len(scalars):
        return constant(np.reshape(arrays, shape), dtype)
    return make("Pack", scalars, dtype, shape, shape=shape) if shape else scalars[0]


def per_element(op: str, inputs: Sequence[Value], shape: Shape, **attributes: Attribute) -> Value | None:
    """Apply an elementwise operator to each size in a vector, so that the known ones stay known."""
    if not _can_be_packed(inputs, shape) or not any(value.op == "Pack" for value in inputs):
        return None
    columns = [np.broadcast_to(elements(value), shape).flat for value in inputs]
    scalars = [BUILDERS[op](*row, **attributes) for row in zip(*columns, strict=True)]
    return pack(*scalars, shape=shape)
