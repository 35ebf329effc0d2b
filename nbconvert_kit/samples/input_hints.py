"""Reads from a graph what each input is for, so that generated values suit it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from nbconvert_kit.core.model_file import ModelFile, cached
from nbconvert_kit.core.op_categories import (
    ARITHMETIC,
    COMPARES,
    LOOKUPS,
    MOVES_VALUES,
    READS_SIZES_ONLY,
    kind,
    readers,
    source_of,
)
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import TensorSpec

_KEEPS_IDS = MOVES_VALUES | {"where", "select", "add"}
_KEEPS_SIZES = MOVES_VALUES | ARITHMETIC | {"gather", "mod", "floormod", "floordiv"}
_TESTS_SIZES = COMPARES | {"min", "minimum", "max", "maximum", "clip", "mod", "floormod"}
_LARGEST_SIZE = 1 << 20
_WRAPS_TABLE = frozenset({"identity", "cast", "readvariableop", "dequantize", "dequantizelinear"})


@dataclass(frozen=True)
class Role:
    kind: Literal["signal", "ids", "mask", "length", "choice", "extent", "threshold"] = "signal"
    values: tuple[float, ...] = ()
    """For ids, the number of rows; for a choice, the constants that the graph compares it with."""


@cached
def role_of(file: ModelFile, spec: TensorSpec) -> Role:
    dtype = spec.dtype or np.dtype("float32")
    name, is_scalar = spec.name.lower(), spec.shape in ((), (1,))
    if dtype.kind == "f" and len(spec.shape or ()) > 2 and "mask" not in name:
        return Role()  # the usual case needs no look at the graph
    if is_scalar and dtype.kind != "b" and (constants := _compared_with(file, spec.name)):
        return Role("choice", constants)
    if not is_scalar and (dtype.kind == "b" or "mask" in name):
        return Role("mask")
    if rows := _table_rows(file.outline, spec.name):
        return Role("ids", (rows,))
    if dtype.kind in "iu" and "len" in name and len(spec.shape or ()) < 2:
        return Role("length")
    if dtype.kind == "f" and ("thr" in name or "conf" in name):
        return Role("threshold")
    if dtype.kind == "f" and ("size" in name or "shape" in name):
        return Role("extent")
    return Role()


def _compared_with(file: ModelFile, name: str) -> tuple[float, ...]:
    found = []
    for node, read in readers(file.outline, [name], lambda node: kind(node) in MOVES_VALUES):
        if kind(node) in ("equal", "notequal"):
            found += [_scalar(file, other) for other in node.inputs if other != read]
    return tuple(dict.fromkeys(value for value in found if value is not None))


def compared_sizes(file: ModelFile) -> list[int]:
    """The constants that the graph compares a size with or limits it to, smallest first."""
    outline = file.outline
    sizes = [name for node in outline.nodes if kind(node) in READS_SIZES_ONLY for name in node.outputs]
    found: set[int] = set()
    for node, read in readers(outline, sizes, lambda node: kind(node) in _KEEPS_SIZES):
        if kind(node) in _TESTS_SIZES:
            constants = (_scalar(file, name) for name in node.inputs if name != read)
            found.update(int(constant) for constant in constants if constant and 1 < constant < _LARGEST_SIZE)
    # Slicing to a fixed end is how a cap on length is exported.
    for spec in file.inputs:
        for node, read in readers(outline, [spec.name], lambda node: kind(node) in MOVES_VALUES):
            if kind(node) == "slice" and node.inputs[0] == read:
                ends = (_scalar(file, name) for name in node.inputs[1:3])
                found.update(abs(int(end)) for end in ends if end and 1 < abs(end) < _LARGEST_SIZE)
    return sorted(found)


def nearby_widths(file: ModelFile, specs: Sequence[TensorSpec]) -> list[int]:
    """The sizes of the first weights that each input meets, one of which its features must have."""
    outline, widths = file.outline, []
    for spec in specs:
        nearest = islice(readers(outline, [spec.name], lambda node: True), 50)
        weights = outline.specs(
            name for node, _ in nearest for name in node.inputs if name in outline.weights
        )
        shape = next((weight.shape for weight in weights if weight.shape and len(weight.shape) > 1), ())
        widths += [size for size in shape if isinstance(size, int)]
    return list(dict.fromkeys(widths))


def _scalar(file: ModelFile, name: str) -> float | None:
    outline = file.outline
    name = source_of(outline, name)
    if name in outline.weights:
        if any(size != 1 for size in outline.tensors[name].shape or ()):
            return None
        value = file.weight(name)
    else:
        node = outline.producers.get(name)
        value = np.asarray(next(iter(node.attributes.values()), None) if node and not node.inputs else None)
    return value.item() if value.size == 1 and value.dtype.kind in "iuf" else None


def _table_rows(outline: Outline, name: str) -> int | None:
    """The rows of the smallest table that this input indexes."""
    uses = readers(outline, [name], lambda node: kind(node) in _KEEPS_IDS)
    found = [_rows(outline, node, read) for node, read in uses]
    return min(filter(None, found), default=None)


def _rows(outline: Outline, node: Node, ids: str) -> int | None:
    if kind(node) == "embedding":
        return node.attributes.get("input_dim")
    if kind(node) not in LOOKUPS or len(node.inputs) < 2:
        return None
    table, indices = node.inputs[:2]
    if kind(node) == "embeddinglookup":
        table, indices = indices, table
    if indices != ids:
        return None
    for name in (table, source_of(outline, table, _WRAPS_TABLE)):
        spec, axis = outline.tensors.get(name), node.attributes.get("axis", 0)
        if spec and spec.shape and -len(spec.shape) <= axis < len(spec.shape):
            rows = spec.shape[axis]
            return rows if isinstance(rows, int) else None
    return None
