"""Turns the `inputs=` and `free=` that users write into a Call."""

import inspect
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.selection import shape_of
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.torch import nesting
from nbconvert_kit.formats.torch.call import Call, Free, Slot
from nbconvert_kit.formats.torch.free_axes import with_examples, with_free_axes
from nbconvert_kit.formats.torch.isolation import widened
from nbconvert_kit.formats.torch.nesting import Nested
from nbconvert_kit.hub.builder import Names

_NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def calls_for(module: torch.nn.Module, inputs: Nested, free: Free | None) -> list[Call]:
    """One call for a real example. Where free sizes must be guessed, one for each guess."""
    arguments = _named_arguments(module, inputs)
    has_example = any(_is_array(leaf) for _, leaf in nesting.leaves(arguments))
    names, specs, examples = Names(), list[TensorSpec](), dict[str, Array]()

    def slot(path: nesting.Path, leaf: Any) -> object:
        if not _is_array(leaf) and not isinstance(leaf, TensorSpec):
            return leaf
        name = names.claim(nesting.name_of(path, "input"))
        if isinstance(leaf, TensorSpec):
            specs.append(_checked_spec(name, leaf))
        else:
            examples[name] = _array(name, leaf)
            specs.append(TensorSpec(name, examples[name].dtype, examples[name].shape))
        return Slot(name)

    for name, value in arguments.items():
        if _is_shape(value, has_example):
            arguments[name] = TensorSpec(name, np.dtype("float32"), shape_of(value, name))
    template = nesting.mapped(arguments, slot)
    if not specs:
        raise ModelError(
            "A PyTorch module has no graph until it runs, so give an example or a shape for each input: "
            "nk.load(module, inputs=example) or nk.load(module, inputs={'image': [None, 3, 224, 224]})."
        )
    args, kwargs = _wired(module, template) if _has_names(inputs) else (tuple(template.values()), {})
    freed, limits = with_free_axes(specs, {} if free is None else free)
    call = Call(args, kwargs, freed, examples, len(examples) == len(specs), limits)
    return list(with_examples(call, specs))


def are_shapes(inputs: Nested) -> bool:
    """Whether it is `{name: shape}`, with no word of types."""
    return isinstance(inputs, Mapping) and all(_is_shape(value, False) for value in inputs.values())


def typed_like(shapes: Mapping[str, Nested], example: Mapping[str, Nested]) -> dict[str, Nested]:
    """Each shape with the type that it has in the model's own example, and that example's flags."""
    inputs: dict[str, Nested] = {name: flag for name, flag in example.items() if isinstance(flag, bool)}
    for name, shape in shapes.items():
        own = example.get(name)
        dtype = _array(name, own).dtype if own is not None and _is_array(own) else np.dtype("float32")
        inputs[name] = TensorSpec(name, dtype, shape_of(shape, name))
    return inputs


def signature_of(module: torch.nn.Module) -> inspect.Signature:
    if not isinstance(module, torch.jit.ScriptModule):
        return inspect.signature(module.forward)
    parameters = []
    for argument in module.forward.schema.arguments[1:]:
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        parameters.append(inspect.Parameter(argument.name, _NAMED_KINDS[0], default=default))
    return inspect.Signature(parameters)


def _has_names(inputs: Nested) -> bool:
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    return isinstance(inputs, Mapping) or all(isinstance(item, TensorSpec) for item in items)


def _named_arguments(module: torch.nn.Module, inputs: Nested) -> dict[str, Nested]:
    """Arguments that are given in order take the names of `forward`'s parameters."""
    if isinstance(inputs, Mapping):
        return {str(name): value for name, value in inputs.items()}
    is_several = type(inputs) in (list, tuple) and not _is_shape(inputs, has_example=False)
    values = list(inputs) if is_several else [inputs]
    parameters = signature_of(module).parameters.values()
    own = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL_KINDS]
    own += [f"input_{number}" for number in range(len(values))]
    names, arguments = Names(), {}
    for name, value in zip(own, values, strict=False):
        arguments[names.claim(value.name if isinstance(value, TensorSpec) else name)] = value
    return arguments


def _wired(module: torch.nn.Module, named: dict[str, Nested]) -> tuple[tuple[Nested, ...], dict[str, Nested]]:
    """Names go to names. Only if `forward` has none of them do they merely label arguments in order."""
    signature = signature_of(module)
    own = [name for name, parameter in signature.parameters.items() if parameter.kind in _NAMED_KINDS]
    try:
        signature.bind(**named)
    except TypeError as error:
        if not set(named) & set(own):
            return tuple(named.values()), {}
        raise ModelError(
            f"`inputs` has {listed(named, 10)}, but `forward` takes {listed(own, 10)} ({error}). "
            "Use its names, or give a tuple to pass the arguments in order."
        ) from None
    # An exported program insists on being called as it was when it was exported.
    structure = getattr(module, "_in_spec", None)
    args, _ = structure.unflatten([None] * structure.num_leaves) if structure else ((), {})
    in_order = own[: len(args)]
    keywords = {name: value for name, value in named.items() if name not in in_order}
    return tuple(named[name] for name in in_order), keywords


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _is_shape(value: Nested, has_example: bool) -> bool:
    """Beside a real example, a tuple of numbers is an ordinary argument, such as an output size."""
    if not isinstance(value, list | tuple):
        return False
    is_sizes = all(isinstance(size, Integral | str | None) and not isinstance(size, bool) for size in value)
    if not has_example:
        return is_sizes
    has_number = any(isinstance(size, Integral) for size in value)
    return is_sizes and has_number and (isinstance(value, list) or None in value)


def _array(name: str, example: torch.Tensor | Array) -> Array:
    if not isinstance(example, torch.Tensor):
        is_float = np.asarray(example).dtype.kind == "f"
        array = np.array(example, np.float32 if is_float else None)
    else:
        array = np.array(widened(example).numpy(force=True))
    if array.dtype.kind not in "biuf":
        raise ModelError(
            f"The input {name!r} is {array.dtype}, and a model's inputs are real numbers, integers or bools. "
            "Wrap the module in one that takes those, as with torch.view_as_complex."
        )
    return array


def _checked_spec(name: str, spec: TensorSpec) -> TensorSpec:
    if spec.shape is None or spec.dtype is None:
        raise ModelError(f"The input {name!r} needs a type and a shape, with None for each free size.")
    dtype = np.dtype(spec.dtype)
    return TensorSpec(name, np.dtype("float32") if dtype == np.float16 else dtype, shape_of(spec.shape, name))
