"""What an output answers: a class, a token for each position, or a class for each pixel or anchor."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nbconvert_kit.core import op_categories as categories
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import family, kind
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.verify import tolerances
from nbconvert_kit.verify.observations import Answers, Unit

LastStep = Literal["argmax", "softmax", "sigmoid", "weights", "features", "other"]

SMALLEST_VOCABULARY = 5000
WINNING_LEAD = 0.2
"""Over the runner-up, as a share of the way from the median to the best. 64 random numbers have half that."""
SHORTEST_SIGNAL = 100
"""A list this long, of its input's own shape, is a filtered signal and no list of classes."""
_SCORE_WORDS = ("logit", "prob", "score", "class")
_MASK_WORDS = ("logit", "mask", "seg")
_OTHER_WORDS = (
    *("embed", "hidden", "feature", "descriptor", "pooler", "latent", "state", "cache", "present"),
    *("box", "loc", "landmark", "keypoint", "norm", "batchnorm", "layernorm"),
)
_PICTURE_CHANNELS = (1, 3)
_PASSES_SCORES_ON = (categories.MOVES_VALUES - {"concat", "concatenate", "concatenation"}) | {
    *("quantize", "dequantize", "quantizelinear", "dequantizelinear", "biasadd"),
}
_POOLING_STEPS = frozenset({"gather", "reducesum", "sum", "mul", "div", "realdiv"})
_SMALLEST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Head:
    """What a model's graph says about one of its outputs."""

    name: str = ""
    last_step: LastStep = "other"
    """The kind of work that gives it its meaning."""
    shares_rows: bool = False
    """Whether another output has a list for each of its rows, as a detector's boxes beside its scores."""


@dataclass(frozen=True)
class Task:
    """How to read the answers from an output."""

    unit: Unit
    form: Literal["labels", "probabilities", "logits"]
    axis: int | None = None
    """That of the classes; None for labels, and for the single score of a yes or no."""
    is_guessed: bool = False
    """Neither a last step nor a name says that these are scores, so they may be an embedding."""

    def can_read(self, value: Array) -> bool:
        """An output may be empty, or have another rank, on a later sample."""
        return value.size > 0 and (self.axis is None or value.ndim > max(self.axis, 0))

    def answers(self, value: Array) -> Array:
        return value.astype(np.int64) if self.form == "labels" else self.scores(value).argmax(-1)

    def scores(self, value: Array) -> Array:
        """With the classes last. A yes or no is two classes."""
        if self.axis is not None:
            return np.moveaxis(value, self.axis, -1)
        against = 1 - value if self.form == "probabilities" else np.zeros_like(value)
        return np.stack([against, value], -1)

    def logits(self, scores: Array) -> Array:
        return np.log(np.maximum(scores, _SMALLEST_PROBABILITY)) if self.form == "probabilities" else scores


def head_of(file: ModelFile, output: str) -> Head:
    own = next((spec.shape or () for spec in file.outputs if spec.name == output), ())
    others = [spec.shape or () for spec in file.outputs if spec.name != output]
    shares_rows = len(own) in (2, 3) and any(len(shape) == 3 and shape[1] == own[1] != 1 for shape in others)
    return Head(output, _last_step(file.outline, output), shares_rows)


def _last_step(outline: Outline, output: str) -> LastStep:
    node = _last_node(outline, output)
    if node is None:
        return "other"
    if "argmax" in kind(node):
        return "argmax"
    if categories.is_any(node, categories.SOFTMAXES):
        return "softmax"
    if categories.is_any(node, frozenset({"sigmoid", "logistic"})):
        return "sigmoid"
    if categories.activates(node) or family(node) == "norm" or _pools_features(outline, node):
        return "features"
    return "weights" if _has_weights(node) else "other"


def _has_weights(node: Node) -> bool:
    return family(node) == "product" or "conv" in kind(node)


def _pools(node: Node) -> bool:
    """A mean over a mask is a product, a sum and a division. A gather picks the class token."""
    return "pool" in kind(node) or family(node) == "mean" or kind(node) in _POOLING_STEPS


