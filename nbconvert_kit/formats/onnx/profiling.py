"""Times each kernel that onnxruntime runs after its own optimizer, and traces it to the file's nodes."""

import re
from collections.abc import Mapping, Sequence

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.op_categories import activates, kind
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.profiling import Cost, Kernel, Timings, typical
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.formats.onnx.runtime import runtime_for
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import ModelProto
from nbconvert_kit.workers import measuring

_WORKER_MODULE = "formats.onnx.profiling_worker"
_NUMBERED_NODE = re.compile(r"profiled_node_(\d+)")
_BLOCKED_LAYOUT = re.compile(r"(_bn|_mul)?_nchwc(_token_\d+)?$")
"""What follows a tensor's name in that of the kernel which computes it in onnxruntime's own layout."""
_CHANGES_LAYOUT = ("ReorderInput", "ReorderOutput", "Transpose")
_FUSED_INTO_PRODUCER = ("add", "sum", "batchnormalization", "quantizelinear")


def cost(file: OnnxFile, feeds: Feeds) -> Cost:
    folder = Blob.empty_folder(is_scratch=True)
    runtime_for(file).loadable().save(folder.path / "model.onnx")
    return measuring.cost("onnxruntime", "hub.onnxruntime_worker", folder.path / "model.onnx", feeds)


def timings(file: OnnxFile, calls: Sequence[Feeds]) -> Timings:
    file = runtime_for(file).loadable()
    model = file.draft()
    # Names may be missing, and a fused kernel keeps part of one.
    for number, node in enumerate(model.graph.node):
        node.name = f"profiled_node_{number}"
    graph = Blob.holding(model.SerializeToString(), ".onnx")
    folder = Blob.empty_folder(is_scratch=True)
    optimized_path = folder.path / "optimized.onnx"
    with measuring.new_worker("onnxruntime", _WORKER_MODULE) as worker:
        by_call = worker.call(f"{_WORKER_MODULE}:events", graph.path, calls, optimized_path)

    optimized = ModelProto.FromString(optimized_path.read_bytes())
    outputs = {node.name: tuple(node.output) for node in optimized.graph.node}
    tensors = _tensors_by_kernel(outputs, [tuple(node.output) for node in model.graph.node], file.outline)
    _add_steps_towards(optimized, tensors)

    def kernels(events: Sequence[tuple[str, str, float]]) -> list[Kernel]:
        return [Kernel(op, tensors.get(name, ()), seconds) for name, op, seconds in events]

    return Timings(typical([list(map(kernels, repeats)) for repeats in by_call]))


def _tensors_by_kernel(
    kernels: Mapping[str, tuple[str, ...]], nodes: Sequence[tuple[str, ...]], outline: Outline
) -> dict[str, tuple[str, ...]]:
    """`kernels` and `nodes` give the outputs of each. Where those were renamed, a kernel's name tells."""
    found = {}
    by_name: list[tuple[str, tuple[str, ...]]] = []
    for name, outputs in kernels.items():
        kept = tuple(tensor for tensor in outputs if tensor and tensor in outline.producers)
        numbered = _NUMBERED_NODE.match(name)
        unblocked = _BLOCKED_LAYOUT.sub("", name)
        if kept:
            found[name] = kept
        elif unblocked in outline.producers:
            by_name.append((name, (unblocked,)))
        elif numbered:
            by_name.append((name, nodes[int(numbered[1])]))
    # A step that only changes the layout back gives a tensor that the kernel before it has computed.
    found = {name: made for name, made in found.items() if not name.startswith("ReorderOutput")}
    found.update(by_name)

    taken = {tensor for made in found.values() for tensor in made}
    for name, made in reversed(by_name):  # a sum is fused into the later of its two producers
        found[name] += _fused_after(made[0], outline, taken)
        taken.update(found[name])
    return found


def _add_steps_towards(optimized: ModelProto, tensors: dict[str, tuple[str, ...]]) -> None:
    """The parts of an inlined function, or of a split operator, count towards the kernel that reads them."""
    goals: dict[str, tuple[str, ...]] = {}
    for node in reversed(optimized.graph.node):
        later = [goals[name] for name in node.output if name in goals]
        if node.name not in tensors and later and node.op_type not in _CHANGES_LAYOUT:
            tensors[node.name] = later[0]
        if node.name in tensors:
            goals.update(dict.fromkeys(filter(None, node.input), tensors[node.name]))


def _fused_after(tensor: str, outline: Outline, taken: set[str]) -> tuple[str, ...]:
    fused = []
    while len(outline.consumers.get(tensor, ())) == 1:
        [node] = outline.consumers[tensor]
        tensor = node.outputs[0]
        if tensor in taken or not (activates(node) or kind(node) in _FUSED_INTO_PRODUCER):
            break
        fused.append(tensor)
    return tuple(fused)
