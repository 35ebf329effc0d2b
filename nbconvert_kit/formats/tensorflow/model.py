"""A TensorFlow model: a graph, the values of its variables, and which tensors are its ends."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE, Signature
from nbconvert_kit.core.specs import Array, Feeds, Size, TensorSpec
from nbconvert_kit.formats.tensorflow import outline, saving
from nbconvert_kit.formats.tensorflow.inference import Inference
from nbconvert_kit.formats.tensorflow.repair.variables import state_variables
from nbconvert_kit.formats.tensorflow.rewiring import replacing
from nbconvert_kit.formats.tensorflow.serializing import graph_def, stored_bytes
from nbconvert_kit.hub.tensorflow.analysis.facts import Fact
from nbconvert_kit.hub.tensorflow.analysis.infer import infer
from nbconvert_kit.hub.tensorflow.dropout import is_random
from nbconvert_kit.hub.tensorflow.dtypes import plain
from nbconvert_kit.hub.tensorflow.graph import Graph, Op, placeholder
from nbconvert_kit.hub.tensorflow.op_signatures import dtype_of
from nbconvert_kit.hub.tensorflow.proto import Message

SIZE_NAMES = "_size_names"
"""The attribute of a placeholder that names its free sizes."""
_BYTES_PER_NODE = 150
_OTHER_OUTPUTS_SHOWN = 5


class SignatureEnd(NamedTuple):
    """An input or an output as a SavedModel knows it."""

    key: str
    tensor: str


@dataclass(frozen=True, eq=False)
class SavedSignature:
    """A signature in a SavedModel's folder, which TensorFlow's own loaders can run."""

    folder: Blob
    tags: tuple[str, ...]
    name: str
    inputs: Mapping[str, SignatureEnd]
    """By the model's names, as are `outputs`."""
    outputs: Mapping[str, SignatureEnd]
    is_servable: bool = True
    """Whether the main graph restores the signature's variables. If not, only Python's loader does."""
    filename_tensor: str = ""
    restore_op: str = ""
    trainable: Collection[str] = ()
    """The variables that Python's loader lists as such."""


class OtherSignature(NamedTuple):
    """One besides the default signature. Its graph is read when it is asked for."""

    interface: Signature
    open: Callable[[], TensorFlowGraph]


@dataclass(frozen=True, eq=False)
class Source:
    """What a graph was read from."""

    kind: str
    size: int | None = None
    """Of its files, for as long as they hold just this model."""
    signature_name: str = ""
    saved_signature: SavedSignature | None = None
    """For as long as the graph is not edited."""
    other_signatures: Mapping[str, OtherSignature] = field(default_factory=dict)
    """Those that compute something else, unless the user has chosen this one. Edits leave them be."""
    is_part: bool = False
    """Whether `with_signature` took it from a model that is saved as the folder of `saved_signature`."""
    whole: TensorFlowGraph | None = None
    """The model that `with_signature` took it from, if that is saved as a new folder."""
    frozen_state: tuple[str, ...] = ()
    """In a signature that the user has chosen, the variables that only the others change."""
    other_outputs: tuple[str, ...] = ()
    is_trusted: bool = False
    needs: str = ""
    """The oldest runtime that opens it, if the toolkit wrote it."""


