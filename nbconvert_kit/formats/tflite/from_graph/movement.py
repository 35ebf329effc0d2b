"""Operators that move, gather and scatter elements."""

from collections.abc import Sequence

from nbconvert_kit.formats.tflite.from_graph.builder import (
    INT32,
    FreeSize,
    GraphBuilder,
    NewTensor,
    Sizes,
    declared_sizes,
    is_static,
    stored_size,
    writes,
)
from nbconvert_kit.formats.tflite.from_graph.kernel_types import restored, widened
from nbconvert_kit.formats.tflite.schema import SchemaObject, fb
from nbconvert_kit.lowering.graph import BOOL, FLOAT, INT

_BEFORE_START = 1 - 2**31
"""Stands for a slice's end of 0, which XNNPACK would take to be the end of the axis."""
_SCATTERED_REDUCTIONS = {
    "add": ("UNSORTED_SEGMENT_SUM", "ADD", fb.AddOptionsT),
    "mul": ("UNSORTED_SEGMENT_PROD", "MUL", fb.MulOptionsT),
    "max": ("UNSORTED_SEGMENT_MAX", "MAXIMUM", fb.MaximumMinimumOptionsT),
    "min": ("UNSORTED_SEGMENT_MIN", "MINIMUM", fb.MaximumMinimumOptionsT),
}
"""The operator that merges the updates of each row, and the one that merges them with the row."""


def _moved(
    builder: GraphBuilder,
    op: str,
    x: NewTensor,
    *settings: NewTensor,
    options: SchemaObject = None,
    bools: bool = True,
) -> NewTensor:
    result = builder.add(op, [widened(builder, x, bools=bools), *settings], options)
    return restored(builder, result, x.dtype)


@writes("Size")
def size(builder: GraphBuilder, x: NewTensor, *, axis: int) -> NewTensor:
    return builder.cast(builder.scalar(builder.size_of(x, axis)), INT)


@writes("Pack")
def pack(builder: GraphBuilder, *scalars: NewTensor, shape: Sequence[int]) -> NewTensor:
    wide = [widened(builder, scalar, bools=False) for scalar in scalars]
    packed = builder.add("PACK", wide, fb.PackOptionsT(valuesCount=len(wide)), shape=[len(wide)])
    if len(shape) != 1:
        packed = builder.reshape(packed, shape)
    return restored(builder, packed, scalars[0].dtype)


@writes("Reshape")
def reshape(builder: GraphBuilder, x: NewTensor, *, shape: Sizes) -> NewTensor:
    return builder.add("RESHAPE", [x, builder.sizes(shape)]) if shape else builder.reshape(x, ())


@writes("Transpose")
def transpose(builder: GraphBuilder, x: NewTensor, *, perm: Sequence[int]) -> NewTensor:
    return _moved(builder, "TRANSPOSE", x, builder.sizes(perm))


@writes("Concat")
def concat(builder: GraphBuilder, *parts: NewTensor, axis: int) -> NewTensor:
    inputs = [widened(builder, part) for part in parts]
    joined = builder.add("CONCATENATION", inputs, fb.ConcatenationOptionsT(axis=axis))
    return restored(builder, joined, parts[0].dtype)


@writes("Slice")
def slice_(
    builder: GraphBuilder,
    x: NewTensor,
    *,
    starts: Sizes,
    ends: Sequence[int | NewTensor | None],
    steps: Sequence[int],
) -> NewTensor:
    if is_static([*x.shape, *builder.result_shape]) and max(steps) == 1:
        lengths = declared_sizes(builder.result_shape)
        return _moved(builder, "SLICE", x, builder.sizes(starts), builder.sizes(lengths))
    open_ends = sum(1 << axis for axis, end in enumerate(ends) if end is None)
    stops = [_BEFORE_START if end in (None, 0) else end for end in ends]
    bounds = map(builder.sizes, (starts, stops, steps))
    return _moved(builder, "STRIDED_SLICE", x, *bounds, options=fb.StridedSliceOptionsT(endMask=open_ends))


@writes("Reverse")
def reverse(builder: GraphBuilder, x: NewTensor, *, axes: Sequence[int]) -> NewTensor:
    for axis in axes:  # the kernel takes only neighbouring axes together
        x = _moved(builder, "REVERSE_V2", x, builder.sizes([axis]))
    return x


@writes("Pad")
def pad(
    builder: GraphBuilder, x: NewTensor, *, before: Sizes, after: Sizes, mode: str, value: float
) -> NewTensor:
    in_pairs = [amount for pair in zip(before, after, strict=True) for amount in pair]
    amounts = builder.sizes(in_pairs, (len(before), 2))
    if mode == "reflect":
        return _moved(builder, "MIRROR_PAD", x, amounts, options=fb.MirrorPadOptionsT(), bools=False)
    if not value:
        return _moved(builder, "PAD", x, amounts, bools=False)
    filling = widened(builder, builder.constant(value, x.dtype), bools=False)
    return _moved(builder, "PADV2", x, amounts, filling, bools=False)


