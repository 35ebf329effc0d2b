"""See, repair, convert and check trained models in Jupyter."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbconvert_kit import examples as examples
    from nbconvert_kit import fixes as fixes
    from nbconvert_kit.api.combine import combine as combine
    from nbconvert_kit.api.compare import compare as compare
    from nbconvert_kit.api.generate import generate as generate
    from nbconvert_kit.api.load import load as load
    from nbconvert_kit.api.model import Model as Model
    from nbconvert_kit.api.model import Step as Step
    from nbconvert_kit.api.recorded import recorded as recorded
    from nbconvert_kit.api.report import report as report
    from nbconvert_kit.api.tradeoffs import tradeoffs as tradeoffs
    from nbconvert_kit.core.errors import MismatchError as MismatchError
    from nbconvert_kit.core.errors import ModelError as ModelError
    from nbconvert_kit.core.findings import Finding as Finding
    from nbconvert_kit.core.specs import TensorSpec as TensorSpec
    from nbconvert_kit.formats.onnx.rewrites import rewrite as rewrite
    from nbconvert_kit.samples.photos import photos as photos
    from nbconvert_kit.verify.result import Comparison as Comparison
    from nbconvert_kit.widgets.workbench import workbench as workbench

# Names load on first use, so that importing the package costs nothing.
_HOMES = {
    "Comparison": "verify.result",
    "Finding": "core.findings",
    "MismatchError": "core.errors",
    "Model": "api.model",
    "ModelError": "core.errors",
    "Step": "api.model",
    "TensorSpec": "core.specs",
    "combine": "api.combine",
    "compare": "api.compare",
    "generate": "api.generate",
    "load": "api.load",
    "photos": "samples.photos",
    "recorded": "api.recorded",
    "report": "api.report",
    "rewrite": "formats.onnx.rewrites",
    "tradeoffs": "api.tradeoffs",
    "workbench": "widgets.workbench",
}
_MODULES = ("examples", "fixes")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
