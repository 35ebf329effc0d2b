"""What is wrong with a Caffe or Darknet model."""

from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.hub.layered.model import LayeredFile
from nbconvert_kit.hub.layered.refusals import WeightsError


def findings(file: LayeredFile, target: str | None) -> list[Finding]:
    return [*file.trace.builder.refusals.findings(), *file.remarks]


def check_weights_fit(file: LayeredFile, headline: str) -> None:
    misfits = [finding for finding in findings(file, None) if finding.code == WeightsError.code]
    if misfits:
        raise BlockedError(misfits, headline)
