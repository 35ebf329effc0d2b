"""One package for each format, found by name and imported on first use.

A source has `read.py`, with
    recognises(source: Path | object) -> bool       by content, without importing a framework
    read(source, **options) -> Artifact             given `trust` if it has that parameter
    main_file(path) -> Path                         only if a model has several files: one path for all
A target has `write.py`, with
    WORKER: Worker                                  the runtime that will check the result
    blockers(source: OnnxFile) -> list[Finding]
    write(source: OnnxFile, request: Request, **options) -> Translation
"""

from importlib import import_module
from typing import Any

from nbconvert_kit.core.errors import ModelError

SOURCES = ("tflite", "onnx", "keras", "coreml", "tensorflow", "torch")
TITLES = {
    "onnx": "ONNX",
    "tflite": "TFLite",
    "coreml": "Core ML",
    "keras": "Keras",
    "tensorflow": "TensorFlow",
    "tensorrt": "TensorRT",
}
SUFFIXES = {
    ".onnx": "onnx",
    ".tflite": "tflite",
    **dict.fromkeys((".keras", ".h5", ".hdf5"), "keras"),
    **dict.fromkeys((".mlpackage", ".mlmodel"), "coreml"),
    **dict.fromkeys((".pb", ".pbtxt", ".meta", ".index"), "tensorflow"),
}


def reader(name: str) -> Any:
    return import_module(f"{__name__}.{name}.read")


def check_target(target: str) -> None:
    if not isinstance(target, str) or target not in TITLES:
        raise ModelError(f"{target!r} is no target. Choose from {', '.join(map(repr, TITLES))}.")


def writer(target: str) -> Any:
    check_target(target)
    return import_module(f"{__name__}.{target}.write")
