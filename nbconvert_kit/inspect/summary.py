"""What a model is made of, for every format."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from nbconvert_kit.core.errors import reading
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.core.text import byte_size, counted, listed, table
from nbconvert_kit.formats import registry
from nbconvert_kit.inspect.interfaces import interface_rows, interfaces

if TYPE_CHECKING:
    import pandas as pd

COLUMNS: tuple[str, ...] = ("name", "op", "inputs", "outputs", "parameters", "multiply_adds")
_MULTIPLYING = re.compile(r"conv(?!ert)|matmul|gemm", re.IGNORECASE)
_PACKED_INPUTS = {"MatMulNBits": 1, "GatherBlockQuantized": 0}
"""onnxruntime's operators that take narrow integers packed into bytes, with the position of that input."""


@dataclass(frozen=True)
class Layer:
    """A node with its shapes. A weight that layers share counts in the first one's `parameters`."""

    name: str
    op: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    parameters: int
    multiply_adds: int | None
    inside: str | None

    @property
    def row(self) -> tuple[str, str, str, str, int, int | None]:
        """Its values for `COLUMNS`."""
        inputs = ", ".join(spec.type_text for spec in self.inputs)
        outputs = ", ".join(spec.type_text for spec in self.outputs)
        return self.name, self.op, inputs, outputs, self.parameters, self.multiply_adds


class Summary(Shown):
    """Reads no weights. Shapes are worked out when `layers` or `multiply_adds` is first used."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        outline = file.outline
        self.format, self.size = file.format, file.size
        self.inputs, self.outputs = file.inputs, file.outputs
        self.signatures = interfaces(file)
        self.facts = outline.facts
        self.node_count = len(outline.nodes)
        self.op_counts = _most_frequent_first(node.op for node in outline.nodes)
        self._weight_sizes = _weight_sizes(outline)
        self.parameters = sum(self._weight_sizes.values())
        self.control_edges = sum(len(node.control_inputs) for node in outline.nodes)
        paths = (node.name.lstrip("/").split("/", 1) for node in outline.nodes)
        top_scopes = [path[0] for path in paths if len(path) > 1]
        self.scopes: Mapping[str, int] = dict(_most_frequent_first(top_scopes))
        """The number of nodes under each top-level name scope."""

    @cached_property
    @public_call()
    @reading("this model")
    def layers(self) -> tuple[Layer, ...]:
        outline = self._file.detailed_outline
        uncounted = dict(self._weight_sizes)
        return tuple(
            Layer(
                node.name,
                node.op,
                outline.specs(node.inputs),
                outline.specs(node.outputs),
                sum(uncounted.pop(name, 0) for name in node.inputs + node.outputs),
                node.multiply_adds,
                node.inside,
            )
            for node in outline.nodes
        )

    @cached_property
    def multiply_adds(self) -> int | None:
        """For one run, with a free batch size taken as 1. None where free sizes leave it open."""
        counted_layers = [layer for layer in self.layers if layer.multiply_adds is not None]
        if not counted_layers:
            return None
        multiplying_ops = {layer.op for layer in counted_layers if layer.multiply_adds}
        for layer in self.layers:
            if layer.multiply_adds is None and (layer.op in multiplying_ops or _MULTIPLYING.match(layer.op)):
                return None
        return sum(layer.multiply_adds or 0 for layer in counted_layers)

    def to_pandas(self) -> pd.DataFrame:
        """One row for each layer."""
        import pandas as pd

        rows = [layer.row for layer in self.layers]
        return pd.DataFrame(rows, columns=COLUMNS).astype({"multiply_adds": "Int64"})

    @property
    def count_suffix(self) -> str:
        """What to say after a count, since only the size covers every signature."""
        default, *others = self.signatures
        return f" in {default!r}" if others else ""

    @property
    def headline(self) -> str:
        amounts = (
            counted(self.node_count, "node"),
            counted(self.parameters, "parameter") + self.count_suffix,
            byte_size(self.size),
        )
        return f"{registry.TITLES[self.format]} model: {', '.join(amounts)}"

    def __repr__(self) -> str:
        rows = interface_rows(self.signatures)
        details = {
            **self.facts,
            "multiply-adds": f"{self.multiply_adds:,}" if self.multiply_adds else "",
            "operators": _tally(self.op_counts, limit=60),
            "control edges": f"{self.control_edges:,}" if self.control_edges else "",
            "name scopes": _tally(self.scopes, limit=10),
        }
        filled = [(title, text) for title, text in details.items() if text]
        return f"{self.headline}\n{table([*rows, *filled], indent=2)}"


def _most_frequent_first(names: Iterable[str]) -> Counter[str]:
    return Counter(dict(Counter(names).most_common()))


def _tally(counts: Mapping[str, int], limit: int) -> str:
    return listed((f"{count:,} {name}" for name, count in counts.items()), limit)


def _weight_sizes(outline: Outline) -> dict[str, int]:
    """Elements of each learned weight. Stored shapes, indices, masks and text are not parameters."""
    sizes: dict[str, int] = {}
    quantized = set()
    int32_sizes = {}
    for spec in outline.specs(outline.weights):
        count = spec.element_count
        if spec.dtype is None or count is None:
            continue
        if spec.dtype.kind in "fcV":
            sizes[spec.name] = count
        elif spec.dtype.kind in "iu" and spec.dtype.itemsize <= 2:
            sizes[spec.name] = count
            quantized.add(spec.name)
        elif spec.dtype == "int32":
            int32_sizes[spec.name] = count
    if quantized:
        for node in outline.nodes:
            if not quantized.isdisjoint(node.inputs):  # a quantized layer's bias is int32
                sizes.update({name: int32_sizes[name] for name in node.inputs if name in int32_sizes})
        for name, weights_per_byte in _packed_weights(outline).items():
            if name in sizes:
                sizes[name] *= weights_per_byte
    return sizes


def _packed_weights(outline: Outline) -> dict[str, int]:
    """The stored uint8 tensors that hold several weights in each byte, and how many."""
    packed = {}
    for node in outline.nodes:
        position = _PACKED_INPUTS.get(node.op)
        bits = node.attributes.get("bits", 4)
        if position is None or position >= len(node.inputs) or bits not in (2, 4):
            continue
        name = node.inputs[position]
        producer = outline.producers.get(name)
        if producer and producer.op == "Reshape" and producer.inputs:
            name = producer.inputs[0]
        if name in outline.weights and outline.tensors[name].dtype == "uint8":
            packed[name] = 8 // bits
    return packed
