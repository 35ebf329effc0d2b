"""A model's own score on its task, added up sample by sample so that no output has to be kept."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.samples.fitting import SampleError
from nbconvert_kit.verify.answers import Task

Share = tuple[int, float, float]
"""A class, or 0 for all of them, with one sample's part of a ratio's numerator and denominator."""

UNLABELLED_PIXEL = 255


def _accuracy(task: Task, value: Array, labels: Array) -> Iterator[Share]:
    is_known = labels >= 0
    yield 0, (task.answers(value) == labels)[is_known].sum(), is_known.sum()


def _top5(task: Task, value: Array, labels: Array) -> Iterator[Share]:
    scores, true_score = _known_scores(task, value, labels)
    yield 0, ((scores >= true_score).sum(-1) <= 5).sum(), len(scores)


def _iou(task: Task, value: Array, labels: Array) -> Iterator[Share]:
    answers, labels = task.answers(value)[labels >= 0], labels[labels >= 0]
    for label in np.union1d(answers, labels):
        is_answered, is_true = answers == label, labels == label
        yield int(label), (is_answered & is_true).sum(), (is_answered | is_true).sum()


def _log_loss(task: Task, value: Array, labels: Array) -> Iterator[Share]:
    scores, true_score = _known_scores(task, value, labels)
    logits = task.logits(scores)
    largest = logits.max(-1, keepdims=True)
    log_total = largest + np.log(np.exp(logits - largest).sum(-1, keepdims=True))
    yield 0, (log_total - task.logits(true_score)).sum(dtype=np.float64), len(scores)


def _known_scores(task: Task, value: Array, labels: Array) -> tuple[Array, Array]:
    """For each answer that has a label: the scores of all classes, and that of the true one."""
    if task.form == "labels":
        raise SampleError("This metric needs scores, and the model gives only its answers. Use 'accuracy'.")
    scores = task.scores(value)[labels >= 0]
    return scores, np.take_along_axis(scores, labels[labels >= 0][:, None], -1)


_OF_LABELS = {"accuracy": _accuracy, "top5": _top5, "iou": _iou, "perplexity": _log_loss}
_POWERS = {"mae": 1, "rmse": 2}
_LAST_STEPS: dict[str, Callable[[float], float]] = {"perplexity": np.exp, "rmse": math.sqrt}
LABEL_METRICS = tuple(_OF_LABELS)
METRICS = (*_OF_LABELS, *_POWERS)


class Score:
    """The running score of one model."""

    def __init__(self, metric: str) -> None:
        self.metric = metric
        self._numerators: dict[int, float] = defaultdict(float)
        self._denominators: dict[int, float] = defaultdict(float)

    def add_labels(self, task: Task, value: Array, labels: Array) -> None:
        for group, numerator, denominator in _OF_LABELS[self.metric](task, value, labels):
            self._numerators[group] += numerator
            self._denominators[group] += denominator

    def add_targets(self, value: Array, targets: Array) -> None:
        if targets.size != value.size or targets.dtype.kind not in "biuf":
            raise SampleError(
                f"For {self.metric!r}, `truth` needs numbers of the output's shape for each sample: "
                f"{list(value.shape)}, not {list(targets.shape)}."
            )
        difference = np.abs(value.astype(np.float64) - targets.reshape(value.shape))
        self._numerators[0] += (difference ** _POWERS[self.metric]).sum()
        self._denominators[0] += difference.size

    @property
    def value(self) -> float:
        ratios = [self._numerators[group] / total for group, total in self._denominators.items() if total]
        mean = sum(ratios) / len(ratios) if ratios else math.nan
        return float(_LAST_STEPS.get(self.metric, float)(mean))


def as_labels(task: Task, value: Array, truth: Array, names: tuple[str, ...]) -> Array:
    """One sample's truth, in the shape of its answers. What has no label is negative."""
    shape = task.answers(value).shape
    if truth.dtype.kind in "OSU":
        truth = _by_name(truth, names)
    if task.axis is not None and truth.size == value.size:  # one-hot
        return task.answers(truth.reshape(value.shape))
    if truth.size != math.prod(shape):
        raise SampleError(
            f"`truth` needs one label for each {task.unit} that a sample gives: {list(shape)}, "
            f"not {list(truth.shape)}. To score it in another way, pass a function as `metric=`."
        )
    labels = truth.reshape(shape).astype(np.int64)
    if not np.array_equal(labels.ravel(), truth.ravel()):
        raise SampleError("`truth` holds fractions, which are no classes. For amounts, use metric='rmse'.")
    if task.form == "labels":
        return labels
    classes = task.scores(value).shape[-1]
    if task.unit == "pixel" and 2 < classes <= UNLABELLED_PIXEL:
        labels[labels == UNLABELLED_PIXEL] = -1
    if labels.max() >= classes:
        raise SampleError(
            f"`truth` has the class {labels.max()}, and the model's run from 0 to {classes - 1}."
        )
    return labels


def _by_name(truth: Array, names: tuple[str, ...]) -> Array:
    unknown = [label for label in truth.flat if label not in names]
    if unknown:
        known = "`model.labels` lacks it" if names else "the model has no labels"
        raise SampleError(
            f"`truth` has the class {str(unknown[0])!r}, and {known}. Give the classes' numbers."
        )
    return np.array([names.index(label) for label in truth.flat])
