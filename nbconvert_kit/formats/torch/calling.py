"""Calls a module on a flat list of tensors."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number

import numpy as np
import torch

from nbconvert_kit.core.errors import ExhaustedError, ModelError
from nbconvert_kit.core.specs import Array, Feeds, Results, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.torch import causes, nesting
from nbconvert_kit.formats.torch.call import Call, Slot
from nbconvert_kit.formats.torch.isolation import isolated, private_copy, widened
from nbconvert_kit.formats.torch.nesting import Nested
from nbconvert_kit.hub.builder import Names

Tensors = dict[str, torch.Tensor]


def state_output(name: str) -> str:
    return f"{name}_next"


def output_names(call: Call) -> list[str]:
    return [*call.outputs, *map(state_output, call.state)]


def run(module: torch.nn.Module, call: Call, feeds: Feeds, *, copies_weights: bool = True) -> Results:
    """One call, from the module's present state."""
    module = private_copy(module)
    with isolated(module, copies_weights=copies_weights):
        return run_isolated(module, call, feeds)


def run_isolated(module: torch.nn.Module, call: Call, feeds: Feeds) -> Results:
    """For a module that is `isolated` already. What the call changes stays changed."""
    try:
        results = results_of(module, call, tensors_of(module, call, feeds))
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ExhaustedError("The module ran out of memory.") from error
    except Exception as error:
        given = [TensorSpec(name, array.dtype, array.shape) for name, array in feeds.items()]
        raise ModelError(f"The module doesn't run on {listed(given)}: {causes.of(error, module)}") from error
    return {name: array_of(tensor).copy() for name, tensor in results.items()}


def array_of(tensor: torch.Tensor) -> Array:
    """On the CPU it shares the memory. `Tensor.numpy` would also mark that as never to be resized."""
    return np.from_dlpack(tensor.detach().cpu().resolve_neg())


def tensors_of(module: torch.nn.Module, call: Call, feeds: Feeds) -> tuple[torch.Tensor, ...]:
    device = next((parameter.device for parameter in module.parameters()), "cpu")
    return tuple(torch.from_numpy(feeds[spec.name].copy()).to(device) for spec in call.inputs)


def results_of(module: torch.nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> Tensors:
    """The outputs that the call names, or else all of them, and then the new state."""
    inputs = {spec.name: tensor for spec, tensor in zip(call.inputs, tensors, strict=True)}
    args, kwargs = arguments_of(call, inputs)
    with _holding(module, {name: inputs[name].clone() for name in call.state}):
        result = call.entry(module, *args, **kwargs) if call.entry else module(*args, **kwargs)
        results = _named_tensors(result)
        state = {state_output(name): getattr(*_place(module, name)) for name in call.state}
    if call.outputs:
        results = {name: results[own] for name, own in call.outputs.items()}
    return results | state


def arguments_of(call: Call, inputs: Tensors) -> tuple[Sequence[Nested], Mapping[str, Nested]]:
    def filled(path: nesting.Path, leaf: object) -> object:
        return inputs[leaf.name] if isinstance(leaf, Slot) else leaf

    return nesting.mapped(call.args, filled), nesting.mapped(call.kwargs, filled)


def _named_tensors(result: Nested) -> Tensors:
    names, tensors = Names(), {}
    if isinstance(result, Number | torch.SymInt | torch.SymFloat):
        result = torch.full((), result)
    for path, leaf in nesting.leaves(result):
        if isinstance(leaf, torch.Tensor):
            tensor = torch.view_as_real(leaf) if leaf.is_complex() else widened(leaf)
            tensors[names.claim(nesting.name_of(path, "output"))] = tensor
    return tensors


def _place(module: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


@contextlib.contextmanager
def _holding(module: torch.nn.Module, state: Tensors) -> Iterator[None]:
    """Meanwhile these are plain attributes, since the exporter takes an assigned buffer for its own."""
    replaced = []
    for name, tensor in state.items():
        part, attribute = _place(module, name)
        table = part._buffers if attribute in part._buffers else vars(part)
        replaced.append((part, table, attribute, table.pop(attribute)))
        vars(part)[attribute] = tensor
    try:
        yield
    finally:
        for part, table, attribute, original in replaced:
            del vars(part)[attribute]
            table[attribute] = original
