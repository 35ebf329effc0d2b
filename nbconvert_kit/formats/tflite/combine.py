"""Makes one TFLite file of several, with a signature for each.

Equal weights become one buffer. XNNPACK's weight cache knows a weight by its buffer, so with that
cache the signatures share the packed weights too.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.core.equal_weights import EqualWeights
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tflite import initial_state, metadata
from nbconvert_kit.formats.tflite.interface import stored_shape
from nbconvert_kit.formats.tflite.ports import Port
from nbconvert_kit.formats.tflite.schema import (
    OperatorCodes,
    SchemaObject,
    fb,
    metadata_entries,
    reporting_damage,
    text_of,
)
from nbconvert_kit.formats.tflite.versions import RELEASE_ENTRY, stated_release

if TYPE_CHECKING:
    from nbconvert_kit.formats.tflite.model import TfliteFile

_POSITIONAL_METADATA = {"model_control_dependencies", "OfflineMemoryAllocation"}
"""These refer to subgraphs by their numbers, which change. They only order work and place tensors."""


def combine(files: Mapping[str, TfliteFile]) -> TfliteFile:
    """Of each file, only what its default signature runs is taken."""
    first = next(iter(files.values()))
    with reporting_damage():
        blob = metadata.repacked(_Combination(files).model, first.blob)
    has_one_origin = all(file.origin == first.origin for file in files.values())
    return type(first)(blob, origin=first.origin if has_one_origin else None)


class _Combination:
    """The signatures are the first subgraphs, so that `invoke` runs the default one. Their callees follow."""

    def __init__(self, files: Mapping[str, TfliteFile]) -> None:
        self._codes = OperatorCodes()
        self._weights = EqualWeights[int]()
        self._callees: dict[Hashable, int] = {}
        self._origins = list(dict.fromkeys(file.origin for file in files.values()))
        first = next(iter(files.values())).tables
        self.model = model = fb.ModelT(version=first.version, description=first.description)
        model.operatorCodes = self._codes.codes
        model.buffers = [fb.BufferT()]
        model.subgraphs = [None] * len(files)
        model.signatureDefs = []
        for number, (name, file) in enumerate(files.items()):
            model.subgraphs[number] = self._subgraph(file, file.interface.subgraph)
            model.subgraphs[number].name = name
            signature = fb.SignatureDefT(signatureKey=name, subgraphIndex=number)
            signature.inputs = _tensor_maps(file.interface.inputs)
            signature.outputs = _tensor_maps(file.interface.outputs)
            model.signatureDefs.append(signature)
        model.metadata = self._metadata(files)

    def _subgraph(self, file: TfliteFile, number: int) -> SchemaObject:
        graph = copy.copy(file.tables.subgraphs[number])
        graph.tensors = [self._tensor(file, tensor) for tensor in graph.tensors or ()]
        graph.operators = [self._operator(file, operator) for operator in graph.operators or ()]
        return graph

    def _tensor(self, file: TfliteFile, source: SchemaObject) -> SchemaObject:
        tensor = copy.copy(source)
        content = file.tables.buffers[source.buffer].data
        if content is None or not len(content):
            tensor.buffer = 0
        else:
            tensor.buffer = self._weights.place_of(content, _packing(source), lambda: self._buffer(content))
        return tensor

    def _buffer(self, content: Array | None) -> int:
        self.model.buffers.append(fb.BufferT(data=content))
        return len(self.model.buffers) - 1

    def _operator(self, file: TfliteFile, source: SchemaObject) -> SchemaObject:
        operator = copy.copy(source)
        operator.opcodeIndex = self._codes.index(file.tables.operatorCodes[source.opcodeIndex])
        operator.builtinOptions = self._options(file, source.builtinOptions)
        operator.builtinOptions2 = self._options(file, source.builtinOptions2)
        return operator

    def _options(self, file: TfliteFile, source: SchemaObject | None) -> SchemaObject | None:
        if source is None:
            return None
        options = copy.copy(source)
        for field, value in vars(source).items():
            if field == "initSubgraphIndex":
                # Signatures with the same variables keep one subgraph to set them, which then runs only once.
                setattr(options, field, self._callee(file, value, (file.origin, file.subgraphs[value].name)))
            elif field.endswith("SubgraphIndex"):
                setattr(options, field, self._callee(file, value))
            elif field.endswith("SubgraphIndices") and value is not None:
                setattr(options, field, [self._callee(file, int(number)) for number in value])
        # Variables are shared by name. Those of different files must stay apart.
        origin = self._origins.index(file.origin)
        if origin and isinstance(options, fb.VarHandleOptionsT):
            options.container = f"{text_of(options.container)}{origin}"
        return options

    def _callee(self, file: TfliteFile, number: int, key: Hashable = None) -> int:
        """Its new number. Subgraphs with the same `key` become one."""
        key = key or (file.blob, number)
        if key not in self._callees:
            self._callees[key] = len(self.model.subgraphs)
            self.model.subgraphs.append(None)
            self.model.subgraphs[self._callees[key]] = self._subgraph(file, number)
        return self._callees[key]

    def _metadata(self, files: Mapping[str, TfliteFile]) -> list[SchemaObject]:
        """The first file's, but the newest release that any file needs, and the initial state of each."""
        first = next(iter(files.values()))
        contents = metadata_entries(first.tables)
        newest = metadata_entries(max(files.values(), key=_release).tables)
        if RELEASE_ENTRY in newest:
            contents[RELEASE_ENTRY] = newest[RELEASE_ENTRY]
        if first.interface.subgraph:  # it describes the first subgraph, which was another
            contents.pop(metadata.ENTRY, None)
        contents.pop(initial_state.ENTRY, None)
        states = {name: initial_state.read(file.root, file.interface) for name, file in files.items()}
        if any(states.values()):
            contents[initial_state.ENTRY] = np.frombuffer(initial_state.written(states), np.uint8)
        kept = [name for name in contents if name not in _POSITIONAL_METADATA]
        return [fb.MetadataT(name=name, buffer=self._buffer(contents[name])) for name in kept]


def _tensor_maps(ports: Sequence[Port]) -> list[SchemaObject]:
    return [fb.TensorMapT(name=port.spec.name, tensorIndex=port.index) for port in ports]


def _packing(tensor: SchemaObject) -> Hashable:
    """What XNNPACK packs a weight by. Its cache would mix up two readings of one buffer."""
    scale = tensor.quantization and tensor.quantization.scale
    return tensor.type, stored_shape(tensor), None if scale is None else np.asarray(scale).tobytes()


def _release(file: TfliteFile) -> list[int]:
    parts = (stated_release(file.tables) or "").split(".")
    return [int(part) for part in parts if part.isdecimal()]
