"""For `nk.compare`: both models' own score on the task, and the samples whose answer changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.core.arguments import is_list
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.specs import Array, Feeds, as_array
from nbconvert_kit.core.text import counted, listed, printable
from nbconvert_kit.samples.fitting import SampleError
from nbconvert_kit.samples.folders import local_path
from nbconvert_kit.samples.stacks import each_row
from nbconvert_kit.verify.answers import Task, head_of, task_of
from nbconvert_kit.verify.observations import Unit
from nbconvert_kit.verify.task_metrics import LABEL_METRICS, METRICS, Score, as_labels

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

Metric = str | Callable[[Array, Array], float]
Pair = tuple[Array, Array]

KEPT_SAMPLES = 12
"""So many of the changed samples are held in memory, for `plot`."""


@dataclass(frozen=True, repr=False)
class Scores(Shown):
    """Each model's own score against the truth."""

    metric: str
    output: str
    reference: float
    candidate: float

    def __repr__(self) -> str:
        return (
            f"{printable(self.metric)} of {self.output!r}: {self.reference:.4g} for the reference, "
            f"{self.candidate:.4g} for the candidate."
        )


@dataclass(frozen=True)
class ChangedSample:
    """`truth`, `reference` and `candidate` are classes, by name where the model has labels.

    They are None for tokens and masks, which would give away what the sample holds.
    """

    index: int
    truth: int | str | None
    reference: int | str | None
    candidate: int | str | None
    share: float
    """Of its tokens, pixels or anchors, how many changed; 1 for a class."""


@dataclass(frozen=True)
class KeptSample:
    change: ChangedSample
    feeds: Feeds
    answers: Pair


@dataclass(frozen=True, repr=False)
class Changes(Shown):
    """The samples whose answer changed. Only `plot` shows what they hold."""

    unit: Unit
    rows: tuple[ChangedSample, ...]
    kept: tuple[KeptSample, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[ChangedSample]:
        return iter(self.rows)

    def __getitem__(self, position: int) -> ChangedSample:
        return self.rows[position]

    @public_call()
    def plot(self) -> Figure:
        """The first of the samples as pictures, each with both models' answers."""
        from nbconvert_kit.display.plots.changes import plot

        return plot(self)

    def to_pandas(self) -> pandas.DataFrame:
        import pandas

        return pandas.DataFrame(map(vars, self.rows), columns=[field.name for field in fields(ChangedSample)])

    def __repr__(self) -> str:
        if not self.rows:
            return "The answer changed on no sample."
        return f"The answer changed on {counted(len(self), 'sample')}: {listed(map(_described, self.rows))}."


def _described(change: ChangedSample) -> str:
    if change.reference is None:
        return f"#{change.index}"
    return printable(f"#{change.index} from {change.reference} to {change.candidate}")


class Scorer:
    """Watches a comparison go through the user's samples."""

    def __init__(
        self, file: ModelFile, labels: tuple[str, ...], truth: object, metric: Metric | None
    ) -> None:
        """`file` and `labels` are the reference's."""
        self._file = file
        self._labels = labels
        self._output, self._truth = _named_truth(truth)
        self._metric = _checked(metric, self._truth)
        self._task: Task | None = None
        self._count = 0
        self._is_complete = True
        self._changes: list[ChangedSample] = []
        self._kept: list[KeptSample] = []
        self._scores: tuple[Score, ...] = ()
        self._values: list[Pair] = []
        """For a metric of the user's, which takes all the results at once."""

    def add(self, sample: Feeds, outputs: Mapping[str, Pair]) -> None:
        if not self._count:
            self._start(sample, outputs)
        assert self._output is not None
        expected, actual = outputs[self._output]
        for feeds, own_expected, own_actual in each_row(sample, expected, actual):
            self._add_row(feeds, (own_expected, own_actual))
            self._count += 1

    def _start(self, sample: Feeds, outputs: Mapping[str, Pair]) -> None:
        tasks = {
            name: task_of(head_of(self._file, name), expected, sample)
            for name, (expected, _) in outputs.items()
        }
        if self._output is None:
            self._output = next((name for name, task in tasks.items() if task), next(iter(tasks)))
        if self._output not in tasks:
            raise SampleError(f"`truth` names {self._output!r}. The outputs are {listed(map(repr, tasks))}.")
        self._task = tasks[self._output]
        if self._truth is None:
            return
        if self._metric is None:
            self._metric = _usual_metric(self._task, self._truth[0])
        if self._metric in LABEL_METRICS and self._task is None:
            self._task = _task_for_labels(outputs[self._output][0])
        if isinstance(self._metric, str):
            self._scores = Score(self._metric), Score(self._metric)

    def _add_row(self, feeds: Feeds, values: Pair) -> None:
        is_scored = self._truth is not None and self._count < len(self._truth)
        truth = self._truth[self._count] if self._truth and is_scored else None
        if not callable(self._metric) and values[0].shape != values[1].shape:
            self._is_complete = False  # the verdict says so
            return
        labels = None if truth is None else self._score(values, truth)
        if self._task and self._task.can_read(values[0]) and values[0].shape == values[1].shape:
            self._note_change(feeds, (self._task.answers(values[0]), self._task.answers(values[1])), labels)

    def _score(self, values: Pair, truth: Array) -> Array | None:
        """Returns the truth as labels, where it is such."""
        if callable(self._metric):
            self._values.append(values)
            return truth if truth.dtype.kind in "iu" else None
        if self._task is None or self._metric not in LABEL_METRICS:
            for score, value in zip(self._scores, values, strict=True):
                score.add_targets(value, truth)
            return None
        labels = as_labels(self._task, values[0], truth, self._labels)
        for score, value in zip(self._scores, values, strict=True):
            score.add_labels(self._task, value, labels)
        return labels

    def _note_change(self, feeds: Feeds, answers: Pair, labels: Array | None) -> None:
        share = float(np.mean(answers[0] != answers[1]))
        if not share:
            return
        classes = [self._class_in(value) for value in (labels, *answers)]
        self._changes.append(ChangedSample(self._count, classes[0], classes[1], classes[2], share))
        if len(self._kept) < KEPT_SAMPLES:
            self._kept.append(KeptSample(self._changes[-1], feeds, answers))

    def _class_in(self, answers: Array | None) -> int | str | None:
        if answers is None or answers.size != 1 or not self._task or self._task.unit != "class":
            return None
        number = int(answers.item())
        return self._labels[number] if 0 <= number < len(self._labels) else number

    def changes(self) -> Changes | None:
        return Changes(self._task.unit, tuple(self._changes), tuple(self._kept)) if self._task else None

    def scores(self) -> Scores | None:
        if self._truth is None or self._output is None or not self._is_complete:
            return None
        if len(self._truth) != self._count:
            raise SampleError(
                f"`truth` has {counted(len(self._truth), 'item')}, for {counted(self._count, 'sample')}. "
                "Give one for each sample, in their order."
            )
        if not callable(self._metric):
            return Scores(str(self._metric), self._output, self._scores[0].value, self._scores[1].value)
        truth = _stacked(self._truth)
        reference, candidate = (_stacked(_without_batch(side)) for side in zip(*self._values, strict=True))
        name = getattr(self._metric, "__name__", "metric").replace("<lambda>", "metric")
        scores = _own_score(self._metric, truth, reference), _own_score(self._metric, truth, candidate)
        return Scores(name, self._output, *scores)


def _named_truth(truth: object) -> tuple[str | None, list[Array] | None]:
    if truth is None:
        return None, None
    name = None
    if isinstance(truth, Mapping) and len(truth) == 1:
        [(name, truth)] = truth.items()
    if isinstance(truth, str | PathLike):
        truth = _read_truth(local_path(truth))
    if isinstance(truth, Mapping) or not is_list(truth):
        raise ModelError(
            "`truth` takes one label or target for each sample, as a list, an array or a file. "
            "For a model with several outputs, give `{output name: labels}` with one name."
        )
    items = [as_array(item) for item in truth]  # type: ignore[attr-defined]
    if not items:
        raise ModelError("`truth` is empty. If it is a generator, it may have been used up already.")
    return name, items


def _read_truth(file: Path) -> Array:
    """A `.npy` file, or text with a class's number or name on each line."""
    try:
        if file.suffix.lower() == ".npy":
            return np.asarray(np.load(file, allow_pickle=False))
        lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, ValueError, EOFError) as error:
        raise ModelError(f"`truth` can't be read from {file}: {error}") from error
    with suppress(ValueError):
        return np.array(lines, np.float64)
    return np.array(lines)


