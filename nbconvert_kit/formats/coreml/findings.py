"""What keeps a Core ML model from converting."""

from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.state import state_finding
from nbconvert_kit.formats.coreml import state
from nbconvert_kit.formats.coreml.model import CoreMLPackage
from nbconvert_kit.formats.coreml.to_onnx.translate import to_onnx


def findings(file: CoreMLPackage, target: str | None) -> list[Finding]:
    found = []
    obstacle = state.obstacle(file) if file.state else None
    if file.state:
        readers = [node.name for node in file.outline.nodes if node.op == "read_state"]
        found.append(state_finding([spec.name for spec in file.state], readers, obstacle))
    if target is None or obstacle:
        return found
    try:
        to_onnx(state.exposed(file))
    except BlockedError as error:
        found += error.findings
    return found
