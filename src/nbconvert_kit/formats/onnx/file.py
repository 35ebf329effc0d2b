"""An ONNX model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from nbconvert_kit.core.artifact import Artifact, InputChoice, Translation
from nbconvert_kit.core.blob import Blob
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.formats.onnx import weights
from nbconvert_kit.formats.onnx.proto import ModelProto, TensorProto
from nbconvert_kit.formats.onnx.values import all_tensors, dtype_of, spec_of
from nbconvert_kit.worker import Worker

WORKER = Worker("onnxruntime", "formats.onnx.runtime")


class OnnxFile(Artifact):
    """`proto` is the graph without its large weights, which lie in `blobs`. Never change it: use `draft`."""

    format = "onnx"

    def __init__(self, proto: ModelProto, blobs: Iterable[Blob] = ()) -> None:
        self.proto = proto
        self.blobs = tuple(blobs)

    @classmethod
    def from_proto(cls, model: ModelProto) -> OnnxFile:
        """From a model that holds its own weights."""
        blob = Blob.holding(model.SerializeToString())
        return cls(weights.parse_without_weights(blob), [blob])

    def draft(self) -> ModelProto:
        """A copy of the graph to edit, and to make a new OnnxFile from with the same blobs."""
        copy = ModelProto()
        copy.CopyFrom(self.proto)
        return copy

    def array(self, tensor: TensorProto) -> Array:
        return weights.read_array(tensor, self._views)

    @cached_property
    def _views(self) -> dict[str, memoryview]:
        return {blob.path.name: blob.view() for blob in self.blobs}

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxFile, (self.proto, self.blobs)

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        stored = {tensor.name for tensor in self.proto.graph.initializer}
        return tuple(spec_of(info) for info in self.proto.graph.input if info.name not in stored)

    @cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(spec_of, self.proto.graph.output))

    @property
    def size(self) -> int:
        stored = (t for t in all_tensors(self.proto.graph) if t.data_location == TensorProto.EXTERNAL)
        return self.proto.ByteSize() + sum(len(weights.stored_bytes(t, self._views)) for t in stored)

    @cached_property
    def outline(self) -> Outline:
        graph = self.proto.graph
        nodes = tuple(Node(n.name, n.op_type, tuple(n.input), tuple(n.output)) for n in graph.node)
        stored = {t.name: TensorSpec(t.name, dtype_of(t.data_type), tuple(t.dims)) for t in graph.initializer}
        return Outline(nodes, stored | {s.name: s for s in self.inputs + self.outputs}, frozenset(stored))

    def weight(self, name: str) -> Array:
        return self.array(next(tensor for tensor in self.proto.graph.initializer if tensor.name == name))

    def native(self) -> ModelProto:
        model = self.draft()
        for tensor in all_tensors(model.graph):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = bytes(weights.stored_bytes(tensor, self._views))
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
        return model

    def select(self, inputs: InputChoice | None, outputs: Sequence[str] | None) -> OnnxFile:
        model = self.draft()
        for info in model.graph.input:
            for dim, size in zip(
                info.type.tensor_type.shape.dim, (inputs or {}).get(info.name) or (), strict=False
            ):
                if isinstance(size, int):
                    dim.dim_value = size
        return OnnxFile(model, self.blobs)

    def warm_up(self) -> None:
        WORKER.start()

    def run(self, samples: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[dict[str, Array]]:
        model, outputs = self.draft(), [spec.name for spec in self.outputs]
        for name in set(tensors or ()) - set(outputs):
            model.graph.output.add(name=name)
        graph = Blob.holding(model.SerializeToString(), ".onnx")
        return WORKER.call("formats.onnx.runtime:run", graph.path, samples, tensors or outputs)

    def to_onnx(self) -> Translation[OnnxFile]:
        return Translation(self)

    def save(self, path: Path) -> None:
        path.write_bytes(self.native().SerializeToString())
