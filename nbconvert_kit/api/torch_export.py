"""The last step of loading a PyTorch model: its export is checked against the module."""

from dataclasses import replace

from nbconvert_kit.api.compare import compare
from nbconvert_kit.api.model import Change, Model
from nbconvert_kit.core.errors import MismatchError
from nbconvert_kit.formats.torch import reading
from nbconvert_kit.formats.torch.model import TorchModule
from nbconvert_kit.verify.result import Comparison


def checked_export(module: TorchModule, change: Change) -> Model:
    assert module.export, "loading exports"
    export = module.export
    change = replace(change, samples=export.samples, labels=export.labels, preprocessor=export.preprocessor)
    model = Model(export.file, replace(change, notes=export.notes, source=module))
    comparison = compare(Model(module, change), model)
    if comparison.verdict == "differs" and export.is_direct:  # the shortcut must never cost a result
        file = reading.by_torch_export(module.native(), module.call)
        export = replace(export, file=file, is_direct=False)
        return checked_export(TorchModule(module.native(), module.call, file.outputs, export), change)
    module.release()
    model = replace(model, comparison=comparison)
    if comparison.verdict == "differs":
        raise MismatchError(_mismatch(module, comparison), model, comparison)
    return model


def _mismatch(module: TorchModule, comparison: Comparison) -> str:
    lines = [f"PyTorch's export differs from the module: {comparison.reason}"]
    if module.call.sizes:
        lines.append("If that is at sizes that you don't need, fix them, or give `free=` a range.")
    lines.append(MismatchError.LOOK_CLOSER)
    return "\n".join(lines)
