"""Runs the reference: on the user's samples, or on generated ones that it accepts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np

from nbconvert_kit.core.errors import ExhaustedError, ModelError, UnavailableError, attempt
from nbconvert_kit.core.metrics import peak
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import LOOPS, has_any
from nbconvert_kit.core.specs import Feeds, Results, TensorSpec
from nbconvert_kit.samples import sizes
from nbconvert_kit.samples.fitting import matches
from nbconvert_kit.samples.generated import DESCRIPTIONS, Generator, Style
from nbconvert_kit.samples.input_hints import compared_sizes, nearby_widths, role_of
from nbconvert_kit.samples.sizes import Guess, Shapes
from nbconvert_kit.verify.runner import Runner, raise_if_final
from nbconvert_kit.workers.background import time_limit

MAX_GUESSES = 24
MAX_ALLOWED_SHAPES = 8
QUICK_WORK = 10**10
"""Bytes of the model times values of the input."""
TINY_WORK = 10**8
QUICK_NODES = 2000
MORE_STYLES: list[Style] = ["normal", "normal", "normal", "normal", "pixels", "negative", "stark", "tiny"]
_ORDINARY_STYLES: tuple[Style, Style] = ("signed", "unit")
LOOP_SECONDS = 45
FAINT = 1e-4
"""Below this, an output is mostly the error with which runtimes approximate a sigmoid."""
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
            return Recording(tuple(map(Trial, samples, runner.run(samples))), index)
        raise_if_final(failures)
    raise failures[-1]


def record_edges(runner: Runner, edges: Sequence[tuple[Feeds, str]]) -> list[Trial]:
    """Those of the samples that the reference runs on. They go together, since each call opens the model."""
    failures: list[ModelError] = []
    with attempt(failures), loop_guard(runner.interface):
        results = runner.run([sample for sample, _ in edges]) if edges else []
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


@dataclass(frozen=True)
class Limits:
    """What a candidate can be fed, where that is less than the reference takes."""

    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    prepare: Callable[[Feeds], Feeds] = dict
    accepts: Callable[[Shapes], bool] = lambda shapes: True
    shapes: Mapping[str, Sequence[tuple[int, ...]]] = field(default_factory=dict)
    """Shapes that it is known to take, for some of the inputs."""


class Sampler:
    """Draws seeded samples, and finds those that the reference runs on."""

    def __init__(
        self, runners: Sequence[Runner], specs: Sequence[TensorSpec], limits: Limits | None = None
    ) -> None:
        self._runners = runners
        self._newest = runners[-1]
        self._specs = specs
        self._limits = limits or Limits()
        self._planned: dict[tuple[Style, int], Feeds] = {}

    @cached_property
    def _generator(self) -> Generator:
        roles = {spec.name: role_of(self._newest.file, spec) for spec in self._specs}
        return Generator(self._specs, roles, self._limits.ranges)

    def draw(self, shapes: Shapes, style: Style, seed: int) -> Feeds:
        planned = self._planned.get((style, seed))
        return planned or self._limits.prepare(self._generator.sample(shapes, style, seed))

    def plan(self, count: int) -> list[Feeds]:
        """Draw the samples that a model of fixed sizes will get, unless the reference objects to them."""
        _, shapes = next(self._first_sizes())
        styles: list[Style] = [_ORDINARY_STYLES[seed % 2] for seed in range(count)]
        first = self.draw(shapes, styles[0], 0)
        self._planned[styles[0], 0] = first
        styles += self._edge_styles(first, takes_signs=True)
        self._planned = {(style, seed): self.draw(shapes, style, seed) for seed, style in enumerate(styles)}
        return list(self._planned.values())

    def _edge_styles(self, sample: Feeds, *, takes_signs: bool) -> list[Style]:
        styles: list[Style] = ["large" if takes_signs else "pixels", "zeros"]
        if self.is_quick(sample):
            styles += MORE_STYLES if takes_signs else ["unit", "unit", "pixels"]
        if takes_signs and self.is_quick(sample) and self._work(sample) <= TINY_WORK:
            styles += ["normal", "large"] * 8
        return styles

    def ordinary(self, count: int = 2, examples: Sequence[Feeds] = ()) -> Recording:
        """The examples that fit, and generated samples if the reference takes any."""
        examples = [self._limits.prepare(example) for example in examples if self._fits(example)]
        if not examples:
            return self._generated(count)
        with attempt():
            generated = self._generated(count)
            own = record([self._runners[generated.runner]], examples)
            return replace(generated, trials=generated.trials + own.trials)
        return record(self._runners, examples)

    def _fits(self, example: Feeds) -> bool:
        if example.keys() != {spec.name for spec in self._specs}:
            return False
        has_types = all(spec.dtype in (None, example[spec.name].dtype) for spec in self._specs)
        has_shapes = all(matches(spec.shape, example[spec.name].shape) for spec in self._specs)
        return has_types and has_shapes and self._limits.accepts(shapes_of(example))

    def _generated(self, count: int) -> Recording:
        """Samples, of two sizes if any is free, that give finite and lively outputs if any do."""
        failures: list[ModelError] = []

        def first_that_runs(shapes: tuple[Shapes, Shapes], *options: tuple[Style, Style]) -> Recording | None:
            for styles in options:
                samples = [self.draw(shapes[seed == 1], styles[seed % 2], seed) for seed in range(count)]
                with attempt(failures):
                    return record(self._runners, samples)
                raise_if_final(failures)
            return None

        with loop_guard(self._newest.file):
            guess, first = next(self._first_sizes())
            shapes = first, next(self._second_sizes(guess, first))
            recording = first_that_runs(shapes, _ORDINARY_STYLES)
            if not recording and not isinstance(failures[0], UnavailableError | ExhaustedError):
                guess, first = self._search(failures[0])
                shapes = first, self._first_accepted(self._second_sizes(guess, first)) or first
                recording = first_that_runs(shapes, _ORDINARY_STYLES, ("cautious", "cautious"))
            if recording is None:
                raise failures[0]
            return Recording(self._livelier(recording), recording.runner, guess)

    def edges(self, recording: Recording) -> list[Trial]:
        """Large values, zeros, and the sizes at which conversions go wrong."""
        runner, sample = self._runners[recording.runner], recording.samples[0]
        styles = self._edge_styles(sample, takes_signs=not self._has_given_up_signs(recording))
        trials = record_edges(runner, self.others(sample, styles, len(recording.trials)))
        if recording.guess is None or all(spec.is_static for spec in self._specs):
            return trials

        guess, first = recording.guess, shapes_of(sample)
        for options in sizes.edge_sizes(self._specs, guess, first):
            for shapes in options:
                found = self._at_sizes([shapes], recording, trials)
                trials += found
                if found:
                    break
        if self.is_quick(sample):
            trials += self._at_sizes(sizes.short_sizes(self._specs, guess, first), recording, trials)
        around = sizes.sizes_around(self._specs, guess, first, compared_sizes(self._newest.file))
        trials += self._at_sizes(around, recording, trials)
        return trials + self.at_allowed_shapes(recording, trials)

    def is_quick(self, sample: Feeds) -> bool:
        """Whether the model is so small that more samples cost next to nothing."""
        return self._work(sample) <= QUICK_WORK and len(self._newest.file.outline.nodes) <= QUICK_NODES

    def _work(self, sample: Feeds) -> int:
        values = sum(value.size for value in sample.values())
        return self._newest.file.size * max(values, 1000)

    def at_allowed_shapes(self, recording: Recording, tried: Sequence[Trial]) -> list[Trial]:
        return self._at_sizes(self._allowed(shapes_of(recording.samples[0])), recording, tried)

    def _at_sizes(
        self, options: Iterable[Shapes], recording: Recording, tried: Sequence[Trial]
    ) -> list[Trial]:
        known = [shapes_of(trial.sample) for trial in (*recording.trials, *tried)]
        fresh = []
        for shapes in options:
            if shapes not in known and self._limits.accepts(shapes):
                known.append(shapes)
                style: Style = "cautious" if self._has_given_up_signs(recording) else "signed"
                fresh.append((self.draw(shapes, style, len(known)), f"at {size_text(self._specs, shapes)}"))
        return record_edges(self._runners[recording.runner], fresh)

    def others(self, sample: Feeds, styles: Sequence[Style], seed: int) -> list[tuple[Feeds, str]]:
        """Samples of this one's sizes."""
        shapes = shapes_of(sample)
        return [
            (self.draw(shapes, style, seed + n), f"on {DESCRIPTIONS[style]}")
            for n, style in enumerate(styles)
        ]

    def alike(self, recording: Recording, count: int) -> list[Feeds]:
        """More ordinary samples, of the first one's sizes."""
        style: Style = "cautious" if self._has_given_up_signs(recording) else "signed"
        shapes = shapes_of(recording.samples[0])
        return [self.draw(shapes, style, seed) for seed in range(100, 100 + count)]

    def _has_given_up_signs(self, recording: Recording) -> bool:
        """Whether the reference refused negative values, or gave NaN for them."""
        signals = [
            name for name in recording.samples[0] if self._generator.is_signal(name, recording.samples[0])
        ]
        return bool(signals) and not any(
            (sample[name] < 0).any() for sample in recording.samples for name in signals
        )

    def _allowed(self, others: Shapes) -> Iterator[Shapes]:
        """The shapes that the candidate names. Inputs for which it names none keep those of `others`."""
        named = self._limits.shapes
        count = min(max(map(len, named.values()), default=0), MAX_ALLOWED_SHAPES)
        for index in range(count):
            yield others | {name: options[min(index, len(options) - 1)] for name, options in named.items()}

    def _first_sizes(self, widths: Sequence[int] = ()) -> Iterator[tuple[Guess, Shapes]]:
        guesses = list(islice(sizes.first_sizes(self._specs, widths), MAX_GUESSES))
        usual, shapes = guesses[0]
        allowed = [(usual, named) for named in self._allowed(shapes)]
        accepted = [(guess, shapes) for guess, shapes in guesses if self._limits.accepts(shapes)]
        return iter(allowed + accepted or guesses)

    def _second_sizes(self, guess: Guess, first: Shapes) -> Iterator[Shapes]:
        options = [*sizes.second_sizes(self._specs, guess, first), *self._allowed(first)]
        return iter([*(s for s in options if s != first and self._limits.accepts(s)), first])

    def _search(self, failure: ModelError) -> tuple[Guess, Shapes]:
        for guess, shapes in self._first_sizes(nearby_widths(self._newest.file, self._specs)):
            if self._first_accepted([shapes]):
                return guess, shapes
        raise failure

    def _first_accepted(self, options: Iterable[Shapes]) -> Shapes | None:
        for shapes in options:
            with attempt():
                self._newest.run([self.draw(shapes, "cautious", 1)])
                return shapes
        return None

    def _livelier(self, recording: Recording) -> tuple[Trial, ...]:
        """Replace samples on which the model gives NaN, or next to nothing, as a detector may."""
        runner, trials = self._runners[recording.runner], list(recording.trials)

        def retry(index: int, style: Style) -> None:
            sample = self.draw(shapes_of(trials[index].sample), style, index + len(trials))
            with attempt():
                [results] = runner.run([sample])
                if _liveliness(results) > _liveliness(trials[index].results):
                    trials[index] = Trial(sample, results)

        gentle: tuple[Style, ...] = ("unit", "cautious")
        for index in range(len(trials)):
            for style in gentle:
                if _liveliness(trials[index].results) < 0:
                    retry(index, style)
        strong: tuple[Style, ...] = ("stark", "pixels")
        for style in strong:
            if max(_liveliness(trial.results) for trial in trials) < FAINT:
                retry(0, style)
        return tuple(trials)


def _liveliness(results: Results) -> float:
    """The largest magnitude, up to FAINT; negative for NaN."""
    peaks = [peak(value) for value in results.values() if value.dtype.kind == "f"]
    return -1.0 if np.isnan(peaks).any() else min(max(peaks, default=FAINT), FAINT)


def size_text(specs: Sequence[TensorSpec], shapes: Shapes) -> str:
    """For example "ids [1, 16] and mask [1, 16]"."""
    free = [spec.name for spec in specs if not spec.is_static]
    more = " and so on" if len(free) > 2 else ""
    return " and ".join(f"{name} {list(shapes[name])}" for name in free[:2]) + more
