"""Adaptive pools of any size, and average pools with a divisor of their own."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from nbconvert_kit.formats.torch.substitutes.table import aten, replaces

PerAxis = int | Sequence[int]


def per_axis(value: PerAxis, rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


def _resized_axes(input: Tensor, output_size: PerAxis, rank: int) -> dict[int, int]:
    """An output size of None leaves its axis alone."""
    sizes = zip(range(input.dim() - rank, input.dim()), per_axis(output_size, rank), strict=True)
    return {axis: size for axis, size in sizes if size is not None}


def _is_evenly_divided(input: Tensor, sizes: dict[int, int]) -> bool:
    pairs = [(input.shape[axis], size) for axis, size in sizes.items()]
    return all(type(old) is type(new) is int and old % new == 0 for old, new in pairs)


def _windows(length: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each of `count` adaptive windows starts and ends."""
    steps = torch.arange(count, device=device)
    return steps * length // count, ((steps + 1) * length + count - 1) // count


def _adaptive_average(rank: int, input: Tensor, output_size: PerAxis) -> Tensor:
    """Along each axis, a product with the matrix of which places belong to which window."""
    sizes = _resized_axes(input, output_size, rank)
    if sizes and all(type(size) is int and size == 1 for size in sizes.values()):
        return input.mean(list(sizes), keepdim=True)
    if _is_evenly_divided(input, sizes):
        kernel = [input.shape[axis] // sizes[axis] if axis in sizes else 1 for axis in range(input.dim())]
        return getattr(functional, f"avg_pool{rank}d")(input, kernel[-rank:])
    for axis, size in sizes.items():
        starts, ends = _windows(input.shape[axis], size, input.device)
        places = torch.arange(input.shape[axis], device=input.device)[:, None]
        shares = ((places >= starts) & (places < ends)).to(input.dtype) / (ends - starts).to(input.dtype)
        input = (input.transpose(axis, -1) @ shares).transpose(axis, -1)
    return input


def _adaptive_maximum(rank: int, input: Tensor, output_size: PerAxis, return_indices: bool = False) -> Tensor:
    """Windows are gathered at one width, and a shorter one repeats its last place."""
    sizes = _resized_axes(input, output_size, rank)
    if sizes and all(type(size) is int and size == 1 for size in sizes.values()):
        return input.amax(list(sizes), keepdim=True)
    for axis, size in sizes.items():
        starts, ends = _windows(input.shape[axis], size, input.device)
        width = (input.shape[axis] + size - 1) // size + 1
        places = torch.minimum(starts[:, None] + torch.arange(width, device=input.device), ends[:, None] - 1)
        input = input.index_select(axis, places.flatten()).unflatten(axis, (size, width)).amax(axis + 1)
    return input


def _average(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Each window's sum, with zeros for whatever lies outside, over the given divisor."""
    if divisor_override is None:
        return NotImplemented
    kernel, strides, pads = (per_axis(value, rank) for value in (kernel_size, stride or kernel_size, padding))
    lengths = input.shape[-rank:]
    amounts: list[int] = []
    for step, pad in zip(strides, pads, strict=True):
        amounts[:0] = pad, pad + (step - 1 if ceil_mode else 0)
    means = getattr(functional, f"avg_pool{rank}d")(functional.pad(input, amounts), kernel, strides)
    if ceil_mode:  # no window starts in the padding at the end
        counts = [(n + pad - 1) // step + 1 for n, pad, step in zip(lengths, pads, strides, strict=True)]
        means = means[(..., *map(slice, counts))]
    return means * (math.prod(kernel) / divisor_override)


for _rank in (1, 2, 3):
    _name = f"adaptive_avg_pool{_rank}d"
    replaces(getattr(functional, _name), getattr(aten, _name))(partial(_adaptive_average, _rank))
    replaces(getattr(functional, f"adaptive_max_pool{_rank}d"))(partial(_adaptive_maximum, _rank))
    _name = f"avg_pool{_rank}d"
    replaces(getattr(functional, _name), getattr(aten, _name))(partial(_average, _rank))
