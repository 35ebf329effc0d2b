"""Rounds a layer's weight so that its results on the samples change the least.

The inputs of a layer are correlated, so the weights that are rounded later can make up for the errors of
those before them. This is the method of GPTQ, in the form that needs no inverse.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.quantization import Quantization, Rounded
from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.block_scales import BLOCK, INT4_LIMITS, block_scales, block_steps
from nbconvert_kit.quantize.network import Product
from nbconvert_kit.quantize.statistics import Moments
from nbconvert_kit.quantize.weight import INT8_LIMITS

DAMPING = 0.01
"""An input that the samples leave near zero may not stay there, so each counts as this share of the mean."""
SHRINKAGE = 0.1
"""Few rows show correlations that are chance. These are weakened by this times the inputs for each row."""
PANEL = 32
"""So many inputs are rounded between two products of whole matrices."""


class RoundedLayer(NamedTuple):
    weight: Rounded
    shortfall: Array
    """By how much each result is still too small on average, which a bias can add."""


@dataclass(frozen=True)
class Inputs:
    """What a layer multiplies by its weight, in the blocks of its Moments."""

    means: Array
    covariance: Array
    """About zero, so that a layer without a bias keeps its means too."""

    @classmethod
    def of(cls, moments: Moments, channel_scales: Array | None) -> "Inputs":
        means, covariance = moments.sums / moments.rows, moments.products / moments.rows
        blocks, width = means.shape
        if channel_scales is not None:
            scales = np.tile(channel_scales.reshape(blocks, -1), means.size // channel_scales.size)
            means *= scales
            covariance *= scales[:, :, None] * scales[:, None]
        powers = np.einsum("bii->bi", covariance)
        powers += SHRINKAGE * width / moments.rows * powers + DAMPING * powers.mean(1, keepdims=True)
        powers[powers < np.finfo(np.float32).tiny] = 1
        return cls(means, covariance)

    @property
    def powers(self) -> Array:
        return np.diagonal(self.covariance, 0, 1, 2)


def in_int8(product: Product, weight: Array, inputs: Inputs, finest: Array | float) -> RoundedLayer:
    """With a scale for each result, of at least `finest`."""
    steps = Quantization.by_channel(weight, product.weight_axes[0], finest)
    cuts = len(inputs.means) // product.groups
    scales = steps.scale.reshape(product.groups, 1, -1).repeat(cuts, 0)
    return _rounded(product, weight, inputs, steps, scales, INT8_LIMITS)


def in_int4(product: Product, weight: Array, inputs: Inputs) -> RoundedLayer:
    """For a dense layer, with a scale for each block of its inputs."""
    scale = block_scales(weight.transpose(product.weight_axes), inputs.powers.ravel())
    steps = block_steps(scale, product.weight_axes[1])
    scales = scale.T.repeat(BLOCK, 0).reshape(*inputs.means.shape, -1)
    return _rounded(product, weight, inputs, steps, scales, INT4_LIMITS)


def _rounded(
    product: Product,
    weight: Array,
    inputs: Inputs,
    steps: Quantization,
    scales: Array,
    limits: tuple[int, int],
) -> RoundedLayer:
    """Works on arrays of (blocks, inputs, results), against which `scales` broadcast."""
    matrices = product.as_matrices(weight)
    groups, results, places, _ = matrices.shape
    count = len(inputs.means)
    by_block = matrices.reshape(groups, results, places, count // groups, -1).transpose(0, 3, 2, 4, 1)

    # The strongest inputs come last, and are rounded first.
    order = np.argsort(inputs.powers, 1)
    blocks = np.arange(count)[:, None]
    remainders = by_block.reshape(count, -1, results)[blocks, order]
    scales = scales[blocks, order] if scales.shape[1] > 1 else np.broadcast_to(scales, remainders.shape)
    covariance = inputs.covariance[blocks[:, None], order[:, :, None], order[:, None]]
    integers = np.empty(remainders.shape, np.int8)
    integers[blocks, order] = _round_backwards(remainders, scales, _feedback(covariance), limits)

    shortfall = (inputs.means[blocks, order][:, None] @ remainders).reshape(groups, -1, results).sum(1)
    stored = product.as_stored(integers.reshape(by_block.shape).transpose(0, 4, 2, 1, 3), weight.shape)
    return RoundedLayer(Rounded(steps, stored), shortfall.ravel())


def _feedback(covariance: Array) -> Array:
    """Row i holds the share of each later input's error that is added to weight i before it is rounded."""
    factor = np.linalg.cholesky(covariance).transpose(0, 2, 1)
    return np.ascontiguousarray(factor / np.diagonal(factor, 0, 1, 2)[:, :, None])


def _round_backwards(weights: Array, scales: Array, feedback: Array, limits: tuple[int, int]) -> Array:
    """The integers, from the last input to the first. `weights` is left holding what they fall short by."""
    integers = np.empty(weights.shape, np.int8)
    low, high = np.float32(limits[0]), np.float32(limits[1])
    for end in progress.each(range(weights.shape[1], 0, -PANEL)):
        start = max(end - PANEL, 0)
        targets = weights[:, start:end] + feedback[:, start:end, end:] @ weights[:, end:]
        for index in reversed(range(start, end)):
            own, later = slice(index, index + 1), slice(index + 1, end)
            steps = feedback[:, own, later] @ weights[:, later]
            steps += targets[:, index - start, None]
            steps /= scales[:, own]
            integers[:, own] = np.rint(steps, out=steps).clip(low, high, out=steps)
            steps *= scales[:, own]
            weights[:, own] -= steps
    return integers
