"""Tensors that write down the operators that are called on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from nbconvert_kit.core import progress
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.torch.direct import (  # noqa: F401 - each fills the table
    elementwise,
    indexing,
    layers,
    movement,
    reductions,
    windows,
)
from nbconvert_kit.formats.torch.direct.builder import (
    NotFollowedError,
    Symbol,
    TorchBuilder,
    is_followed,
    require,
)
from nbconvert_kit.formats.torch.direct.table import CONSTANT_RESULTS, DECOMPOSED, TRANSLATIONS, name_of
from nbconvert_kit.formats.torch.direct.views import SINGLE_VIEWS, UPDATED_BASE

if TYPE_CHECKING:
    from nbconvert_kit.formats.torch.nesting import Nested


@dataclass(frozen=True)
class View:
    """How a tensor was made from another one, whose memory it shares."""

    base: Traced
    operator: str
    settings: Sequence[Nested]


class Traced(Tensor):
    """A tensor that depends on an input or a weight.

    It has no memory of its own, so Python code can't read its values and branch on them unseen.
    """

    tracer: Tracer
    value: Tensor
    symbol: Symbol
    writes_seen: int
    """How often the memory of `value` had been written when `symbol` was made."""
    made_as: View | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":  # it replaces the values, and calls no operator
            self.tracer.has_failed = True
            raise NotFollowedError("`.data` is assigned")
        super().__setattr__(name, value)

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

    def __init__(self, builder: TorchBuilder, *, follows_new_tensors: bool) -> None:
        """Unless `follows_new_tensors`, one that is made from nothing stays plain, and is a constant."""
        self.has_failed = False
        """Also true if the module's own code caught the error."""
        self.has_written_constant = False
        self._follows_new_tensors = follows_new_tensors
        self._builder = builder
        self._weight_addresses: set[int] = set()
        self._writes: Counter[int] = Counter()

    def input(self, spec: TensorSpec, value: Tensor) -> Traced:
        return self._traced(value, self._builder.input(spec))

    def weight(self, name: str, value: Tensor) -> Traced:
        traced = self._traced(value, self._builder.weight(name, value))
        traced._is_param = isinstance(value, torch.nn.Parameter)
        self._weight_addresses.add(_address(value))
        return traced

    def filled(self, value: Tensor, *, is_uninitialised: bool) -> Tensor:
        """For a new tensor whose elements are all the same."""
        if is_uninitialised:  # or the file could hold whatever was in that memory
            value.zero_()
        if not self._follows_new_tensors or not is_followed(value):
            return value
        number = self._builder.constant_of(value[(0,) * value.dim()])
        return self._traced(value, self._builder.add("Expand", number, list(value.shape)))

    def outputs(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        for name, symbol in zip(names, self._symbols(tensors), strict=True):
            self._builder.output(symbol, replace(symbol.spec, name=name))

    def apply(self, operator: OpOverload, args: Sequence[Nested], kwargs: Mapping[str, Nested]) -> Nested:
        progress.checkpoint()
        name = name_of(operator)
        if name in TRANSLATIONS:
            return self._translated(operator, args, kwargs)
        if name in CONSTANT_RESULTS:
            return self.filled(operator(*_values(args), **kwargs), is_uninitialised="empty" in name)
        if name == "_assert_tensor_metadata":  # an exported program has one before each cast
            return operator(*_values(args), **kwargs)
        if name == "_local_scalar_dense":  # as in `if self.is_ready:`
            require(not self._builder.depends_on_inputs(self._symbols(args[0])))
            return args[0].value.item()
        if name == "dropout" and not (args[1] and args[2]):
            return args[0]  # PyTorch's decomposition would copy it, and so hide a later write
        if name in DECOMPOSED:
            return decomposition_table[operator](*args, **kwargs)
        if name == "copy_":
            return self._write(args[0], torch.ops.aten.copy(*args))
        parts = operator.decompose(*args, **kwargs)
        if parts is not NotImplemented:
            return parts
        stem = name.partition(".")[0]
        if stem.endswith("_") and torch.Tag.inplace_view not in operator.tags:
            return args[0].copy_(getattr(torch.ops.aten, stem[:-1])(*args, **kwargs))
        raise NotFollowedError(name)

    def _translated(
        self, operator: OpOverload, args: Sequence[Nested], kwargs: Mapping[str, Nested]
    ) -> Nested:
        name = name_of(operator)
        if name == "cat":
            args = [[part for part in args[0] if part.numel()], *args[1:]]
        result = operator(*_values(args), **{key: _values(value) for key, value in kwargs.items()})
        if isinstance(result, Tensor) and not result.numel():
            return result
        names = self._translate(name, args, kwargs, _as_list(result)[0])
        if not isinstance(names, str):
            return self._parts(name, args, result, names)
        traced = self._traced(result, names)
        if isinstance(args[0], Traced) and _address(args[0].value) == _address(result) and not kwargs:
            traced.made_as = View(args[0], name, args[1:])
        return traced

    def _parts(
        self, operator: str, args: Sequence[Nested], values: Sequence[Tensor], names: Sequence[str]
    ) -> list[Traced]:
        if (
            operator == "unsafe_split.Tensor"
        ):  # a recurrent cell writes to the parts, and never reads the whole
            values = [value.clone() for value in values]
        parts = [self._traced(value, name) for value, name in zip(values, names, strict=True)]
        if operator in SINGLE_VIEWS:
            recipes = SINGLE_VIEWS[operator]([value.shape for value in values], *args[1:])
            for part, recipe in zip(parts, recipes, strict=True):
                part.made_as = View(args[0], *recipe)
        return parts

    def _translate(
        self, operator: str, args: Sequence[Nested], kwargs: Mapping[str, Nested], result: Tensor
    ) -> str | list[str]:
        symbols = self._symbols(args)
        named_symbols = {key: self._symbols(value) for key, value in kwargs.items()}
        self._builder.result = self._builder.symbol("", result)
        return TRANSLATIONS[operator](self._builder, *symbols, **named_symbols)

    def _write(self, target: Tensor, new: Traced) -> Traced:
        """The tensors that `target` is a view of change with it. Other views follow when they are read."""
        if not isinstance(target, Traced):
            self.has_written_constant = True
            raise NotFollowedError("a constant is written to")
        require(_address(target.value) not in self._weight_addresses)
        changed, symbol = {target: new.symbol.name}, new.symbol
        view = target.made_as
        while view and view.operator in UPDATED_BASE and self._is_known(view.base):
            old_base = self._symbols(view.base)
            name = UPDATED_BASE[view.operator](self._builder, old_base, symbol, *view.settings)
            changed[view.base] = name
            symbol, view = replace(view.base.symbol, name=name), view.base.made_as
        target.value.copy_(new.value)
        self._writes[_address(target.value)] += 1
        for tensor, name in changed.items():
            self._point(tensor, name)
        return target

    def _traced(self, value: Tensor, name: str) -> Traced:
        traced: Traced = Tensor._make_wrapper_subclass(
            Traced, value.shape, strides=value.stride(), dtype=value.dtype, device=value.device
        )
        traced.tracer, traced.value = self, value
        self._point(traced, name)
        return traced

    def _point(self, traced: Traced, name: str) -> None:
        """From now on, this tensor of the graph holds its values."""
        traced.symbol = self._builder.symbol(name, traced.value)
        traced.writes_seen = self._writes[_address(traced.value)]

    def _is_current(self, traced: Traced) -> bool:
        return traced.writes_seen == self._writes[_address(traced.value)]

    def _is_known(self, traced: Traced) -> bool:
        """False if its memory was written through a view that couldn't be followed back to it."""
        view = traced.made_as
        return self._is_current(traced) or (view is not None and self._is_known(view.base))

    def _symbols(self, argument: Nested) -> Nested:
        """The argument with each of its tensors as the graph knows it."""
        if isinstance(argument, list | tuple):
            return [self._symbols(part) for part in argument]
        if not isinstance(argument, Traced):
            return self._builder.constant_of(argument) if isinstance(argument, Tensor) else argument
        require(argument.tracer is self and self._is_known(argument))
        view = argument.made_as
        if view and not self._is_current(argument):
            name = self._translate(view.operator, [view.base, *view.settings], {}, argument.value)
            self._point(argument, str(name))
        return argument.symbol


class NewTensors(TorchFunctionMode):
    """Hands the tracer what `torch.zeros` and the like make, which calls no operator on a traced tensor."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self,
        function: Callable[..., Nested],
        types: object,
        args: Sequence[Nested] = (),
        kwargs: Mapping[str, Nested] | None = None,
    ) -> Nested:
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.full, torch.ones, torch.zeros) and type(result) is Tensor:
            return self._tracer.filled(result, is_uninitialised=function is torch.empty)
        return result


def _values(argument: Nested) -> Nested:
    if isinstance(argument, list | tuple):
        return [_values(part) for part in argument]
    return argument.value if isinstance(argument, Traced) else argument


def _as_list(argument: Nested) -> Sequence[Nested]:
    return argument if isinstance(argument, list | tuple) else [argument]


def _address(tensor: Tensor) -> int:
    """The same for all views of one piece of memory."""
    return int(tensor.untyped_storage().data_ptr())
