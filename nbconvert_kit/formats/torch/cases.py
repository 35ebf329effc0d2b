"""Exports a module for all its free sizes, though its Python code may branch on them.

Each condition of a trace is broken in turn, and the module is run at those sizes. Where its code takes
another way, or the export so far gives other results, the module is exported again there, as a further case.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from nbconvert_kit.core import metrics, progress
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.specs import Array, Feeds, Results, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.torch import calling
from nbconvert_kit.formats.torch.call import Call, Sizes
from nbconvert_kit.formats.torch.conditions import Condition, being_one, counterexamples
from nbconvert_kit.formats.torch.export import export_trace
from nbconvert_kit.formats.torch.tracing import Trace, trace
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.runtime import OnnxRuntime

MAX_CASES = 8
MAX_TRACES = 32
MAX_OPERATOR_RUNS = 8
"""For the conditions of PyTorch's own operators. Those of the user's code are all tried."""
MAX_TENSOR_VALUES = 2**26
MAX_INPUT_VALUES = 2**28
SAME_RESULT = 1e-5
"""Stricter than the check, since a needless case costs only size."""


class FreeSizeError(ModelError):
    """These axes can't stay free."""

    def __init__(self, message: str, axes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.axes = set(axes)


@dataclass(frozen=True)
class Case:
    file: OnnxFile
    trace: Trace
    conditions: Sequence[Condition]
    """Where these hold, this case is chosen over earlier ones. The first case has none."""


@dataclass(frozen=True)
class Exploration:
    call: Call
    """With one name for the axes that turned out to be equal."""
    cases: Sequence[Case]
    samples: Sequence[Feeds]
    """What the check must run besides the example: one for each further case, and any left in doubt."""


def explore(module: torch.nn.Module, call: Call, max_cases: int = MAX_CASES) -> Exploration:
    sample = _without_ones(module, call)
    first = trace(module, call, sample)
    tied = _with_equal_axes_tied(call, first.conditions)
    if tied.inputs != call.inputs:
        call, first = tied, _renamed(first, call, tied)
    explorer = _Explorer(module, call, max_cases)
    explorer.explore(first, sample)
    return Exploration(call, explorer.cases, explorer.samples)


def _without_ones(module: torch.nn.Module, call: Call) -> Feeds:
    """The example with each free size of 1 grown, since a trace at size 1 holds for no other."""
    sizes = call.sizes
    ones = [axis for axis, size in sizes.items() if size == 1 and call.allows({axis: 2})]
    if not ones:
        return call.example
    grown = call.resized({**sizes, **dict.fromkeys(ones, 2)})
    try:
        calling.run(module, call, grown)
    except ModelError as error:
        raise FreeSizeError(
            f"{listed(ones)} can't stay free. {error}\n{_advice(call, ones)}", ones
        ) from error
    return grown


def _with_equal_axes_tied(call: Call, conditions: Sequence[Condition]) -> Call:
    """An operator that needs two axes to be equal gives both the first one's name."""
    order = list(call.sizes)
    names = {axis: axis for axis in order}
    for condition in conditions:
        if condition.is_equality_of_axes and not condition.is_branch:
            kept, dropped = sorted((names[axis] for axis in condition.axes), key=order.index)
            names = {axis: kept if name == dropped else name for axis, name in names.items()}
    inputs = tuple(
        replace(spec, shape=tuple(names.get(str(size), size) for size in spec.shape or ()))
        for spec in call.inputs
    )
    return replace(call, inputs=inputs, limits={names[axis]: limit for axis, limit in call.limits.items()})


def _renamed(original: Trace, before: Call, after: Call) -> Trace:
    places = zip(before.free_axes(), after.free_axes(), strict=True)
    names = {old: new for (_, _, old), (_, _, new) in places}
    symbols = replace(
        original.symbols,
        axes={symbol: names[axis] for symbol, axis in original.symbols.axes.items()},
        sizes={names[axis]: size for axis, size in original.symbols.sizes.items()},
    )
    return Trace(original.program, {names[axis]: size for axis, size in original.sizes.items()}, symbols)


def _advice(call: Call, axes: Sequence[str]) -> str:
    name, position, _ = next(place for place in call.free_axes() if place[2] in axes)
    return (
        f"Give {listed(dict.fromkeys(axes))} a fixed size, or say which sizes you need, "
        f"as in free={{{name!r}: {{{position}: range(first, last + 1, step)}}}}."
    )


class _Explorer:
    """Breaks the conditions of each trace, and of the traces that this leads to."""

    def __init__(self, module: torch.nn.Module, call: Call, max_cases: int) -> None:
        self._module, self._call, self._max_cases = module, call, max_cases
        self.cases: list[Case] = []
        self.samples: list[Feeds] = []
        self._traces: list[Trace] = []
        self._pending: deque[Trace] = deque()
        self._tried: dict[tuple[int, ...], bool] = {}
        """For each set of sizes: whether the module took them."""
        self._operator_runs = 0
        self._tolerance = SAME_RESULT

    def explore(self, first: Trace, sample: Feeds) -> None:
        self.cases.append(Case(export_trace(first, self._module, self._call), first, ()))
        if not first.sizes:
            return
        error = self._error(self.cases[0].file, sample, calling.run(self._module, self._call, sample))
        self._tolerance = min(max(SAME_RESULT, 4 * error), metrics.TOLERANCE)
        is_comparable = error <= self._tolerance  # a random module isn't, nor is a faulty export
        if not is_comparable:
            self.samples.append(sample)
        self._remember(first)
        while self._pending:
            traced = self._pending.popleft()
            conditions = traced.conditions
            for index, condition in enumerate(conditions):
                if is_comparable or condition.is_branch or set(condition.axes) & first.fixed_axes:
                    self._break(condition, conditions[:index], traced)
        self._refuse_fixed_axes(first)

    def _remember(self, traced: Trace) -> None:
        self._traces.append(traced)
        self._pending.append(traced)

    def _break(self, condition: Condition, earlier: Sequence[Condition], traced: Trace) -> None:
        is_optional = not condition.is_branch and not condition.rules_out_one
        for sizes in counterexamples(condition, earlier, traced.sizes, self._call):
            key = tuple(sizes.values())
            is_untraced = condition.is_branch and self._tried.get(key) and not self._is_traced(sizes)
            is_settled = key in self._tried and not is_untraced
            if is_settled or (is_optional and self._operator_runs >= MAX_OPERATOR_RUNS):
                continue
            if condition.is_branch and _takes_same_way(self._chosen(sizes).trace, sizes):
                continue  # the graph that serves these sizes was made from this very side
            progress.checkpoint()
            if self._is_affordable(traced, sizes):
                self._tried[key] = self._try(sizes, condition, traced)
                if is_optional and self._tried[key]:
                    self._operator_runs += 1
            elif condition.is_branch:
                self._tried[key] = self._try_without_running(sizes, condition, traced)

    def _is_affordable(self, traced: Trace, sizes: Sizes) -> bool:
        if math.prod(sizes.values()) <= 2 * math.prod(traced.sizes.values()):
            return True
        return traced.largest_tensor(sizes) <= MAX_TENSOR_VALUES

    def _try(self, sizes: Sizes, condition: Condition, origin: Trace) -> bool:
        """Adds a case for these sizes if they need one. False if the module doesn't take them."""
        for sample in self._call.variations(sizes):
            with attempt():
                expected = calling.run(self._module, self._call, sample)
                break
        else:
            return False
        is_right = self._error(self._chosen(sizes).file, sample, expected) <= self._tolerance
        if is_right and (not condition.is_branch or self._is_traced(sizes)):
            return True
        # Even where the results are right, more branches may lie behind this one, as in `if a and b`.
        traced = self._trace(sample, condition, origin)
        # Another graph may be right on this sample by chance, unless it is a shortcut for one size.
        is_shortcut = condition.rules_out_one_value or bool(_ones(sizes) - _ones(origin.sizes))
        is_known_graph = traced.code in (origin.code, self._chosen(sizes).trace.code)
        if not is_right or not (is_shortcut or is_known_graph):
            file = self._export(traced, condition)
            if condition.is_branch or self._error(file, sample, expected) <= self._tolerance:
                self._add(file, traced, condition)
            self.samples.append(sample)
        self._remember(traced)
        return True

    def _try_without_running(self, sizes: Sizes, condition: Condition, origin: Trace) -> bool:
        """Tracing computes nothing, so it works at sizes that are too large to run."""
        shapes = self._call.shapes(sizes)
        if self._is_traced(sizes) or sum(map(math.prod, shapes.values())) > MAX_INPUT_VALUES:
            return False
        sample = {spec.name: np.zeros(shapes[spec.name], spec.dtype) for spec in self._call.inputs}
        try:
            traced = trace(self._module, self._call, sample)
        except ModelError as error:
            if isinstance(error.__cause__, GuardOnDataDependentSymNode):
                raise self._refusal(condition, f"at other sizes, {error}") from error
            return False  # the module refuses such sizes
        if traced.code != origin.code:
            self._add(self._export(traced, condition), traced, condition)
        self._remember(traced)
        return True

    def _is_traced(self, sizes: Sizes) -> bool:
        return any(_takes_same_way(traced, sizes) for traced in self._traces)

    def _chosen(self, sizes: Sizes) -> Case:
        return next(case for case in reversed(self.cases) if all(test(sizes) for test in case.conditions))

    def _trace(self, sample: Feeds, condition: Condition, origin: Trace) -> Trace:
        if len(self._traces) >= MAX_TRACES:
            raise self._refusal(condition, "it has too many such branches")
        try:
            traced = trace(self._module, self._call, sample)
        except ModelError as error:
            raise self._refusal(condition, f"at other sizes, {error}") from error
        fixed_again = [axis for axis in traced.fixed_axes & origin.fixed_axes if axis in condition.axes]
        if any(traced.sizes[axis] != origin.sizes[axis] for axis in fixed_again):
            raise self._fixed(condition, fixed_again)
        return traced

    def _export(self, traced: Trace, condition: Condition) -> OnnxFile:
        if len(self.cases) >= self._max_cases:
            raise self._refusal(condition, f"its branches make over {self._max_cases} different graphs")
        try:
            return export_trace(traced, self._module, self._call, f"case_{len(self.cases)}/")
        except ModelError as error:
            raise self._refusal(condition, f"at other sizes, {error}") from error

    def _add(self, file: OnnxFile, traced: Trace, condition: Condition) -> None:
        if list(map(_kind, file.outputs)) != list(map(_kind, self.cases[0].file.outputs)):
            raise self._refusal(condition, "at other sizes its outputs have other ranks or types")
        kept = [test for test in traced.conditions if test.is_branch or not condition.is_branch]
        self.cases.append(Case(file, traced, [*kept, *map(being_one, sorted(_ones(traced.sizes)))]))

    def _error(self, file: OnnxFile, sample: Feeds, expected: Results) -> float:
        with attempt():
            [results] = OnnxRuntime(file).run([sample])
            return max(_difference(expected[name], results[name]) for name in expected)
        return math.inf

    def _refuse_fixed_axes(self, first: Trace) -> None:
        """An axis is not free if the module took no other size for it."""
        taken = [dict(zip(first.sizes, key, strict=True)) for key, has_run in self._tried.items() if has_run]
        for axis in first.fixed_axes:
            has_one_size = axis in self._call.limits and len(self._call.limits[axis]) == 1
            if not has_one_size and all(sizes[axis] == first.sizes[axis] for sizes in taken):
                own = [test for test in first.conditions if axis in test.axes and not test.rules_out_one]
                raise self._fixed(own[-1], [axis])

    def _fixed(self, condition: Condition, axes: Sequence[str]) -> FreeSizeError:
        lines = [f"{listed(axes)} can't stay free, since the module's code fixes it: {condition}."]
        if condition.is_branch:
            lines.append(f"  at {condition.line}")
            lines.append("`int(size)`, `range(size)` and a loop over a tensor do so.")
        return FreeSizeError("\n".join([*lines, f"Give {listed(axes)} a fixed size."]), axes)

    def _refusal(self, condition: Condition, reason: str) -> FreeSizeError:
        holding = self._traces[0].branches or [condition]
        lines = [f"The module's graph depends on free sizes, and {reason}", "One graph holds where:"]
        lines += [f"  {test}" + (f", at {test.line}" if test.line else "") for test in holding[:8]]
        return FreeSizeError("\n".join([*lines, _advice(self._call, condition.axes)]), condition.axes)


def _takes_same_way(traced: Trace, sizes: Sizes) -> bool:
    """Whether the module's code branches at these sizes as it did in the trace."""
    return all(branch(sizes) for branch in traced.branches) and _ones(traced.sizes) <= _ones(sizes)


def _ones(sizes: Sizes) -> set[str]:
    return {axis for axis, size in sizes.items() if size == 1}


def _kind(spec: TensorSpec) -> tuple[object, int]:
    return spec.dtype, len(spec.shape or ())


def _difference(expected: Array, actual: Array) -> float:
    if expected.shape == actual.shape and expected.dtype.kind == "f":
        both = np.isnan(expected) & np.isnan(actual)
        expected, actual = np.where(both, 0, expected), np.where(both, 0, actual)
    return metrics.errors(expected, actual)[0]
