"""`Model.convert`: converts each signature by itself, and puts them together again."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NoReturn

from nbconvert_kit.api.conversion import Conversion
from nbconvert_kit.api.convert_options import Options
from nbconvert_kit.api.lineage import Descent, descent, equivalents, followed
from nbconvert_kit.api.model import Model, has_parts
from nbconvert_kit.api.patch import repair
from nbconvert_kit.api.signatures import combined_file, left_out, merged, samples_by_signature, saving_notes
from nbconvert_kit.api.to_hub import as_onnx
from nbconvert_kit.core import progress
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
    parts = {name: each.checked(file.with_signature(name)) for name, each in conversions.items()}
    missing = tuple(name for name in model.signatures if name not in parts)
    comparison = merged({name: part.comparison for name, part in parts.items() if part.comparison}, missing)

    for name, part in parts.items():
        repairs = part.history[len(model.signatures[name].history) : -1]
        notes += [f"In {name!r}: {printable(step.title)}." for step in repairs]
        notes += part.change.notes
    first = parts[default].change
    to_source = descent(model.signatures[default], first.before or model) or Descent()
    change = replace(
        first,
        code=options.code,
        notes=(*dict.fromkeys(notes), *saving_notes(file)),
        before=model,
        origins=followed(first.origins, to_source.origins),
        parts=parts,
    )
    result = Model(file, change)
    return replace(result, comparison=replace(comparison, reference=model, candidate=result))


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


def _layers_for(model: Model, signature: str, layers: str | Iterable[str]) -> list[str] | tuple[()]:
    """Without those that only other signatures have."""
    if not layers:
        return ()
    outlines = {name: part.file.outline for name, part in model.signatures.items()}
    names = {name: {*own.producers, *(node.name for node in own.nodes)} for name, own in outlines.items()}
    of_others = set().union(*names.values()) - names[signature]
    return [layer for layer in ([layers] if isinstance(layers, str) else layers) if layer not in of_others]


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
