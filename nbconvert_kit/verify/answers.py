"""What an output answers: a class, a token for each position, or a class for each pixel of a mask."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nbconvert_kit.core import op_categories as categories
from nbconvert_kit.core.op_categories import family, kind
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.verify import tolerances
from nbconvert_kit.verify.observations import Answers, Unit

LastStep = Literal["argmax", "softmax", "sigmoid", "weights", "features", "other"]

SMALLEST_VOCABULARY = 1000
_SCORE_WORDS = ("logit", "prob", "score", "class")
_MASK_WORDS = ("logit", "mask", "seg")
_OTHER_WORDS = ("embed", "hidden", "feature", "pooler", "latent", "state", "cache", "present", "box", "loc")
_PICTURE_CHANNELS = (1, 3)
_PASSES_SCORES_ON = (categories.MOVES_VALUES - {"concat", "concatenate", "concatenation"}) | {
    *("quantize", "dequantize", "quantizelinear", "dequantizelinear", "biasadd"),
}
_SMALLEST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Task:
    """How to read the answers from an output."""

    unit: Unit
    form: Literal["labels", "probabilities", "logits"]
    axis: int | None = None
    """That of the classes; None for labels, and for the single score of a yes or no."""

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


def last_step_of(outline: Outline, output: str) -> LastStep:
    """The kind of work that gives an output its meaning."""
    node = _last_node(outline, output)
    if node is None:
        return "other"
    if "argmax" in kind(node):
        return "argmax"
    if categories.is_any(node, categories.SOFTMAXES):
        return "softmax"
    if categories.is_any(node, frozenset({"sigmoid", "logistic"})):
        return "sigmoid"
    if categories.activates(node) or (family(node) == "norm" and "batch" not in kind(node)):
        return "features"
    return "weights" if family(node) == "product" or "conv" in kind(node) else "other"


def _last_node(outline: Outline, tensor: str) -> Node | None:
    """Looks past reshaping, resizing, rounding, and the adding of a bias."""
    for _ in outline.nodes:  # a broken graph may have a cycle
        node = outline.producers.get(tensor)
        if node is None or not node.inputs:
            return None
        computed = [name for name in node.inputs if not _is_weight(outline, name)]
        adds_bias = kind(node) == "add" and len(computed) == 1
        if not computed or not (adds_bias or kind(node) in _PASSES_SCORES_ON or family(node) == "resize"):
            return node
        tensor = computed[0]
    return None


def _is_weight(outline: Outline, tensor: str) -> bool:
    return categories.source_of(outline, tensor, _PASSES_SCORES_ON) in outline.weights


def task_of(name: str, last_step: LastStep, value: Array, sample: Feeds) -> Task | None:
    """Judged from an output's name, its last step and one result. None if it answers nothing.

    A plain list of numbers counts as a classifier's scores, unless something says that it is not.
    """
    if not value.size or value.dtype.kind not in "iuf":
        return None
    long_axes = [axis for axis in range(1, value.ndim) if value.shape[axis] > 1]
    takes_ids = any(fed.dtype.kind in "iu" and fed.itemsize > 1 and fed.ndim > 1 for fed in sample.values())
    if last_step == "argmax":
        if len(long_axes) > 1:
            return Task("pixel", "labels")
        return Task("token" if long_axes else "class", "labels")
    if value.dtype.kind != "f" and value.itemsize > 1:
        return None

    name = name.lower()
    is_gated = last_step in ("softmax", "sigmoid")
    are_scores = is_gated or _mentions(name, _SCORE_WORDS)
    if not are_scores and (last_step == "features" or _mentions(name, _OTHER_WORDS)):
        return None
    form: Literal["probabilities", "logits"] = "logits"
    if value.min() >= 0 and value.max() <= 1 and "logit" not in name:
        form = "probabilities"

    if not long_axes:
        is_single_list = value.ndim == 1 and value.size > 1 and last_step != "sigmoid"
        if is_single_list and (are_scores or all(fed.shape[:1] != value.shape for fed in sample.values())):
            return Task("class", form, 0)
        return Task("class", form) if last_step == "sigmoid" or "logit" in name else None
    if len(long_axes) == 1:
        [axis] = long_axes
        if not are_scores and _has_unit_length(value, axis):
            return None
        is_vocabulary = takes_ids and value.shape[axis] >= SMALLEST_VOCABULARY
        return Task("token" if is_vocabulary else "class", form, axis)
    if value.ndim == 3 and not _has_picture_size(value, sample):
        is_labelling = last_step == "softmax" or "logit" in name or (last_step == "weights" and takes_ids)
        return Task("token", form, -1) if is_labelling else None
    return _mask_task(Task("pixel", form), name, last_step, value, sample)


def _mask_task(task: Task, name: str, last_step: LastStep, value: Array, sample: Feeds) -> Task | None:
    """Feature maps, heat maps and pictures have the shapes of masks too."""
    is_named = _mentions(name, _MASK_WORDS)
    axis = 1 if value.shape[1] <= value.shape[-1] else -1
    if value.ndim == 3 or value.shape[axis] == 1:
        return task if is_named or last_step == "sigmoid" else None
    if last_step == "softmax":
        summing = [option for option in (1, -1) if np.allclose(value.sum(option), 1, atol=0.05)]
        return replace(task, axis=summing[0] if summing else axis)
    has_classes = last_step == "weights" and value.shape[axis] not in _PICTURE_CHANNELS
    return (
        replace(task, axis=axis) if is_named or (has_classes and _has_picture_size(value, sample)) else None
    )


def _mentions(name: str, words: tuple[str, ...]) -> bool:
    """In its last part: those before are the scopes of the layers that it lies in."""
    return any(part.startswith(words) for part in re.split(r"[^a-z]", name.rpartition("/")[2]))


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


def with_more(counts: Answers, task: Task, expected: Array, actual: Array) -> Answers:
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
    if task.unit == "pixel":
        background = np.bincount(np.maximum(wanted, 0).ravel()).argmax()
        foreground = int(((wanted != background) | is_changed).sum())
    return Answers(
        task.unit,
        counts.count + wanted.size,
        counts.changed + changed,
        counts.clearly_changed + clearly_changed,
        counts.foreground + foreground,
    )
