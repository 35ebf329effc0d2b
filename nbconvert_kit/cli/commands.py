"""What each command does. Its docstring is its line in the help."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import nbconvert_kit as nk
from nbconvert_kit.cli import reading
from nbconvert_kit.core.errors import MismatchError, ModelError
from nbconvert_kit.core.text import listed, printable, table
from nbconvert_kit.formats import registry

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FAILED = 1
"""The exit status for a refusal, a blocker or a difference."""
UNCHECKED = 3
"""The exit status for a conversion that was saved, but that its check could not confirm."""


class Outcome(NamedTuple):
    text: str
    status: int = 0


def summary(options: Namespace) -> Outcome:
    """show inputs, outputs, operators and size"""
    model = reading.model(options)
    overview = model.summary()
    parts = [str(overview)]
    if model.labels:
        parts.append(f"Labels: {listed(model.labels)}")
    if options.layers:
        from nbconvert_kit.inspect.summary import COLUMNS

        rows = [COLUMNS]
        for layer in overview.layers:
            rows.append(tuple(str(value or "") for value in layer.row))
        parts.append(table(rows))
    return _outcome(*parts, _report(options, model))


def find(options: Namespace) -> Outcome:
    """list nodes, with what feeds them and what they feed"""
    from nbconvert_kit.inspect.search import COLUMNS

    matches = reading.model(options).find(options.ops, options.name)
    return _outcome(table([COLUMNS, *(match.row for match in matches)]) if matches else matches)


def diagnose(options: Namespace) -> Outcome:
    """list what is wrong, and what blocks a target"""
    if options.device and not options.to:
        raise ModelError("A device belongs to a target. Name both, as in --to tflite --device gpu.")
    findings = reading.model(options).diagnose(options.to, device=options.device)
    return _outcome(findings, has_failed=any(finding.severity == "error" for finding in findings))


def patch(options: Namespace) -> Outcome:
    """apply fixes, by default the recommended ones, and save in the same format"""
    model = reading.model(options)
    if not reading.named_fixes(options):
        model = model.patch()
    return _save(options, model, [step.title for step in model.history[1:]] or ["There was nothing to fix."])


def convert(options: Namespace) -> Outcome:
    """convert, check and save"""
    from nbconvert_kit.api.save import check_destination

    target = options.to or _target_by_suffix(options.output)
    model = reading.model(options)
    if registry.FORMATS[target].loader:  # else its results are files of another format
        check_destination(options.output, target, model.history[0].model.change.files)

    names = ("precision", "layout", "check", "max_error", "min_agreement", "io", "device", "tune", "labels")
    keywords = {"samples": reading.samples(options, model), **reading.given(options, *names)}
    if options.recorded:
        keywords["reference"] = reading.recording(options)
    try:
        converted = reading.call(model.convert, target, keywords | dict(options.settings))
    except MismatchError as error:
        advice = _report(options, error.model) or "To look closer, pass --report FILE.html."
        raise ModelError(f"{error}\nThe model was not saved.".replace(error.LOOK_CLOSER, advice)) from None

    return _save(options, converted, _steps_before(converted), is_check_wanted=options.check)


def _target_by_suffix(output: str) -> str:
    suffix = Path(output).suffix.lower()
    target = registry.SUFFIXES.get(suffix, "")
    if target not in registry.TARGETS:
        choices = "torch or keras" if suffix == ".py" else f"one of {', '.join(registry.TARGETS)}"
        raise ModelError(f"The name {output} doesn't tell the target. Pass --to, with {choices}.")
    return target


def compare(options: Namespace) -> Outcome:
    """run two models on the same inputs"""
    reference = reading.model(options)
    candidate = nk.load(options.candidate, trust=options.trust)
    samples = reading.samples(options, reference)
    scoring = {"truth": options.truth, "metric": options.metric}
    comparison = nk.compare(reference, candidate, samples, layers=options.layers, **scoring)
    files = _report(options, candidate, comparison), _plot(options, comparison.plot)
    return _outcome(comparison, *files, has_failed=comparison.verdict != "agrees")


def check(options: Namespace) -> Outcome:
    """compare a model with results that were recorded elsewhere"""
    recording = reading.recording(options)
    model = reading.model(options)
    comparison = nk.compare(recording, model)
    return _outcome(
        comparison, _report(options, model, comparison), has_failed=comparison.verdict != "agrees"
    )


def generate(options: Namespace) -> Outcome:
    """continue prompts with a language or speech model, greedily"""
    from nbconvert_kit.cli.tokenizer import Tokenizer

    if bool(options.prompts) == bool(options.samples):
        raise ModelError("Give either --prompt TEXT, or --samples with a file of arrays.")
    has_own_tokenizer = options.prompts and options.cache_length
    source = options.tokenizer or (options.model if has_own_tokenizer else None)
    tokenizer = Tokenizer(source, trust=options.trust) if source else None
    if options.samples:
        feeds = reading.arrays(options.samples)
    elif tokenizer:
        feeds = tokenizer.feeds(options.prompts)
    else:
        raise ModelError(
            "A prompt needs a tokenizer. For a converted file, pass --tokenizer FOLDER or hf://org/name. "
            "For a transformers model, which has its own, pass --cache-length 256."
        )
    rows = nk.generate(reading.model(options), feeds, max_new_tokens=options.max_new_tokens).tolist()
    lines = tokenizer.texts(rows) if tokenizer else [" ".join(map(str, row)) for row in rows]
    if len(lines) > 1:  # one line for each prompt, whatever breaks the texts have
        lines = list(map(printable, lines))
    return Outcome("\n".join(lines))


def profile(options: Namespace) -> Outcome:
    """time each layer, and measure the peak memory"""
    if options.precision and not options.to:
        raise ModelError("--precision is for a conversion. Name its target too, as in --to tflite.")
    model = reading.model(options)
    samples = reading.samples(options, model)
    if options.to:
        model = model.convert(options.to, precision=options.precision, samples=samples)
    measured = model.profile(samples)
    doubt = _doubt(model)
    return _outcome(measured, doubt, _plot(options, measured.plot))


def tradeoffs(options: Namespace) -> Outcome:
    """measure size, latency and error at each precision"""
    model = reading.model(options)
    keywords = reading.given(options, "targets", "precisions", "max_error", "min_agreement")
    keywords["samples"] = reading.samples(options, model)
    sweep = reading.call(nk.tradeoffs, model, keywords | dict(options.settings))
    has_results = any(option.model for option in sweep)
    return _outcome(sweep, _plot(options, sweep.plot) if has_results else "", has_failed=not has_results)


def combine(options: Namespace) -> Outcome:
    """make one model with a signature for each of several"""
    combined = reading.combined(options, {})
    return _save(options, combined, _steps_before(combined))


def _outcome(*results: object, has_failed: bool = False) -> Outcome:
    texts = filter(None, map(str, results))
    return Outcome("\n".join(texts), FAILED if has_failed else 0)


def _steps_before(model: nk.Model) -> list[str]:
    """The titles of the repairs between loading and the last step."""
    return [step.title for step in model.history[1:-1]]


def _doubt(model: nk.Model) -> str:
    check = model.conversion_check
    return check.headline if check and check.verdict != "agrees" else ""


def _save(options: Namespace, model: nk.Model, steps: list[str], *, is_check_wanted: bool = True) -> Outcome:
    """The status is that of the conversions that led to the model, if there were any."""
    from nbconvert_kit.api.save import noting_doubts, save

    with noting_doubts() as doubts:
        path = save(model, options.output)  # `Model.save` would warn of the verdict, which the text has
    outcome = _outcome(*steps, model, f"Saved {path}", *doubts, _report(options, model))
    verdict = model.conversion_check.verdict if model.conversion_check else None
    if verdict == "differs":
        return Outcome(outcome.text, FAILED)
    if doubts or (verdict == "unchecked" and is_check_wanted):
        return Outcome(outcome.text, UNCHECKED)
    return outcome


def _report(options: Namespace, model: nk.Model, comparison: nk.Comparison | None = None) -> str:
    """Write it if --report was given, and return the line that says so."""
    return f"Wrote {nk.report(model, options.report, comparison)}" if options.report else ""


def _plot(options: Namespace, draw: Callable[[], Figure]) -> str:
    """Write it if --plot was given, and return the line that says so."""
    if not options.plot:
        return ""
    from nbconvert_kit.api import staging

    path = staging.destination(options.plot, "plot")
    staging.write_whole(path, draw().savefig)
    return f"Wrote {path}"
