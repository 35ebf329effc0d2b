"""An ONNX model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.hub import outline, shapes, storage, training, weights
from nbconvert_kit.hub.opsets import STANDARD_DOMAINS
from nbconvert_kit.hub.proto import ModelProto, TensorProto
from nbconvert_kit.hub.quantized.ports import stated_steps
from nbconvert_kit.hub.topology import defined_in
from nbconvert_kit.hub.values import all_graphs, all_nodes, copy_of, every_tensor, spec_of, stored_tensors


class OnnxFile(ModelFile):
    """`proto` is the graph without its large weights, which lie in `blobs`. Never change it: use `draft`."""

    format = "onnx"

    def __init__(self, proto: ModelProto, blobs: Iterable[Blob] = (), original: Blob | None = None) -> None:
        self.proto = proto
        self.blobs = tuple(blobs)
        self.original = original
        """The one of `blobs` that holds the whole model, as it was loaded, if nothing has changed since."""

    @classmethod
    def from_proto(cls, model: ModelProto) -> OnnxFile:
        """From a model that holds its own weights, which may be too large to serialize."""
        copy = copy_of(model)
        writer = weights.WeightWriter()
        for tensor in every_tensor(copy):
            if len(tensor.float_data) * 4 >= weights.LARGE_BYTES:
                writer.store(tensor, np.array(tensor.float_data, np.float32).data)
                tensor.ClearField("float_data")
            content = tensor.raw_data  # each read of the field copies it
            if len(content) >= weights.LARGE_BYTES:
                writer.store(tensor, content)
                tensor.ClearField("raw_data")
        # Protobuf frees a cleared field only with its whole message.
        return cls(ModelProto.FromString(copy.SerializeToString()), writer.blobs)

    def draft(self) -> ModelProto:
        """A copy of the graph to edit, and to make a new OnnxFile from with the same blobs."""
        return copy_of(self.proto)

    def array(self, tensor: TensorProto) -> Array:
        return weights.read_array(tensor, self._views)

    @cached_property
    def _views(self) -> weights.Views:
        return weights.Views(self.blobs)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self.proto.SerializeToString(), self.blobs, self.original)

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        stored = {tensor.name for tensor in self.proto.graph.initializer}
        specs = {info.name: spec_of(info) for info in self.proto.graph.input if info.name not in stored}
        return tuple(specs.values())

    @cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(spec_of, self.proto.graph.output))

    @cached_property
    def optional_inputs(self) -> Feeds:
        nodes = all_nodes(self.proto.graph)
        modal = [node for node in nodes if node.op_type in training.OPS and node.domain in STANDARD_DOMAINS]
        values: dict[str, Array] = {}
        for finding in training.findings(self.proto, modal):
            if finding.code == "training-flag":
                values.update(finding.fixes[0].bound_inputs(self))
        return values

    @cached_property
    def quantization(self) -> Mapping[str, Quantization]:
        return stated_steps(self)

    @cached_property
    def size(self) -> int:
        if self.original:
            return self.original.size
        return storage.length(storage.with_weights(self.proto))

    @cached_property
    def outline(self) -> Outline:
        return outline.outline(self.proto, shapes.declared(self.proto.graph))

    @cached_property
    def detailed_outline(self) -> Outline:
        return outline.refined(self.outline, shapes.completed(self.proto, self.tensor_specs))

    @cached_property
    def tensor_specs(self) -> Mapping[str, TensorSpec]:
        """Every tensor's type and shape, also inside subgraphs, as far as ONNX can infer them."""
        return shapes.inferred(self.proto)

    def weight(self, name: str) -> Array:
        return self.array(self.stored[name])

    @cached_property
    def stored(self) -> Mapping[str, TensorProto]:
        """Initializers and the values of Constant nodes, at any depth."""
        return stored_tensors(self.proto.graph)

    def constant(self, name: str) -> Array | None:
        """A stored tensor's value; None for any other, and for a name that several branches define."""
        return self.weight(name) if name in self.stored and self.definitions[name] == 1 else None

    @cached_property
    def definitions(self) -> Counter[str]:
        """How often each tensor's name is defined."""
        return Counter(name for graph in all_graphs(self.proto.graph) for name in defined_in(graph))

    def native(self) -> ModelProto:
        model = self.draft()
        for tensor in every_tensor(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = bytes(weights.stored_bytes(tensor, self._views))
                weights.detach(tensor)
        return model

    def save(self, path: Path) -> None:
        if self.original:
            self.original.copy_to(path)
        else:
            storage.write(self.proto, self.blobs, path)


def _restore(graph: bytes, blobs: Iterable[Blob], original: Blob | None) -> OnnxFile:
    return OnnxFile(ModelProto.FromString(graph), blobs, original)
