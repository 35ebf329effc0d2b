"""ONNX as a target: for the oldest onnxruntime that can hold the model, with its default settings."""

from dataclasses import replace

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.text import listed
from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.formats.onnx.workarounds import with_workarounds
from nbconvert_kit.hub import downgrade, requirements, well_formed
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.opset_conversion import WRITTEN_OPSETS, OpsetError, in_opset, inlined
from nbconvert_kit.hub.opsets import opset_of
from nbconvert_kit.hub.runtime import why_it_does_not_open
from nbconvert_kit.hub.workers import TOOLCHAIN_WORKER, WORKER, toolchain

REBUILT_OPSET = 17
"""Has layer normalization as one operator, and opens in onnxruntime 1.12."""
FIRST_RUNNING_OPSET = 7
"""onnxruntime has no kernels for older ones."""


def blockers(source: OnnxFile) -> list[Finding]:
    try:
        well_formed.require_complete_nodes(source)
    except BlockedError as error:
        return list(error.findings)
    return []


def write(source: OnnxFile, request: Request, *, opset: int | None = None) -> Translation[OnnxFile]:
    return finished(prepared(source, opset))


@cached
def prepared(source: OnnxFile, opset: int | None) -> Translation[OnnxFile]:
    """The float32 graph, in the opset that was asked for or else the oldest."""
    WORKER.start()
    TOOLCHAIN_WORKER.start()
    well_formed.require_complete_nodes(source)
    source = well_formed.stamped(well_formed.with_true_shapes(source))
    return _in_oldest_opset(source) if opset is None else _in_given_opset(source, _checked(opset))


def finished(translation: Translation[OnnxFile]) -> Translation[OnnxFile]:
    """The last step, at every precision."""
    file, workarounds = with_workarounds(translation.file)
    file = well_formed.stamped(file)
    model = file.proto
    notes = [*translation.notes, *workarounds]
    ends = (*model.graph.input, *model.graph.output)
    names = [info.name for info in ends if well_formed.is_undeclared(info)]
    if names:
        notes.append(
            f"The rank of {listed(names)} is not known, which onnxruntime allows and onnx.checker doesn't. "
            "Give the inputs their shapes with `inputs={name: shape}` if you need that."
        )
    notes.append(
        f"Opset {opset_of(model)}, IR version {model.ir_version}: needs {requirements.needs(model)}."
    )
    return replace(translation, file=file, notes=tuple(notes))


def _checked(opset: int) -> int:
    newest = min(WRITTEN_OPSETS[-1], toolchain.newest_opset())
    if opset not in range(WRITTEN_OPSETS[0], newest + 1):
        raise ModelError(
            f"`opset` takes a whole number from {WRITTEN_OPSETS[0]} to {newest}, not {opset!r}. "
            "Leave it out for the oldest that holds the model."
        )
    return int(opset)


def _in_given_opset(source: OnnxFile, opset: int) -> Translation[OnnxFile]:
    try:
        file = well_formed.stamped(in_opset(source, opset))
    except OpsetError as error:
        return _rebuilt(source, opset, str(error))
    failure = why_it_does_not_open(file)
    if failure is None:
        return Translation(file)
    return _rebuilt_if_possible(file, opset, failure)


def _in_oldest_opset(source: OnnxFile) -> Translation[OnnxFile]:
    if opset_of(source.proto) < FIRST_RUNNING_OPSET:
        return _in_given_opset(source, downgrade.OLDEST_OPSET)
    file = _oldest_that_opens(source)
    failure = why_it_does_not_open(file)
    if failure is None:
        return Translation(file)
    return _rebuilt_if_possible(file, REBUILT_OPSET, failure)


def _oldest_that_opens(source: OnnxFile) -> OnnxFile:
    """onnxruntime has some types only in the newer versions of a kernel, so each step down is tried."""
    if opset_of(source.proto) > downgrade.NEWEST_OPSET:
        return source
    flat = inlined(source)
    opset = downgrade.OLDEST_OPSET
    while opset < opset_of(flat.proto):
        try:
            older = well_formed.stamped(downgrade.downgraded(flat, opset))
        except downgrade.TooNewError as error:
            opset = error.needed_opset
            continue
        if why_it_does_not_open(older) is None:
            return older
        if why_it_does_not_open(source):
            break
        opset += 1
    return source


def _rebuilt_if_possible(file: OnnxFile, opset: int, failure: str) -> Translation[OnnxFile]:
    """A model with operators of its own stays as it is, for the runtime that has them."""
    try:
        return _rebuilt(file, opset, failure.rstrip("."))
    except BlockedError:
        return Translation(file, notes=(failure,))


def _rebuilt(source: OnnxFile, opset: int, cause: str) -> Translation[OnnxFile]:
    from nbconvert_kit.lowering.to_onnx.write import rebuilt, target_for

    result = rebuilt(source, target_for(opset), opset)
    note = f"Rebuilt from simpler operators, in float32, since {cause}."
    return replace(result, notes=(note, *result.notes))
