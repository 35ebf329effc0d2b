"""What keeps an MXNet model from converting, and what was assumed about its input."""

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.formats.mxnet.model import MxnetFile
from nbconvert_kit.hub.layered.refusals import unknown_shape


def findings(file: MxnetFile, target: str | None) -> list[Finding]:
    unknown = [unknown_shape(spec.name) for spec in file.inputs if spec.shape is None]
    return [*unknown, *_about_image_size(file), *file.walked.builder.refusals.findings()]


def _about_image_size(file: MxnetFile) -> list[Finding]:
    sides = file.found_inputs.sides
    if sides is None:
        return []
    name, shape = next((spec.name, spec.shape) for spec in file.inputs if spec.shape and len(spec.shape) == 4)
    unstated = f"The file doesn't say the size of {name!r}."
    line = f"nk.load(..., inputs={{{name!r}: [None, {shape[1]}, height, width]}})"
    if not sides:
        message = f"{unstated} No square one fits its dense layer, so give it: {line}."
        return [Finding("unknown-input-shape", "error", message)]
    message = (
        f"{unstated} Squares of {sides[0]} to {sides[-1]} fit its dense layer, and {shape[2]} was taken. "
        f"If it was trained on another size, give that: {line}."
    )
    return [Finding("assumed-input-size", "warning", message)]
