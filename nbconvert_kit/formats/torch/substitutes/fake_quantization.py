"""The FakeQuantize modules of quantization-aware training, which read their own switches as they run."""

import contextlib
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.ao.quantization import FakeQuantize

from nbconvert_kit.core.errors import ModelError


@contextlib.contextmanager
def settled_quantizers(module: torch.nn.Module) -> Iterator[None]:
    """Meanwhile each rounds with the scale that it has now, in the forms that the exporter knows."""
    with contextlib.ExitStack() as stack:
        for name, part in module.named_modules():
            if not isinstance(part, FakeQuantize):
                continue
            if part.observer_enabled[0]:
                raise ModelError(
                    f"The fake quantizer {name!r} still observes, so each call changes its scale. "
                    "Freeze them all first: module.apply(torch.ao.quantization.disable_observer)"
                )
            forward = _rounding_of(part) if part.fake_quant_enabled[0] else torch.clone
            stack.enter_context(mock.patch.object(part, "forward", forward))
        yield


def _rounding_of(part: FakeQuantize) -> partial[Tensor]:
    observer = part.activation_post_process
    levels = int(observer.quant_min), int(observer.quant_max)
    if part.is_per_channel:
        return partial(_by_channel, part, levels)
    return partial(_as_a_whole, float(part.scale), int(part.zero_point), levels)


def _byte_around(levels: tuple[int, int]) -> tuple[int, int] | None:
    """The range of uint8 or int8, if one holds these levels."""
    first, last = levels
    return next((byte for byte in ((0, 255), (-128, 127)) if byte[0] <= first and last <= byte[1]), None)


def _as_a_whole(scale: float, zero_point: int, levels: tuple[int, int], x: Tensor) -> Tensor:
    byte = _byte_around(levels)
    if byte != levels:
        x = x.clamp(*((level - zero_point) * scale for level in levels))
    if byte is None:
        return (x / scale).round() * scale
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, *byte)


def _by_channel(part: FakeQuantize, levels: tuple[int, int], x: Tensor) -> Tensor:
    byte, axis = _byte_around(levels), part.ch_axis % x.dim()
    scale, zero_point = (
        each.reshape(-1, *[1] * (x.dim() - axis - 1)) for each in (part.scale, part.zero_point)
    )
    if byte is None or zero_point.is_floating_point():
        return ((x / scale + zero_point).round().clamp(*levels) - zero_point) * scale
    if byte != levels:
        x = x.clamp(*((level - zero_point) * scale for level in levels))
    return torch.fake_quantize_per_channel_affine(x, part.scale, part.zero_point, axis, *byte)
