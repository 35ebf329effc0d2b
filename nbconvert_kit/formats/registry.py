"""Every format, and the calls that hand a model file to its own format."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from nbconvert_kit.core.combined import default_of
from nbconvert_kit.core.editor import Editor
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import Finding, Fix
from nbconvert_kit.core.model_file import InputChoice, ModelFile
from nbconvert_kit.core.runtime import Runtime
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.core.translation import Translation
from nbconvert_kit.formats.format import Format, Writer

if TYPE_CHECKING:
    from nbconvert_kit.core.devices import Device
    from nbconvert_kit.hub.model import OnnxFile

# A file is offered to the loaders in this order, so those that recognise theirs most surely come first.
_FOLDERS = (
    "tflite",
    "onnx",
    "keras",
    "coreml",
    "tensorflow",
    "torch",
    "tensorrt",
    "mxnet",
    "tfjs",
    "caffe",
    "darknet",
    "python",
)
FORMATS: dict[str, Format[ModelFile]] = {
    name: import_module(f"{__package__}.{name}.format").FORMAT for name in _FOLDERS
}
TITLES = {name: format.title for name, format in FORMATS.items()}
TARGETS = tuple(name for name, format in FORMATS.items() if format.writer)
SUFFIXES = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}

_TRANSLATIONS: WeakKeyDictionary[ModelFile, dict[bool, Translation[OnnxFile]]] = WeakKeyDictionary()


def writer(target: str) -> Writer:
    format = FORMATS.get(target) if isinstance(target, str) else None
    if format is None or format.writer is None:
        raise ModelError(f"{target!r} is no target. Choose from {', '.join(map(repr, TARGETS))}.")
    return format.writer


def device(target: str, name: str) -> Device:
    writer(target)
    devices = FORMATS[target].devices
    if not isinstance(name, str) or name not in devices:
        choices = f"Choose from {', '.join(map(repr, devices))}, or leave" if devices else "Leave"
        raise ModelError(f"{TITLES[target]} has no device {name!r}. {choices} `device` out.")
    return devices[name]


def findings(file: ModelFile, target: str | None = None) -> list[Finding]:
    diagnoser = FORMATS[file.format].diagnoser
    return diagnoser.findings(default_of(file), target) if diagnoser else []


def editor(file: ModelFile) -> Editor[ModelFile]:
    return FORMATS[file.format].editor or _NoEditor()


def apply(fix: Fix, file: ModelFile) -> ModelFile:
    return fix.apply(file, editor(file))


def to_onnx(file: ModelFile, *, trainable: bool = False) -> Translation[OnnxFile]:
    """Kept while the file lives, for its next conversion."""
    file = default_of(file)
    known = _TRANSLATIONS.setdefault(file, {})
    if trainable in known:
        return known[trainable]
    translator = FORMATS[file.format].translator
    assert translator, "a format that loads has a translator"
    translation = translator.to_onnx(file, trainable=trainable)
    if translation.file is not file:  # which would then never be freed
        known[trainable] = translation
    return translation


def runtime(file: ModelFile) -> Runtime:
    file = default_of(file)
    runtimes = FORMATS[file.format].runtimes
    return runtimes.runtime_for(file) if runtimes else _TranslatedRuntime(file)


class _NoEditor:
    def select(self, file: ModelFile, inputs: InputChoice, outputs: Sequence[str] | None) -> ModelFile:
        raise ModelError(f"A {TITLES[file.format]} model can't be cut or resized. Convert it to ONNX first.")


class _TranslatedRuntime(Runtime):
    """For a format that can only be read."""

    title = "our translation to ONNX"
    kind = "translation"

    def __init__(self, file: ModelFile) -> None:
        self._file = file

    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        return self.run(calls)

    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        return runtime(to_onnx(self._file).file).run(calls, tensors)
