"""Runs the reference on samples, and holds each sample with its results."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice

from nbconvert_kit.core.errors import ExhaustedError, ModelError, attempt
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import LOOPS, has_any
from nbconvert_kit.core.specs import Feeds, Results, TensorSpec
from nbconvert_kit.samples.sizes import Guess, Shapes
from nbconvert_kit.verify.runner import Runner, raise_if_final
from nbconvert_kit.workers.background import time_limit

LOOP_SECONDS = 45
BATCH_SAMPLES = 16
BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class Trial:
    """A sample, and what the reference made of it."""

    sample: Feeds
    results: Results
    edge: str = ""
    """For a sample that probes an edge, a phrase that names it."""


@dataclass(frozen=True)
class Recording:
    trials: tuple[Trial, ...]
    runner: int = 0
    """Which of the runners on offer was the oldest that ran."""
    guess: Guess | None = None
    """For generated samples, the sizes that the reference accepted."""

    @property
    def samples(self) -> list[Feeds]:
        """The ordinary ones."""
        return [trial.sample for trial in self.trials if not trial.edge]


def record(runners: Sequence[Runner], samples: Sequence[Feeds]) -> Recording:
    """Run the first of `runners` that can. They compute the same; the last is the most repaired."""
    failures: list[ModelError] = []
    for index, runner in enumerate(runners):
        with attempt(failures):
            return Recording(tuple(map(Trial, samples, runner.run_once(samples))), index)
        raise_if_final(failures)
    raise failures[-1]


def record_edges(runner: Runner, edges: Sequence[tuple[Feeds, str]]) -> list[Trial]:
    """Those of the samples that the reference runs on. They go together, since each call opens the model."""
    failures: list[ModelError] = []
    with attempt(failures), loop_guard(runner.interface):
        results = runner.run_once([sample for sample, _ in edges])
        return [Trial(sample, found, edge) for (sample, edge), found in zip(edges, results, strict=True)]
    if len(edges) == 1 or isinstance(failures[0], ExhaustedError):
        return []
    middle = len(edges) // 2
    return record_edges(runner, edges[:middle]) + record_edges(runner, edges[middle:])


def batches(samples: Iterable[Feeds]) -> Iterator[list[Feeds]]:
    """A few samples at a time, so that memory doesn't grow with their number."""
    remaining = iter(samples)
    for first in remaining:
        room = BATCH_BYTES // max(sum(value.nbytes for value in first.values()), 1)
        yield [first, *islice(remaining, max(min(room, BATCH_SAMPLES) - 1, 0))]


def loop_guard(file: ModelFile) -> AbstractContextManager[None]:
    """A made-up input, such as a scale factor of 1, can keep a loop from ever ending."""
    message = f"It gave no answer in {LOOP_SECONDS:g} seconds: such inputs may keep its loop from ending."
    return time_limit(LOOP_SECONDS, lambda: has_any(file.outline, LOOPS), message)


def shapes_of(sample: Feeds) -> Shapes:
    return {name: value.shape for name, value in sample.items()}


def size_text(specs: Sequence[TensorSpec], shapes: Shapes) -> str:
    """For example "ids [1, 16] and mask [1, 16]"."""
    free = [spec.name for spec in specs if not spec.is_static]
    more = " and so on" if len(free) > 2 else ""
    return " and ".join(f"{name} {list(shapes[name])}" for name in free[:2]) + more
