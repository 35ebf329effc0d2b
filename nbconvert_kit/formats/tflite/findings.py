"""What a conversion of a TFLite file would lose."""

from dataclasses import replace

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.resetting import frozen_state_note, state_finding
from nbconvert_kit.formats.tflite.model import TfliteFile


def findings(file: TfliteFile, target: str | None) -> list[Finding]:
    found = []
    if file.frozen_state:
        found.append(Finding("frozen-state", "warning", frozen_state_note(file.frozen_state)))
    if not file.state:
        return found
    names = [spec.name for spec in file.state]
    readers = []
    for operator in file.main.operators:
        if any(file.variables.names.get(tensor) in names for tensor in operator.inputs if tensor):
            readers.append(operator)
    finding = state_finding(names, [operator.name for operator in readers if operator.outputs])
    if any(operator.op.endswith("LSTM") for operator in readers):
        advice = (
            " A fused LSTM always does. Expose the state if you feed a stream piece by piece, and reset it "
            "if each call is a whole sequence, after reset_all_variables()."
        )
        finding = replace(finding, message=finding.message + advice)
    return [*found, finding]
