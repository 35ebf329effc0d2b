"""The layers that SSD's fork of Caffe adds, in ONNX."""

import math

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.hub.layered.refusals import InvalidLayerError
from nbconvert_kit.hub.layered.step import Step, Tensor, image_shape

MAX_BOXES = 1_000_000
DETECTION_COLUMNS = 7
"""Image, class, score, left, top, right and bottom."""
SCORE_COLUMN = 2


def normalize(step: Step, x: Tensor) -> Tensor:
    """Divides by the L2 norm of each pixel or of each image, then scales."""
    batch, channels, height, width = image_shape(x)
    is_whole_image = step.flag("across_spatial", True)
    axes, shape = ([1, 2, 3], (batch, 1, 1, 1)) if is_whole_image else ([1], (batch, 1, height, width))
    scales = step.array("scale", 1 if step.flag("channel_shared", True) else channels)
    sums = step.add("ReduceSum", step.add("Mul", x, x), axes, shape=shape)
    norms = step.add("Sqrt", step.add("Add", sums, step.number("eps", 1e-10)))
    return step.add("Mul", step.add("Div", x, norms), scales.reshape(-1, 1, 1))


def prior_box(step: Step, features: Tensor, image: Tensor) -> Tensor:
    """A constant of two rows: the corners of every prior, as fractions of the image, and their variances."""
    _, _, rows, columns = image_shape(features)
    _, _, height, width = image_shape(image)
    sizes = np.array(_prior_sizes(step))
    if not 0 < rows * columns * len(sizes) <= MAX_BOXES:
        raise InvalidLayerError(f"has no min_size, or would make over {MAX_BOXES:,} boxes")
    stride = step.number("step", 0)
    stride_x = step.number("step_w", stride) or width / columns
    stride_y = step.number("step_h", stride) or height / rows
    cell_y, cell_x = np.indices((rows, columns)) + step.number("offset", 0.5)
    centres = np.stack([cell_x * stride_x, cell_y * stride_y], axis=-1).reshape(-1, 1, 2)
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1) / ([width, height] * 2)
    if step.flag("clip"):
        corners = corners.clip(0, 1)
    variances = np.broadcast_to(step.numbers("variance") or [0.1], corners.shape)
    priors = np.stack([corners, variances]).reshape(1, 2, -1).astype(np.float32)
    return Tensor(step.builder.constant(priors), priors.shape)


def _prior_sizes(step: Step) -> list[tuple[float, float]]:
    """The width and height of each prior of one cell, in pixels."""
    flips = step.flag("flip", True)
    ratios: list[float] = []
    for ratio in step.numbers("aspect_ratio"):
        if all(abs(ratio - known) >= 1e-6 for known in (1, *ratios)):
            ratios += [ratio, 1 / ratio] if flips else [ratio]
    max_sizes = step.numbers("max_size")
    sizes = []
    for index, side in enumerate(step.numbers("min_size")):
        sizes.append((side, side))
        if max_sizes:
            larger_side = math.sqrt(side * max_sizes[index])
            sizes.append((larger_side, larger_side))
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios]
    return sizes


