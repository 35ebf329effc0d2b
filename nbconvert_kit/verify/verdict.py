"""The verdict: one pure function from what was measured to "agrees", "differs" or "unchecked".

Nothing else in the package makes or changes a verdict. The limits are in `tolerances.py`.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.verify import tolerances
from nbconvert_kit.verify.observations import Answers, Deviation, Measurement, Observations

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
        places = [f"in {label}" for label, _ in seen.further]
        reason += f" It also agrees {' and '.join(places) if len(places) < 3 else listed(places)}."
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

    figures = _headline(rulings, seen)
    gap = _left_unexamined(seen)
    if gap:
        return Decision("unchecked", f"{gap} Apart from that, {figures}.", rulings)
    if seen.in_float32 is not None:
        exact = decide(seen.in_float32)
        if exact.verdict != "agrees":
            return Decision(exact.verdict, f"before its precision was lowered, {exact.reason}", rulings)
    if seen.are_samples_generated and any(output.precision != "float32" for output in seen.outputs):
        figures += ". Generated samples say nothing about the task: to judge that, pass real `samples=`"
    return Decision("agrees", f"{figures}.", rulings)


def _headline(rulings: dict[str, Ruling], seen: Observations) -> str:
    """The figures of the output that is closest to its limit. One that answers the task goes first."""
    answering = [output for output in seen.outputs if _answers(output, seen)]
    output = max(answering or seen.outputs, key=lambda output: rulings[output.name].closeness)
    figures = f"{output.name!r} {rulings[output.name].reason}"
    if not _has_a_class_for_each_sample(_answers(output, seen), seen) or seen.added_samples:
        figures += f", on {counted(seen.samples, 'sample')}"
    if seen.added_samples:
        figures += f" of yours and {seen.added_samples} generated"
    return figures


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
    if seen.min_agreement is not None and not any(_answers(output, seen) for output in seen.outputs):
        return "`min_agreement` found no class, token or mask to count on real samples."
    if seen.state:
        return f"the model keeps state ({_names(seen.state)}), and only its first step was run."
    return ""


def _rule_on_output(output: Measurement, seen: Observations) -> Ruling:
    if output.defect:
        return Ruling("differs", output.defect)
    if output.is_random:
        return Ruling("unchecked", "depends on random numbers, so no two runs can be compared")

    if output.precision == "float32":
        ruling = _rule_by_each_value(output)
    else:
        ruling = rule_on_lower_precision(output, seen)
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
        return Ruling("differs", _described(output.deviation, output.tolerance) + output.when)

    limit = output.tolerance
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


def _described(deviation: Deviation, limit: float) -> str:
    if deviation.error > limit:
        return f"differs by {percent(deviation.error)} of its largest value, limit {percent(limit)}"
    return (
        f"differs in its small values: by {deviation.difference:.2g} at {list(deviation.index)}, "
        f"where the reference has {deviation.expected:.2g}, limit {deviation.allowed:.2g}"
    )


def rule_on_lower_precision(output: Measurement, seen: Observations) -> Ruling:
    """The task's answers, and then the values. A budget takes the place of the limits that it names."""
    answers = _answers(output, seen)
    if answers is None:
        return _rule_by_values(output, seen)
    by_answers = _rule_by_answers(answers, seen)
    if by_answers.verdict != "agrees" and answers.may_be_no_answers and seen.min_agreement is None:
        by_answers = Ruling("unchecked", _of_unknown_kind(output.name, answers))
    if by_answers.verdict == "differs" or (seen.min_agreement is not None and seen.max_error is None):
        return by_answers
    by_values = _rule_by_values(output, seen)
    if by_values.verdict == "differs":
        return Ruling("differs", f"{_same_answers(answers, seen)}, but {by_values.reason}")
    if by_answers.verdict == "unchecked":
        return by_answers
    closeness = max(by_answers.closeness, by_values.closeness)
    return Ruling("agrees", f"{by_answers.reason}, and {by_values.reason}", closeness)


def _of_unknown_kind(name: str, answers: Answers) -> str:
    return (
        f"has its largest value elsewhere in {answers.changed:,} of {answers.count:,} lists, which is a loss "
        "for a classifier and none for an embedding, and nothing says which it is; name it in the source, "
        f"as `model.patch(nk.fixes.rename({name!r}, 'embedding'))`, or as 'logits'"
    )


def _answers(output: Measurement, seen: Observations) -> Answers | None:
    """They count at a lower precision, and only on real samples."""
    return None if output.precision == "float32" or seen.are_samples_generated else output.answers


