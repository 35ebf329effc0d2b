"""Simulates a phone's GPU, which computes in float16 unless the app asks for more.

SwiftShader and most desktop drivers ignore that setting, so the rounding is written into a copy of the file.
"""

import numpy as np

from nbconvert_kit.formats.tflite.draft import Draft, SubgraphDraft
from nbconvert_kit.formats.tflite.graph import FileTensor
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.pack import pack


def with_float16_rounding(file: TfliteFile) -> TfliteFile:
    """Every float is rounded to float16 before an operator reads it. Sums inside one stay float32."""
    draft = Draft(file)
    for graph in draft.subgraphs:
        _copy_with_rounding(graph)
    return TfliteFile(pack(draft.finish()))


def _copy_with_rounding(graph: SubgraphDraft) -> None:
    source = graph.source
    exact = {tensor: graph.copy(tensor) for tensor in source.inputs}
    rounded: dict[FileTensor | None, int] = {None: -1}

    def read(tensor: FileTensor | None) -> int:
        if tensor and tensor not in rounded:
            rounded[tensor] = _rounded(graph, tensor, exact.get(tensor))
        return rounded[tensor]

    for operator in source.operators:
        exact.update((tensor, graph.copy(tensor)) for tensor in operator.outputs)
        graph.repeat(operator, [*map(read, operator.inputs)], [exact[tensor] for tensor in operator.outputs])
    graph.table.inputs = [exact[tensor] for tensor in source.inputs]
    graph.table.outputs = [exact[tensor] for tensor in source.outputs]


def _rounded(graph: SubgraphDraft, tensor: FileTensor, computed: int | None) -> int:
    """`computed` is the index of the exact tensor, or None for a constant."""
    if tensor.spec.dtype != np.float32:
        return graph.copy(tensor) if computed is None else computed
    if computed is None:
        with np.errstate(over="ignore"):
            content = tensor.stored().astype(np.float16).astype(np.float32)
        return graph.retyped(tensor, tensor.name, np.float32, content=content)
    narrow = graph.add("CAST", [computed], graph.retyped(tensor, f"{tensor.name}/float16", np.float16))
    return graph.add("CAST", [narrow], graph.retyped(tensor, f"{tensor.name}/rounded", np.float32))
