"""Functions that PyTorch's exporter refuses or gets wrong, written with ones that it gets right.

They are used only while a module is traced. The check runs the module with PyTorch's own.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any
from unittest import mock

import torch

from nbconvert_kit.formats.torch import causes
from nbconvert_kit.formats.torch.substitutes import (  # noqa: F401 - each fills the table
    algebra,
    attention,
    indexing,
    patches,
    pooling,
    recurrent,
    signal,
    training,
    validation,
)
from nbconvert_kit.formats.torch.substitutes.table import SUBSTITUTES


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    replacements: list[contextlib.AbstractContextManager[object]] = [
        # nn.Transformer reads a mask's values to see whether a faster kernel would give the same.
        mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", _is_declared_causal),
        # A mode doesn't see what another function calls, and nn.MultiheadAttention is one function.
        mock.patch("torch.nn.functional.scaled_dot_product_attention", attention.attention),
        # These would fix a packed batch's size. The module has run already, so its arguments are right.
        mock.patch("torch.nn.RNNBase.check_forward_args"),
        mock.patch("torch.nn.LSTM.check_forward_args"),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacement)
        stack.enter_context(_Substitution())
        yield


@contextlib.contextmanager
def free_len(module: torch.nn.Module) -> Iterator[None]:
    """Python's `len` returns a plain int, which would fix a free batch. The module's code gets another."""
    functions = (getattr(type(part), "forward", None) for part in module.modules())
    scopes = {}
    for function in map(inspect.unwrap, filter(inspect.isfunction, functions)):
        if causes.is_users(function.__code__.co_filename) and "len" not in function.__globals__:
            scopes[id(function.__globals__)] = function.__globals__
    try:
        for scope in scopes.values():
            scope["len"] = _length
        yield
    finally:
        for scope in scopes.values():
            scope.pop("len", None)


def _length(value: Sized) -> int:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _is_declared_causal(
    mask: torch.Tensor | None, is_causal: bool | None = None, size: object = None
) -> bool:
    return bool(is_causal)


class _Substitution(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._substitutes = SUBSTITUTES | recurrent.Recurrence().substitutes()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond, which must follow this very code
            return function(*args, **kwargs)
        # A program that was exported before calls overloads, such as aten.istft.default.
        substitute = self._substitutes.get(getattr(function, "overloadpacket", function))
        result = substitute(*args, **kwargs) if substitute else NotImplemented
        return function(*args, **kwargs) if result is NotImplemented else result
