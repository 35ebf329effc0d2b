"""The one pass that turns samples into the numbers which a target's rewriter writes.

It runs the float32 graph once, and then scales channels (`equalization`), takes ranges (`ranges`), rounds
weights and corrects biases (`rounding`).
"""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.blobs import release
from nbconvert_kit.core.quantization import Quantization, Range, Rounded
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.translation import Request
from nbconvert_kit.quantize import rounding, signatures
from nbconvert_kit.quantize.channels import ChannelGroups
from nbconvert_kit.quantize.choices import Choices, Operand
from nbconvert_kit.quantize.equalization import RescaledConstants, scales_for_activations, scales_for_weights
from nbconvert_kit.quantize.network import Lookup, Network, Product
from nbconvert_kit.quantize.plans import Level, Plan, is_moderate
from nbconvert_kit.quantize.ranges import distinguished_range, range_of_scaled
from nbconvert_kit.quantize.rounding import RoundedLayer
from nbconvert_kit.quantize.statistics import Moments, Patches, Peaks, Statistics
from nbconvert_kit.quantize.weight import finest_scales


class Effort(NamedTuple):
    """How closely a layer's inputs are measured."""

    rows: int
    """Over all samples."""
    widest_block: int
    """The most inputs whose correlations are known together."""


INT8_EFFORT = Effort(rows=1024, widest_block=300)
"""With this, the weights already lose much less than the activations."""
INT4_EFFORT = Effort(rows=16384, widest_block=2048)


def has_samples(request: Request) -> bool:
    """Whether there are any to round weights by. For a model's signatures, the first one's count."""
    shared = signatures.current.get()
    if shared is None:
        return bool(request.calibration)
    if shared.has_samples is None:
        shared.has_samples = bool(request.calibration)
    return shared.has_samples


class Calibration:
    """Gives the Choices for any plan, and does each piece of work once for all of them."""

    def __init__(
        self,
        request: Request,
        read_network: Callable[[], Network],
        gather: Callable[[Statistics], Statistics],
        *,
        in_float: Callable[[Network], set[str]] | None = None,
    ) -> None:
        """`gather` runs the request's samples, and adds their tensors.

        `in_float` names the activations that get no range, unless `io` asks for integers throughout.
        """
        self._read_network = read_network
        self._request = request
        self._gather = gather
        self._in_float = None if request.io else in_float
        self._rounds_activations = request.precision == "int8"
        self._has_samples = has_samples(request)
        self._shared = signatures.current.get()

    def choices(self, plan: Plan) -> Choices:
        """All plans with integers share their scales and rounding, so a search sees only what it changes."""
        has_integers = self._request.io or any(level.has_integer_weights for level in plan.values())
        return self._scaled.choices(plan) if has_integers and self._has_samples else Choices()

    @cached_property
    def _scaled(self) -> "_ScaledNetwork":
        network = self._network
        with_ranges = network.activations if self._rounds_activations else ()
        peaks, moments = self._measured({name: self._peaks(name) for name in with_ranges})
        if not self._rounds_activations:
            scales = scales_for_weights(network, self._groups, moments)
        elif self._shared:  # each signature's ranges would scale a common weight in another way
            scales = np.ones(self._groups.count, np.float32)
        else:
            scales = scales_for_activations(network, self._groups, peaks)
        constants = RescaledConstants(network, self._groups, scales)
        in_float = self._in_float(network) if self._in_float else set()
        ranges = {
            name: range_of_scaled(seen, constants.scales.get(name))
            for name, seen in peaks.items()
            if seen.places and name not in in_float
        }
        return _ScaledNetwork(network, constants, ranges, moments)

    @cached_property
    def _network(self) -> Network:
        return self._read_network()

    @cached_property
    def _groups(self) -> ChannelGroups:
        return ChannelGroups(self._network)

    def _measured(self, peaks: dict[str, Peaks]) -> tuple[dict[str, Peaks], dict[Product, Moments]]:
        """Runs the samples for `peaks`, and for the Moments that no earlier signature has."""
        known = self._shared.moments if self._shared else {}
        keys = {
            product: (patches, self._network.weight(product).fingerprint)
            for product, patches in self._patches.items()
        }
        unknown = [product for product in keys if keys[product] not in known and self._request.calibration]
        wanted: dict[str, dict[Patches, Moments]] = {}
        for product in unknown:
            rows_of_a_sample = math.ceil(self._effort(product).rows / len(self._request.calibration))
            patches = self._patches[product]
            wanted.setdefault(product.data, {})[patches] = Moments(patches, rows_of_a_sample)
        statistics = Statistics(peaks, wanted)
        if statistics.tensors:
            progress.stage("calibrating", 0.4)
            statistics = self._gather(statistics)
        moments = {product: known[key] for product, key in keys.items() if key in known}
        for product in unknown:
            moments[product] = statistics.moments[product.data][self._patches[product]]
            known[keys[product]] = moments[product]
        usable = {product: seen for product, seen in moments.items() if seen.is_usable()}
        return dict(statistics.peaks), usable

    def _peaks(self, tensor: str) -> Peaks:
        limits = distinguished_range(self._network, tensor)
        channels = self._groups.of_tensor.get(tensor)
        return Peaks(limits, channels.axis, len(channels.groups)) if channels else Peaks(limits)

    def _effort(self, product: Product) -> Effort:
        is_in_int4 = self._request.precision == "int4-weights" and product.is_dense
        return INT4_EFFORT if is_in_int4 else INT8_EFFORT

    @cached_property
    def _patches(self) -> dict[Product, Patches]:
        """For the layers whose weight is rounded by the samples."""
        found = {}
        for product in self._network.products:
            weight = self._network.weight(product)
            others = [user for user in self._network.users[weight] if user is not product]
            # A tied embedding can follow its layer, unless another signature has it without that layer.
            is_own = all(isinstance(user, Lookup) and not self._shared for user in others)
            if product.window is None or not is_own or not weight.suits_int8:
                continue
            channels = weight.values.shape[product.weight_axes[-1]]
            most_channels = self._effort(product).widest_block // math.prod(product.window.sizes)
            widths = [width for width in range(1, most_channels + 1) if channels % width == 0]
            if widths:
                blocks = product.groups * channels // widths[-1]
                found[product] = Patches(product.axis, product.window, blocks)
        return found


