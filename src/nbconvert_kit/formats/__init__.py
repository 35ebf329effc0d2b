"""One package for each format, found by name and imported on first use.

A source has `read.py`, with
    recognises(source: Path | object) -> bool       by content, without importing a framework
    read(source, **options) -> Artifact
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


def reader(name: str) -> Any:
    return import_module(f"{__name__}.{name}.read")


def writer(target: str) -> Any:
    if target not in TITLES:
        raise ModelError(f"{target!r} is no target. Choose from {', '.join(map(repr, TITLES))}.")
    return import_module(f"{__name__}.{target}.write")
