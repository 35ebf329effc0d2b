"""The operators of detectors: crops around boxes, and non-max suppression."""

from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.hub.builder import Operand
from nbconvert_kit.hub.tensorflow.graph import Attributes
from nbconvert_kit.hub.tensorflow.to_onnx.elementwise import Formula
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import Entry, Tensor, kernel


class _Sampling(NamedTuple):
    """How the samples of all crops lie along one axis of the image."""

    taps: list[tuple[Operand, Operand]]
    """The pixels that make each sample, with their shares."""
    is_inside: str


@kernel("CropAndResize")
def crop_and_resize(
    builder: Emitter,
    x: Tensor,
    boxes: Tensor,
    box_images: Tensor,
    size: Tensor,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> str:
    """By gathering pixels: RoiAlign treats the edges of the image differently."""
    f = Formula(builder, np.dtype(np.float32))
    _, height, width, channels = builder.shape_entries(x)
    row_count, column_count = size.value.tolist()
    rows = _sampling(f, boxes, 0, row_count, height, method)
    columns = _sampling(f, boxes, 1, column_count, width, method)
    pixels = builder.reshaped(builder.cast(x, np.float32), [-1, channels])
    images = builder.add("Unsqueeze", builder.cast(box_images, np.int64), [1, 2])
    first_row = builder.add("Mul", images, builder.vector([height]))
    terms = []
    for row, row_share in rows.taps:
        row_start = builder.add("Mul", builder.add("Add", first_row, row), builder.vector([width]))
        for column, column_share in columns.taps:
            picked = builder.add("Gather", pixels, builder.add("Add", row_start, column))
            terms.append(f.Mul(picked, f.Unsqueeze(f.Mul(row_share, column_share), [3])))
    is_inside = f.Unsqueeze(f.And(rows.is_inside, columns.is_inside), [3])
    return f.Where(is_inside, f.Sum(*terms), extrapolation_value)


def _sampling(f: Formula, boxes: Tensor, axis: int, count: int, length: Entry, method: str) -> _Sampling:
    """Its tensors broadcast to [boxes, rows, columns]. `axis` is 0 for the rows, and 1 for the columns."""
    builder = f.builder
    last = builder.cast(builder.vector([builder.compute("Sub", length, 1)]), np.float32)
    low, high = (f.Unsqueeze(builder.add("Gather", boxes, edge, axis=1), [1, 2]) for edge in (axis, axis + 2))
    steps = np.arange(count, dtype=np.float32) if count > 1 else np.array([0.5], np.float32)
    spacing = f.Div(f.Mul(f.Sub(high, low), last), max(count - 1, 1))
    place = f.Add(f.Mul(low, last), f.Mul(steps[:, None] if axis == 0 else steps, spacing))
    clamped = f.Max(f.Min(place, last), 0)
    taps: list[tuple[str, Operand]]
    if method == "nearest":
        taps = [(f.Floor(f.Add(clamped, 0.5)), np.ones((1, 1, 1), np.float32))]
    else:
        below = f.Floor(clamped)
        upper_share = f.Sub(clamped, below)
        taps = [(below, f.Sub(1, upper_share)), (f.Ceil(clamped), upper_share)]
    whole_taps = [(builder.cast(pixel, np.int64), share) for pixel, share in taps]
    return _Sampling(whole_taps, is_inside=f.Equal(place, clamped))


@kernel("NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5")
def suppression(
    builder: Emitter, boxes: Tensor, scores: Tensor, most: Tensor, *limits: Tensor, attrs: Attributes
) -> list[str]:
    """By version, `limits` are up to three: the overlap, the least score, and soft suppression's sigma."""
    has_sigma = len(limits) == 3
    if has_sigma and limits[2].value:
        raise UnsupportedError("is soft suppression, with a sigma above 0")
    given = limits[:2] or [float(attrs.get("iou_threshold", 0.5))]
    thresholds = [builder.add("Reshape", limit, [1]) for limit in given]
    [count] = builder.entries(most)
    batched = builder.add("Unsqueeze", boxes, [0]), builder.add("Unsqueeze", scores, [0, 1])
    triples = builder.add("NonMaxSuppression", *batched, builder.vector([count]), *thresholds)
    chosen = builder.add("Gather", triples, 2, axis=1)  # of (image, class, box)
    results = [builder.cast(chosen, np.int32)]
    if has_sigma:
        results.append(builder.add("Gather", scores, chosen))
    if attrs.get("pad_to_max_output_size"):
        results = [_padded(builder, result, count) for result in results]
    results.append(builder.cast(builder.add("Size", chosen), np.int32))
    return results[: len(builder.results)]


def _padded(builder: Emitter, vector: str, count: Entry) -> str:
    missing = builder.compute("Sub", count, builder.add("Shape", vector))
    return builder.reshaped(builder.add("Pad", vector, builder.vector([0, missing])), [count])


@kernel("CombinedNonMaxSuppression")
def combined_suppression(
    builder: Emitter,
    boxes: Tensor,
    scores: Tensor,
    most_per_class: Tensor,
    most: Tensor,
    *limits: Tensor,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[str]:
    """Gives each image's best boxes, their scores and their classes, padded with zeros, and their count."""
    if boxes.shape[2] != 1 or pad_per_class:
        raise UnsupportedError("has its own boxes for each class, or pads each class")
    f = Formula(builder, scores.dtype)
    [count] = builder.entries(most)
    corners = builder.add("Squeeze", boxes, [2])
    by_class = builder.laid(scores, (0, 2, 1))
    thresholds = [builder.add("Reshape", limit, [1]) for limit in limits]
    per_class = builder.vector(builder.entries(most_per_class))
    triples = builder.add("NonMaxSuppression", corners, by_class, per_class, *thresholds)

    # The scores of all that survive, among enough of the lowest number to take `count` from.
    lowest = np.finfo(scores.dtype).min
    blank = builder.full(builder.shape_of(by_class), lowest)
    survivors = builder.add("ScatterND", blank, triples, builder.add("GatherND", by_class, triples))
    survivors = builder.add("Pad", f.Flatten(survivors), builder.vector([0, 0, 0, count]), lowest)
    best_scores, places = builder.add_many("TopK", survivors, builder.vector([count]), outputs=2)
    is_real = f.Greater(best_scores, float(lowest))

    box_count = builder.shape_entries(scores)[1]
    if not isinstance(box_count, int) or box_count == 0:  # the padding must still point at some box
        corners = builder.add("Pad", corners, [0, 0, 0, 0, 1, 0])
    divisor = builder.vector([builder.compute("Max", box_count, 1)])
    box_indices = builder.add("Unsqueeze", builder.add("Mod", places, divisor), [-1])
    best_boxes = builder.add("GatherND", corners, box_indices, batch_dims=1)
    classes = builder.cast(builder.add("Div", places, divisor), scores.dtype)
    return [
        f.Where(f.Unsqueeze(is_real, [-1]), f.Clip(best_boxes, 0, 1) if clip_boxes else best_boxes, 0),
        f.Where(is_real, best_scores, 0),
        f.Where(is_real, classes, 0),
        builder.add("ReduceSum", builder.cast(is_real, np.int32), [1], keepdims=0),
    ]
