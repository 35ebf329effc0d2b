"""TensorRT as a target."""

from contextlib import suppress
from dataclasses import replace

from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.text import listed
from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.formats.tensorrt import adapting, findings, rules
from nbconvert_kit.formats.tensorrt.command import trtexec
from nbconvert_kit.formats.tensorrt.findings import Violation
from nbconvert_kit.formats.tensorrt.releases import NEWEST, Release, release_for
from nbconvert_kit.formats.tensorrt.rules import Subject
from nbconvert_kit.hub import well_formed
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.opset_conversion import OpsetError, in_opset, inlined
from nbconvert_kit.hub.opsets import opset_of
from nbconvert_kit.hub.quantized.folding import with_stored_integers

UPGRADE_OPSET = 13


def blockers(source: OnnxFile) -> list[Finding]:
    try:
        fitted = _in_float32(source, NEWEST)
    except BlockedError as error:
        return list(error.findings)
    changes = [Finding("tensorrt-note", "info", note) for note in fitted.notes]
    return [*findings.warnings(Subject(fitted.file, NEWEST)), *changes]


def write(
    source: OnnxFile, request: Request, *, version: str | float = NEWEST.version
) -> Translation[OnnxFile]:
    release = release_for(version)
    return _with_command(_in_float32(source, release), release, request)


@cached
def _in_float32(source: OnnxFile, release: Release) -> Translation[OnnxFile]:
    """`diagnose` and `convert` get the same file, so NVIDIA's builder need try it only once."""
    return _stamped(prepared(source, release), release)


def prepared(source: OnnxFile, release: Release) -> Translation[OnnxFile]:
    """The model within the rules. One that keeps them already keeps its nodes. Raises BlockedError."""
    well_formed.require_complete_nodes(source)
    source = with_stored_integers(well_formed.with_true_shapes(source))
    adapted = _in_opset_range(source, release)
    adapted = replace(adapted, file=adapting.with_readable_weights(adapted.file, release))
    subject = Subject(adapted.file, release)
    violations = findings.violations(subject)
    if any(map(rules.is_plugin, subject.nodes)):  # which lowering can't carry along
        _refuse_if_any(violations, release)
        return adapted
    if violations:
        return _rebuilt(source, release, violations)
    if findings.float64_nodes(subject):
        # TensorRT would narrow it unseen. Rebuilt, the check and the interface show what it computes.
        with suppress(BlockedError):
            return _rebuilt(source, release, [Violation("tensorrt-tensor", "float64", ())])
    return adapted


def finished(translation: Translation[OnnxFile], release: Release, request: Request) -> Translation[OnnxFile]:
    """The last step for a file in a lower precision."""
    return _with_command(_stamped(translation, release), release, request)


def _stamped(translation: Translation[OnnxFile], release: Release) -> Translation[OnnxFile]:
    file = adapting.with_unambiguous_names(adapting.with_readable_weights(translation.file, release))
    return replace(translation, file=well_formed.stamped(file, tensorrt=release.version))


def _with_command(
    translation: Translation[OnnxFile], release: Release, request: Request
) -> Translation[OnnxFile]:
    file = translation.file
    is_static = all(spec.is_static for spec in file.inputs)
    ranges = "" if is_static else ", with the ranges of the free sizes set to those that you will feed"
    notes = (
        *translation.notes,
        *(warning.message for warning in findings.warnings(Subject(file, release))),
        f"Save it as model.onnx, then build the engine{ranges}:",
        trtexec(file, release, {} if is_static else request.example_shapes()),
    )
    return replace(translation, notes=notes)


def _in_opset_range(file: OnnxFile, release: Release) -> Translation[OnnxFile]:
    old = opset_of(file.proto)
    if old in release.opsets:
        return Translation(inlined(file))
    new = UPGRADE_OPSET if old < release.opsets[0] else release.opsets[-1]
    try:
        return Translation(in_opset(file, new), notes=(f"Converted from opset {old} to {new}.",))
    except OpsetError:  # the opset then counts as a lack, and the model is rebuilt
        return Translation(file)


def _rebuilt(source: OnnxFile, release: Release, violations: list[Violation]) -> Translation[OnnxFile]:
    from nbconvert_kit.formats.tensorrt.rebuild import rebuilt

    try:
        result = rebuilt(source, release)
    except BlockedError as error:
        inputs = {spec.name for spec in source.inputs}
        of_inputs = [violation for violation in violations if inputs.intersection(violation.nodes)]
        lasting = [violation.finding(release.version) for violation in of_inputs]
        raise BlockedError([*error.findings, *lasting]) from None
    _refuse_if_any(findings.violations(Subject(result.file, release)), release)
    causes = listed(violation.what for violation in violations)
    note = f"Rebuilt from simpler operators, since TensorRT {release.version} has no {causes}."
    return replace(result, notes=(note, *result.notes))


def _refuse_if_any(violations: list[Violation], release: Release) -> None:
    if violations:
        raise BlockedError(violation.finding(release.version) for violation in violations)
