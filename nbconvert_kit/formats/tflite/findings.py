"""What a conversion of a TFLite file would lose."""

from dataclasses import replace

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.state import frozen_state_note, state_finding
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.quantized.kernels import is_dynamic_int8


def findings(file: TfliteFile, target: str | None) -> list[Finding]:
    found = lost_in_translation(file) if target else _frozen_state(file)
    return [*found, _hidden_state(file)] if file.state else found


def lost_in_translation(file: TfliteFile) -> list[Finding]:
    """The warnings that a conversion repeats as notes."""
    return _frozen_state(file) + _dynamic_kernels(file)


def _frozen_state(file: TfliteFile) -> list[Finding]:
    if not file.frozen_state:
        return []
    return [Finding("frozen-state", "warning", frozen_state_note(file.frozen_state))]


def _dynamic_kernels(file: TfliteFile) -> list[Finding]:
    names = [operator.name for operator in file.operators if is_dynamic_int8(operator)]
    message = (
        f"The source quantizes the input of {counted(len(names), 'layer')} as it runs ({listed(names, 3)}). "
        "That is read as float32 arithmetic on the same weights, which rounds less and is slower. "
        'For TFLite and ONNX, precision="int8-weights" gives integer kernels again.'
    )
    return [Finding("quantization-lost", "warning", message)] if names else []


def _hidden_state(file: TfliteFile) -> Finding:
    names = [spec.name for spec in file.state]
    readers = []
    for operator in file.main.operators:
        if any(file.variables.names.get(tensor) in names for tensor in operator.inputs if tensor):
            readers.append(operator)
    finding = state_finding(names, [operator.name for operator in readers if operator.outputs])
    if not any(operator.op.endswith("LSTM") for operator in readers):
        return finding
    advice = (
        " A fused LSTM always does. Expose the state if you feed a stream piece by piece, and reset it "
        "if each call is a whole sequence, after reset_all_variables()."
    )
    return replace(finding, message=finding.message + advice)
