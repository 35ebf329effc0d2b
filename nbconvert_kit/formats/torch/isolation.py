"""Runs a user's module without leaving a trace on it."""

import contextlib
import copy
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from nbconvert_kit.core.errors import ModelError

HELPER_DEPTH = 2
"""Enough for a cache and its layers, and too little to reach a trainer's data."""
CONTAINERS = (dict, list, tuple, deque)
_HALF_TYPES = (torch.float16, torch.bfloat16)
_OWN = "_is_nbconvert_kits_own"
_SWAPPING = threading.RLock()
"""Checks run in threads, and none may take another's copies for the originals."""


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """16-bit floats as float32, which holds each of their values."""
    return tensor.float() if tensor.dtype in _HALF_TYPES else tensor


def mark_as_own(module: torch.nn.Module) -> None:
    """Nobody else holds these float32 weights, so `isolated` need not copy them."""
    for parameter in module.parameters():
        setattr(parameter, _OWN, parameter.dtype not in _HALF_TYPES)


def has_half_weights(module: torch.nn.Module) -> bool:
    return any(parameter.dtype in _HALF_TYPES for parameter in module.parameters())


@contextlib.contextmanager
def isolated(module: torch.nn.Module, *, copies_weights: bool = True) -> Iterator[None]:
    """Meanwhile the module is in eval mode, and holds float32 copies of its tensors.

    Its attributes are swapped, since a deep copy fails for weight norm, and would leave hooks and
    closures pointing at the original. Weights that are known to be only read need not be copied.
    """
    for name, parameter in module.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ModelError(
                f"The weight {name!r} has no values yet. Load the weights, or call a lazy module once."
            )
    swapped = _swapped(module, copies_weights=copies_weights)
    with _SWAPPING, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]), swapped:
        has_fast_path = torch.backends.mha.get_fastpath_enabled()
        # The fused attention kernel, which only runs without gradients, has its own values for padding.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with contextlib.suppress(NotImplementedError):  # an exported program has no modes
                module.eval()
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(has_fast_path)


@contextlib.contextmanager
def _swapped(module: torch.nn.Module, *, copies_weights: bool) -> Iterator[None]:
    if isinstance(module, torch.jit.ScriptModule):  # see `private_copy`
        yield
        return
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise ModelError(
                f"The submodule {name!r} is TorchScript, which torch.export can't follow. Put back "
                "the original, or script the whole: nk.load(torch.jit.script(module), inputs=example)."
            )
    originals = [(part, dict(vars(part))) for part in _holders(module)]
    copies: dict[int, object] = {}
    if not copies_weights:
        for weight in module.parameters():
            copies[id(weight)] = torch.nn.Parameter(widened(weight.detach()), weight.requires_grad)
    try:
        for part, attributes in originals:
            vars(part).update({name: _copied(value, copies) for name, value in attributes.items()})
        yield
    finally:
        for part, attributes in originals:
            vars(part).update(attributes)
            for added in vars(part).keys() - attributes.keys():
                del vars(part)[added]


def _holders(module: torch.nn.Module) -> list[object]:
    """The submodules, and the objects in their attributes that a call may change, such as a cache."""
    found: dict[int, object] = {id(part): part for part in module.modules()}
    latest = list(found.values())
    for _ in range(HELPER_DEPTH):
        values = [value for holder in latest for value in vars(holder).values()]
        values += [part for value in values if isinstance(value, CONTAINERS) for part in contents_of(value)]
        helpers = {id(value): value for value in values if id(value) not in found and is_helper(value)}
        found.update(helpers)
        latest = list(helpers.values())
    return list(found.values())


def is_helper(value: object) -> bool:
    """An object of a class that is neither Python's nor PyTorch's, or a module that isn't registered."""
    package = type(value).__module__.partition(".")[0]
    is_foreign = package != "torch" and package not in sys.stdlib_module_names
    is_wanted = is_foreign or isinstance(value, torch.nn.Module | types.SimpleNamespace)
    has_attributes = isinstance(getattr(value, "__dict__", None), dict)
    return is_wanted and has_attributes and not isinstance(value, torch.Tensor | torch.jit.ScriptModule)


def contents_of(container: Iterable[object]) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def private_copy(module: torch.nn.Module) -> torch.nn.Module:
    """TorchScript keeps its attributes in C++, where they can't be swapped, but it copies well."""
    if not isinstance(module, torch.jit.ScriptModule):
        return module
    copied = copy.deepcopy(module)
    return copied.float() if has_half_weights(copied) else copied


def _copied(value: Any, copies: dict[int, object]) -> Any:
    """`copies` keeps tied weights tied."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, torch.Tensor) and not getattr(value, _OWN, False):
        dtype = torch.float32 if value.dtype in _HALF_TYPES else value.dtype
        tensor = value.detach().to(dtype, copy=True)
        is_parameter = isinstance(value, torch.nn.Parameter)
        copies[id(value)] = torch.nn.Parameter(tensor, value.requires_grad) if is_parameter else tensor
    elif isinstance(value, dict | list | deque):
        is_plain = type(value) in (dict, OrderedDict)  # each module has a dozen, and `copy.copy` is slow
        copies[id(value)] = container = value.copy() if is_plain else copy.copy(value)
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            copied = _copied(part, copies)
            if copied is not part:
                container[key] = copied
    elif type(value) is tuple:
        copies[id(value)] = tuple(_copied(part, copies) for part in value)
    return copies.get(id(value), value)
