"""Makes a model smaller, keeping in higher precision the layers that need it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike

from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.formats import registry
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.quantize.plans import Layer, Level, Plan, Shrinker
from nbconvert_kit.quantize.search import PlanSearch
from nbconvert_kit.samples.pixels import with_pixels
from nbconvert_kit.samples.stacks import count_samples
from nbconvert_kit.verify.budget import Budget
from nbconvert_kit.verify.recording import shapes_of

TARGETS = tuple(name for name, format in registry.FORMATS.items() if format.quantizer)
MOST_HELD_OUT = 32
MOST_CALIBRATED = 500


@dataclass(frozen=True)
class Shrunk:
    translation: Translation[ModelFile]
    in_float32: Callable[[], Translation[ModelFile]]
    """Gives the same graph with no layer lowered: the earlier translation itself, if that is it."""


def shrink(
    source: OnnxFile,
    options: Options,
    samples: Sequence[Feeds],
    in_float32: Translation[ModelFile] | None = None,
) -> Shrunk:
    """`in_float32` is what the target's writer gave earlier, for the same source and settings."""
    to, precision, max_error = options.to, options.lower_precision, options.max_error
    _validate(to, precision, len(samples), max_error, options.has_budget)
    calibration = _for_calibration(samples, precision, options.has_budget)
    if options.samples is None:
        # Generated samples can show an overflow, but say nothing about how a layer's inputs go together.
        calibration = with_pixels(calibration) if precision == "float16" else []
    elif precision == "float16" and isinstance(options.samples, str | PathLike):
        calibration = with_pixels(calibration)  # a bare folder's range of pixels is a guess
    shapes = shapes_of(samples[0]) if samples else {}
    request = Request(precision, calibration, lambda: shapes, options.io, options.device, in_float32)
    quantizer = registry.FORMATS[to].quantizer
    assert quantizer
    shrinker = quantizer.shrinker_for(source, request, options.of_target)
    ladder = shrinker.ladders.get(precision)
    if ladder is None:
        choices = ", ".join(map(repr, ("float32", *shrinker.ladders)))
        raise ModelError(f"{registry.TITLES[to]} has no precision {precision!r}. Choose from {choices}.")
    overflowing = shrinker.overflowing() if Level.FLOAT16 in ladder else set()
    # Only the arithmetic overflows, so the weights may stay half the size.
    safe = Level.STORED_FLOAT16 if Level.STORED_FLOAT16 in ladder else Level.FLOAT32
    pinned = dict.fromkeys(overflowing, safe)
    pinned |= dict.fromkeys(_named(shrinker, options.keep_float32), Level.FLOAT32)
    if not options.has_budget:
        plan: Plan = {layer.name: ladder[0] for layer in shrinker.layers} | pinned
    else:
        budget = Budget(source, precision, max_error, options.min_agreement, options.samples is None)
        plan = PlanSearch(shrinker, registry.runtime, samples, max_error, budget.is_met).best(ladder, pinned)
    written = shrinker.write(plan)
    notes = _notes(shrinker.layers, plan, ladder, overflowing, set(pinned))
    if calibration and precision != "float16":
        used, given = count_samples(calibration), count_samples(samples)
        judged = f", and judged on those and {given - used} more" if options.has_budget else ""
        notes.insert(0, f"Calibrated on {counted(used, 'sample')}{judged}.")
    return Shrunk(replace(written, notes=(*written.notes, *notes)), shrinker.in_float32)


def _validate(to: str, precision: str, samples: int, max_error: object, has_budget: bool) -> None:
    if to not in TARGETS:
        raise ModelError(
            f"{registry.TITLES[to]} models are written in float32 only. "
            f"Lower precisions are for {listed(map(repr, TARGETS))}."
        )
    if max_error is not None and not (isinstance(max_error, Real) and float(max_error) > 0):
        raise ModelError(
            f"`max_error` must be above 0, not {max_error!r}. "
            "0.05 allows differences up to 5% of each output's largest value."
        )
    needed = int(precision == "int8") + int(has_budget)
    if samples < needed:
        why = "some to calibrate on and others to judge by" if needed == 2 else "to measure the model on"
        raise ModelError(f"This needs at least {counted(needed, 'sample')}, {why}. Pass more as `samples=`.")


def _for_calibration(samples: Sequence[Feeds], precision: str, has_budget: bool) -> list[Feeds]:
    """A budget must also hold on samples that calibration never saw.

    Those are spread evenly, since collections are often sorted by class.
    """
    if not has_budget or precision == "float16":
        return list(samples)
    held_out = _spread(min(len(samples) // 2, MOST_HELD_OUT), len(samples))
    others = [sample for index, sample in enumerate(samples) if index not in held_out]
    return [others[index] for index in sorted(_spread(MOST_CALIBRATED, len(others)))]


def _spread(count: int, length: int) -> set[int]:
    """So many indices at equal distances, or all if there are fewer."""
    count = min(count, length)
    return {(number + 1) * length // count - 1 for number in range(count)}


def _named(shrinker: Shrinker, names: Iterable[str]) -> set[str]:
    """The layers that `keep_float32` means."""
    wanted = {names} if isinstance(names, str) else set(names)
    if unknown := wanted.difference(*(layer.sources for layer in shrinker.layers)):
        raise ModelError(
            f"`keep_float32` names no layer of the converted model: {listed(map(repr, sorted(unknown)))}. "
            "Fused layers go by the last one's name: convert to float32, and see `.find()`."
        )
    return {layer.name for layer in shrinker.layers if not wanted.isdisjoint(layer.sources)}


def _notes(
    layers: Sequence[Layer], plan: Plan, ladder: Sequence[Level], overflowing: set[str], pinned: set[str]
) -> list[str]:
    notes = []
    if names := [layer.name for layer in layers if layer.name in overflowing]:
        notes.append(
            f"Kept {counted(len(names), 'layer')} in float32, beyond float16's range: {listed(names, 3)}."
        )
    # A layer without weights is the same at every level but the lowest.
    chosen = [
        layer for layer in layers if layer.name not in pinned and (layer.weights or Level.FLOAT16 in ladder)
    ]
    for level in ladder[1:]:
        if names := [layer.name for layer in chosen if plan[layer.name] is level]:
            share = f"{len(names):,} of {counted(len(chosen), 'layer')}"
            notes.append(f"To hold the budget, kept {share} at {level.value}: {listed(names, 3)}.")
    return notes
