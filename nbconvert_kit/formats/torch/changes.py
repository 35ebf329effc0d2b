"""Tells which of a module's attributes a call has changed."""

from collections.abc import Iterator
from typing import Any

import torch

from nbconvert_kit.formats.torch.isolation import CONTAINERS, HELPER_DEPTH, contents_of, is_helper, widened

Attributes = dict[str, Any]
_TENSOR_TABLES = ("_parameters", "_buffers")


def attributes_of(module: torch.nn.Module) -> Attributes:
    """The weights, buffers and plain attributes of all submodules, by their full names."""
    found = {}
    for path, part in module.named_modules():
        own = {name: value for name, value in vars(part).items() if name not in (*_TENSOR_TABLES, "_modules")}
        for table in _TENSOR_TABLES:
            own.update(getattr(part, table).items())
        found.update({f"{path}.{name}".lstrip("."): value for name, value in own.items()})
    return found


def marks_of(module: torch.nn.Module) -> dict[str, object]:
    """For each attribute, something that differs once the attribute is assigned or changed in place."""
    return {name: _mark(value) for name, value in attributes_of(module).items()}


def _mark(value: Any, depth: int = 2 * HELPER_DEPTH) -> object:
    if isinstance(value, torch.Tensor):
        # Writing through `.data` counts no version, so values are marked too. Weights are compared instead.
        is_weight = (
            isinstance(value, torch.nn.Parameter) or value.layout != torch.strided or value.is_quantized
        )
        checksum = None if is_weight else repr(value.sum().item())
        return id(value), value._version, checksum
    if depth and isinstance(value, CONTAINERS):
        return [_mark(part, depth - 1) for part in contents_of(value)]
    if depth and is_helper(value):
        return [_mark(part, depth - 1) for part in vars(value).values()]
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


def overwritten_weights(module: torch.nn.Module, copies: Attributes) -> Iterator[str]:
    """Those whose copy has other values now, which a write through `.data` shows in no other way."""
    for name, weight in module.named_parameters():
        is_comparable = type(weight) is torch.nn.Parameter and weight.layout == torch.strided
        if not is_comparable or copies[name] is weight:
            continue
        if not _are_same(widened(weight.detach()), copies[name].detach()):
            yield name


def _are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first, second) or torch.equal(first.nan_to_num(), second.nan_to_num())