class _ScaledNetwork:
    """The network once its channels are scaled. It rounds each layer once for all plans."""

    def __init__(
        self,
        network: Network,
        constants: RescaledConstants,
        ranges: Mapping[str, Range],
        moments: Mapping[Product, Moments],
    ) -> None:
        self._network = network
        self._constants = constants
        self._ranges = ranges
        self._moments = moments
        self._layers: dict[tuple[Product, int], RoundedLayer] = {}

    def choices(self, plan: Plan) -> Choices:
        rounded: dict[Operand, Rounded] = {}
        biases: dict[Operand, Array] = {}
        for product in self._moments:
            bits = self._bits(product, plan[product.name])
            if bits is None:
                continue
            if (product, bits) not in self._layers:
                self._layers[product, bits] = self._rounded(product, bits)
            weight, shortfall = self._layers[product, bits]
            rounded[product.weight] = weight
            if product.bias:
                biases[product.bias] = self._constants.value(product.bias) + shortfall
            for user in self._network.users[self._network.weight(product)]:
                if isinstance(user, Lookup) and product.weight_axes == (0, 1):  # a tied embedding
                    rounded[Operand(user.name, 0)] = weight
        values = ChainMap(biases, cast(MutableMapping[Operand, Array], self._constants))
        return Choices(self._ranges, values=values, rounded=rounded, rescaled=self._constants.gains)

    def _bits(self, product: Product, level: Level) -> int | None:
        """None where the weight stays in float."""
        weight = self._network.weight(product)
        if level.has_int4_weights and product.is_dense and weight.suits_int4(product.weight_axes[1]):
            return 4
        is_int8_kernel = level is Level.INT8 and self._is_measured(product)
        return 8 if is_int8_kernel or (level.has_integer_weights and weight.is_large) else None

    def _is_measured(self, product: Product) -> bool:
        spans = [self._ranges.get(name) for name in (product.data, product.name)]
        return all(span and is_moderate(span) for span in spans)

    def _rounded(self, product: Product, bits: int) -> RoundedLayer:
        weight = self._constants.value(product.weight)
        inputs = rounding.Inputs.of(self._moments[product], self._constants.scales.get(product.data))
        if bits == 4:
            layer = rounding.in_int4(product, weight, inputs)
        else:
            layer = rounding.in_int8(product, weight, inputs, self._finest_scales(product))
        release(self._network.weight(product).values)
        return layer

    def _finest_scales(self, product: Product) -> Array | float:
        if not product.bias or not self._is_measured(product):
            return 0.0
        data_steps = Quantization.spanning(self._ranges[product.data])
        return finest_scales(self._constants.value(product.bias), data_steps)
