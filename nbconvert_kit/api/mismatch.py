"""Which differences stop a conversion, and what its error then says."""

from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.api.model import Model
from nbconvert_kit.api.recorded import Recorded
from nbconvert_kit.core.errors import MismatchError
from nbconvert_kit.verify.result import Comparison


def is_a_fault(comparison: Comparison, options: Options) -> bool:
    """What a lower precision loses is the user's to weigh, so that result is returned with its verdict."""
    if comparison.verdict != "differs":
        return False
    if _is_lowered(comparison, options) and not comparison.broken:
        return False
    return not _differs_only_on_a_coarser_device(comparison)


def _is_lowered(comparison: Comparison, options: Options) -> bool:
    return options.shrinks and comparison.observations.in_float32 is not None


def _differs_only_on_a_coarser_device(comparison: Comparison) -> bool:
    """Such a file is right, and an app can ask its GPU for float32."""
    differing = [other for other in comparison.further.values() if other.verdict == "differs"]
    if not differing:
        return False
    return all(other.precision != comparison.precision and other.outputs for other in differing)


def explained(comparison: Comparison, source: Model, options: Options) -> str:
    is_lowered = _is_lowered(comparison, options)
    is_recorded = isinstance(comparison.reference, Recorded)
    label = " (simulated)" if comparison.simulated else ""
    stage = ", already in float32" if options.shrinks and not is_lowered else ""
    reference = "the recording" if is_recorded else "its source"
    lines = [f"{_subject(source, options)} differs from {reference}{label}{stage}: {comparison.reason}"]
    if comparison.first_divergence:
        lines.append(repr(comparison.first_divergence))
    if is_lowered:
        lines.append("Choose a higher precision, or pass `max_error=` to keep sensitive layers in one.")
    elif is_recorded:
        lines.append("Check that the recorded inputs are the very arrays that the model was fed.")
    elif not all(spec.is_static for spec in options.pinned(source.inputs)):
        lines.append("If one size is enough, pin it with `inputs={name: shape}`.")
    if options.samples is None and not is_lowered and not is_recorded:
        lines.append("To check only on inputs like your own, pass them as `samples=`.")
    lines.append(MismatchError.LOOK_CLOSER)
    return "\n".join(lines)


def _subject(source: Model, options: Options) -> str:
    for step in reversed(source.history):
        if step.model.change.signature:
            return f"The signature {step.model.change.signature!r} of the {options.title} model"
    return f"The {options.title} model"
