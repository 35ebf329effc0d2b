"""`Model.convert`: repair, translate through ONNX, and check."""

from typing import Any

from nbconvert_kit import formats
from nbconvert_kit.core.artifact import Request
from nbconvert_kit.core.findings import BlockedError
from nbconvert_kit.model import Change, Model
from nbconvert_kit.patching import repair


def convert(
    model: Model, to: str, *, precision: str = "float32", check: bool = True, **options: Any
) -> Model:
    writer = formats.writer(to)
    source = repair(model, may_change_results=False)
    if errors := [finding for finding in source.artifact.findings(to) if finding.severity == "error"]:
        raise BlockedError(errors, f"Can't convert to {formats.TITLES[to]} yet")
    hub = source.artifact.to_onnx()
    written = writer.write(hub.artifact, Request(precision), **options)
    code = f"model = model.convert({to!r})"
    change = Change(
        f"Convert to {formats.TITLES[to]}", code, hub.notes + written.notes, source, None, written.origins
    )
    return Model(written.artifact, change)
