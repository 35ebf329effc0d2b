"""What calibration keeps of the tensors that the samples make. Its size doesn't grow with their number."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.quantization import Range
from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.network import Window

REDUCED_WIDTH = 1024
"""NumPy reduces rows quickly only if they are about so long."""
BUFFERED_ROWS = 256
"""Products of fewer rows would spend their time on adding to the sums."""
DRAWN_ROWS = 512
LARGEST_PRODUCT = 1e30


class Peaks:
    """How far each channel reaches below zero and above it, as arrays of (2, channels). A NaN is kept."""

    def __init__(self, limits: Range, axis: int = -1, channels: int = 1) -> None:
        """Values count only up to the `limits`. With one channel, the whole tensor is that channel."""
        self._limits = np.abs(limits, dtype=np.float32)[:, None]
        self._axis = axis if channels > 1 else -1
        self._channels = channels
        self._samples = 0
        self._sum = np.zeros((2, channels))
        self.greatest = np.zeros((2, channels), np.float32)
        self.places = 0
        """The most values that one sample had in a channel."""

    @property
    def typical(self) -> Array:
        """The mean over the samples."""
        return self._sum / max(self._samples, 1)

    def add(self, values: Array) -> None:
        if not values.size:
            return
        peaks = np.minimum(np.maximum(self._peaks(values), 0), self._limits)
        np.maximum(self.greatest, peaks, out=self.greatest)
        self.places = max(self.places, values.size // self._channels)
        self._sum += peaks
        self._samples += 1

    def _peaks(self, values: Array) -> Sequence[Array]:
        if self._channels == 1:
            return -values.min(keepdims=True).ravel(), values.max(keepdims=True).ravel()
        if self._axis != -1:
            planes = values.reshape(-1, self._channels, math.prod(values.shape[self._axis + 1 :]))
            return -planes.min((0, 2)), planes.max((0, 2))
        pixels = math.gcd(values.size // self._channels, 1 << (REDUCED_WIDTH // self._channels).bit_length())
        rows = values.reshape(-1, pixels * self._channels)
        return -rows.min(0).reshape(pixels, -1).min(0), rows.max(0).reshape(pixels, -1).max(0)


class Patches(NamedTuple):
    """The rows that a layer multiplies by its weight. Layers that read the same ones share their Moments."""

    axis: int
    window: Window
    blocks: int
    """The channels are cut into so many equal blocks, and products are kept only within each."""


class Moments:
    """The sums of a layer's inputs, and of their products in pairs, over random places in each sample.

    Both are by blocks. Within one, inputs are ordered by their place in the window and then by channel.
    """

    def __init__(self, patches: Patches, rows_of_a_sample: int) -> None:
        self._patches = patches
        self._rows_of_a_sample = rows_of_a_sample
        self._samples = 0
        self._buffered: list[Array] = []
        self.sums: Array = np.zeros((), np.float32)
        self.products: Array = np.zeros((), np.float32)
        self.rows = 0

    def add(self, values: Array) -> None:
        if not values.size:
            return
        axis, window, _ = self._patches
        channels = values.shape[axis]
        if axis == -1:
            sizes = values.shape[-1 - len(window.sizes) : -1]
            pixels = values.reshape(-1, math.prod(sizes), channels)
        else:
            sizes = values.shape[axis + 1 :]
            pixels = values.reshape(-1, channels, math.prod(sizes)).swapaxes(1, 2)
        places = _random_places(window, len(pixels), sizes, self._rows_of_a_sample, self._samples)
        self._samples += 1
        rows = pixels[places.items, places.pixels]
        rows[places.is_outside] = 0
        self._buffered.append(rows)
        if sum(map(len, self._buffered)) >= BUFFERED_ROWS:
            self.flush()

    def is_usable(self) -> bool:
        """Not if no sample reached the layer, or if one brought it NaN or a mask."""
        self.flush()
        return self.rows > 0 and bool(self.products.max() < LARGEST_PRODUCT)

    def flush(self) -> None:
        if not self._buffered:
            return
        rows, blocks = np.concatenate(self._buffered), self._patches.blocks
        self._buffered = []
        count, places, _ = rows.shape
        ordered = rows.reshape(count, places, blocks, -1).transpose(2, 0, 1, 3)
        by_block = np.ascontiguousarray(ordered).reshape(blocks, count, -1)
        self.rows += count
        with np.errstate(all="ignore"):  # masks overflow, and such Moments are not used
            self.sums = self.sums + np.ones(count, np.float32) @ by_block
            self.products = self.products + by_block.transpose(0, 2, 1) @ by_block


class _Places(NamedTuple):
    """Indices that give an array of (rows, places in the window)."""

    items: Array
    pixels: Array
    is_outside: Array
    """Where the window reads padding."""


def _random_places(window: Window, batch: int, sizes: tuple[int, ...], most: int, sample: int) -> _Places:
    """Places are drawn for many samples at once, since a draw takes longer than using it."""
    samples = math.ceil(DRAWN_ROWS / most)
    seed, index = divmod(sample, samples)
    return _Places(*(drawn[index] for drawn in _draw_places(window, batch, sizes, samples, most, seed)))


@functools.lru_cache(64)
def _draw_places(
    window: Window, batch: int, sizes: tuple[int, ...], samples: int, most: int, seed: int
) -> _Places:
    """With a first axis of samples. Each takes one result from each of some equal parts of all results."""
    starts = [_starts(window, axis, size) for axis, size in enumerate(sizes)]
    grid = (batch, *map(len, starts))
    total = math.prod(grid)
    rows = min(most, total)
    bounds = np.arange(rows + 1) * total // max(rows, 1)
    chosen = np.random.default_rng(seed).integers(bounds[:-1], bounds[1:], (samples, rows))
    items, *results = (along.reshape(samples, rows, 1) for along in np.unravel_index(chosen.ravel(), grid))
    offsets = np.indices(window.sizes).reshape(len(sizes), math.prod(window.sizes))
    pixels = np.zeros((samples, rows, offsets.shape[1]), np.intp)
    is_outside = np.zeros(pixels.shape, bool)
    for axis, size in enumerate(sizes):
        first = starts[axis].start + results[axis] * starts[axis].step
        along = first + offsets[axis] * window.dilations[axis]
        is_outside |= (along < 0) | (along >= size)
        pixels = pixels * size + along % size
    return _Places(items, pixels, is_outside)


def _starts(window: Window, axis: int, size: int) -> range:
    """Where the window begins, for each result along one spatial axis."""
    stride = window.strides[axis]
    reach = (window.sizes[axis] - 1) * window.dilations[axis]
    if window.padding is None:
        padding = max(reach - (size - 1) % stride, 0)
        before, after = padding // 2, padding - padding // 2
    else:
        before, after = window.padding[axis]
    return range(-before, size + after - reach, stride)


@dataclass(frozen=True)
class Statistics:
    """By tensor. It travels to the process that runs the model, so that no tensor has to leave that."""

    peaks: Mapping[str, Peaks]
    moments: Mapping[str, Mapping[Patches, Moments]]

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys([*self.peaks, *self.moments]))

    def add(self, tensor: str, values: Array) -> None:
        if tensor in self.peaks:
            self.peaks[tensor].add(values)
        for moments in self.moments.get(tensor, {}).values():
            moments.add(values)