def detection_output(step: Step, offsets: Tensor, confidences: Tensor, priors: Tensor) -> Tensor:
    """`keep_top_k` rows, the best first, and zeros after the last detection.

    Caffe gives only the rows that it fills, ordered by class. A fixed size suits every target.
    """
    step.require("share_location", "true")
    if step.number("nms_param.eta", 1) != 1:
        raise UnsupportedError("sets eta to other than 1, which can't be translated")
    if offsets.shape[0] != 1:
        raise UnsupportedError("reads a batch of more than one image")
    kept = step.integer("keep_top_k", -1)
    if not 0 < kept <= MAX_BOXES:
        raise UnsupportedError(f"needs a keep_top_k from 1 to {MAX_BOXES:,}")
    box_count, class_count = priors.shape[-1] // 4, step.integer("num_classes")
    boxes = _decoded(step, step.reshape(offsets, box_count, 4), step.reshape(priors, 2, box_count, 4))
    if step.flag("clip"):  # OpenCV's addition, which its face detector uses
        boxes = step.add("Clip", boxes, 0.0, 1.0)
    by_class = step.transpose(step.reshape(confidences, box_count, class_count), 1, 0)
    labels = np.setdiff1d(np.arange(class_count), [step.integer("background_label_id", 0)])
    scores = step.add("Gather", by_class, labels, axis=0, shape=(len(labels), box_count))

    builder = step.builder
    chosen = _unsuppressed(step, boxes, scores, kept)
    class_indices, box_indices = (builder.add("Gather", chosen, column, axis=1) for column in (1, 2))
    flat_indices = builder.add("Add", builder.add("Mul", class_indices, box_count), box_indices)
    images_and_labels = np.stack([np.zeros_like(labels), labels], axis=1).astype(np.float32)
    columns = (
        builder.add("Gather", images_and_labels, class_indices),
        builder.add("Gather", step.reshape(scores, len(labels) * box_count, 1).name, flat_indices),
        builder.add("Gather", boxes.name, box_indices),
    )
    found = builder.add("Concat", *columns, axis=1)
    padded = builder.add("Concat", found, np.zeros((kept, DETECTION_COLUMNS), np.float32), axis=0)
    _, best = builder.add_many("TopK", builder.add("Gather", padded, SCORE_COLUMN, axis=1), [kept], outputs=2)
    detections = Tensor(builder.add("Gather", padded, best), (kept, DETECTION_COLUMNS))
    return step.reshape(detections, 1, 1, kept, DETECTION_COLUMNS)


def _decoded(step: Step, offsets: Tensor, priors: Tensor) -> Tensor:
    """The corners of each box."""
    corners, variances = (step.reshape(step.slice(priors, 0, row, row + 1), *offsets.shape) for row in (0, 1))
    if not step.flag("variance_encoded_in_target"):
        offsets = step.add("Mul", offsets, variances)
    coding = step.text("code_type", "CORNER")
    if coding == "CORNER":
        return step.add("Add", corners, offsets)
    if coding != "CENTER_SIZE":
        raise UnsupportedError("has a code_type other than CORNER and CENTER_SIZE")
    starts, ends = step.slice(corners, 1, 0, 2), step.slice(corners, 1, 2, 4)
    prior_sizes = step.add("Sub", ends, starts)
    prior_centres = step.add("Mul", step.add("Add", starts, ends), 0.5)
    centres = step.add("Add", step.add("Mul", step.slice(offsets, 1, 0, 2), prior_sizes), prior_centres)
    growth = step.add("Exp", step.slice(offsets, 1, 2, 4))
    half_sizes = step.add("Mul", growth, step.add("Mul", prior_sizes, 0.5))
    return step.concat([step.add("Sub", centres, half_sizes), step.add("Add", centres, half_sizes)], axis=1)


def _unsuppressed(step: Step, boxes: Tensor, scores: Tensor, kept: int) -> str:
    """The image, class and box of each detection. Only the `top_k` best boxes of a class take part."""
    builder = step.builder
    class_count, box_count = scores.shape
    threshold = step.number("confidence_threshold", 0)
    candidates = step.integer("nms_param.top_k", -1)
    if 0 < candidates < box_count:
        best, indices = builder.add_many("TopK", scores.name, [candidates], outputs=2)
        left_out = builder.full(list(scores.shape), np.float32(threshold - 1))
        scores = Tensor(builder.add("ScatterElements", left_out, indices, best, axis=1), scores.shape)
    # In Caffe, a box that ends before it starts overlaps nothing. ONNX would swap its corners.
    starts, ends = step.slice(boxes, 1, 0, 2), step.slice(boxes, 1, 2, 4)
    boxes = step.concat([starts, step.add("Max", starts, ends)], axis=1)
    return builder.add(
        "NonMaxSuppression",
        step.reshape(boxes, 1, box_count, 4).name,
        step.reshape(scores, 1, class_count, box_count).name,
        [kept],
        [step.number("nms_param.nms_threshold", 0.3)],
        [threshold],
    )
