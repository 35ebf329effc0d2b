"""A device's rules for operators, and how users are told of those that break them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.quantized.kernels import float_operators
from nbconvert_kit.lowering.target import MOST_UNROLLED_STEPS

_CONTROL_FLOW = ("IF", "WHILE", "If", "Loop", "Scan")
_CONTROL_FLOW_ADVICE = (
    "If an input only chooses the branch, fix it: model.patch(nk.fixes.bind(name, value)). "
    f"A loop with a fixed count of up to {MOST_UNROLLED_STEPS:,} steps is unrolled."
)


@dataclass(frozen=True)
class Violation:
    """An operator that breaks one of a device's rules."""

    op: str
    layer: str
    reason: str
    """Completes "it ..."."""
    is_fatal: bool = False
    """Whether the device then runs none of the model."""


@dataclass(frozen=True)
class DeviceRules:
    title: str
    operators: Collection[str]
    objection: Callable[[Operator], str | None]
    """Why the device doesn't take this use of one of its operators."""
    has_fallback: bool = True
    """Whether a CPU runs what it doesn't take."""

    def violations(self, file: TfliteFile) -> Iterator[Violation]:
        """Each is named after its operator's result."""
        for operator in file.main.operators:
            violation = partial(Violation, operator.op, operator.name)
            if not all(tensor.spec.is_static for tensor in operator.outputs):
                if all(tensor.spec.is_static for tensor in operator.inputs if tensor):
                    yield violation("gives a size that depends on the data", is_fatal=True)
            elif any(0 in tensor.stored_shape for tensor in computed_tensors(operator)):
                yield violation("works on an empty tensor", is_fatal=True)
            elif reason := self._reason_against(operator):
                yield violation(reason, is_fatal=not self.has_fallback)

    def _reason_against(self, operator: Operator) -> str | None:
        if operator.op not in self.operators:
            return f"needs {operator.op}, which {self.title} lacks"
        return self.objection(operator)


def computed_tensors(operator: Operator) -> list[FileTensor]:
    """Its computed inputs, and its outputs."""
    return [tensor for tensor in operator.inputs + operator.outputs if tensor and tensor.content is None]


def float_violations(file: TfliteFile, besides: Sequence[Violation]) -> list[Violation]:
    """The operators of a quantized file that have stayed in float32."""
    known = {violation.layer for violation in besides}
    in_float = [operator for operator in float_operators(file) if operator.name not in known]
    return [Violation(operator.op, operator.name, "works on floats") for operator in in_float]


def next_step_after_converting(device: str) -> str:
    return (
        f"model.diagnose('tflite', device={device!r}) names the source's layers, and how to leave them out."
    )


def as_findings(violations: Sequence[Violation], rules: DeviceRules, next_step: str) -> list[Finding]:
    """One for each operator and reason. A layer counts once. `next_step` serves all, and comes once."""
    worst: dict[str, Violation] = {}
    for violation in sorted(violations, key=lambda violation: not violation.is_fatal):
        worst.setdefault(violation.layer, violation)
    layers: dict[tuple[str, str, bool], list[str]] = defaultdict(list)
    for violation in worst.values():
        layers[violation.op, violation.reason, violation.is_fatal].append(violation.layer)
    found: list[Finding] = []
    for (op, reason, is_fatal), names in layers.items():
        outcome = f"keeps {rules.title} from running the model" if is_fatal else "falls to the CPU"
        place = f"{counted(len(names), 'layer')}: {listed(names, 3)}"
        advice = _CONTROL_FLOW_ADVICE if op in _CONTROL_FLOW else next_step
        if advice is next_step and any(next_step in earlier.message for earlier in found):
            advice = "The step above serves for this too."
        message = f"{op} {outcome}, since it {reason} ({place}). {advice}"
        found.append(Finding("cpu-fallback", "error" if is_fatal else "warning", message, tuple(names)))
    return found
