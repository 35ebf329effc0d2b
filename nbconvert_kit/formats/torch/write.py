"""PyTorch as a target: the source code of a module, and its weights."""

from nbconvert_kit.codegen import interface
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.translation import Request, Translation
from nbconvert_kit.formats.torch.code_file import TorchCode
from nbconvert_kit.formats.torch.from_graph.target import TARGET, lower
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering import pipeline
from nbconvert_kit.lowering.tensorflow_limits import require_float32


def blockers(source: OnnxFile) -> list[Finding]:
    return pipeline.blockers(source, TARGET)


def write(source: OnnxFile, request: Request) -> Translation[TorchCode]:
    require_float32(request, "PyTorch")
    graph, notes = lower(source)
    file = TorchCode.of(source, graph, *interface.specs_of(graph, source))
    return Translation(file, file.view.origins, tuple(notes))
