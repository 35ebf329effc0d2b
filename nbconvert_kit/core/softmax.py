"""The edit that makes a classifier's logits probabilities."""

from dataclasses import dataclass

from nbconvert_kit.core.editor import Editor
from nbconvert_kit.core.edits import Edit
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.names import resolve


@dataclass(frozen=True, repr=False, eq=False)
class AddSoftmax(Edit):
    """End an output in a softmax over its last axis, not counting axes of size 1. It keeps its name."""

    name: str

    @property
    def description(self) -> str:
        return f"add a softmax to {self.name}"

    def apply(self, file: ModelFile, editor: Editor[ModelFile]) -> ModelFile:
        specs = {spec.name: spec for spec in file.outputs}
        spec = specs[resolve(self.name, specs, "output")]
        axes = [axis for axis, size in enumerate(spec.shape or ()) if size != 1]
        if not axes or spec.dtype is None or spec.dtype.kind != "f":
            raise ModelError(f"A softmax needs several real numbers in a known shape, and this is {spec}.")
        return self.dispatch(file, editor, spec.name, axes[-1])