def _checked(metric: Metric | None, truth: Sequence[Array] | None) -> Metric | None:
    if metric is not None and truth is None:
        raise ModelError("`metric` scores both models against the right answers. Pass those as `truth=`.")
    if metric is None or callable(metric) or (isinstance(metric, str) and metric in METRICS):
        return metric
    raise ModelError(
        f"`metric` is one of {listed(map(repr, METRICS), len(METRICS))}, "
        "or a function of (truth, output) that returns a number."
    )


def _usual_metric(task: Task | None, truth: Array) -> str:
    are_amounts = truth.dtype.kind == "f" and not np.array_equal(truth, np.rint(truth))
    if are_amounts or (task is None and truth.dtype.kind == "f"):
        return "rmse"
    return "iou" if task and task.unit == "pixel" else "accuracy"


def _task_for_labels(value: Array) -> Task:
    """The user has labels for an output that didn't look like one that answers."""
    if value.dtype.kind != "f":
        return Task("class", "labels")
    if value.shape[-1:] > (1,):
        return Task("class", "logits", -1)
    return Task("class", "probabilities" if value.min() >= 0 and value.max() <= 1 else "logits")


def _without_batch(values: Sequence[Array]) -> Sequence[Array]:
    return [value[0] for value in values] if all(value.shape[:1] == (1,) for value in values) else values


def _stacked(values: Sequence[Array]) -> Array:
    """With the samples along the first axis; as objects if their shapes differ."""
    if len({value.shape for value in values}) == 1:
        return np.stack(values)
    return np.fromiter(values, object, len(values))


def _own_score(metric: Callable[[Array, Array], float], truth: Array, output: Array) -> float:
    try:
        return float(metric(truth, output))
    except Exception as error:  # the user's function may raise anything
        raise ModelError(
            f"`metric` failed: {error}\nIt gets (truth, output), here of the shapes {list(truth.shape)} and "
            f"{list(output.shape)}, and returns one number. For classes, take `output.argmax(-1)`."
        ) from error
