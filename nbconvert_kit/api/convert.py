"""`Model.convert`: converts each signature by itself, and puts them together again."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NoReturn

from nbconvert_kit.api.conversion import Conversion
from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.api.lineage import Descent, descent, equivalents, followed
from nbconvert_kit.api.model import Change, Model, has_parts
from nbconvert_kit.api.patch import repair
from nbconvert_kit.api.signatures import combined_file, left_out, merged, samples_by_signature, saving_notes
from nbconvert_kit.api.to_hub import as_onnx
from nbconvert_kit.core import progress
from nbconvert_kit.core.arguments import as_list
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.generation import is_generating
from nbconvert_kit.core.text import printable
from nbconvert_kit.display.progress import shown
from nbconvert_kit.formats import registry
from nbconvert_kit.quantize.signatures import sharing_calibration
from nbconvert_kit.verify.check import Check


def convert(model: Model, to: str, given: Mapping[str, object]) -> Model:
    options = Options.parse(to, given)
    if options.format.runtimes and (options.check or options.samples is not None):
        options.format.runtimes.start()
    with shown(f"Converting to {options.title}"), ExitStack() as checks:
        try:
            return _convert(model, options, checks)
        except BlockedError as error:
            raise BlockedError(error.findings, f"Can't convert to {options.title} yet") from None


def _convert(model: Model, options: Options, checks: ExitStack) -> Model:
    if is_generating(model.file):
        from nbconvert_kit.api.generation_check import converted

        return converted(model, options, lambda own: _convert_signatures(model, own, checks))
    if has_parts(model):
        return _convert_signatures(model, options, checks)
    conversion = _start(model, options, checks)
    return conversion.checked(conversion.write())


def _start(model: Model, options: Options, checks: ExitStack) -> Conversion:
    progress.stage("repairing", 0.0)
    source = repair(model, may_change_results=False)
    if _errors(registry.findings(source.file)):  # what blocks only the target shows while translating
        _refuse(source, options)
    lineage = equivalents(source)
    check = checks.enter_context(Check([runner for _, runner in lineage], options.pinned(source.inputs)))
    return Conversion([model for model, _ in lineage], options, check)


def _convert_signatures(model: Model, options: Options, checks: ExitStack) -> Model:
    """The default signature must convert. Another that can't is left out, and the result says so."""
    default = next(iter(model.signatures))
    conversions, files, notes = {}, {}, []
    checks.enter_context(sharing_calibration())
    for name, own_options in _options_by_signature(model, options).items():
        try:
            conversion = _start(model.signatures[name], own_options, checks)
            files[name] = conversion.write()
        except BlockedError as error:
            if name == default:
                raise
            notes.append(left_out(name, error.findings, options.to).message)
            continue
        conversions[name] = conversion

    progress.stage("combining the signatures", 0.6)
    file = combined_file(files)
    parts = {name: conversion.checked(file.with_signature(name)) for name, conversion in conversions.items()}
    result = Model(file, _combined_change(model, parts, options.code, notes, saving_notes(file)))
    comparisons = {name: part.comparison for name, part in parts.items() if part.comparison}
    missing = tuple(name for name in model.signatures if name not in parts)
    comparison = replace(merged(comparisons, missing), reference=model, candidate=result)
    return replace(result, comparison=comparison)


def _combined_change(
    model: Model, parts: Mapping[str, Model], code: str, first_notes: Sequence[str], last_notes: Sequence[str]
) -> Change:
    """One step from `model`, which tells of each signature's repairs. Its origins are the default one's."""
    notes = list(first_notes)
    for name, part in parts.items():
        repairs = part.history[len(model.signatures[name].history) : -1]
        notes += [f"In {name!r}: {printable(step.title)}." for step in repairs]
        notes += part.change.notes
    name, default = next(iter(parts.items()))
    repaired = descent(model.signatures[name], default.change.before or model) or Descent()
    return replace(
        default.change,
        code=code,
        notes=(*dict.fromkeys(notes), *last_notes),
        before=model,
        origins=followed(default.change.origins, repaired.origins),
        parts=parts,
    )


def _options_by_signature(model: Model, options: Options) -> dict[str, Options]:
    """Each signature gets its own samples, and those of the options by name that are about its tensors."""
    samples = samples_by_signature(model, options.samples)
    signatures = model.file.signatures
    if options.precision == "int8":
        lacking = [name for name in signatures if name not in samples]
        if lacking:
            example = ", ".join(f"{name!r}: ..." for name in signatures)
            raise ModelError(
                f"int8 is calibrated on real inputs, and the signature {lacking[0]!r} has none. "
                f"Pass `samples={{{example}}}`, or convert one of `model.signatures`."
            )
    options = replace(options, of_target={**options.format.options_for_combining, **options.of_target})
    by_signature = {}
    for position, (name, signature) in enumerate(signatures.items()):
        own = options.for_signature(signature, signatures.values())
        if position and "labels" in own.of_target:  # they name the default signature's scores
            own = replace(own, of_target={**own.of_target, "labels": None})
        reference = options.reference if position == 0 else None
        kept = _layers_for(model, name, options.keep_float32)
        by_signature[name] = replace(own, samples=samples.get(name), reference=reference, keep_float32=kept)
    return by_signature


def _layers_for(model: Model, signature: str, layers: str | Iterable[str]) -> Sequence[str]:
    """Without those that only other signatures have."""
    if not layers:
        return ()
    names = {}
    for name, part in model.signatures.items():
        outline = part.file.outline
        names[name] = {*outline.producers, *(node.name for node in outline.nodes)}
    only_in_others = set().union(*names.values()) - names[signature]
    wanted: list[str] = as_list(layers)
    return [layer for layer in wanted if layer not in only_in_others]


def _errors(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _refuse(source: Model, options: Options) -> NoReturn:
    """Look past the known blockers for those that the user would meet next."""
    errors = _errors(registry.findings(source.file, options.to))
    failures: list[ModelError] = []
    if all(finding.fixes for finding in errors):
        with attempt(failures):
            mended = repair(source, may_change_results=True).file
            errors += _errors(options.writer.blockers(as_onnx(mended).file))
    for failure in failures:
        if isinstance(failure, BlockedError):
            errors += _errors(failure.findings)
    distinct = {finding.message: finding for finding in errors}
    raise BlockedError(distinct.values())
