"""Tensors that write down the operators that are called on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch._ops import OpOverload

from nbconvert_kit.core import progress
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.torch.direct.builder import NotFollowedError, Symbol, TorchBuilder
from nbconvert_kit.formats.torch.direct.operators import CONSTANT_RESULTS, TRANSLATIONS

if TYPE_CHECKING:
    from nbconvert_kit.formats.torch.nesting import Nested


class Traced(Tensor):
    """A tensor that depends on an input or a weight.

    It has no memory of its own, so Python code can't read its values and branch on them unseen.
    """

    tracer: Tracer
    value: Tensor
    symbol: Symbol
    writes_seen: int
    """How often the memory of `value` had been written when `symbol` was made."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(
        cls,
        operator: OpOverload,
        types: object,
        args: Sequence[Nested] = (),
        kwargs: Mapping[str, Nested] | None = None,
    ) -> Nested:
        kwargs = kwargs or {}
        tensors = [part for value in (*args, *kwargs.values()) for part in _as_list(value)]
        tracer = next(tensor.tracer for tensor in tensors if isinstance(tensor, Traced))
        try:
            return tracer.apply(operator, args, kwargs)
        except Exception:
            tracer.has_failed = True
            raise


class Tracer:
    """Computes each operator, which gives the shapes and types, and adds its translation to the graph."""

    def __init__(self, builder: TorchBuilder) -> None:
        self.has_failed = False
        """Also true if the module's own code caught the error."""
        self._builder = builder
        self._weights: dict[int, Traced] = {}
        self._weight_addresses: set[int] = set()
        self._writes: Counter[int] = Counter()

    def input(self, spec: TensorSpec, value: Tensor) -> Traced:
        return self._traced(value, self._builder.input(spec))

    def weight(self, name: str, value: Tensor) -> Traced:
        """A tied weight keeps its first name."""
        if id(value) not in self._weights:
            traced = self._traced(value, self._builder.weight(name, value))
            traced._is_param = isinstance(value, torch.nn.Parameter)
            self._weights[id(value)] = traced
            self._weight_addresses.add(_address(value))
        return self._weights[id(value)]

    def output(self, name: str, tensor: Tensor) -> None:
        symbol = self._symbols(tensor)
        self._builder.output(symbol, replace(symbol.spec, name=name))

    def apply(self, operator: OpOverload, args: Sequence[Nested], kwargs: Mapping[str, Nested]) -> Nested:
        progress.checkpoint()
        if operator is torch.ops.aten.cat.default:
            args = [[part for part in args[0] if part.numel()], *args[1:]]
        values, named_values = _values(args), {key: _values(value) for key, value in kwargs.items()}
        if operator.overloadpacket in CONSTANT_RESULTS:
            return operator(*values, **named_values)
        translate = TRANSLATIONS.get(operator)
        if translate is None:
            parts = operator.decompose(*args, **kwargs)
            if parts is NotImplemented:
                raise NotFollowedError(operator)
            return parts

        is_in_place = operator._schema.is_mutable
        if is_in_place and (not isinstance(args[0], Traced) or _address(values[0]) in self._weight_addresses):
            raise NotFollowedError("a constant or a weight is written to")
        symbols = self._symbols(args)
        named_symbols = {key: self._symbols(value) for key, value in kwargs.items()}
        result = operator(*values, **named_values)
        if isinstance(result, Tensor) and not result.numel():
            return result
        self._builder.result = self._builder.symbol("", _as_list(result)[0])
        names = translate(self._builder, *symbols, **named_symbols)
        if not isinstance(names, str):
            return [self._traced(part, name) for part, name in zip(result, names, strict=True)]
        if not is_in_place:
            return self._traced(result, names)
        self._writes[_address(result)] += 1
        return self._pointed_at(args[0], result, names)

    def _traced(self, value: Tensor, name: str) -> Traced:
        traced = Tensor._make_wrapper_subclass(
            Traced, value.shape, strides=value.stride(), dtype=value.dtype, device=value.device
        )
        return self._pointed_at(traced, value, name)

    def _pointed_at(self, traced: Traced, value: Tensor, name: str) -> Traced:
        traced.tracer, traced.value = self, value
        traced.symbol = self._builder.symbol(name, value)
        traced.writes_seen = self._writes[_address(value)]
        return traced

    def _symbols(self, argument: Nested) -> Nested:
        """The argument with each of its tensors as the graph knows it."""
        if isinstance(argument, list | tuple):
            return [self._symbols(part) for part in argument]
        if isinstance(argument, Traced):
            is_current = argument.writes_seen == self._writes[_address(argument.value)]
            if not is_current or argument.tracer is not self:
                raise NotFollowedError("a tensor was changed through another view of it")
            return argument.symbol
        return self._builder.constant_of(argument) if isinstance(argument, Tensor) else argument


def _values(argument: Nested) -> Nested:
    if isinstance(argument, list | tuple):
        return [_values(part) for part in argument]
    return argument.value if isinstance(argument, Traced) else argument


def _as_list(argument: Nested) -> Sequence[Nested]:
    return argument if isinstance(argument, list | tuple) else [argument]


def _address(tensor: Tensor) -> int:
    """The same for all views of one piece of memory."""
    return int(tensor.untyped_storage().data_ptr())
