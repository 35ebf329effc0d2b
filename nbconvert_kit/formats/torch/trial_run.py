"""Runs a module before it is exported, to learn its outputs and whether it keeps state."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.specs import Results, TensorSpec
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.formats.torch import calling
from nbconvert_kit.formats.torch.call import Call
from nbconvert_kit.formats.torch.changes import attributes_of, marks_of, overwritten_weights
from nbconvert_kit.formats.torch.isolation import isolated, private_copy
from nbconvert_kit.hub.builder import Names


def first_that_runs(module: torch.nn.Module, calls: Sequence[Call], outputs: Sequence[str]) -> Call:
    """The first of these calls that the module takes, with its state and its outputs filled in."""
    failures: list[ModelError] = []
    for call in calls:
        with attempt(failures):
            results, changed, state = _first_call(module, call)
            break
    else:
        is_all_float = all(spec.dtype == np.float32 for spec in calls[0].inputs)
        if calls[0].is_example_real or not is_all_float:
            raise failures[0]
        hint = "A shape stands for float32 zeros. For other values or types, give a real example."
        raise ModelError(f"{failures[0]}\n{hint}") from failures[0]
    _refuse_shared_memory(module, changed)
    if taken := state.keys() & call.example.keys():
        raise ModelError(f"{listed(taken)} names both an input and the module's state. Rename the input.")
    state_specs = tuple(TensorSpec(name, array.dtype, array.shape) for name, array in state.items())
    call = replace(
        call, inputs=call.inputs + state_specs, example={**call.example, **state}, state=tuple(state)
    )
    call = replace(call, outputs=_chosen_outputs(list(results), outputs, call))
    weights = dict(module.named_parameters(remove_duplicate=False))
    call = replace(call, changes_weights=any(name in weights for name in changed))
    if others := [name for name in changed if name not in state]:
        _refuse_hidden_state(module, call, others)
    return call


def _first_call(module: torch.nn.Module, call: Call) -> tuple[Results, list[str], Results]:
    """The results, the attributes that changed, and the first values of those that can become inputs."""
    copy = private_copy(module)
    with isolated(copy):
        held = attributes_of(copy)  # also keeps them alive, so that no new object gets one's id
        shapes = {name: _type_of(value) for name, value in held.items()}
        before = marks_of(copy)
        results = calling.run_isolated(copy, call, call.example)
        changed = [name for name, mark in marks_of(copy).items() if mark != before.get(name)]
        now = attributes_of(copy)
    if isinstance(module, torch.jit.ScriptModule):
        return results, changed, {}
    changed += [name for name in overwritten_weights(module, held) if name not in changed]
    steady = [name for name in changed if shapes.get(name) and shapes[name] == _type_of(now[name])]
    if not steady:
        return results, changed, {}
    with isolated(module):
        first = attributes_of(module)
        return results, changed, {name: first[name].numpy(force=True) for name in steady}


def _type_of(value: object) -> tuple[torch.dtype, torch.Size] | None:
    if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
        return value.dtype, value.shape
    return None


def _refuse_shared_memory(module: torch.nn.Module, changed: Sequence[str]) -> None:
    """The module runs on separate copies of its tensors, where writing to one would not change the other."""
    names_by_memory = defaultdict(list)
    for name, value in attributes_of(module).items() if changed else ():
        if _type_of(value) and value.layout == torch.strided and value.numel():
            names_by_memory[value.untyped_storage().data_ptr()].append(name)
    for names in names_by_memory.values():
        if len(names) > 1 and set(names) & set(changed):
            raise ModelError(
                f"The module's state is in {listed(names)}, which share memory. Give each its own tensor."
            )


def _refuse_hidden_state(module: torch.nn.Module, call: Call, changed: Sequence[str]) -> None:
    """What changes may be a mere cache or a record. It is state if later calls give other results."""
    for sample in call.variations(call.sizes):
        try:
            fresh = calling.run(module, call, sample)
        except ModelError:
            continue
        copy = private_copy(module)
        with isolated(copy):
            calling.run_isolated(copy, call, call.example)
            later = [calling.run_isolated(copy, call, sample) for _ in range(2)]
        if all(_are_close(fresh, results) for results in later):
            return
        raise ModelError(
            f"The module keeps state between calls in {listed(changed)}, which a converted model would lose. "
            "Pass the state to `forward` and return its new value, or keep it in a buffer of a fixed shape "
            "(`register_buffer`) of a module that isn't scripted, which then becomes an input and an output."
        )


def _are_close(first: Results, second: Results) -> bool:
    return all(
        array.shape == second[name].shape and np.allclose(array, second[name], 1e-5, 1e-7, equal_nan=True)
        for name, array in first.items()
    )


def _chosen_outputs(own: Sequence[str], wanted: Sequence[str], call: Call) -> dict[str, str]:
    """The module's own names select outputs. Names that are all new rename them in order."""
    if not own:
        raise ModelError("The module returns no tensor. Wrap it in one that returns what you need.")
    reserved = [*call.example, *map(calling.state_output, call.state)]
    names = Names(reserved)
    available = {names.claim(f"{name}_out" if name in reserved else name): name for name in own}
    if all(name in available for name in wanted):
        return {name: available[name] for name in wanted or available}
    is_in_place = all(new == old or new not in available for new, old in zip(wanted, available, strict=False))
    if len(wanted) == len(own) and is_in_place and not set(wanted) & set(reserved):
        return dict(zip(wanted, own, strict=True))
    raise ModelError(
        f"The module returns {counted(len(own), 'tensor')}: {listed(available, 20)}. `outputs` either "
        "chooses among these names, or gives each a new one, in order, that no input has."
    )
