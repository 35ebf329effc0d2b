"""State between calls. Once exposed, it is an input `x` and an output `x_next`, which is fed back."""

from dataclasses import dataclass
from typing import ClassVar

from nbconvert_kit.core.editor import Editor
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.named_fix import Named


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