def _pools_features(outline: Outline, node: Node) -> bool:
    """Whether it pools a norm or a residual block. A classifier may pool its last convolution."""
    pooled = _last_node(outline, node.inputs[0], also_past=_pools) if _pools(node) else None
    if pooled is None:
        return False
    before = _last_node(outline, pooled.inputs[0])
    follows_residual = family(pooled) == "activation" and before is not None and kind(before) == "add"
    return follows_residual or family(pooled) == "norm"


def _last_node(
    outline: Outline, tensor: str, also_past: Callable[[Node], bool] = lambda node: False
) -> Node | None:
    """Looks past reshaping, resizing, rounding, and the adding of a bias."""
    for _ in outline.nodes:  # a broken graph may have a cycle
        node = outline.producers.get(tensor)
        if node is None or not node.inputs:
            return None
        computed = [name for name in node.inputs if not _is_weight(outline, name)]
        adds_bias = kind(node) == "add" and len(computed) == 1
        passes_on = adds_bias or kind(node) in _PASSES_SCORES_ON or family(node) == "resize"
        if not computed or not (passes_on or also_past(node)):
            return node
        tensor = computed[0]
    return None


def _is_weight(outline: Outline, tensor: str) -> bool:
    return categories.source_of(outline, tensor, _PASSES_SCORES_ON) in outline.weights


def task_of(head: Head, value: Array, sample: Feeds) -> Task | None:
    """Judged from the graph and from one result. None if the output answers nothing."""
    if not value.size or value.dtype.kind not in "iuf":
        return None
    long_axes = [axis for axis in range(1, value.ndim) if value.shape[axis] > 1]
    if head.last_step == "argmax":
        if len(long_axes) > 1:
            return Task("pixel", "labels")
        return Task("token" if long_axes else "class", "labels")
    holds_amounts = value.dtype.kind == "f" or value.itemsize == 1
    is_named_otherwise = _mentions(head, _OTHER_WORDS) or head.last_step == "features"
    if not holds_amounts or (is_named_otherwise and not _gives_scores(head)):
        return None

    are_probabilities = value.min() >= 0 and value.max() <= 1 and not _mentions(head, ("logit",))
    is_guessed = not _gives_scores(head) and not _mentions(head, _MASK_WORDS)
    task = Task("class", "probabilities" if are_probabilities else "logits", is_guessed=is_guessed)
    if head.shares_rows and not _takes_ids(sample):
        return _detector_task(task, head, value)
    if value.ndim == 3 and 1 in long_axes and not _has_picture_size(value, sample):
        return _sequence_task(task, head, value, sample)
    if len(long_axes) > 1:
        return _mask_task(replace(task, unit="pixel"), head, value, sample)
    return _list_task(task, head, value, sample, long_axes[0] if long_axes else None)


def _list_task(task: Task, head: Head, value: Array, sample: Feeds, axis: int | None) -> Task | None:
    """A plain list of numbers counts as a classifier's scores, unless something says that it is not."""
    if axis is None:
        is_batch = any(fed.shape[:1] == value.shape for fed in sample.values())
        if value.ndim == 1 and value.size > 1 and not is_batch:
            return replace(task, axis=0)
        return task if head.last_step == "sigmoid" or _mentions(head, ("logit",)) else None
    size = value.shape[axis]
    is_signal = size >= SHORTEST_SIGNAL and any(fed.shape == value.shape for fed in sample.values())
    if not _gives_scores(head) and (is_signal or _has_unit_length(value, axis)):
        return None
    is_vocabulary = _takes_ids(sample) and size >= SMALLEST_VOCABULARY
    return replace(task, unit="token" if is_vocabulary else "class", axis=axis)


def _sequence_task(task: Task, head: Head, value: Array, sample: Feeds) -> Task | None:
    if value.shape[-1] == 1:  # a one-dimensional convolution's classes, or a score for each position
        return replace(task, axis=1) if head.last_step == "softmax" else None
    is_dense_on_ids = head.last_step == "weights" and _takes_ids(sample)
    if head.last_step == "softmax" or _mentions(head, ("logit",)) or is_dense_on_ids:
        return replace(task, unit="token", axis=-1)
    return None


