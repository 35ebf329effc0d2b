"""Finds the layers that must keep a higher precision, by running trial models in the target's runtime."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.metrics import finite_parts, peak, ratio
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.runtime import Runtime
from nbconvert_kit.core.specs import Array, Feeds, Results
from nbconvert_kit.quantize.plans import Layer, Level, Plan, Shrinker, feeds_for

RunTrial = Callable[[Sequence[Feeds]], list[Results]]
"""Runs the model at one plan, as the check will."""
Criterion = Callable[[Sequence[Feeds], Sequence[Results], Sequence[Results]], bool]
"""Whether a trial's results on the samples will pass the check, given those of the float32 conversion."""

MARGIN = 0.99
"""Trials are held against the float32 conversion, which differs a little from the source."""
MOST_SPLITS = 14
MOST_RETRIES = 3
PROBE_SAMPLES = 2
"""Ranking layers takes many trials, so it runs few samples."""
FIRST_SAMPLES = 16
"""A plan is tried on these first, and on the others only if it holds."""
UNMEASURABLE_ERROR = 1e9
"""Ranks NaN or another shape as the worst, and can still be squared."""


@dataclass(eq=False)
class _Group:
    """Neighbouring layers, with the error that lowering them alone adds and what keeping them costs."""

    layers: Sequence[Layer]
    error: float
    cost: float
    is_indivisible: bool = False


class PlanSearch:
    """The plan that it finds holds the budget on every sample."""

    def __init__(
        self,
        shrinker: Shrinker,
        runtime_for: Callable[[ModelFile], Runtime],
        samples: Sequence[Feeds],
        max_error: float | None,
        is_met: Criterion,
    ) -> None:
        self._shrinker = shrinker
        self._runtime_for = runtime_for
        self._samples = samples
        self._is_met = is_met
        self._max_error = UNMEASURABLE_ERROR if max_error is None else max_error * MARGIN
        self._trials = 0
        self._reference = self._trial(_at(Level.FLOAT32, shrinker.layers))(samples)
        self._peaks = _peaks(self._reference)
        stride = math.ceil(len(samples) / FIRST_SAMPLES)  # collections are often sorted by class
        self._tried_first = list(range(0, len(samples), stride))

    def best(self, ladder: Sequence[Level], pinned: Plan) -> Plan:
        """The lowest level that all layers can share, then as many of them as possible below it."""
        layers = [layer for layer in self._shrinker.layers if layer.name not in pinned]
        are_pins_lossy = any(level is not Level.FLOAT32 for level in pinned.values())
        if are_pins_lossy and not self._holds({**_at(Level.FLOAT32, layers), **pinned}):
            pinned = dict.fromkeys(pinned, Level.FLOAT32)
        uniform = [{**_at(level, layers), **pinned} for level in ladder]
        rung = 0
        while rung < len(ladder) - 1 and not self._holds(uniform[rung]):
            rung += 1
        plan: Plan = uniform[rung]
        for higher, lower in pairwise(ladder[rung::-1]):
            plan = self._lowered(plan, layers, higher, lower)
            work = sum(layer.work for layer in layers)
            layers = [layer for layer in layers if plan[layer.name] is lower]
            if sum(layer.work for layer in layers) < work / 2:
                break  # too little of the budget is left for the next level
        return plan

    def _trial(self, plan: Plan) -> RunTrial:
        self._trials += 1
        share = self._trials / (self._trials + 30)  # their number isn't known beforehand
        progress.stage(f"Looking for sensitive layers (trial {self._trials})", share)
        written = self._shrinker.write(plan)
        runtime = self._runtime_for(written.file)
        return lambda samples: runtime.run_saved(feeds_for(written, samples))

    def _holds(self, plan: Plan) -> bool:
        trial = self._trial(plan)
        first = list(self._tried_first)
        others = [index for index in range(len(self._samples)) if index not in first]
        results = list(self._reference)  # a sample that has not run yet counts as exact
        for indices in filter(None, (first, others)):
            errors = {}
            found = trial([self._samples[index] for index in indices])
            for index, result in zip(indices, found, strict=True):
                results[index] = result
                errors[index] = _error(self._reference[index], result, self._peaks)
            worst = max(errors, key=errors.__getitem__)
            if errors[worst] > self._max_error:
                if indices is others:
                    self._tried_first.append(worst)  # it is likely to fail the next plan too
                return False
            if not self._is_met(self._samples, self._reference, results):
                return False
        return True

    def _lowered(self, plan: Plan, layers: Sequence[Layer], higher: Level, lower: Level) -> Plan:
        """`plan` with as many of these layers at `lower` as the budget allows. `plan` itself holds it."""
        changes_arithmetic = lower in (Level.INT8, Level.FLOAT16)
        affected = [layer for layer in layers if layer.weights or changes_arithmetic]
        unaffected = [layer for layer in layers if not layer.weights and not changes_arithmetic]
        plan = {**plan, **_at(lower, unaffected)}
        if not affected:
            return plan
        saves_bytes = lower.weight_bytes < higher.weight_bytes
        groups, harmful = self._ranked(plan, affected, lower, saves_bytes=saves_bytes)

        def keeping(kept: Sequence[_Group]) -> Plan:
            lowered = dict(plan)
            for group in groups:
                if group not in kept:
                    lowered.update(_at(lower, group.layers))
            return lowered

        def holds_with_first(count: int) -> bool:
            return self._holds(keeping(groups[:count]))

        fewest = bisect_left(range(len(groups)), True, key=holds_with_first)
        kept = groups[:fewest]
        # The last one kept may have made room for those before it.
        mild = [group for group in kept[:-1] if group.error < harmful]
        for group in sorted(mild, key=lambda group: -group.cost)[:MOST_RETRIES]:
            others = [other for other in kept if other is not group]
            if self._holds(keeping(others)):
                kept = others
        return keeping(kept)

    def _ranked(
        self, plan: Plan, layers: Sequence[Layer], lower: Level, *, saves_bytes: bool
    ) -> tuple[list[_Group], float]:
        """Halve the groups that matter, and put first those that remove the most error for their cost.

        Also gives the error that is too much: `max_error`, or at most what all the layers make together.
        """
        samples = self._samples[:PROBE_SAMPLES]
        before = self._trial(plan)(samples)
        peaks = _peaks(before)
        costs = {layer.name: layer.weights if saves_bytes else layer.work for layer in layers}
        overhead = sum(costs.values()) / len(layers) / 10 or 1  # no layer is free to keep

        def measured(part: Sequence[Layer]) -> _Group:
            after = self._trial({**plan, **_at(lower, part)})(samples)
            error = max(_error(old, new, peaks) for old, new in zip(before, after, strict=True))
            cost = sum(costs[layer.name] + overhead for layer in part)
            return _Group(part, min(error, UNMEASURABLE_ERROR), cost)

        groups = [measured(layers)]
        harmful = min(self._max_error, groups[0].error)

        def is_worth_halving(group: _Group) -> bool:
            return len(group.layers) > 1 and not group.is_indivisible and group.error > harmful / 8

        for _ in range(MOST_SPLITS):
            candidates = list(filter(is_worth_halving, groups))
            if not candidates:
                break
            worst = max(candidates, key=lambda group: group.error**2 * group.cost)
            halves = [measured(half) for half in _halves(worst.layers)]
            if max(half.error for half in halves) < worst.error / 4:  # it takes both to do the harm
                worst.is_indivisible = True
            else:
                groups = [group for group in groups if group is not worst] + halves
        return sorted(groups, key=lambda group: -(group.error**2) / group.cost), harmful