@writes("Expand")
def expand(builder: GraphBuilder, x: NewTensor, *, shape: Sizes) -> NewTensor:
    has_tile_only = builder.file.device in ("gpu", "npu")
    if has_tile_only and is_static([*x.shape, *builder.result_shape]):
        pairs = zip(declared_sizes(x.shape), declared_sizes(builder.result_shape), strict=True)
        return tile(builder, x, repeats=[new if old == 1 else 1 for old, new in pairs])
    return builder.add("BROADCAST_TO", [x, builder.sizes(shape)])


@writes("Tile")
def tile(builder: GraphBuilder, x: NewTensor, *, repeats: Sizes) -> NewTensor:
    return _moved(builder, "TILE", x, builder.sizes(repeats), bools=not builder.file.device)


@writes("Range")
def arange(builder: GraphBuilder, count: NewTensor) -> NewTensor:
    """In int32, which holds every size. RANGE has int64 only since TFLite 2.14."""
    bounds = [builder.scalar(0), builder.scalar(count), builder.scalar(1)]
    return builder.cast(builder.add("RANGE", bounds), INT)


@writes("Random")
def random(builder: GraphBuilder, *, shape: Sizes, normal: bool) -> NewTensor:
    op = "RANDOM_STANDARD_NORMAL" if normal else "RANDOM_UNIFORM"
    return builder.add(op, [builder.sizes(shape)], fb.RandomOptionsT(), dtype=FLOAT)


@writes("Gather")
def gather(builder: GraphBuilder, x: NewTensor, indices: NewTensor, *, axis: int) -> NewTensor:
    positions = builder.cast(indices, INT32)
    options = fb.GatherOptionsT(axis=axis)
    if x.dtype.name in ("int8", "uint8"):  # a quantized table stays small
        return builder.add("GATHER", [x, positions], options)
    return _moved(builder, "GATHER", x, positions, options=options)


@writes("Scatter")
def scatter(
    builder: GraphBuilder, x: NewTensor, indices: NewTensor, updates: NewTensor, *, reduction: str
) -> NewTensor:
    indices = builder.cast(indices, INT32)
    if reduction == "none" and tuple(indices.shape) == (1,):
        start = builder.sizes([builder.reshape(indices, ()), *[0] * (len(x.shape) - 1)])
        return _moved(builder, "DYNAMIC_UPDATE_SLICE", x, widened(builder, updates), start)
    rows = builder.scalar(builder.size_of(x, 0))
    if reduction == "none":
        return _overwritten(builder, x, indices, updates, rows)
    merge_updates, merge_with_rows, options = _SCATTERED_REDUCTIONS[reduction]
    merged = builder.add(merge_updates, [widened(builder, updates, int64=False), indices, rows])
    result = builder.add(merge_with_rows, [builder.cast(x, merged.dtype), merged], options())
    return builder.cast(result, x.dtype)


@writes("UpdateSlice")
def update_slice(
    builder: GraphBuilder, x: NewTensor, update: NewTensor, starts: NewTensor, *, axis: int
) -> NewTensor:
    return builder.add("DYNAMIC_UPDATE_SLICE", [x, update, starts])


def _overwritten(
    builder: GraphBuilder, x: NewTensor, indices: NewTensor, updates: NewTensor, rows: NewTensor
) -> NewTensor:
    """Gather each row from the old rows followed by the updates: the latest that names it."""
    zero, one = builder.scalar(0), builder.scalar(1)
    parts = [widened(builder, x), widened(builder, updates)]
    length = FreeSize(stored_size(x.shape[0]) + stored_size(updates.shape[0]))
    both = builder.add("CONCATENATION", parts, fb.ConcatenationOptionsT(), shape=[length, *x.shape[1:]])
    total = builder.scalar(builder.size_of(both, 0))
    update_numbers = builder.add("RANGE", [rows, total, one], shape=indices.shape)
    latest = builder.add("UNSORTED_SEGMENT_MAX", [update_numbers, indices, rows], shape=x.shape[:1])
    row_numbers = builder.add("RANGE", [zero, rows, one], shape=x.shape[:1])
    source = builder.add("MAXIMUM", [latest, row_numbers], shape=x.shape[:1])
    return restored(builder, builder.add("GATHER", [both, source], fb.GatherOptionsT()), x.dtype)


@writes("NonZero")
def non_zero(builder: GraphBuilder, mask: NewTensor) -> NewTensor:
    [count] = builder.result_shape
    column = builder.add("WHERE", [builder.cast(mask, BOOL)], dtype=INT, shape=[count, 1])
    return builder.reshape(builder.cast(column, INT), [count])


@writes("NonMaxSuppression")
def suppress(
    builder: GraphBuilder,
    boxes: NewTensor,
    scores: NewTensor,
    limit: NewTensor,
    overlap: NewTensor,
    threshold: NewTensor,
) -> NewTensor:
    """The pass `correct_edge_values` has allowed for how this kernel treats ties."""
    inputs = [boxes, scores, builder.scalar(limit), overlap, threshold]
    most = FreeSize() if limit.data is None else int(limit.data)
    padded, count = builder.add_many("NON_MAX_SUPPRESSION_V4", inputs, [(INT32, [most]), (INT32, ())])
    return builder.cast(builder.add("SLICE", [padded, builder.sizes([0]), builder.sizes([count])]), INT)
