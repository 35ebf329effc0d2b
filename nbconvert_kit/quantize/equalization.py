"""Scales up the small channels of a tensor, so that its few large ones don't take all the steps."""

from collections.abc import Iterator, Mapping

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.channels import FIXED, ChannelGroups, Channels
from nbconvert_kit.quantize.choices import Operand
from nbconvert_kit.quantize.network import Concatenation, Network, Product
from nbconvert_kit.quantize.plans import FLOAT16_MAX
from nbconvert_kit.quantize.statistics import Moments, Peaks

STRENGTH = 0.8
"""At 1 all channels end up alike, and the weights that read them take the whole of their differences."""
FLOOR = 0.4
"""No channel is trusted to stay below this share of its tensor's median one."""
LARGEST_SCALE = 64
TINY = np.finfo(np.float32).tiny


def scales_for_weights(network: Network, groups: ChannelGroups, moments: Mapping[Product, Moments]) -> Array:
    """Where activations get no fixed steps: the scales that make each input as large as its weights.

    Rounding errors grow with the sum of squares of the inputs times that of the weights, and this is the
    least that their product can be.
    """
    inputs, weights = np.zeros((2, groups.count))
    for product, seen in moments.items():
        matrices = product.as_matrices(network.weight(product).values)
        if product.data not in groups.of_tensor or matrices.shape[-1] == 1:
            continue
        squares = np.square(matrices)
        squares /= np.maximum(squares.mean((2, 3), keepdims=True), TINY)  # each result has its own scale
        powers = np.diagonal(seen.products, 0, 1, 2).reshape(len(seen.products), matrices.shape[2], -1)
        channels = groups.of_tensor[product.data].groups
        np.add.at(inputs, channels, _relative(powers.mean(1).ravel()))
        np.add.at(weights, channels, _relative(squares.mean((1, 2)).ravel()))
    scales = np.divide(weights, inputs, out=np.ones(groups.count), where=inputs > 0) ** 0.25
    scales[FIXED] = 1
    for operation in network.operations:
        if operation.is_capped and operation.name in groups.of_tensor:
            scales[groups.of_tensor[operation.name].groups] = 1
    return scales.clip(1 / LARGEST_SCALE, LARGEST_SCALE).astype(np.float32)


def _relative(powers: Array) -> Array:
    """To the median of those that aren't zero. A channel that the samples hardly use may yet be used."""
    if not powers.any():
        return np.ones_like(powers)
    return np.asarray(np.maximum(powers / np.median(powers[powers > 0]), FLOOR**2))


def scales_for_activations(network: Network, groups: ChannelGroups, peaks: Mapping[str, Peaks]) -> Array:
    """For each group of channels, a scale of at least 1 with which no tensor's range grows.

    A ReLU6 then cuts a scaled channel off earlier, but no earlier than int8 does anyway.
    """
    extents = _covered_extents(network, {name: peaks[name] for name in groups.of_tensor})
    shares = np.zeros(groups.count)
    for name, channels in groups.of_tensor.items():
        # Larger ones hold masks, or would overflow where arithmetic is in float16.
        share = _shares(peaks[name], extents[name]) if extents[name].max() <= FLOAT16_MAX / 4 else 1
        np.maximum.at(shares, channels.groups, share)
    shares[FIXED] = 1
    shares[shares == 0] = 1
    return np.minimum(shares**-STRENGTH, LARGEST_SCALE).astype(np.float32)


def _covered_extents(network: Network, peaks: Mapping[str, Peaks]) -> dict[str, Array]:
    """How far each tensor's steps reach below zero and above. The parts of a concatenation take its steps."""
    extents = {name: seen.greatest.max(1, keepdims=True) for name, seen in peaks.items()}
    for operation in reversed(network.operations):
        if isinstance(operation, Concatenation) and operation.name in extents:
            for name in extents.keys() & operation.inputs:
                extents[name] = np.maximum(extents[name], extents[operation.name])
    for operation in network.operations:
        if operation.is_capped and operation.name in extents:
            extents[operation.name] = np.minimum(extents[operation.name], 6)
    return extents


def _shares(peaks: Peaks, extent: Array) -> Array:
    """How much of its tensor's extent each channel may come to need, from 0 to 1.

    One whose peak differs much from sample to sample responds to something rare, and new inputs will exceed
    it, the more so the fewer places a sample has. The constants are empirical.
    """
    spread = peaks.greatest.max(0) / np.maximum(peaks.typical.max(0), TINY)
    usual_spread = 2 * max(peaks.places / 64, 1) ** 0.25
    expected = peaks.greatest * np.maximum(spread / usual_spread, 1) ** 1.5
    expected = np.maximum(expected, FLOOR * np.median(expected, 1, keepdims=True))
    return np.asarray(np.minimum(expected / np.maximum(extent, TINY), 1).max(0))


def _along(channels: Channels, scales: Array) -> Array:
    return np.asarray(scales[channels.groups]).reshape(-1, *[1] * (-channels.axis - 1))


class RescaledConstants(Mapping[Operand, Array]):
    """The constants that change with the scales. A weight is computed whenever it is asked for, not held."""

    def __init__(self, network: Network, groups: ChannelGroups, scales: Array) -> None:
        self._originals = network.operands
        self.scales = {name: scales[channels.groups] for name, channels in groups.of_tensor.items()}
        """Of each tensor's channels."""
        self.gains = {name: _along(channels, scales) for name, channels in groups.of_tensor.items()}
        """The same, in shapes that broadcast against the tensors."""
        self._held: dict[Operand, Array] = {}
        self._products: dict[Operand, Product] = {}
        for operand, channels, power in groups.adjustments:
            self._held[operand] = self.value(operand) * _along(channels, scales) ** power
        for product in network.products:
            if product.data in self.scales or product.name in self.scales:
                self._products[product.weight] = product
            if product.bias and product.name in self.scales:
                self._held[product.bias] = self.value(product.bias) * self.scales[product.name]

    def value(self, operand: Operand) -> Array:
        """Of any constant, changed or not."""
        return self[operand] if operand in self else self._originals[operand].values

    def __getitem__(self, operand: Operand) -> Array:
        if operand in self._held:
            return self._held[operand]
        product = self._products[operand]
        weight = self._originals[operand].values
        matrices = product.as_matrices(weight)
        if product.data in self.scales:
            matrices = matrices / self.scales[product.data].reshape(product.groups, 1, 1, -1)
        if product.name in self.scales:
            matrices = matrices * self.scales[product.name].reshape(product.groups, -1, 1, 1)
        return product.as_stored(matrices, weight.shape)

    def __contains__(self, operand: object) -> bool:
        return operand in self._held or operand in self._products

    def __iter__(self) -> Iterator[Operand]:
        return iter([*self._held, *self._products])

    def __len__(self) -> int:
        return len(self._held) + len(self._products)
