"""`nk.tradeoffs`: size, latency, memory and error over targets and precisions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nbconvert_kit.api.compare import compare
from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.api.model import Model, check_model
from nbconvert_kit.api.patch import repair
from nbconvert_kit.api.profile import typical_sample
from nbconvert_kit.api.samples import samples_for
from nbconvert_kit.core import progress
from nbconvert_kit.core.arguments import as_list, check_arguments, check_type
from nbconvert_kit.core.errors import MismatchError, ModelError, attempt
from nbconvert_kit.core.generation import is_generating
from nbconvert_kit.core.profiling import milliseconds
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.text import byte_size, listed, table
from nbconvert_kit.display.progress import shown
from nbconvert_kit.formats import registry
from nbconvert_kit.verify.verdict import decide, percent, share
from nbconvert_kit.workers.process import wait

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

Budgets = float | Sequence[float | None] | None

USUAL_PRECISIONS = ("float32", "float16", "int8-weights", "int8")
PRECISIONS = (*USUAL_PRECISIONS, "int4-weights")
CALIBRATED = ("int8", "int4-weights")
FEWEST_TO_SPLIT = 4


class Row(NamedTuple):
    """An Option as text."""

    target: str
    precision: str
    size: str
    latency: str
    memory: str
    error: str
    agreement: str
    verdict: str
    note: str


@dataclass(frozen=True)
class Option:
    """One way to convert. If it was refused, `note` says why and there is no `model`."""

    target: str
    precision: str
    max_error: float | None = None
    min_agreement: float | None = None
    size: int | None = None
    """In bytes."""
    latency: float | None = None
    """Seconds for one run on one thread of this machine; None where the real runtime is absent."""
    peak_memory: int | None = None
    """The bytes that opening and running it take, in LiteRT or onnxruntime."""
    error: float | None = None
    agreement: float | None = None
    """The share of classes, tokens or mask pixels that stay the same, on the user's samples."""
    verdict: str = "refused"
    note: str = ""
    model: Model | None = field(default=None, repr=False, compare=False)

    @property
    def has_budget(self) -> bool:
        return self.max_error is not None or self.min_agreement is not None

    @property
    def settings(self) -> dict[str, object]:
        """As keywords of `convert`."""
        return {"precision": self.precision, "max_error": self.max_error, "min_agreement": self.min_agreement}

    @property
    def label(self) -> str:
        words = [self.precision]
        if self.max_error is not None:
            words.append(f"≤ {self.max_error:g}")
        if self.min_agreement is not None:
            words.append(f"≥ {100 * self.min_agreement:g}%")
        return " ".join(words)

    @property
    def row(self) -> Row:
        return Row(
            self.target,
            self.label,
            size="" if self.size is None else byte_size(self.size),
            latency="" if self.latency is None else milliseconds(self.latency),
            memory="" if self.peak_memory is None else byte_size(self.peak_memory),
            error="" if self.error is None else percent(self.error),
            agreement="" if self.agreement is None else share(self.agreement),
            verdict=self.verdict,
            note=self.note,
        )

    def is_within(self, max_error: float | None, min_agreement: float | None) -> bool:
        """By the rules for a conversion with this budget."""
        if self.model is None or self.model.comparison is None or self.error is None:
            return False
        if max_error is not None and self.error > max_error:
            return False
        if min_agreement is not None and (self.agreement is None or self.agreement < min_agreement):
            return False
        seen = replace(self.model.comparison.observations, max_error=max_error, min_agreement=min_agreement)
        return decide(seen).verdict != "differs"