def _detector_task(task: Task, head: Head, value: Array) -> Task | None:
    """Nothing says that two lists of finished detections are in the same order, so only anchors count."""
    if value.ndim != 3:
        return None
    if value.shape[-1] == 1:
        return replace(task, unit="anchor")
    is_exclusive = head.last_step == "softmax" or _mentions(head, ("logit",))
    return replace(task, unit="anchor", axis=-1) if is_exclusive else None


def _mask_task(task: Task, head: Head, value: Array, sample: Feeds) -> Task | None:
    """Feature maps, heat maps and pictures have the shapes of masks too."""
    is_named = _mentions(head, _MASK_WORDS)
    axis = 1 if value.shape[1] <= value.shape[-1] else -1
    if value.ndim == 3 or value.shape[axis] == 1:
        return task if is_named or head.last_step == "sigmoid" else None
    if head.last_step == "softmax":
        summing = [option for option in (1, -1) if np.allclose(value.sum(option), 1, atol=0.05)]
        return replace(task, axis=summing[0] if summing else axis)
    has_classes = head.last_step == "weights" and value.shape[axis] not in _PICTURE_CHANNELS
    if is_named or (has_classes and _has_picture_size(value, sample)):
        return replace(task, axis=axis)
    return None


def _gives_scores(head: Head) -> bool:
    return head.last_step in ("softmax", "sigmoid") or _mentions(head, _SCORE_WORDS)


def _mentions(head: Head, words: tuple[str, ...]) -> bool:
    """In the last part of its name: those before are the scopes of the layers that it lies in."""
    last_part = head.name.lower().rpartition("/")[2]
    return any(word.startswith(words) for word in re.split(r"[^a-z]", last_part))


def _takes_ids(sample: Feeds) -> bool:
    return any(fed.dtype.kind in "iu" and fed.itemsize > 1 and fed.ndim > 1 for fed in sample.values())


def _has_unit_length(value: Array, axis: int) -> bool:
    """As embeddings have."""
    return bool(value.min() < 0 and np.allclose(np.linalg.norm(value, axis=axis), 1, atol=1e-2))


def _has_picture_size(value: Array, sample: Feeds) -> bool:
    """Whether it has the height and width of an input."""
    for fed in sample.values():
        if fed.ndim > 3:
            sides = fed.shape[2:] if fed.shape[1] <= fed.shape[-1] else fed.shape[1:-1]
            if sides in (value.shape[-len(sides) :], value.shape[1:-1]):
                return True
    return False


def with_answers_added(counts: Answers, task: Task, expected: Array, actual: Array) -> Answers:
    """The counts, with the answers of one more result of both models added."""
    wanted, given = task.answers(expected), task.answers(actual)
    is_changed = wanted != given
    changed = clearly_changed = int(is_changed.sum())
    if changed and task.form != "labels":
        logits = task.logits(task.scores(expected)[is_changed])
        chosen = np.take_along_axis(logits, given[is_changed][:, None], -1)[:, 0]
        shortfall = logits.max(-1) - chosen
        changed = int((shortfall > 0).sum())  # in an exact tie, both are the reference's answer
        clearly_changed = int((shortfall > tolerances.near_tie(logits)).sum())

    foreground = 0
    if task.unit != "class":
        background = np.bincount(np.maximum(wanted, 0).ravel()).argmax()
        foreground = int(((wanted != background) | is_changed).sum())
    return Answers(
        task.unit,
        counts.count + wanted.size,
        counts.changed + changed,
        counts.clearly_changed + clearly_changed,
        counts.foreground + foreground,
        counts.without_a_winner + (_without_a_winner(task, expected) if task.is_guessed else 0),
    )


def _without_a_winner(task: Task, expected: Array) -> int:
    """Counts the lists whose largest value doesn't stand out, as a trained classifier's does."""
    scores = task.scores(expected)
    if not 1 < scores.shape[-1] < SMALLEST_VOCABULARY:  # no embedding is that short, or that long
        return 0
    ascending = np.sort(scores, -1)
    best, runner_up = ascending[..., -1], ascending[..., -2]
    median = ascending[..., (scores.shape[-1] - 1) // 2]
    return int((best - runner_up < WINNING_LEAD * (best - median)).sum())
