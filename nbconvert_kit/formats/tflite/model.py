"""A TFLite model."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.description import Description
from nbconvert_kit.core.errors import is_raised_here
from nbconvert_kit.core.limits import check_nodes
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.names import resolve
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE, Signature
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.tflite import initial_state, metadata
from nbconvert_kit.formats.tflite.combine import combine
from nbconvert_kit.formats.tflite.graph import FileTensor, Operator, Subgraph, link, unpack
from nbconvert_kit.formats.tflite.interface import read_interface, signature_defs
from nbconvert_kit.formats.tflite.outline import outline_of
from nbconvert_kit.formats.tflite.ports import Interface
from nbconvert_kit.formats.tflite.schema import SchemaObject, fb, operator_name, reporting_damage, text_of
from nbconvert_kit.formats.tflite.state import Variables, may_keep_state, reached
from nbconvert_kit.formats.tflite.versions import stated_release


@contextmanager
def _parsing() -> Iterator[None]:
    """For calls of the generated classes, which raise TypeError for an offset that is out of range."""
    with reporting_damage():
        try:
            yield
        except TypeError as error:
            if is_raised_here(error):
                raise
            raise struct.error(str(error)) from error


class TfliteFile(ModelFile):
    """The flatbuffer in `blob`, seen through the signature that the user chose, or else the default one."""

    format = "tflite"

    def __init__(
        self,
        blob: Blob,
        chosen_signature: str | None = None,
        whole: TfliteFile | None = None,
        origin: str | None = None,
    ) -> None:
        self.blob = blob
        self.chosen_signature = chosen_signature
        self.whole = whole
        """The file that `with_signature` took this one from, whose tables it shares."""
        self.origin = origin or blob.name
        """The same for the signatures and edits of one file, which have their variables in common."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return TfliteFile, (self.blob, self.chosen_signature, self.whole, self.origin)

    @cached_property
    def root(self) -> SchemaObject:
        """A view of the bytes, which reads only what is asked of it."""
        return fb.Model.GetRootAs(self.blob.view())

    @cached_property
    def interface(self) -> Interface:
        with _parsing():
            return read_interface(self.root, self.chosen_signature)

    @cached_property
    def operator_codes(self) -> tuple[SchemaObject, ...]:
        with _parsing():
            views = map(self.root.OperatorCodes, range(self.root.OperatorCodesLength()))
            return tuple(map(fb.OperatorCodeT.InitFromObj, views))

    @cached_property
    def tables(self) -> SchemaObject:
        """The whole file as an `fb.ModelT`. Never change it: use a `Draft`."""
        if self.whole:
            return self.whole.tables
        with _parsing():
            graphs = map(self.root.Subgraphs, range(self.root.SubgraphsLength()))
            count = sum(graph.OperatorsLength() for graph in graphs)
            if 4 * count > self.size:
                raise ValueError("it lists more operators than it holds")
            check_nodes(count)
            return unpack(self.blob.view())

    @cached_property
    def subgraphs(self) -> tuple[Subgraph, ...]:
        with reporting_damage():
            return link(self.tables, self.interface)

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[self.interface.subgraph]

    @property
    def operators(self) -> list[Operator]:
        """Of all subgraphs."""
        return [operator for graph in self.subgraphs for operator in graph.operators]

    @cached_property
    def _own_subgraphs(self) -> list[Subgraph]:
        """The main graph, and then all but those that only other signatures run."""
        with _parsing():
            signatures = [signature.subgraphIndex for signature in signature_defs(self.root).values()]
        own = reached(self.subgraphs, [self.interface.subgraph])
        of_signatures = {*own, *reached(self.subgraphs, signatures)}
        rest = [number for number in range(len(self.subgraphs)) if number not in of_signatures]
        return [self.subgraphs[number] for number in own + rest]

    def tensor(self, name: str) -> FileTensor:
        """One of the main graph's, by its own name or that of an output that it is."""
        return self._main_tensors[resolve(name, self._main_tensors, "tensor")]

    @cached_property
    def _main_tensors(self) -> dict[str, FileTensor]:
        outputs = {port.spec.name: self.main.tensors[port.index] for port in self.interface.outputs}
        return outputs | {tensor.name: tensor for tensor in self.main.tensors}

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(port.spec for port in self.interface.inputs)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(port.spec for port in self.interface.outputs)

    @cached_property
    def state(self) -> tuple[TensorSpec, ...]:
        return self._state_of(self.interface)

    @cached_property
    def signatures(self) -> Mapping[str, Signature]:
        interfaces = {self.interface.subgraph: self.interface}
        if self.chosen_signature is None:
            with _parsing():
                for key in signature_defs(self.root):
                    other = read_interface(self.root, key)
                    interfaces.setdefault(other.subgraph, other)
        return {
            interface.signature or DEFAULT_SIGNATURE: Signature(
                tuple(port.spec for port in interface.inputs),
                tuple(port.spec for port in interface.outputs),
                self._state_of(interface),
            )
            for interface in interfaces.values()
        }

    def with_signature(self, name: str) -> TfliteFile:
        return self if len(self.signatures) == 1 else TfliteFile(self.blob, name, self, self.origin)

    @property
    def hides_signatures(self) -> bool:
        """Whether the flatbuffer has others besides the chosen one."""
        return self.chosen_signature is not None and self.root.SignatureDefsLength() > 1

    def alone(self) -> TfliteFile:
        """A flatbuffer of just the default signature, and of what that runs."""
        return combine({self.interface.signature or DEFAULT_SIGNATURE: self})

    def _state_of(self, interface: Interface) -> tuple[TensorSpec, ...]:
        if not self._may_keep_state:
            return ()
        return tuple(self._variables_of(interface, self._is_alone).state.values())

    @property
    def _may_keep_state(self) -> bool:
        """Most files are settled by their operator codes, without being unpacked."""
        return any(code.customCode or may_keep_state(operator_name(code)) for code in self.operator_codes)

    @property
    def _is_alone(self) -> bool:
        """Whether the user has chosen this signature, so that no other is ever called."""
        return self.chosen_signature is not None and self.whole is None

    @cached_property
    def variables(self) -> Variables:
        return self._variables_of(self.interface, self._is_alone)

    def _variables_of(self, interface: Interface, is_alone: bool) -> Variables:
        with _parsing():
            interfaces = [read_interface(self.root, key) for key in signature_defs(self.root)] or [interface]
            ports = {port.spec.name for one in interfaces for port in one.inputs + one.outputs}
            called = [interface.subgraph] if is_alone else [one.subgraph for one in interfaces]
            return Variables(self.subgraphs, interface.subgraph, called, ports)

    @cached_property
    def frozen_state(self) -> list[str]:
        """In a signature that the user has chosen, the variables that only the others change."""
        if not (self._is_alone and self._may_keep_state):
            return []
        shared = self._variables_of(self.interface, is_alone=False).state
        return [name for name in shared if name not in self.variables.state]

    @property
    def initial_state(self) -> Feeds:
        with _parsing():
            hidden = {spec.name: self.variables.initial_state(spec.name) for spec in self.state}
            return {**initial_state.read(self.root, self.interface), **hidden}

    @property
    def quantization(self) -> dict[str, Quantization]:
        ports = self.interface.inputs + self.interface.outputs
        return {port.spec.name: port.quantization for port in ports if port.quantization}

    @cached_property
    def app_description(self) -> Description:
        texts = dict(self._stored_description.metadata)
        texts.pop(metadata.SCALING_KEY, None)
        return replace(self._stored_description, metadata=texts)

    @cached_property
    def pixel_scaling(self) -> dict[str, tuple[Array, Array]]:
        return metadata.pixel_scaling(self._stored_description)

    @cached_property
    def _stored_description(self) -> Description:
        with _parsing():
            names = [self.root.Metadata(index).Name() for index in range(self.root.MetadataLength())]
        if metadata.ENTRY.encode() not in names:  # settled without unpacking the file
            return Description()
        with reporting_damage():
            return metadata.description_of(self.tables, self.blob, self.interface)

    @property
    def size(self) -> int:
        return self.blob.size

    @cached_property
    def outline(self) -> Outline:
        return outline_of(
            self._own_subgraphs, self.interface, self._facts(), lambda tensor: tensor.spec.shape
        )

    @cached_property
    def detailed_outline(self) -> Outline:
        """A free first axis of an input is taken to be the batch, and counts as 1."""
        if all(tensor.spec.is_static for tensor in self.main.tensors):
            return self.outline
        from nbconvert_kit.formats.tflite.to_onnx.shapes import inferred_shapes

        shapes = {tensor: tensor.spec.shape or () for tensor in self.main.inputs}
        batch_of_one = {tensor: (1, *shape[1:]) for tensor, shape in shapes.items() if shape[:1] == (None,)}
        with reporting_damage():
            inferred = inferred_shapes(self.subgraphs, self.variables, batch_of_one)
        return outline_of(
            self._own_subgraphs,
            self.interface,
            self.outline.facts,
            lambda tensor: inferred.get(tensor, tensor.spec.shape),
        )

    def _facts(self) -> dict[str, str]:
        with _parsing():
            other_signatures = [key for key in signature_defs(self.root) if key != self.interface.signature]
            release = stated_release(self.tables)
            facts = {
                "producer": text_of(self.tables.description),
                "needs": release and f"TFLite {release} or later",
                "signature": self.interface.signature,
                "other signatures": listed(other_signatures),
            }
        return {key: text for key, text in facts.items() if text}

    def weight(self, name: str) -> Array:
        """Quantized weights come as the real numbers that they stand for."""
        tensor = self._all_tensors[name]
        with reporting_damage():
            return tensor.value()

    @cached_property
    def _all_tensors(self) -> dict[str, FileTensor]:
        return {tensor.name: tensor for graph in self.subgraphs for tensor in graph.tensors}

    def native(self) -> object:
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(model_content=self.blob.path.read_bytes())

    def save(self, path: Path) -> None:
        saved = self.alone() if self.hides_signatures else self
        saved.blob.copy_to(path)