class Tradeoffs(tuple[Option, ...], Shown):
    """What `nk.tradeoffs` gives: an Option for each target, precision and budget."""

    header = Row._fields

    def best(
        self,
        max_error: float | None = None,
        by: Literal["size", "latency", "memory"] = "size",
        *,
        min_agreement: float | None = None,
    ) -> Model:
        """The smallest model within the budget, the fastest, or the one that needs the least memory."""
        check_arguments(Tradeoffs.best, max_error=max_error, by=by, min_agreement=min_agreement)
        costs = {}
        for option in self:
            cost = {"size": option.size, "latency": option.latency, "memory": option.peak_memory}[by]
            if option.model and cost and option.is_within(max_error, min_agreement):
                costs[option.model] = cost
        if not costs:
            wanted = [f"a measured {by}"]
            if max_error is not None:
                wanted.append(f"an error within {max_error:g}")
            if min_agreement is not None:
                wanted.append(f"an agreement of {100 * min_agreement:g}%")
            raise ModelError(f"No model of this sweep passes its check with {' and '.join(wanted)}.")
        return min(costs, key=costs.__getitem__)

    def to_pandas(self) -> pandas.DataFrame:
        import pandas

        columns = [column.name for column in fields(Option) if column.repr]
        rows = [[getattr(option, name) for name in columns] for option in self]
        return pandas.DataFrame(rows, columns=columns)

    def plot(self) -> Figure:
        from nbconvert_kit.display.plots.tradeoffs import plot

        return plot([option for option in self if option.model])

    def __repr__(self) -> str:
        return table([self.header, *(option.row for option in self)])


@public_call()
def tradeoffs(
    model: Model,
    targets: str | Sequence[str] = ("tflite", "onnx"),
    precisions: str | Sequence[str] = USUAL_PRECISIONS,
    *,
    samples: object = None,
    max_error: Budgets = None,
    min_agreement: Budgets = None,
    executor: Executor | None = None,
    **options: Any,
) -> Tradeoffs:
    """Convert to each target at each precision, and measure the results.

    `max_error` and `min_agreement` may each list several budgets, with None for no budget. Conversions run
    on `executor`; latencies and memory are then measured here, one at a time. Other options go to `convert`.
    """
    check_model(model, "tradeoffs")
    check_arguments(tradeoffs, targets=targets, precisions=precisions)
    if executor is not None and not hasattr(executor, "submit"):
        raise ModelError("`executor` takes an Executor, such as concurrent.futures.ProcessPoolExecutor().")
    wanted = _wanted(as_list(targets), as_list(precisions), _budgets(max_error, min_agreement))
    if samples is None and any(option.min_agreement is not None for option in wanted):
        raise ModelError("`min_agreement` counts answers on real inputs, so it needs `samples=`.")
    with shown("Measuring trade-offs"):
        source = repair(model, may_change_results=False)
        job = _Job(source, _read_once(source, samples, wanted, options), options)
        results = []
        for option in _converted(wanted, job, executor):
            results.append(_with_own_code(option, {**options, "samples": samples}))
            progress.stage(f"{len(results)} of {len(wanted)} converted", 0.8 * len(results) / len(wanted))
        progress.stage("timing", 0.8)
        return Tradeoffs(_timed(results))


@dataclass(frozen=True)
class _Job:
    """What all conversions of a sweep share. It is pickled for an executor."""

    source: Model
    samples: object
    options: Mapping[str, Any]

    def measure(self, option: Option) -> Option:
        failures: list[ModelError] = []
        with attempt(failures):
            return _with_result(option, self._checked(option))
        verdict = "differs" if isinstance(failures[0], MismatchError) else "refused"
        return replace(option, verdict=verdict, note=" ".join(str(failures[0]).split()))

    def _checked(self, option: Option) -> Model:
        """Judged on all the samples. Calibration sees every other one; a budget holds some out itself."""
        samples = self.samples
        is_calibrated = option.precision in CALIBRATED and not option.has_budget
        if not (is_calibrated and isinstance(samples, list) and len(samples) >= FEWEST_TO_SPLIT):
            return self._converted(option, samples)
        result = self._converted(option, samples[::2])
        note = "The sweep calibrated on every other sample, to judge on some that calibration never saw."
        result = replace(result, change=replace(result.change, notes=(*result.change.notes, note)))
        assert result.comparison
        on_half = result.comparison.observations
        on_all = compare(self.source, result, samples)
        seen = replace(
            on_all.observations,
            in_float32=on_half.in_float32,
            further=on_half.further,
            remarks=on_half.remarks,
        )
        comparison = replace(on_all, observations=seen, further=result.comparison.further)
        return replace(result, comparison=comparison)

    def _converted(self, option: Option, samples: object) -> Model:
        """A result that loses too much by rounding is kept. One that is wrong even in float32 is not."""
        settings = {**self.options, **option.settings, "samples": samples, "check": True}
        try:
            return self.source.convert(option.target, **settings)
        except MismatchError as error:
            if error.comparison.observations.in_float32 is None:
                raise
            return error.model


