"""Repairs of an ONNX file's form. All but the last leave its results as they are."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from nbconvert_kit.core.editor import Editor
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.named_fix import Named
from nbconvert_kit.hub import opsets, requirements, topology, well_formed
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.opset_conversion import WRITTEN_OPSETS, OpsetError, in_opset
from nbconvert_kit.hub.proto import ModelProto, NodeProto, TensorProto, ValueInfoProto
from nbconvert_kit.hub.topology import refill
from nbconvert_kit.hub.values import all_graphs, all_nodes
from nbconvert_kit.hub.workers import toolchain

Definition = TypeVar("Definition", TensorProto, ValueInfoProto, NodeProto)


@dataclass(frozen=True, repr=False, eq=False)
class Repair(Named):
    def apply(self, file: ModelFile, editor: Editor[ModelFile]) -> ModelFile:
        if not isinstance(file, OnnxFile):
            raise ModelError(f"{self.code} repairs ONNX models, and this one is {file.format}.")
        return self.repair(file)

    def repair(self, file: OnnxFile) -> OnnxFile:
        model = file.draft()
        self.edit(model, file)
        return OnnxFile(model, file.blobs)

    def edit(self, model: ModelProto, file: OnnxFile) -> None:
        """Edit the draft of `file`. A repair that needs new weights overrides `repair` instead."""
        raise NotImplementedError


class MergeDuplicates(Repair):
    description = "keep one of each set of identical definitions"

    def edit(self, model: ModelProto, file: OnnxFile) -> None:
        for graph in reversed(list(all_graphs(model.graph))):
            refill(graph.initializer, _distinct(graph.initializer, lambda tensor: weight_key(tensor, file)))
            refill(graph.input, _distinct(graph.input, input_key))
            refill(graph.node, _distinct(graph.node, node_key))


class SortNodes(Repair):
    description = "sort the nodes into the order in which they run"

    def edit(self, model: ModelProto, file: OnnxFile) -> None:
        topology.sort(model.graph)


class NumberNodes(Repair):
    description = "number the nodes that share a name"

    def edit(self, model: ModelProto, file: OnnxFile) -> None:
        nodes = [node for node in all_nodes(model.graph) if node.name]
        names = Names(reserved=(node.name for node in nodes))
        for node in nodes:
            node.name = names.claim(node.name)


class UnlistWeights(Repair):
    description = "take the weights off the list of inputs"

    def edit(self, model: ModelProto, file: OnnxFile) -> None:
        stored = {tensor.name for tensor in model.graph.initializer}
        refill(model.graph.input, [info for info in model.graph.input if info.name not in stored])
        opsets.allow_unlisted_weights(model)


class DropUnusedNodes(Repair):
    description = "drop the nodes that no output depends on"

    def edit(self, model: ModelProto, file: OnnxFile) -> None:
        topology.prune_all(model.graph)


class LowerIrVersion(Repair):
    description = "mark the file with the lowest IR version for its opset"

    def edit(self, model: ModelProto, file: OnnxFile) -> None:
        model.ir_version = min(model.ir_version, requirements.lowest_ir_version(model))


@dataclass(frozen=True, repr=False, eq=False)
class SetOpset(Repair):
    """Rewrite the operators for another opset, older or newer."""

    opset: int

    @property
    def description(self) -> str:
        return f"convert to opset {self.opset}"

    def repair(self, file: OnnxFile) -> OnnxFile:
        _check_opset(self.opset, toolchain.newest_opset())
        well_formed.require_complete_nodes(file)
        try:
            return in_opset(file, self.opset)
        except OpsetError as error:
            if self.opset in WRITTEN_OPSETS:
                advice = f'model.convert("onnx", opset={self.opset}) rebuilds it from simpler operators.'
            else:
                advice = "Export it again with that opset."
            raise ModelError(
                f"Can't bring this model to opset {self.opset}, since {error}. {advice}"
            ) from None


@dataclass(frozen=True, repr=False, eq=False)
class AssumeOpset(Repair):
    """For an opset newer than the installed onnx, where nothing can tell whether an operator changed."""

    keeps_results: ClassVar[bool] = False
    opset: int

    @property
    def description(self) -> str:
        return f"read the operators as those of opset {self.opset}"

    def edit(self, model: ModelProto, file: OnnxFile) -> None:
        _check_opset(self.opset, toolchain.newest_opset())
        opsets.stamp(model, self.opset)


def _check_opset(opset: object, newest: int) -> None:
    if isinstance(opset, bool) or not isinstance(opset, int) or not 1 <= opset <= newest:
        raise ModelError(f"An opset is a whole number from 1 to {newest}, not {opset!r}.")


def weight_key(tensor: TensorProto, file: OnnxFile) -> Hashable:
    from hashlib import sha256

    value = file.array(tensor)
    content = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
    return tensor.name, tensor.data_type, value.shape, sha256(content).digest()


def input_key(info: ValueInfoProto) -> Hashable:
    return info.name, info.type.SerializeToString()


def node_key(node: NodeProto) -> Hashable:
    attributes = tuple(sorted(attribute.SerializeToString() for attribute in node.attribute))
    return tuple(node.output), node.domain, node.op_type, tuple(node.input), attributes


def _distinct(definitions: Sequence[Definition], key: Callable[[Definition], Hashable]) -> list[Definition]:
    """Only definitions of the same name are compared, so that no other weight is read."""
    names = [tuple(item.output) if isinstance(item, NodeProto) else item.name for item in definitions]
    counts = Counter(names)
    kept: dict[Hashable, Definition] = {}
    for name, definition in zip(names, definitions, strict=True):
        kept.setdefault(key(definition) if counts[name] > 1 else name, definition)
    return list(kept.values())