@dataclass(frozen=True, eq=False, repr=False)
class TensorFlowGraph(ModelFile):
    """An input need not be a placeholder: a graph that reads a queue is fed behind it."""

    format = "tensorflow"
    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    source: Source

    def __reduce__(self) -> tuple[type[TensorFlowGraph], tuple[object, ...]]:
        """Leaves out all that is cached."""
        return TensorFlowGraph, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def ends(self) -> tuple[str, ...]:
        return self.input_names + self.output_names

    def edited(
        self, graph: Graph, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
    ) -> TensorFlowGraph:
        """A model of another graph, with the same inputs and outputs unless they are given."""
        other_outputs = self.source.other_outputs if outputs is None else ()
        other_outputs = tuple(name for name in other_outputs if graph.has(name))
        source = replace(
            self.source, size=None, saved_signature=None, whole=None, other_outputs=other_outputs, needs=""
        )
        inputs = self.input_names if inputs is None else inputs
        return TensorFlowGraph(graph, tuple(inputs), tuple(outputs or self.output_names), source)

    @property
    def unchanged_folder(self) -> SavedSignature | None:
        """The SavedModel that `save` copies whole, if this model is its default signature as it was read."""
        return None if self.source.size is None else self.source.saved_signature

    @cached_property
    def fed(self) -> Graph:
        """The graph with a placeholder for each input."""
        inner = [name for name in self.input_names if self.graph.source(name).kind != "Placeholder"]
        if not inner:
            return self.graph
        facts = infer(self.graph.pruned(inner))
        ops = []
        for name in inner:
            shape = facts.get(name, Fact()).spec(name).shape
            ops.append(placeholder(name, dtype_of(self.graph, name), shape))
        return replacing(self.graph, ops)

    @cached_property
    def inference(self) -> Inference:
        return Inference(self.fed, self.output_names)

    @property
    def signatures(self) -> Mapping[str, Signature]:
        name = self.source.signature_name or DEFAULT_SIGNATURE
        others = {key: other.interface for key, other in self.source.other_signatures.items()}
        return {name: Signature(self.inputs, self.outputs, self.state), **others}

    def with_signature(self, name: str) -> TensorFlowGraph:
        source = self.source
        if not source.other_signatures:
            return self
        part = self if name == source.signature_name else source.other_signatures[name].open()
        part_source = replace(
            part.source,
            size=None,
            signature_name=name,
            other_signatures={},
            is_part=self.unchanged_folder is not None,
            whole=None if self.unchanged_folder else self,
            is_trusted=source.is_trusted,
            needs=source.needs,
        )
        return replace(part, source=part_source)

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self._input_spec(self.fed.ops[name]) for name in self.input_names)

    def _input_spec(self, op: Op) -> TensorSpec:
        shape: tuple[Size, ...] | None = op.attrs["shape"].sizes
        if shape is None and op.name in self.optional_inputs:
            shape = ()
        size_names = op.attrs.get(SIZE_NAMES)
        if shape and size_names:
            shape = tuple(name or size for name, size in zip(size_names, shape, strict=True))
        return TensorSpec(op.name, plain(op.attrs["dtype"]), shape)

    @cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self._output_spec(name) for name in self.output_names)

    def _output_spec(self, name: str) -> TensorSpec:
        fact = self.inference.facts.get(name) or Fact(dtype_of(self.graph, name))
        return fact.spec(name)

    @cached_property
    def state(self) -> tuple[TensorSpec, ...]:
        variables = state_variables(self.inference.graph, self.output_names)
        return tuple(
            TensorSpec(op.name, plain(op.attrs["dtype"]), op.attrs["shape"].sizes) for op in variables
        )

    @property
    def initial_state(self) -> Feeds:
        variables = [self.graph.ops[spec.name] for spec in self.state]
        return {op.name: np.asarray(op.weight) for op in variables if op.weight is not None}

    @cached_property
    def optional_inputs(self) -> Feeds:
        return {flag.name: flag.value for flag in self.inference.flags if flag.name in self.input_names}

    @property
    def size(self) -> int:
        if self.source.size:
            return self.source.size
        variables = sum(op.weight.nbytes for op in saving.valued_variables(self.graph))
        return stored_bytes(self.graph) + variables + _BYTES_PER_NODE * len(self.graph.ops)

    @cached_property
    def outline(self) -> Outline:
        source = self.source
        facts = {
            "read from": source.kind,
            "other likely outputs": ", ".join(source.other_outputs[:_OTHER_OUTPUTS_SHOWN]),
            "signatures": ", ".join(self.signatures) if source.signature_name else "",
            "needs": source.needs,
        }
        known_facts = {label: text for label, text in facts.items() if text}
        return outline.outline(self.graph, known_facts, self.inputs + self.outputs)

    @cached_property
    def detailed_outline(self) -> Outline:
        return outline.with_shapes(self.outline, self.graph, self.inference.facts)

    def weight(self, name: str) -> Array:
        _, op = outline.find_op(self.graph, name)
        view = np.asarray(op.weight).view()
        view.flags.writeable = False
        return view

    def native(self) -> Message:
        """A GraphDef."""
        return graph_def(self.graph)

    def save(self, path: Path) -> None:
        if self.unchanged_folder and not saving.is_graph_file(path):
            self.unchanged_folder.folder.copy_to(path)
        elif self.source.other_signatures:
            self._save_signatures(path)
        else:
            saving.save(self.graph, self.inputs, self.outputs, path)

    def _save_signatures(self, path: Path) -> None:
        """A GraphDef has no signatures, so each of the others becomes a file beside it."""
        from nbconvert_kit.formats.tensorflow.combined_folder import write_combined

        parts = {name: self.with_signature(name) for name in self.signatures}
        if saving.is_graph_file(path):
            CombinedFile(parts).save(path)
        else:
            write_combined(parts, path)

    @property
    def is_checked_on_saving(self) -> bool:
        """True of a graph that is edited or newly frozen, since the optimizer may then treat it otherwise."""
        if self.unchanged_folder:
            return False
        is_new = self.source.size is None or bool(saving.valued_variables(self.graph))
        return is_new and not any(map(is_random, self.inference.computing.all_ops()))
