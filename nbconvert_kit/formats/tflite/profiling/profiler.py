"""Times each kernel that LiteRT runs, with XNNPACK on as users have it."""

import copy
from collections.abc import Sequence

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.outline import Node
from nbconvert_kit.core.profiling import Cost, Kernel, Timings, typical
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.core.text import counted
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.formats.tflite.profiling.kernel_matching import Event, operators_behind
from nbconvert_kit.formats.tflite.schema import OperatorCodes, fb
from nbconvert_kit.workers import measuring

_WORKER_MODULE = "formats.tflite.profiling.worker"


def cost(file: TfliteFile, feeds: Feeds) -> Cost:
    return measuring.cost("LiteRT", "formats.tflite.worker", file.blob.path, file.interface, feeds)


def timings(file: TfliteFile, calls: Sequence[Feeds]) -> Timings:
    nodes = [node for node in file.outline.nodes if node.inside is None]
    with measuring.new_worker("LiteRT's profiler", _WORKER_MODULE) as worker:
        worker.start()
        blob = _without_outputs(file)
        by_call = worker.call(f"{_WORKER_MODULE}:events", blob.path, file.interface, len(nodes), calls)
    kernels = typical([_kernels(repeats, nodes) for repeats in by_call])
    return Timings(kernels, _notes(by_call[0][0]))


def _without_outputs(file: TfliteFile) -> Blob:
    """The part of LiteRT that has the profiler fails on an output that is constant, or sized as it runs.

    So a SHAPE operator reads each output in its place, which keeps XNNPACK from dropping its work.
    """
    model, number = copy.copy(file.tables), file.interface.subgraph
    graph = copy.copy(model.subgraphs[number])
    codes = OperatorCodes()
    shape_code = len(model.operatorCodes or ()) + codes.builtin("SHAPE")
    graph.tensors, graph.operators = list(graph.tensors), list(graph.operators or ())
    for output in graph.outputs:
        reader = fb.OperatorT(opcodeIndex=shape_code, inputs=[output], outputs=[len(graph.tensors)])
        reader.builtinOptionsType = fb.BuiltinOptions.ShapeOptions
        reader.builtinOptions = fb.ShapeOptionsT(outType=fb.TensorType.INT32)
        graph.operators.append(reader)
        graph.tensors.append(fb.TensorT(type=fb.TensorType.INT32, shape=[0], name="shape"))
    graph.outputs = []

    model.operatorCodes = [*(model.operatorCodes or ()), *codes.codes]
    model.subgraphs = [*model.subgraphs[:number], graph, *model.subgraphs[number + 1 :]]
    inputs = [fb.TensorMapT(name=str(index), tensorIndex=index) for index in graph.inputs]
    model.signatureDefs = [fb.SignatureDefT(inputs, [], "profiled", subgraphIndex=number)]
    return pack(model)


def _kernels(repeats: Sequence[Sequence[Event]], nodes: Sequence[Node]) -> list[list[Kernel]]:
    """Every run on one sample has the same events, but for their times."""
    tensors = []
    for operators in operators_behind(repeats[0], nodes):
        tensors.append(tuple(node.outputs[0] for node in operators if node.outputs))
    return [
        [Kernel(event.tag, made, event.seconds) for event, made in zip(events, tensors, strict=False)]
        for events in repeats
    ]


def _notes(events: Sequence[Event]) -> tuple[str, ...]:
    delegated = sum(event.is_delegated for event in events)
    if not delegated:
        return ()
    return (
        f"XNNPACK ran {delegated:,} of {counted(len(events), 'kernel')}. It times each but names no layer, "
        "so they were matched to layers by their kind and order.",
    )
