"""Generates samples for a reference, and finds the sizes and the values that it runs on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np

from nbconvert_kit.core.errors import ExhaustedError, ModelError, UnavailableError, attempt
from nbconvert_kit.core.metrics import peak
from nbconvert_kit.core.op_categories import LOOPS, has_any
from nbconvert_kit.core.specs import Feeds, Results, TensorSpec
from nbconvert_kit.samples import sizes
from nbconvert_kit.samples.fitting import matches
from nbconvert_kit.samples.generated import DESCRIPTIONS, Generator, Style
from nbconvert_kit.samples.input_hints import compared_sizes, nearby_widths, role_of
from nbconvert_kit.samples.sizes import Guess, Shapes
from nbconvert_kit.verify.recording import (
    Recording,
    Trial,
    loop_guard,
    record,
    record_edges,
    shapes_of,
    size_text,
)
from nbconvert_kit.verify.runner import Runner, raise_if_final

MAX_GUESSES = 24
MAX_ALLOWED_SHAPES = 8
QUICK_WORK = 10**10
"""Bytes of the model times values of the input, up to which a model gets more samples."""
TINY_WORK = 10**8
QUICK_NODES = 2000
MORE_STYLES: list[Style] = ["normal", "normal", "normal", "normal", "pixels", "negative", "stark", "tiny"]
_ORDINARY_STYLES: tuple[Style, Style] = ("signed", "unit")
FAINT = 1e-4
"""Below this, an output is mostly the error with which runtimes approximate a sigmoid."""

Plan = list[tuple[Feeds, str]]
"""Samples that have yet to run, each with the phrase for its edge, or "" for an ordinary one."""


@dataclass(frozen=True)
class Limits:
    """What a candidate can be fed, where that is less than the reference takes."""

    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    prepare: Callable[[Feeds], Feeds] = dict
    """Gives the nearest sample that it can be fed."""
    accepts: Callable[[Shapes], bool] = lambda shapes: True
    shapes: Mapping[str, Sequence[tuple[int, ...]]] = field(default_factory=dict)
    """Shapes that it is known to take, for some of the inputs."""


class Sampler:
    """`runners` compute the same, oldest first. Samples are seeded, so each check draws the same ones."""

    def __init__(
        self, runners: Sequence[Runner], specs: Sequence[TensorSpec], limits: Limits | None = None
    ) -> None:
        self._runners = runners
        self._newest = runners[-1]
        self._specs = specs
        self.limits = limits or Limits()

    def within(self, limits: Limits) -> Sampler:
        return Sampler(self._runners, self._specs, limits)

    @cached_property
    def _generator(self) -> Generator:
        roles = {spec.name: role_of(self._newest.file, spec) for spec in self._specs}
        return Generator(self._specs, roles, self.limits.ranges)

    @property
    def _has_fixed_sizes(self) -> bool:
        return all(spec.is_static for spec in self._specs)

    def _draw(self, shapes: Shapes, style: Style, seed: int) -> Feeds:
        return self.limits.prepare(self._generator.sample(shapes, style, seed))

    def plan(self, count: int, examples: Sequence[Feeds]) -> Plan:
        """What `ordinary` and `with_edges` will try first.

        It is empty where only runs can tell the sizes, or where an edge may keep a loop from ending.
        """
        if not self._has_fixed_sizes or has_any(self._newest.file.outline, LOOPS):
            return []
        _, shapes = next(self._first_sizes())
        ordinary = [self._draw(shapes, _ORDINARY_STYLES[seed % 2], seed) for seed in range(count)]
        ordinary += self._fitting(examples)
        styles = self._edge_styles(ordinary[0], takes_signs=True)
        return [(sample, "") for sample in ordinary] + self.others(ordinary[0], styles, len(ordinary))

    def as_planned(self, plan: Plan, count: int) -> Recording | None:
        """Runs the whole plan in one call, which opens the model once. None if other samples are needed."""
        if not plan:
            return None
        with attempt():
            samples, edges = zip(*plan, strict=True)
            recording = Recording(tuple(map(Trial, samples, self._runners[0].run_once(samples), edges)))
            strengths = [_output_strength(trial.results) for trial in recording.trials[:count]]
            if min(strengths) >= 0 and max(strengths) >= FAINT and not self._has_given_up_signs(recording):
                return recording
        return None

    def _edge_styles(self, sample: Feeds, *, takes_signs: bool) -> list[Style]:
        styles: list[Style] = ["large" if takes_signs else "pixels", "zeros"]
        if self.is_quick(sample):
            styles += MORE_STYLES if takes_signs else ["unit", "unit", "pixels"]
        if takes_signs and self.is_quick(sample) and self._work(sample) <= TINY_WORK:
            styles += ["normal", "large"] * 8
        return styles

    def ordinary(self, count: int = 2, examples: Sequence[Feeds] = ()) -> Recording:
        """The examples that fit, and generated samples if the reference takes any."""
        examples = self._fitting(examples)
        if not examples:
            return self._generated(count)
        with attempt():
            generated = self._generated(count)
            own = record([self._runners[generated.runner]], examples)
            return replace(generated, trials=generated.trials + own.trials)
        return record(self._runners, examples)

    def _fitting(self, examples: Sequence[Feeds]) -> list[Feeds]:
        return [self.limits.prepare(example) for example in examples if self._fits(example)]

    def _fits(self, example: Feeds) -> bool:
        if example.keys() != {spec.name for spec in self._specs}:
            return False
        has_types = all(spec.dtype in (None, example[spec.name].dtype) for spec in self._specs)
        has_shapes = all(matches(spec.shape, example[spec.name].shape) for spec in self._specs)
        return has_types and has_shapes and self.limits.accepts(shapes_of(example))

    def _generated(self, count: int) -> Recording:
        """Samples, of two sizes if any is free, whose outputs are finite and not faint, if any are."""
        failures: list[ModelError] = []

        def first_that_runs(shapes: tuple[Shapes, Shapes], *options: tuple[Style, Style]) -> Recording | None:
            for styles in options:
                samples = [self._draw(shapes[seed == 1], styles[seed % 2], seed) for seed in range(count)]
                with attempt(failures):
                    return record(self._runners, samples)
                raise_if_final(failures)
            return None

        with loop_guard(self._newest.file):
            guess, first = next(self._first_sizes())
            shapes = first, next(self._second_sizes(guess, first))
            recording = first_that_runs(shapes, _ORDINARY_STYLES)
            if not recording and not isinstance(failures[0], UnavailableError | ExhaustedError):
                guess, first = self._search_sizes(failures[0])
                shapes = first, self._first_accepted(self._second_sizes(guess, first)) or first
                recording = first_that_runs(shapes, _ORDINARY_STYLES, ("cautious", "cautious"))
            if recording is None:
                raise failures[0]
            return Recording(self._with_stronger_outputs(recording), recording.runner, guess)

    def with_edges(self, recording: Recording) -> Recording:
        """Adds large values, zeros, and the sizes at which conversions go wrong."""
        return replace(recording, trials=(*recording.trials, *self._edges(recording)))

    def _edges(self, recording: Recording) -> list[Trial]:
        runner, sample = self._runners[recording.runner], recording.samples[0]
        styles = self._edge_styles(sample, takes_signs=not self._has_given_up_signs(recording))
        trials = record_edges(runner, self.others(sample, styles, len(recording.trials)))
        if recording.guess is None or self._has_fixed_sizes:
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
            if shapes not in known and self.limits.accepts(shapes):
                known.append(shapes)
                style: Style = "cautious" if self._has_given_up_signs(recording) else "signed"
                fresh.append((self._draw(shapes, style, len(known)), f"at {size_text(self._specs, shapes)}"))
        return record_edges(self._runners[recording.runner], fresh)

    def others(self, sample: Feeds, styles: Sequence[Style], seed: int) -> Plan:
        """Samples of this one's sizes."""
        shapes = shapes_of(sample)
        return [
            (self._draw(shapes, style, own_seed), f"on {DESCRIPTIONS[style]}")
            for own_seed, style in enumerate(styles, seed)
        ]

    def alike(self, recording: Recording, count: int) -> list[Feeds]:
        """More ordinary samples, of the first one's sizes."""
        style: Style = "cautious" if self._has_given_up_signs(recording) else "signed"
        shapes = shapes_of(recording.samples[0])
        return [self._draw(shapes, style, seed) for seed in range(100, 100 + count)]

    def _has_given_up_signs(self, recording: Recording) -> bool:
        """Whether the reference refused negative values, or gave NaN for them."""
        first = recording.samples[0]
        signals = [name for name in first if self._generator.is_signal(name, first)]
        for sample in recording.samples:
            if any((sample[name] < 0).any() for name in signals):
                return False
        return bool(signals)

    def _allowed(self, others: Shapes) -> Iterator[Shapes]:
        """The shapes that the candidate names. Inputs for which it names none keep those of `others`."""
        named = self.limits.shapes
        count = min(max(map(len, named.values()), default=0), MAX_ALLOWED_SHAPES)
        for index in range(count):
            yield others | {name: options[min(index, len(options) - 1)] for name, options in named.items()}

    def _first_sizes(self, widths: Sequence[int] = ()) -> Iterator[tuple[Guess, Shapes]]:
        guesses = list(islice(sizes.first_sizes(self._specs, widths), MAX_GUESSES))
        usual, shapes = guesses[0]
        allowed = [(usual, named) for named in self._allowed(shapes)]
        accepted = [(guess, shapes) for guess, shapes in guesses if self.limits.accepts(shapes)]
        return iter(allowed + accepted or guesses)

    def _second_sizes(self, guess: Guess, first: Shapes) -> Iterator[Shapes]:
        options = [*sizes.second_sizes(self._specs, guess, first), *self._allowed(first)]
        accepted = [shapes for shapes in options if shapes != first and self.limits.accepts(shapes)]
        return iter([*accepted, first])

    def _search_sizes(self, failure: ModelError) -> tuple[Guess, Shapes]:
        for guess, shapes in self._first_sizes(nearby_widths(self._newest.file, self._specs)):
            if self._first_accepted([shapes]):
                return guess, shapes
        raise failure

    def _first_accepted(self, options: Iterable[Shapes]) -> Shapes | None:
        for shapes in options:
            with attempt():
                self._newest.run_once([self._draw(shapes, "cautious", 1)])
                return shapes
        return None

    def _with_stronger_outputs(self, recording: Recording) -> tuple[Trial, ...]:
        """Replace samples on which the model gives NaN, or next to nothing, as a detector may."""
        runner, trials = self._runners[recording.runner], list(recording.trials)

        def retry(index: int, style: Style) -> None:
            sample = self._draw(shapes_of(trials[index].sample), style, index + len(trials))
            with attempt():
                [results] = runner.run_once([sample])
                if _output_strength(results) > _output_strength(trials[index].results):
                    trials[index] = Trial(sample, results)

        gentle: tuple[Style, ...] = ("unit", "cautious")
        for index in range(len(trials)):
            for style in gentle:
                if _output_strength(trials[index].results) < 0:
                    retry(index, style)
        strong: tuple[Style, ...] = ("stark", "pixels")
        for style in strong:
            if max(_output_strength(trial.results) for trial in trials) < FAINT:
                retry(0, style)
        return tuple(trials)


def _output_strength(results: Results) -> float:
    """The largest magnitude, up to FAINT; negative for NaN."""
    peaks = [peak(value) for value in results.values() if value.dtype.kind == "f"]
    return -1.0 if np.isnan(peaks).any() else min(max(peaks, default=FAINT), FAINT)
