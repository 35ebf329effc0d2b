"""Runs an ONNX file as users bring it, which may have faults of form."""

from nbconvert_kit.core.findings import BlockedError
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.formats.onnx.findings import findings
from nbconvert_kit.formats.onnx.repairs import Repair
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.runtime import OnnxRuntime
from nbconvert_kit.hub.workers import WORKER


def start() -> None:
    WORKER.start()


def runtime_for(file: OnnxFile) -> OnnxRuntime:
    return _RepairingRuntime(file)


class _RepairingRuntime(OnnxRuntime):
    def loadable(self) -> OnnxFile:
        return _repaired(self.file) or self.file


@cached
def _repaired(file: OnnxFile) -> OnnxFile | None:
    """The file without the faults of form that onnxruntime would refuse; None if it has none."""
    errors = [finding for finding in findings(file) if finding.severity == "error"]
    fatal = [finding for finding in errors if not finding.fixes]
    if fatal:
        raise BlockedError(fatal, "Can't run this model")
    repaired = None
    for finding in errors:
        fix = finding.fixes[0]
        if isinstance(fix, Repair) and fix.keeps_results:
            repaired = fix.repair(repaired or file)
    return repaired
