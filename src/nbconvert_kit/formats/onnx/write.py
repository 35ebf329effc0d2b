"""ONNX as a target."""

from nbconvert_kit.core.artifact import Request, Translation
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.formats.onnx.file import WORKER as WORKER
from nbconvert_kit.formats.onnx.file import OnnxFile


def blockers(source: OnnxFile) -> list[Finding]:
    return []


def write(source: OnnxFile, request: Request) -> Translation[OnnxFile]:
    return Translation(source)