def _rule_by_answers(answers: Answers, seen: Observations) -> Ruling:
    same = _same_answers(answers, seen)
    if seen.min_agreement is not None:
        budget = f"`min_agreement` of {100 * seen.min_agreement:g}%"
        if answers.agreement < seen.min_agreement:
            return Ruling("differs", f"{same}, below {budget}")
        return Ruling("agrees", f"{same}, within {budget}", seen.min_agreement / answers.agreement)

    limit = tolerances.CHANGED_ANSWERS
    clear_share = answers.clearly_changed / answers.count
    if clear_share > limit:
        return Ruling(
            "differs", f"{same}: near-ties aside, {percent(clear_share)} changed, limit {percent(limit)}"
        )
    has_a_share = answers.foreground and answers.clearly_changed >= tolerances.FEWEST_IN_FOREGROUND
    if has_a_share and answers.clearly_changed > tolerances.CHANGED_FOREGROUND * answers.foreground:
        changed = f"{percent(answers.clearly_changed / answers.foreground)} of the foreground changed"
        return Ruling("differs", f"{same}, but {changed}, limit {percent(tolerances.CHANGED_FOREGROUND)}")
    near_ties = answers.changed - answers.clearly_changed
    if near_ties > 1 and answers.changed >= tolerances.CHANGED_WITH_TIES * answers.count:
        advice = "pass `samples=` that the model is surer of, or set `min_agreement=`"
        return Ruling("unchecked", f"{same}, with too many near-ties to tell; {advice}")
    if answers.changed > limit * answers.count:
        same += f" ({counted(near_ties, 'near-tie')} changed)"
    return Ruling("agrees", same, clear_share / limit)


def _same_answers(answers: Answers, seen: Observations) -> str:
    part = f"{answers.count - answers.changed:,} of {answers.count:,}"
    if answers.unit == "pixel":
        return f"gives the same mask on {part} pixels"
    if answers.unit == "token":
        return f"gives the same token at {part} positions"
    if answers.unit == "anchor":
        return f"gives the same class at {part} anchors"
    noun = "samples" if _has_a_class_for_each_sample(answers, seen) else "rows"
    return f"gives the same class on {part} {noun}"


def _has_a_class_for_each_sample(answers: Answers | None, seen: Observations) -> bool:
    return answers is not None and answers.unit == "class" and answers.count == seen.samples


def _rule_by_values(output: Measurement, seen: Observations) -> Ruling:
    """Neither an RMS nor a largest difference sees small values beside large ones, so those come first."""
    limit = tolerances.SMALL_VALUES_RMS[output.precision]
    if output.small_values_error > limit:
        error = percent(output.small_values_error)
        return Ruling("differs", f"has an RMS error of {error} in its small values, limit {percent(limit)}")
    if seen.max_error is not None:
        return _rule_by_max_error(output, seen.max_error)
    return _rule_by_loss(output, seen)


def _rule_by_loss(output: Measurement, seen: Observations) -> Ruling:
    limit = tolerances.RMS[output.precision]
    if output.integers:
        loss = output.changed_integers / output.integers
        reason = f"has changed in {percent(loss)} of its values"
    else:
        loss = output.rms_error
        reason = f"has an RMS error of {percent(loss)} of its own RMS"
    reason += f", limit {percent(limit)} for {output.precision}"

    if loss > limit and seen.are_samples_generated and loss < tolerances.UNCALIBRATED_RMS[output.precision]:
        return Ruling("unchecked", f"{reason}, but generated samples prove little here; pass real `samples=`")
    if loss > limit:
        return Ruling("differs", reason)
    score_limit = tolerances.SCORE_ERROR[output.precision]
    if output.is_list and output.error > score_limit:
        return Ruling(
            "differs",
            f"differs by {percent(output.error)} of its largest value, limit {percent(score_limit)}",
        )
    return Ruling("agrees", reason, loss / limit)


def _rule_by_max_error(output: Measurement, budget: float) -> Ruling:
    figure = f"is off by at most {percent(output.error)} of its largest value"
    if output.error > budget:
        return Ruling("differs", f"{figure}, over `max_error` of {percent(budget)}")
    return Ruling("agrees", f"{figure}, within `max_error` of {percent(budget)}", output.error / budget)


def percent(fraction: float) -> str:
    """Two digits that count, and no exponent."""
    if not math.isfinite(fraction) or fraction >= 1:
        return f"{100 * fraction:,.0f}%"
    return np.format_float_positional(100 * fraction, precision=2, fractional=False, trim="-") + "%"


def share(agreement: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(round(1000 * agreement, 6)) / 10:g}%"


def _sentence(phrases: list[str]) -> str:
    more = f"; and {counted(len(phrases) - 3, 'more output')} likewise" if len(phrases) > 3 else ""
    return "; ".join(phrases[:3]) + more + "."


def _names(names: tuple[str, ...]) -> str:
    return listed(map(repr, names), 3)