def _with_result(option: Option, result: Model) -> Option:
    check = result.conversion_check  # which also covers the conversions that led to the source
    assert check and result.comparison
    return replace(
        option,
        size=result.file.size,
        error=result.comparison.error,
        agreement=result.comparison.agreement,
        verdict=f"{check.verdict} (simulated)" if check.simulated else check.verdict,
        note="" if check.verdict == "agrees" else check.reason,
        model=None if result.comparison.broken else result,
    )


def _with_own_code(option: Option, given: Mapping[str, object]) -> Option:
    """The history names the samples as the user gave them, and not the list that they were read into."""
    if option.model is None:
        return option
    code = Options.parse(option.target, {**given, **option.settings}).code
    change = replace(option.model.change, code=code)
    return replace(option, model=replace(option.model, change=change))


def _budgets(max_error: Budgets, min_agreement: Budgets) -> list[tuple[float | None, float | None]]:
    for name, given in (("max_error", max_error), ("min_agreement", min_agreement)):
        for budget in as_list(given):
            check_type(name, budget, float | None)
    return list(product(as_list(max_error), as_list(min_agreement)))


def _wanted(
    targets: list[str], precisions: list[str], budgets: list[tuple[float | None, float | None]]
) -> list[Option]:
    for target in targets:
        registry.writer(target)
    for precision in precisions:
        if precision not in PRECISIONS:
            raise ModelError(f"{precision!r} is no precision. Choose from {listed(map(repr, PRECISIONS))}.")
    wanted = []
    for target, precision, budget in product(targets, precisions, budgets):
        option = Option(target, precision) if precision == "float32" else Option(target, precision, *budget)
        if option not in wanted:
            wanted.append(option)
    return wanted


def _read_once(
    source: Model, samples: object, wanted: Sequence[Option], options: Mapping[str, object]
) -> object:
    """As a list, which every conversion can go through. Those by signature are left to `convert`."""
    if samples is None or len(source.signatures) > 1:
        return samples
    calibrates = any(option.has_budget or option.precision in CALIBRATED for option in wanted)
    return list(samples_for(source, samples, calibrates=calibrates, images=options.get("images")))


def _converted(wanted: Sequence[Option], job: _Job, executor: Executor | None) -> Iterator[Option]:
    if executor is None:
        yield from map(job.measure, wanted)
        return
    futures = [executor.submit(job.measure, option) for option in wanted]
    try:
        yield from map(wait, futures)
    except BrokenExecutor as error:
        raise ModelError(f"The executor has stopped working: {error} Start a new one.") from error
    finally:
        for future in futures:
            future.cancel()


def _timed(options: Sequence[Option]) -> Iterator[Option]:
    """All on one sample, since free sizes change the time."""
    sample = None
    for option in options:
        model = option.model
        evidence = model.comparison.evidence if model and model.comparison else None
        # A TensorRT model is ONNX, and runs here in onnxruntime, which says nothing of its speed on a GPU.
        if not model or not evidence or model.format != option.target or not math.isfinite(option.error or 0):
            yield option
            continue
        sample = sample or evidence.sample
        default, *_ = model.signatures.values()
        # A generating model was checked on whole prompts. What counts is the time for one token.
        feeds = typical_sample(default) if is_generating(model.file) else evidence.pairing.feeds(sample)
        profiler = registry.FORMATS[model.format].profiler
        if profiler:
            latency, peak_memory = profiler.cost(default.file, feeds)
            yield replace(option, latency=latency, peak_memory=peak_memory)
        else:
            yield replace(option, latency=registry.runtime(default.file).latency(feeds))
