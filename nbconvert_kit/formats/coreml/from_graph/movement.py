"""Operators that move elements, or pick them by position."""

from collections.abc import Sequence
from itertools import chain
from typing import TypeVar

import numpy as np

from nbconvert_kit.formats.coreml.from_graph.program import BOOL, FLOAT, INT, Program, Var
from nbconvert_kit.formats.coreml.from_graph.table import writes
from nbconvert_kit.lowering.graph import Node

Sizes = Sequence[int | Var]
Amount = TypeVar("Amount")


def interleaved(before: Sequence[Amount], after: Sequence[Amount]) -> list[Amount]:
    """Padding in Core ML's order: both amounts of one axis, then those of the next."""
    return list(chain.from_iterable(zip(before, after, strict=True)))


@writes("Size")
def size(program: Program, x: Var, *, axis: int) -> Var:
    return program.add("gather", x=program.shape_of(x), indices=axis, axis=0)


@writes("Reshape")
def reshape(program: Program, x: Var, *, shape: Sizes) -> Var:
    if not shape:
        single = x if tuple(x.shape) == (1,) else program.add("reshape", [1], x=x, shape=[1])
        return program.add("squeeze", (), x=single, axes=[0])
    if 0 in shape:  # to Core ML a zero means "as before"
        return _filled(program, x, shape)
    # Also for a scalar: Core ML gives some of them an axis, and `expand_dims` would then add one too many.
    return program.add("reshape", x=x, shape=program.vector(shape))


def _filled(program: Program, like: Var, shape: Sizes, number: float = 0) -> Var:
    filling = program.number(number, like.dtype)
    return program.add("fill", None, like.dtype, shape=program.vector(shape), value=filling)


@writes("Pack")
def pack(program: Program, *scalars: Var, shape: Sequence[int]) -> Var:
    joined = program.joined_scalars(list(scalars))
    return joined if len(shape) == 1 else reshape(program, joined, shape=shape)


@writes("Transpose")
def transpose(program: Program, x: Var, *, perm: Sequence[int]) -> Var:
    return program.add("transpose", x=x, perm=perm)


@writes("Concat")
def concat(program: Program, *parts: Var, axis: int) -> Var:
    return program.add("concat", None, parts[0].dtype, values=list(parts), axis=axis, interleave=False)


def _bounds(program: Program, sizes: Sizes) -> Var | list[int]:
    if all(isinstance(size, int) for size in sizes) and np.array(sizes).min() < 0:
        # With a name it is not shared: coremltools' loader resolves negative bounds in place.
        return Var(f"{program.layer}_bounds", INT, [len(sizes)], np.array(sizes))
    return program.vector(sizes)


@writes("Slice")
def strided_slice(
    program: Program, x: Var, *, starts: Sizes, ends: Sequence[int | Var | None], steps: Sequence[int]
) -> Var:
    if 0 in program.shape and None not in program.shape:
        return _filled(program, x, [size or 0 for size in program.shape])
    return program.add(
        "slice_by_index",
        x=x,
        begin=_bounds(program, starts),
        end=_bounds(program, [0 if end is None else end for end in ends]),
        stride=steps,
        begin_mask=[start == 0 for start in starts],
        end_mask=[end is None or end == size for end, size in zip(ends, x.shape, strict=True)],
        squeeze_mask=[False] * x.rank,
    )


@writes("Reverse")
def reverse(program: Program, x: Var, *, axes: Sequence[int]) -> Var:
    return program.add("reverse", x=x, axes=axes)


def _pad_objection(node: Node) -> str | None:
    if node.output.dtype.kind in "iu":  # Core ML pads only floats, which lack the digits
        return "takes no integers"
    amounts = interleaved(node["before"], node["after"])
    is_fixed = all(type(amount) is int for amount in amounts)
    if node["mode"] == "reflect" and (not is_fixed or node.output.rank < 2 or any(amounts[:-4])):
        return "reflects only the last two axes, by fixed amounts"
    return None


@writes("Pad", unless=_pad_objection)
def pad(program: Program, x: Var, *, before: Sizes, after: Sizes, mode: str, value: float) -> Var:
    amounts = program.vector(interleaved(before, after))
    floats = program.cast(x, FLOAT) if x.dtype == BOOL else x
    padded = program.add("pad", x=floats, pad=amounts, mode=mode, constant_val=float(value))
    return padded if floats is x else program.cast(padded, x.dtype)


@writes("Tile")
def tile(program: Program, x: Var, *, repeats: Sizes) -> Var:
    return program.add("tile", x=x, reps=program.vector(repeats))


@writes("Expand")
def expand(program: Program, x: Var, *, shape: Sizes) -> Var:
    if x.data is not None and x.data.size == 1:
        return _filled(program, x, shape, x.data.item())
    if 0 in shape:
        return _filled(program, x, shape)
    if None not in x.shape:
        counts = [new if old == 1 else 1 for old, new in zip(x.shape, shape, strict=True)]
        return tile(program, x, repeats=counts)
    repeats = program.add("floor_div", [x.rank], INT, x=program.vector(shape), y=program.shape_of(x))
    return program.add("tile", x=x, reps=repeats)


@writes("Range")
def arange(program: Program, count: Var) -> Var:
    return program.add("range_1d", end=count, start=0, step=1)


@writes("Gather")
def gather(program: Program, x: Var, indices: Var, *, axis: int) -> Var:
    if x.dtype == BOOL:
        return program.cast(gather(program, program.cast(x, INT), indices, axis=axis), BOOL)
    return program.add("gather", x=x, indices=indices, axis=axis)


@writes("Scatter")
def scatter(program: Program, x: Var, indices: Var, updates: Var, *, reduction: str) -> Var:
    if x.dtype == BOOL:
        x, updates = program.cast(x, INT), program.cast(updates, INT)
        return program.cast(scatter(program, x, indices, updates, reduction=reduction), BOOL)
    mode = "update" if reduction == "none" else reduction
    return program.add("scatter", data=x, indices=indices, updates=updates, axis=0, mode=mode)


@writes("NonZero")
def non_zero(program: Program, mask: Var) -> Var:
    return program.add("squeeze", x=program.add("non_zero", [None, 1], INT, x=mask), axes=[1])
