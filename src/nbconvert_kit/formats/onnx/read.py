"""Opens ONNX files and live ONNX models."""

from pathlib import Path

from nbconvert_kit.core.blob import Blob
from nbconvert_kit.formats.onnx.file import OnnxFile
from nbconvert_kit.formats.onnx.proto import ModelProto
from nbconvert_kit.formats.onnx.weights import parse_without_weights


def recognises(source: object) -> bool:
    if isinstance(source, Path):
        return source.suffix == ".onnx"
    return isinstance(source, ModelProto)


def read(source: Path | ModelProto) -> OnnxFile:
    if isinstance(source, ModelProto):
        return OnnxFile.from_proto(source)
    blob = Blob.copy_of(source)
    return OnnxFile(parse_without_weights(blob), [blob])
