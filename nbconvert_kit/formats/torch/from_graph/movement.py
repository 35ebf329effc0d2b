"""Operators that move or pick elements, in PyTorch."""

import itertools
from collections.abc import Sequence

import numpy as np

from nbconvert_kit.codegen import patterns
from nbconvert_kit.codegen.expressions import Expression, Setting, call, formula, method, subscript
from nbconvert_kit.codegen.spelling import Spelled
from nbconvert_kit.codegen.statements import Assignment
from nbconvert_kit.formats.torch.from_graph import arithmetic, layers, windows
from nbconvert_kit.formats.torch.from_graph.arithmetic import from_end
from nbconvert_kit.formats.torch.from_graph.speller import Operand, TorchSpeller, dtype_keywords, spells
from nbconvert_kit.lowering.graph import BOOL, FLOAT, INT, Dim, Node, Shape, Value
from nbconvert_kit.lowering.sizes import same

_ALL = slice(None)
_AXIS_NAMES = {
    2: ("batch", "length"),
    3: ("batch", "length", "size"),
    4: ("batch", "size", "height", "width"),
}
_SCATTER_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


@spells("Size")
def _size(speller: TorchSpeller, node: Node) -> Expression:
    (x,) = node.inputs
    speller.variable(node.output, _AXIS_NAMES[x.rank][node["axis"]] if x.rank in _AXIS_NAMES else "size")
    return formula("{}.shape[{}]", speller.tensor(x), node["axis"])


@spells("Reshape")
def _reshape(speller: TorchSpeller, node: Node) -> Expression | Spelled:
    """In the words that need the fewest sizes, so that the code holds for others too."""
    (value,) = node.inputs
    dropped, added = patterns.dropped_axes(node), patterns.added_axes(node)
    if dropped and (absorbed := _without_axes(speller, value, dropped)):
        return absorbed
    x = speller.tensor(value)
    if dropped:
        return method(x, "squeeze", dropped[0] if len(dropped) == 1 else dropped)
    if added and len(added) == 1:
        return method(x, "unsqueeze", from_end(added[0], node.output.rank))
    if added and value.rank:
        return subscript(x, [None if axis in added else _ALL for axis in range(node.output.rank)])

    before, after = value.shape, node.output.shape
    start = _common_length(before, after)
    kept_at_end = _common_length(before[start:][::-1], after[start:][::-1])
    old, new = before[start : len(before) - kept_at_end], after[start : len(after) - kept_at_end]
    if len(new) == 1 and old and 0 not in before:
        bounds = [start, start + len(old) - 1] if kept_at_end else [start]
        return method(x, "flatten", *([] if bounds == [0] else bounds))
    if len(old) == 1 and new and 0 not in before:
        sizes = _sizes(speller, new, value, leaves_one_out=True)
        return method(x, "unflatten", from_end(start, value.rank), tuple(sizes))
    return method(x, "reshape", *(_sizes(speller, after, value) or [()]))


def _common_length(first: Shape, second: Shape) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((index for index, pair in enumerate(pairs) if not same(*pair)), len(pairs))


def _sizes(speller: TorchSpeller, shape: Shape, near: Value, *, leaves_one_out: bool = False) -> list[object]:
    """With -1 for a lone free size or, if asked, for the last of fixed ones."""
    free = [axis for axis, size in enumerate(shape) if type(size) is not int]
    inferred = None
    if len(free) == 1 and 0 not in shape:
        inferred = free[0]
    elif not free and leaves_one_out:
        inferred = len(shape) - 1
    name = "heads" if leaves_one_out and len(shape) == 2 and _feeds_attention(speller, near) else "size"
    sizes = (size if size == 1 else speller.size(size, near, name) for size in shape)
    return [-1 if axis == inferred else size for axis, size in enumerate(sizes)]


def _feeds_attention(speller: TorchSpeller, value: Value) -> bool:
    for _ in range(4):
        reader = next(iter(speller.facts.readers[value]), None)
        if reader is None or reader.op not in ("Reshape", "Transpose", "Mul"):
            return reader is not None and reader.op == "MatMul"
        value = reader.output
    return False


