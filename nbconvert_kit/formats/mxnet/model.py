"""An MXNet model: its symbol's JSON and its .params file."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.mxnet import params
from nbconvert_kit.formats.mxnet.inputs import Inputs, inputs_of
from nbconvert_kit.formats.mxnet.symbol import VARIABLE, Symbol, parse
from nbconvert_kit.formats.mxnet.translate import Walk, walk


@dataclass(frozen=True, eq=False, repr=False)
class MxnetFile(ModelFile):
    format = "mxnet"
    symbol_json: bytes
    params_file: Blob

    def __reduce__(self) -> tuple[type[MxnetFile], tuple[bytes, Blob]]:
        """Leaves out all that is cached."""
        return MxnetFile, (self.symbol_json, self.params_file)

    @cached_property
    def symbol(self) -> Symbol:
        return parse(self.symbol_json)

    @cached_property
    def weights(self) -> dict[str, Array]:
        """Those that the outputs need. A checkpoint may also hold a training head's, or the last batch."""
        stored = params.parse(self.params_file.view())
        read = [name for node in self.symbol.needed(self.symbol.outputs) for name in node.inputs]
        computed = {node.name for node in self.symbol.nodes if node.op != VARIABLE}
        no_weights = computed | {"data"}
        return {name: stored[name] for name in read if name in stored and name not in no_weights}

    @cached_property
    def found_inputs(self) -> Inputs:
        return inputs_of(self.symbol, self.weights)

    @cached_property
    def walked(self) -> Walk:
        return walk(self.symbol, self.weights, self.inputs)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.found_inputs.specs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.outline.specs(self.symbol.outputs)

    @property
    def size(self) -> int:
        return len(self.symbol_json) + self.params_file.size

    @cached_property
    def outline(self) -> Outline:
        nodes = [node for node in self.symbol.needed(self.symbol.outputs) if node.op != VARIABLE]
        nodes = [replace(node, multiply_adds=self._multiply_adds(node)) for node in nodes]
        facts = {"saved by": f"MXNet {self.symbol.version}"} if self.symbol.version else {}
        return Outline(tuple(nodes), self.walked.specs, frozenset(self.weights), facts)

    def _multiply_adds(self, node: Node) -> int | None:
        """For one sample."""
        specs = self.walked.specs
        if node.op not in ("Convolution", "Deconvolution", "FullyConnected") or node.name not in specs:
            return None
        placed = specs[node.inputs[0] if node.op == "Deconvolution" else node.name]
        values = replace(placed, shape=(placed.shape or ())[1:]).element_count
        weight = self.weights.get(node.inputs[1])
        return None if values is None or weight is None else values * math.prod(weight.shape[1:])

    def weight(self, name: str) -> Array:
        return self.weights[name]

    def native(self) -> object:
        raise UnavailableError(
            "MXNet itself is not used here. To open this model in it, `save` its two files."
        )

    def save(self, path: Path) -> None:
        """`path` names either file, or is the prefix of both."""
        prefix = params.prefix_of(path)
        symbol = path if path.suffix == ".json" else path.with_name(f"{prefix}-symbol.json")
        symbol.write_bytes(self.symbol_json)
        weights = path if path.suffix == ".params" else path.with_name(f"{prefix}-0000.params")
        self.params_file.copy_to(weights)
