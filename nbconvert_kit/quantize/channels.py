"""Finds the channels that can be scaled by changing only constants, so that the results stay the same.

    layer -> ReLU -> pool -> layer      a result of the first times s, and that input of the second over s

A sum makes the channels of its operands scale together, and any unknown operation fixes what it reads.
"""

from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.choices import Operand
from nbconvert_kit.quantize.network import (
    Concatenation,
    Multiplication,
    Network,
    Normalization,
    Operation,
    Passage,
    Product,
    Sum,
)

FIXED = 0
"""The group of the channels that can't be scaled."""


class Channels(NamedTuple):
    axis: int
    groups: Array
    """For each index along `axis`, the number of the group that it scales with."""


class Adjustment(NamedTuple):
    """A constant that must be multiplied by the scales of some channels, or divided by them."""

    operand: Operand
    channels: Channels
    power: int


class ChannelGroups:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.count = 1
        self.of_tensor: dict[str, Channels] = {}
        self.adjustments: list[Adjustment] = []
        """Of all constants but the weights and biases of Products, which follow their data and result."""
        self._links: list[Array] = []
        self._fixed_tensors: set[str] = set()
        for operation in network.operations:
            if channels := self._follow(operation):
                self.of_tensor[operation.name] = channels
        self._fix(*network.outputs)
        self._merge_linked()

    def _follow(self, operation: Operation) -> Channels | None:
        """The channels of its result, if they can be scaled."""
        match operation:
            case Product() if self._is_adjustable(operation.inputs[1]):
                return self._through_product(operation)
            case Passage():
                return self._through_passage(operation)
            case Concatenation():
                return self._through_concatenation(operation)
            case Sum():
                return self._through_sum(operation)
            case Multiplication():
                return self._through_multiplication(operation)
            case Normalization():
                return self._through_normalization(operation)
        self._fix(*operation.inputs)
        return None

    def _through_product(self, product: Product) -> Channels:
        data = self._free(product.data)
        if data and data.axis != product.axis:
            self._fix(product.data)
        return self._new(product.axis, self._network.weight(product).values.shape[product.weight_axes[0]])

    def _through_passage(self, passage: Passage) -> Channels | None:
        self._fix(*passage.inputs[1:])
        source = self._free(passage.inputs[0])
        if source is None or source.axis not in passage.axes:
            self._fix(passage.inputs[0])
            return None
        kept = (passage.slices or {}).get(source.axis, slice(None))
        groups = source.groups[kept]
        return Channels(passage.axes[source.axis], groups) if groups.size else None

    def _through_concatenation(self, operation: Concatenation) -> Channels | None:
        free = [channels for name in operation.inputs if (channels := self._free(name))]
        if {channels.axis for channels in free} != {operation.axis}:
            return self._together(operation)
        parts = []
        for name in operation.inputs:
            channels, size = self._free(name), self._network.size(name, operation.axis)
            if channels:
                parts.append(channels.groups)
            elif size is None:
                self._fix(*operation.inputs)
                return None
            else:
                parts.append(np.full(size, FIXED))
        return Channels(operation.axis, np.concatenate(parts))

    def _through_sum(self, operation: Sum) -> Channels | None:
        for position, name in enumerate(operation.inputs):
            channels = self._free(operation.inputs[1 - position])
            if channels and self._spans(name, channels):
                self.adjustments.append(Adjustment(Operand(operation.name, position), channels, 1))
                return channels
        return self._together(operation)

    def _through_multiplication(self, operation: Multiplication) -> Channels | None:
        for position, name in enumerate(operation.inputs):
            if name in self._network.constants and (scaled := self._by_constant(operation, position)):
                return scaled
        # One factor carries the scales, and the other, such as a gate, stays as it is.
        shape = self._network.activations.get(operation.name)
        whole = [name for name in operation.inputs if self._network.activations.get(name) == shape]
        carrier = next(filter(self._free, whole), None)
        others = list(operation.inputs)
        if carrier:
            others.remove(carrier)
        self._fix(*others)
        return self._free(carrier) if carrier else None

    def _by_constant(self, operation: Multiplication, position: int) -> Channels | None:
        """A factor for each channel can take up the scales of both its input and its result."""
        name, data = operation.inputs[position], operation.inputs[1 - position]
        shape = self._network.constants[name].values.shape
        long_axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
        if len(long_axes) != 1 or not self._is_adjustable(name):
            return None
        [axis] = long_axes
        operand, source = Operand(operation.name, position), self._free(data)
        if source and source.axis == axis and self._spans(name, source):
            self.adjustments.append(Adjustment(operand, source, -1))
        else:
            self._fix(data)
        result = self._new(axis, shape[axis])
        self.adjustments.append(Adjustment(operand, result, 1))
        return result

    def _through_normalization(self, operation: Normalization) -> Channels | None:
        data, *constants = filter(None, operation.inputs)
        size = self._network.size(operation.name, operation.axis)
        are_vectors = all(self._is_vector(name, size) for name in constants)
        if not size or not constants or not are_vectors or not operation.inputs[1]:
            self._fix(*operation.inputs)
            return None
        factor, term, mean = (Operand(operation.name, position) for position in (1, 2, 3))
        source = self._free(data)
        if operation.has_learned_mean and source and source.axis == operation.axis:
            self.adjustments.append(Adjustment(factor, source._replace(axis=-1), -1))
            self.adjustments.append(Adjustment(mean, source._replace(axis=-1), 1))
        else:
            self._fix(data)
        result = self._new(operation.axis, size)
        for operand in (factor, term)[: len(constants)]:
            self.adjustments.append(Adjustment(operand, result._replace(axis=-1), 1))
        return result

    def _together(self, operation: Operation) -> Channels | None:
        """The operands' channels must scale alike, index by index."""
        operands = [channels for name in operation.inputs if (channels := self._free(name))]
        layouts = {(channels.axis, len(channels.groups)) for channels in operands}
        if len(operands) < len(operation.inputs) or len(layouts) > 1:
            self._fix(*operation.inputs)
            return None
        self._links += [np.stack([operands[0].groups, other.groups]) for other in operands[1:]]
        return operands[0]

    def _new(self, axis: int, size: int) -> Channels:
        self.count += size
        return Channels(axis, np.arange(self.count - size, self.count))

    def _free(self, tensor: str) -> Channels | None:
        """Its channels, if they can still be scaled."""
        return None if tensor in self._fixed_tensors else self.of_tensor.get(tensor)

    def _fix(self, *tensors: str) -> None:
        """Keeps their channels, and all that scale with them, as they are."""
        for name in tensors:
            if channels := self._free(name):
                self._links.append(np.stack([channels.groups, np.full_like(channels.groups, FIXED)]))
                self._fixed_tensors.add(name)

    def _is_adjustable(self, name: str) -> bool:
        """Not a large constant that layers share, since each would need a copy of its own."""
        weight = self._network.constants.get(name)
        if weight is None:
            return False
        is_vector = max(weight.values.shape, default=1) == weight.values.size
        return weight.is_moderate and (is_vector or len(self._network.users[weight]) == 1)

    def _is_vector(self, name: str, size: int | None) -> bool:
        return self._is_adjustable(name) and self._network.constants[name].values.shape == (size,)

    def _spans(self, name: str, channels: Channels) -> bool:
        """Whether it is a constant with a value of its own for each of these channels."""
        return self._is_adjustable(name) and self._network.size(name, channels.axis) == len(channels.groups)

    def _merge_linked(self) -> None:
        """Give linked groups the least of their numbers, and forget the tensors that are wholly fixed."""
        least = np.arange(self.count)
        links = np.concatenate([np.zeros((2, 0), int), *self._links], 1)
        while (least[links[0]] != least[links[1]]).any():
            np.minimum.at(least, least[links].max(0), least[links].min(0))
            while (least[least] != least).any():
                least = least[least]

        def merged(channels: Channels) -> Channels:
            return channels._replace(groups=least[channels.groups])

        tensors = {name: merged(channels) for name, channels in self.of_tensor.items()}
        self.of_tensor = {name: channels for name, channels in tensors.items() if channels.groups.any()}
        adjustments = [entry._replace(channels=merged(entry.channels)) for entry in self.adjustments]
        self.adjustments = [entry for entry in adjustments if entry.channels.groups.any()]
