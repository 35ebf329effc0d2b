"""Runs a long or heavy graph a part at a time.

onnxruntime's start-up grows faster than the nodes, and a session holds all the weights that it has read.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nbconvert_kit.core import heap, progress
from nbconvert_kit.core.specs import Feeds, Results, TensorSpec
from nbconvert_kit.hub.opsets import allow_unlisted_weights
from nbconvert_kit.hub.proto import ModelProto, NodeProto
from nbconvert_kit.hub.topology import reads
from nbconvert_kit.hub.values import info_of
from nbconvert_kit.hub.weights import span_of

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

STAGE_NODES = 1000
STAGE_BYTES = 16 * 10**6
"""A part with more weights is closed once it has run."""
CALLS_AT_ONCE = 8
"""So many calls go through a part before the next part runs. Each holds the tensors between the two."""


class _Stage:
    def __init__(self, nodes: Sequence[NodeProto], *, is_heavy: bool) -> None:
        self.nodes = nodes
        self.is_heavy = is_heavy
        self.sources = list(dict.fromkeys(name for node in nodes for name in reads(node)))
        self.session: InferenceSession | None = None


class Stages:
    """The parts of a sorted graph. Running raises if anything but arrays passes between them."""

    def __init__(self, path: Path, open_session: "Callable[[Path], InferenceSession]") -> None:
        self._path = path
        self._open_session = open_session
        self._model = ModelProto.FromString(path.read_bytes())
        graph = self._model.graph
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._stages = list(self._split(graph.node))
        self._last_use: dict[str, int] = {}
        for index, stage in enumerate(self._stages):
            self._last_use.update(dict.fromkeys(stage.sources, index))
        self._last_use.update((info.name, len(self._stages)) for info in graph.output)

    def run(self, calls: Sequence[Feeds], names: Sequence[str]) -> list[Results]:
        results = []
        for start in range(0, len(calls), CALLS_AT_ONCE):
            group = [dict(feeds) for feeds in calls[start : start + CALLS_AT_ONCE]]
            for index, stage in enumerate(self._stages):
                self._run_stage(stage, index, group)
            results += [{name: values[name] for name in names} for values in group]
        return results

    def _run_stage(self, stage: _Stage, index: int, group: Sequence[Results]) -> None:
        """Each call's tensors gain the part's results, and lose what no later part reads."""
        outputs = [name for node in stage.nodes for name in node.output if self._is_used_after(name, index)]
        for values in progress.each(group):
            inputs = {name: values[name] for name in stage.sources if name in values}
            # Only a run shows the types between the parts, so none is opened before it is reached.
            stage.session = stage.session or self._open(stage, inputs, outputs)
            values.update(zip(outputs, stage.session.run(outputs, inputs), strict=True))
            for name in inputs:
                if not self._is_used_after(name, index):
                    del values[name]
        if stage.is_heavy:
            stage.session = None
            heap.trim()

    def _is_used_after(self, name: str, index: int) -> bool:
        return self._last_use.get(name, 0) > index

    def _split(self, nodes: Sequence[NodeProto]) -> Iterator[_Stage]:
        sizes = {
            name: span_of(tensor).length for name, tensor in self._weights.items() if tensor.external_data
        }
        start = size = 0
        for end, node in enumerate(nodes, 1):
            size += sum(sizes.get(name, 0) for name in node.input)
            if end - start == STAGE_NODES or size > STAGE_BYTES or end == len(nodes):
                yield _Stage(nodes[start:end], is_heavy=size > STAGE_BYTES)
                start, size = end, 0

    def _open(self, stage: _Stage, inputs: Feeds, outputs: Sequence[str]) -> "InferenceSession":
        whole = self._model
        part = ModelProto(
            ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions
        )
        allow_unlisted_weights(part)
        graph = part.graph
        graph.node.extend(stage.nodes)
        graph.initializer.extend(self._weights[name] for name in stage.sources if name in self._weights)
        graph.input.extend(info_of(TensorSpec(name, value.dtype, None)) for name, value in inputs.items())
        graph.output.extend(info_of(TensorSpec(name, None, None)) for name in outputs)
        file = self._path.with_suffix(".stage")  # beside the weights that it refers to
        try:
            file.write_bytes(part.SerializeToString())
            return self._open_session(file)
        finally:
            file.unlink(missing_ok=True)
