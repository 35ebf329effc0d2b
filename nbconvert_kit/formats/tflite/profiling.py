"""Times each kernel that LiteRT runs, with XNNPACK on as users have it."""

from collections.abc import Sequence

from nbconvert_kit.core.op_categories import readers
from nbconvert_kit.core.outline import Node
from nbconvert_kit.core.profiling import Cost, Kernel, Timings, typical
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.core.text import counted
from nbconvert_kit.formats.tflite import edits
from nbconvert_kit.formats.tflite.kernel_matching import Event, operators_behind
from nbconvert_kit.formats.tflite.model import TfliteFile
from nbconvert_kit.formats.tflite.runtime import runtime_for
from nbconvert_kit.workers import measuring

_WORKER_MODULE = "formats.tflite.profiling_worker"


def cost(file: TfliteFile, feeds: Feeds) -> Cost:
    return measuring.cost("LiteRT", "formats.tflite.worker", file.blob.path, file.interface, feeds)


def timings(file: TfliteFile, calls: Sequence[Feeds]) -> Timings:
    file = _without_constant_outputs(file)
    with measuring.new_worker("LiteRT's profiler", _WORKER_MODULE) as worker:
        worker.start()
        results = runtime_for(file).run_saved(calls)
        by_call = worker.call(f"{_WORKER_MODULE}:events", file.blob.path, file.interface, calls, results)
    nodes = [node for node in file.outline.nodes if node.inside is None]
    kernels = typical([_kernels(repeats, nodes) for repeats in by_call])
    return Timings(kernels, _notes(by_call[0][0]))


def _without_constant_outputs(file: TfliteFile) -> TfliteFile:
    """The part of LiteRT that has the profiler can't give an output that was computed on loading."""
    outline = file.outline
    computed = {spec.name for spec in file.inputs}
    computed.update(name for node in outline.nodes if not node.inputs for name in node.outputs)  # variables
    for node, _ in readers(outline, list(computed), lambda node: node.op != "SHAPE"):
        if node.op != "SHAPE":
            computed.update(node.outputs)
    kept = [spec.name for spec in file.outputs if file.tensor(spec.name).name in computed]
    return edits.select(file, {}, kept) if 0 < len(kept) < len(file.outputs) else file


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