def _without_axes(speller: TorchSpeller, value: Value, axes: Sequence[int]) -> Spelled | None:
    """A reduction or a slice that drops these axes by itself."""
    maker = value.node
    if maker is None or not speller.facts.is_private(value):
        return None
    if arithmetic.is_reduction(value) and axes == (maker.attributes.get("axes") or (maker["axis"],)):
        return Spelled(arithmetic.reduction(speller, maker, keepdim=False), maker.op)
    if maker.op == "Slice" and all(type(maker["starts"][axis]) is int for axis in axes):
        return Spelled(_slice(speller, maker, axes), maker.op)
    return None


@spells("Transpose")
def _transpose(speller: TorchSpeller, node: Node) -> Expression:
    x, perm = speller.tensor(node.inputs[0]), node["perm"]
    moved = [axis for axis, source in enumerate(perm) if axis != source]
    return method(x, "transpose", *moved) if len(moved) == 2 else method(x, "permute", *perm)


@spells("Concat")
def _concat(speller: TorchSpeller, node: Node) -> Expression:
    parts = [speller.tensor(value) for value in node.inputs]
    return call("torch.cat", parts, dim=from_end(node["axis"], node.output.rank))


@spells("Pack")
def _pack(speller: TorchSpeller, node: Node) -> Expression:
    if all(map(speller.is_scalar, node.inputs)):
        dtype = dtype_keywords(node.output.dtype, FLOAT, INT, BOOL)
        numbers = list(map(speller.operand, node.inputs))
        packed = call("torch.tensor", numbers, **dtype, **speller.device(node.inputs))
    else:
        packed = call("torch.stack", list(map(speller.tensor, node.inputs)))
    return packed if node.output.rank == 1 else method(packed, "reshape", node["shape"])


@spells("Slice")
def _any_slice(speller: TorchSpeller, node: Node) -> Expression | Assignment:
    return windows.cropped_transposed(speller, node) or _split(speller, node) or _slice(speller, node)


def _split(speller: TorchSpeller, node: Node) -> Assignment | None:
    """All the slices of a tensor at once, if they are its parts along one axis."""
    (x,) = node.inputs
    axis = next(axis for axis, size in enumerate(node.output.shape) if not same(size, x.shape[axis]))
    slices = [reader for reader in speller.facts.readers[x] if reader and _cuts_only(reader, axis)]
    slices.sort(key=lambda reader: reader["starts"][axis])
    sizes = [reader.output.shape[axis] for reader in slices]
    bounds = [*(reader["starts"][axis] for reader in slices), x.shape[axis]]
    if x.is_constant or node not in slices or bounds != list(itertools.accumulate(sizes, initial=0)):
        return None
    dim = from_end(axis, x.rank)
    if len(set(sizes)) == 1:
        parts = method(speller.tensor(x), "chunk", len(sizes), dim=dim)
    else:
        parts = method(speller.tensor(x), "split", [speller.size(size) for size in sizes], dim=dim)
    return Assignment([speller.variable(reader.output) for reader in slices], parts, node.op)


def _cuts_only(node: Node, axis: int) -> bool:
    if node.op != "Slice" or node["steps"][axis] != 1 or type(node.output.shape[axis]) is not int:
        return False
    pairs = enumerate(zip(node.inputs[0].shape, node.output.shape, strict=True))
    return all(same(*sizes) for other, sizes in pairs if other != axis)


def _slice(speller: TorchSpeller, node: Node, dropped: Sequence[int] = ()) -> Expression:
    (x,) = node.inputs
    indices: list[object] = []
    for axis, (start, end, step) in enumerate(zip(node["starts"], node["ends"], node["steps"], strict=True)):
        if axis in dropped:
            indices.append(-1 if start and same(start + 1, x.shape[axis]) else start)
            continue
        reaches_end = end is None or (
            type(end) is int and type(x.shape[axis]) is int and end + step > x.shape[axis]
        )
        first = None if start == 0 else speller.size(start, name="start")
        last = None if reaches_end else speller.size(end, name="end")
        indices.append(slice(first, last, None if step == 1 else step))
    return subscript(speller.tensor(x), indices)


@spells("Reverse")
def _reverse(speller: TorchSpeller, node: Node) -> Expression:
    return method(speller.tensor(node.inputs[0]), "flip", *node["axes"])


