"""The ONNX builder that PyTorch's operators are translated with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.torch.call import OPSET
from nbconvert_kit.formats.torch.calling import array_of
from nbconvert_kit.hub.builder import Builder, Operand
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.topology import prune
from nbconvert_kit.hub.values import AttributeValue, info_of

FLOAT, INT64, BOOL, PIXEL = map(np.dtype, ("float32", "int64", "bool", "uint8"))
_TYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: FLOAT,
    torch.int64: INT64,
    torch.int32: np.dtype("int32"),
    torch.bool: BOOL,
    torch.uint8: PIXEL,
}
"""Runtimes lack many operators on the others, which PyTorch's exporter works around."""
_TAKING_PIXELS = {"Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
"""An image of bytes is followed only until it becomes floats."""


def is_followed(value: torch.Tensor) -> bool:
    return value.dtype in _TYPES and value.layout == torch.strided and value.numel() > 0


class NotFollowedError(Exception):
    """The module does something that only PyTorch's own exporter can follow."""


def require(condition: object) -> None:
    if not condition:
        raise NotFollowedError


@dataclass(frozen=True)
class Symbol:
    """A tensor of the graph."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.dtype, self.shape)


class TorchBuilder(Builder):
    """A layer is `encoder.0/Conv`, as is its result, and a weight has its name in the state dict."""

    result: Symbol
    """The type and shape that PyTorch gave for the operator that is being translated."""

    def __init__(self, outputs: Sequence[str], sharing: OnnxFile | None, *, are_sizes_final: bool) -> None:
        """Unless `are_sizes_final`, a layer that takes any size in PyTorch does so here, too."""
        super().__init__(OPSET, reserved=outputs)
        self.are_sizes_final = are_sizes_final
        self.sources: dict[str, tuple[str, Symbol]] = {}
        """For each result of `move`: the operator, and the tensor that it read."""
        self._outputs = set(outputs)
        self._sharing = sharing
        self._weight_names: list[str] = []
        self._symbols: dict[str, Symbol] = {}
        self._varying: set[str] = set()

    def input(self, spec: TensorSpec) -> str:
        name = super().input(spec)
        self._varying.add(name)
        return name

    def depends_on_inputs(self, symbol: Symbol) -> bool:
        return symbol.name in self._varying

    def symbol(self, name: str, value: torch.Tensor) -> Symbol:
        require(is_followed(value))
        self._symbols[name] = Symbol(name, _TYPES[value.dtype], tuple(value.shape))
        return self._symbols[name]

    def weight(self, name: str, value: torch.Tensor) -> str:
        require(name not in self._outputs and is_followed(value))
        stored = self.constant(array_of(value), name)
        self._weight_names.append(stored)
        return stored

    def constant_of(self, value: torch.Tensor) -> Symbol:
        """A copy, since the module may go on to change the tensor."""
        if value.dtype == torch.float64 and not value.dim():  # a Python number that PyTorch has wrapped
            value = value.float()
        array = array_of(value).copy()
        name = self.once((array.dtype, array.shape, array.tobytes()), lambda: self.constant(array))
        return self.symbol(name, value)

    def operand(self, value: Operand) -> str:
        return value.name if isinstance(value, Symbol) else super().operand(value)

    def add(
        self, op: str, /, *inputs: Operand, output: str | None = None, **attributes: AttributeValue
    ) -> str:
        if output is None and self._stem(op) not in self._outputs:
            output = self._stem(op)
        return super().add(op, *inputs, output=output, **attributes)

    def add_many(
        self,
        op: str,
        /,
        *inputs: Operand,
        outputs: int | Sequence[str | None],
        name: str | None = None,
        **attributes: AttributeValue,
    ) -> list[str]:
        reads_pixels = any(isinstance(value, Symbol) and value.dtype == PIXEL for value in inputs)
        require(op in _TAKING_PIXELS or not reads_pixels)
        results = super().add_many(op, *inputs, outputs=outputs, name=name, **attributes)
        if not self._varying.isdisjoint(self.graph.node[-1].input):
            self._varying.update(results)
        return results

    def transposed(self, x: Symbol | str, axes: Sequence[int]) -> str:
        if list(axes) == sorted(axes):
            return self.operand(x)
        return self.add("Transpose", x, perm=list(axes))

    def move(self, op: str, x: Symbol, *settings: Operand, **attributes: AttributeValue) -> str:
        """Like `add`, for an operator that only moves or repeats the values of `x`."""
        name = self.add(op, x, *settings, **attributes)
        self.sources[name] = op, x
        return name

    def typed(self, value: Symbol | float, dtype: np.dtype | None = None) -> Operand:
        """A tensor or a number in this type, or else in the result's."""
        dtype = dtype or self.result.dtype
        if not isinstance(value, Symbol):
            return np.asarray(value).astype(dtype)
        if value.dtype == dtype:
            return value
        require(dtype != PIXEL)  # runtimes differ on what is out of its range
        return self.add("Cast", value, to=dtype)

    def along_channels(self, vector: Symbol, rank: int) -> str:
        """In the shape that broadcasts over axis 1 of a tensor of this rank."""
        return self.reshape(vector, [-1, *[1] * (rank - 2)])

    def _name_outputs_directly(self) -> None:
        """`output` added an Identity for each, which only a repeated result, an input or a constant needs."""
        nodes = self.graph.node
        computed = {name for node in nodes for name in node.output}
        renamed: dict[str, str] = {}
        for position in reversed(range(len(nodes) - len(self.graph.output), len(nodes))):
            [result], [name] = nodes[position].input, nodes[position].output
            if result in computed and result not in renamed:
                renamed[result] = name
                del nodes[position]
        for node in nodes:
            for names in (node.input, node.output):
                if not renamed.keys().isdisjoint(names):
                    names[:] = [renamed.get(name, name) for name in names]

    def finish(self) -> OnnxFile:
        """With every known shape declared, and with `sharing`'s copy of each weight that it has too."""
        used = prune(self.graph)
        self._name_outputs_directly()
        known = [self._symbols.get(node.output[0]) for node in self.graph.node]
        self.graph.value_info.extend(info_of(symbol.spec) for symbol in known if symbol)
        if self._sharing is None:
            return super().finish()
        shared = [name for name in self._weight_names if name in used and name in self._sharing.stored]
        self.graph.initializer.extend(self._sharing.stored[name] for name in shared)
        self._own_constants = sorted(set(self._own_constants) - set(shared))
        file = super().finish()
        return OnnxFile(file.proto, (*file.blobs, *self._sharing.blobs))
