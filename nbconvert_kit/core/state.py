"""State between calls. Once exposed, it is an input `x` and an output `x_next`, which is fed back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from nbconvert_kit.core.editor import Editor
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.named_fix import Named
from nbconvert_kit.core.text import listed


def fed_back(file: ModelFile) -> dict[str, str]:
    """For each input that is exposed state, the output that holds its next value."""
    outputs = {spec.name.removesuffix(":0"): spec for spec in file.outputs}
    pairs = {}
    for spec in file.inputs:
        output = outputs.get(f"{spec.name.removesuffix(':0')}_next")
        if output and output.dtype == spec.dtype:
            pairs[spec.name] = output.name
    return pairs


@dataclass(frozen=True, repr=False, eq=False)
class ExposeState(Named):
    keeps_results: ClassVar[bool] = False
    description = "make the state inputs, and its next values outputs"

    def apply(self, file: ModelFile, editor: Editor[ModelFile]) -> ModelFile:
        return self.dispatch(file, editor)


@dataclass(frozen=True, repr=False, eq=False)
class ResetState(Named):
    keeps_results: ClassVar[bool] = False
    description = "start every call from the initial state"

    def apply(self, file: ModelFile, editor: Editor[ModelFile]) -> ModelFile:
        return self.dispatch(file, editor)


def state_finding(names: Sequence[str], nodes: Sequence[str], obstacle: str | None = None) -> Finding:
    """`obstacle` says why the state can't be exposed, as the end of a sentence."""
    message = f"The model keeps state between calls ({listed(names, 3)}), which a converted model would lose."
    if obstacle is None:
        return Finding("state", "error", message, tuple(nodes), (ExposeState(), ResetState()))
    advice = "Export the model again, with that state as inputs and outputs."
    return Finding(
        "state", "error", f"{message} It can't be exposed, since {obstacle}. {advice}", tuple(nodes)
    )


def frozen_state_note(names: Sequence[str]) -> str:
    """For a signature that was opened alone, and reads what the others change."""
    return (
        f"Other signatures change {listed(names, 3)}. This one was opened alone, so it keeps the initial "
        "values. To pass that state between them, leave signature= out and use nk.fixes.expose_state()."
    )