def _padded_axes(node: Node) -> int:
    """How many axes there are from the first that is padded."""
    pairs = enumerate(zip(node["before"], node["after"], strict=True))
    return node.output.rank - next(axis for axis, pair in pairs if pair != (0, 0))


def can_reflect(node: Node) -> bool:
    x, count = node.inputs[0], _padded_axes(node)
    if x.dtype.kind != "f" or count > 3 or x.rank - count not in (1, 2):
        return False
    for size, *amounts in zip(x.known_shape, node["before"], node["after"], strict=True):
        if any(type(amount) is not int or (size is not None and amount >= size) for amount in amounts):
            return False
    return True


@spells("Pad")
def _pad(speller: TorchSpeller, node: Node) -> Expression:
    (x,) = node.inputs
    amounts: list[Dim] = []
    for axis in range(1, _padded_axes(node) + 1):
        amounts += [node["before"][-axis], node["after"][-axis]]
    if all(type(amount) is int for amount in amounts):
        padding: object = Setting("padding", tuple(amounts))
    else:
        padding = tuple(amount if type(amount) is int else speller.size(amount) for amount in amounts)
    if node["mode"] != "constant":
        return call("F.pad", speller.tensor(x), padding, mode="reflect")
    fill = {"value": np.asarray(node["value"], x.dtype)[()]} if node["value"] else {}
    return call("F.pad", speller.tensor(x), padding, **fill)


@spells("Expand")
def _expand(speller: TorchSpeller, node: Node) -> Expression:
    (x,) = node.inputs
    shape = node["shape"]
    if x.data is not None and x.data.size == 1 and x not in speller.facts.trained:
        keywords = dtype_keywords(x.dtype, FLOAT, INT, BOOL) | speller.device(shape)
        return call("torch.full", tuple(map(speller.size, shape)), x.data.flat[0], **keywords)
    sizes = (-1 if same(old, new) else speller.size(new) for old, new in zip(x.shape, shape, strict=True))
    return method(speller.tensor(x), "expand", *sizes)


@spells("Tile")
def _tile(speller: TorchSpeller, node: Node) -> Expression:
    counts = (1 if count == 1 else speller.size(count, name="count") for count in node["repeats"])
    return method(speller.tensor(node.inputs[0]), "repeat", *counts)


@spells("Range")
def _range(speller: TorchSpeller, node: Node) -> Expression:
    return call("torch.arange", speller.number(node.inputs[0]), **speller.device(node.inputs))


def _as_index(speller: TorchSpeller, indices: Value) -> Operand:
    index = speller.operand(indices, "index")
    return index if speller.is_scalar(indices) or indices.dtype == INT else method(index, "long")


@spells("Gather")
def _gather(speller: TorchSpeller, node: Node) -> Expression:
    if embedded := layers.embedding(speller, node):
        return embedded
    index = _as_index(speller, patterns.signed_indices(node))
    x = node.inputs[0]
    return subscript(speller.tensor(x), [index if axis == node["axis"] else _ALL for axis in range(x.rank)])


@spells("Scatter")
def _scatter(speller: TorchSpeller, node: Node) -> Expression:
    x, updates = speller.tensor(node.inputs[0]), speller.tensor(node.inputs[2])
    rows, reduction = _as_index(speller, node.inputs[1]), node["reduction"]
    if reduction in ("none", "add"):
        return method(x, "index_copy" if reduction == "none" else "index_add", 0, rows, updates)
    index = method(method(rows, "view", -1, *[1] * (node.output.rank - 1)), "expand_as", updates)
    return method(x, "scatter_reduce", 0, index, updates, _SCATTER_REDUCTIONS[reduction])


@spells("NonZero")
def _non_zero(speller: TorchSpeller, node: Node) -> Expression:
    return formula("{}.nonzero()[:, 0]", speller.tensor(node.inputs[0]))


@spells("NonMaxSuppression")
def _suppress(speller: TorchSpeller, node: Node) -> Expression:
    boxes, scores = map(speller.tensor, node.inputs[:2])
    return call("non_max_suppression", boxes, scores, *map(speller.operand, node.inputs[2:]))
