"""A PyTorch module that we wrote as source code."""

from collections.abc import Sequence

from nbconvert_kit.codegen.code_file import CodeFile
from nbconvert_kit.codegen.files import SourceCode
from nbconvert_kit.codegen.interface import Specs
from nbconvert_kit.codegen.running import Script
from nbconvert_kit.formats.torch.from_graph.script import source_code
from nbconvert_kit.formats.torch.from_graph.target import lower
from nbconvert_kit.formats.torch.requirements import require_packages
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.lowering.graph import Graph


class TorchCode(CodeFile):
    """It is written and saved without PyTorch, which only running it needs."""

    format = "torch"

    @staticmethod
    def lowered(source: OnnxFile) -> Graph:
        return lower(source)[0]

    @staticmethod
    def written(graph: Graph, inputs: Specs, outputs: Specs) -> SourceCode:
        return source_code(graph, inputs, outputs)

    def native(self) -> object:
        _require_torch()
        return super().native()

    def script(self, tensors: Sequence[str] | None = None) -> Script:
        _require_torch()
        return super().script(tensors)


def _require_torch() -> None:
    require_packages("Running this code", ("torch", "safetensors"))