def _at(level: Level, layers: Iterable[Layer]) -> dict[str, Level]:
    return {layer.name: level for layer in layers}


def _halves(layers: Sequence[Layer]) -> tuple[Sequence[Layer], Sequence[Layer]]:
    """A layer with weights stays with those that follow it, since they take their precision from it."""
    cuts = range(1, len(layers))
    starts = [index for index in cuts if layers[index].weights] or cuts
    middle = starts[(len(starts) - 1) // 2]
    return layers[:middle], layers[middle:]


def _numeric(results: Results) -> dict[str, Array]:
    return {name: value for name, value in results.items() if value.dtype.kind not in "OSU"}


def _peaks(runs: Iterable[Results]) -> dict[str, float]:
    """Each output's largest finite magnitude."""
    peaks: dict[str, float] = defaultdict(float)
    for results in runs:
        for name, value in _numeric(results).items():
            finite, _ = finite_parts(value, value)
            peaks[name] = max(peaks[name], peak(finite))
    return peaks


def _error(reference: Results, candidate: Results, peaks: dict[str, float]) -> float:
    """One sample's part of what `Comparison.error` reports."""
    errors = [0.0]
    for name, value in _numeric(reference).items():
        if value.shape != candidate[name].shape:
            return math.inf
        expected, actual = finite_parts(value, candidate[name])
        if not np.isfinite(actual).all():
            return math.inf
        errors.append(ratio(peak(actual - expected), peaks[name]))
    return max(errors)
