"""The verdict: one pure function from what was measured to "agrees", "differs" or "unchecked".

Nothing else in the package makes or changes a verdict. The limits are in `tolerances.py`.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.verify import tolerances
from nbconvert_kit.verify.observations import Deviation, Measurement, Observations

Verdict = Literal["agrees", "differs", "unchecked"]
WORST_FIRST: tuple[Verdict, ...] = ("differs", "unchecked", "agrees")


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    reason: str
    closeness: float = 0.0
    """The number that decided, over its limit."""


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str
    outputs: dict[str, Ruling]


def decide(seen: Observations) -> Decision:
    """The worst among this check and the further ones, such as those of other signatures or of a device."""
    own = _decide_alone(seen)
    verdict, reason = own.verdict, own.reason
    for label, observations in seen.further:
        further = decide(observations)
        if WORST_FIRST.index(further.verdict) < WORST_FIRST.index(verdict):
            verdict, reason = further.verdict, f"in {label}, {further.reason}"
    if verdict == "agrees" and seen.further:
        reason += f" It also agrees in {listed(label for label, _ in seen.further)}."
    return Decision(verdict, " ".join([reason, *seen.remarks]), own.outputs)


def _decide_alone(seen: Observations) -> Decision:
    """A model agrees only if every output does, and nothing about it was left unexamined."""
    rulings = {output.name: _rule_on_output(output, seen) for output in seen.outputs}
    differing = [
        f"{name!r} {ruling.reason}" for name, ruling in rulings.items() if ruling.verdict == "differs"
    ]
    unchecked = [
        f"{name!r} {ruling.reason}" for name, ruling in rulings.items() if ruling.verdict == "unchecked"
    ]

    if seen.candidate_failure:
        return Decision("differs", seen.candidate_failure, rulings)
    if differing:
        return Decision("differs", _sentence(differing), rulings)
    if seen.obstacle:
        return Decision("unchecked", seen.obstacle, rulings)
    if not rulings:
        return Decision("unchecked", "there is no output to compare.", rulings)
    if unchecked:
        return Decision("unchecked", _sentence(unchecked), rulings)
    if not any(output.has_moved for output in seen.outputs):
        return Decision("unchecked", "the outputs don't depend on the input, so they prove nothing.", rulings)

    name = max(rulings, key=lambda name: rulings[name].closeness)
    figures = f"{name!r} {rulings[name].reason}, on {counted(seen.samples, 'sample')}"
    if seen.added_samples:
        figures += f" of yours and {seen.added_samples} generated"
    gap = _left_unexamined(seen)
    if gap:
        return Decision("unchecked", f"{gap} Apart from that, {figures}.", rulings)
    if seen.in_float32 is not None:
        exact = decide(seen.in_float32)
        if exact.verdict != "agrees":
            return Decision(exact.verdict, f"before its precision was lowered, {exact.reason}", rulings)
    return Decision("agrees", f"{figures}.", rulings)


def _left_unexamined(seen: Observations) -> str:
    if seen.missing_outputs:
        return f"the candidate has no output for {_names(seen.missing_outputs)}."
    if seen.translated_format:
        return (
            f"{seen.translated_format} can't run here, and our own translation of it can't vouch for itself. "
            "Run it where it does run, keep the arrays as `{name: array}`, and check with "
            "`nk.compare(nk.recorded(inputs, outputs), model)`, or against the model that it was made from."
        )
    if seen.other_signatures:
        return (
            f"the candidate has no signature {_names(seen.other_signatures)}. "
            "Check the others by themselves, as `model.signatures[name]`."
        )
    if seen.state:
        return f"the model keeps state ({_names(seen.state)}), and only its first step was run."
    return ""


def _rule_on_output(output: Measurement, seen: Observations) -> Ruling:
    if output.defect:
        return Ruling("differs", output.defect)
    if output.is_random:
        return Ruling("unchecked", "depends on random numbers, so no two runs can be compared")

    if seen.max_error is not None:
        ruling = _rule_by_budget(output, seen.max_error)
    elif output.precision == "float32":
        ruling = _rule_by_each_value(output)
    else:
        ruling = _rule_by_loss(output, seen.are_samples_generated)
    if ruling.verdict != "agrees":
        return ruling

    # A softmax, a threshold or a clip can hide a fault from these samples and show it on others.
    for feeder in output.feeders:
        behind = Ruling("differs", feeder.defect) if feeder.defect else _rule_by_each_value(feeder)
        if behind.verdict == "differs":
            verdict: Verdict = "unchecked" if feeder.is_guessed else "differs"
            return Ruling(verdict, f"is computed from {feeder.name!r}, which {behind.reason}")

    doubt = _doubt(output)
    return Ruling("unchecked", doubt) if doubt else ruling


def _doubt(output: Measurement) -> str:
    if output.has_nan:
        return "is NaN in the reference too"
    if output.is_unstable:
        return f"is off by {percent(output.error)}, which may be rounding that the reference itself amplifies"
    if output.missed_branches:
        return (
            f"depends on {listed(output.missed_branches, 3)}, which no sample took; pass `samples=` that do"
        )
    if not output.is_exercised:
        return "was the same for every sample, so it proves nothing; pass `samples=` that change it"
    return ""


def _rule_by_each_value(output: Measurement) -> Ruling:
    """Float32: every value is within its own allowance, or has an excuse of its own."""
    if output.changed_integers:
        return Ruling(
            "differs", f"differs in {output.changed_integers:,} of {output.integers:,} values{output.when}"
        )
    if output.deviation:
        return Ruling("differs", _described(output.deviation) + output.when)

    limit = tolerances.FLOAT32
    if output.excused and output.integers:
        reason = f"differs in {output.excused:,} of {output.integers:,} values, which the notes excuse"
        return Ruling("agrees", reason, closeness=1.0)
    if output.integers:
        return Ruling("agrees", f"is equal in all {output.integers:,} values")
    figure = f"is off by at most {percent(output.sample_error)} of its largest value"
    if output.excused:
        excused = (
            f"the notes excuse the {counted(output.excused, 'value')} over the limit of {percent(limit)}"
        )
        return Ruling("agrees", f"{figure}, and {excused}", closeness=1.0)
    return Ruling("agrees", f"{figure}, limit {percent(limit)}", output.sample_error / limit)


def _described(deviation: Deviation) -> str:
    if deviation.error > tolerances.FLOAT32:
        return (
            f"differs by {percent(deviation.error)} of its largest value, limit {percent(tolerances.FLOAT32)}"
        )
    return (
        f"differs in its small values: by {deviation.difference:.2g} at {list(deviation.index)}, "
        f"where the reference has {deviation.expected:.2g}, limit {deviation.allowed:.2g}"
    )


def _rule_by_loss(output: Measurement, are_samples_generated: bool) -> Ruling:
    """A lower precision: the loss as a whole, in the small values by themselves, and in the chosen class."""
    limit = tolerances.RMS[output.precision]
    if output.integers:
        loss = output.changed_integers / output.integers
        reason = f"has changed in {percent(loss)} of its values"
    else:
        loss = output.rms_error
        reason = f"has an RMS error of {percent(loss)} of its own RMS"
    reason += f", limit {percent(limit)} for {output.precision}"

    small_limit = tolerances.SMALL_VALUES_RMS[output.precision]
    if output.small_values_error > small_limit:
        error = percent(output.small_values_error)
        return Ruling(
            "differs", f"has an RMS error of {error} in its small values, limit {percent(small_limit)}"
        )
    if loss > limit and are_samples_generated and loss < tolerances.UNCALIBRATED_RMS[output.precision]:
        return Ruling("unchecked", f"{reason}, but generated samples prove little here; pass real `samples=`")
    if loss > limit:
        return Ruling("differs", reason)
    score_limit = tolerances.SCORE_ERROR[output.precision]
    if output.rows and output.error > score_limit:
        return Ruling(
            "differs",
            f"differs by {percent(output.error)} of its largest value, limit {percent(score_limit)}",
        )
    if not are_samples_generated and output.changed_classes > tolerances.CHANGED_CLASSES * output.rows:
        count = f"{output.changed_classes:,} of {counted(output.rows, 'row')}"
        return Ruling(
            "differs", f"picks another class in {count}, limit {percent(tolerances.CHANGED_CLASSES)}"
        )
    return Ruling("agrees", reason, loss / limit)


def _rule_by_budget(output: Measurement, budget: float) -> Ruling:
    """The user's budget takes the place of the precision's own limits."""
    figure = f"is off by at most {percent(output.error)} of its largest value"
    if output.error > budget:
        return Ruling("differs", f"{figure}, over `max_error` of {percent(budget)}")
    return Ruling("agrees", f"{figure}, within `max_error` of {percent(budget)}", output.error / budget)


def percent(share: float) -> str:
    """Two digits that count, and no exponent."""
    if not math.isfinite(share) or share >= 1:
        return f"{100 * share:,.0f}%"
    return np.format_float_positional(100 * share, precision=2, fractional=False, trim="-") + "%"


def _sentence(phrases: list[str]) -> str:
    more = f"; and {counted(len(phrases) - 3, 'more output')} likewise" if len(phrases) > 3 else ""
    return "; ".join(phrases[:3]) + more + "."


def _names(names: tuple[str, ...]) -> str:
    return listed(map(repr, names), 3)
