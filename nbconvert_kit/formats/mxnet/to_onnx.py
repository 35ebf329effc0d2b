"""An MXNet model as ONNX."""

from nbconvert_kit.core.findings import BlockedError
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.formats.mxnet.findings import findings
from nbconvert_kit.formats.mxnet.model import MxnetFile
from nbconvert_kit.formats.mxnet.translate import walk
from nbconvert_kit.hub.model import OnnxFile


def to_onnx(file: MxnetFile, *, trainable: bool) -> Translation[OnnxFile]:
    """Batch norm is never folded here."""
    found = findings(file, None)
    errors = [finding for finding in found if finding.severity == "error"]
    if errors:
        raise BlockedError(errors)
    builder = walk(file.symbol, file.weights, file.inputs).builder
    return Translation(builder.finish(), notes=tuple(finding.message for finding in found))
