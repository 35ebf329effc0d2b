"""Names the axes that `free=` asks for, and makes up an example where only shapes are given."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array, Size, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.torch.call import Call, Free, shape_at

GUESSED_BATCH = 2
GUESSED_SIZES = (64, 16, 256, 4096)
"""For an input that is given as a shape. The first that the module runs on is used."""
MAX_GUESSED_VALUES = 2**22
"""No larger example is made for a second guess."""
MAX_MADE_UP_VALUES = 2**28


def with_free_axes(
    specs: Sequence[TensorSpec], free: Free
) -> tuple[tuple[TensorSpec, ...], dict[str, range]]:
    """The inputs with a name for each free axis, and the limits of those axes."""
    names = [spec.name for spec in specs]
    if not isinstance(free, Mapping) or not all(name in names for name in free):
        raise ModelError(
            f"`free` maps inputs ({listed(names, 10)}) to their free axes, as in free={{{names[0]!r}: 0}}, "
            f"but is {free!r}."
        )
    freed, limits = [], {}
    for spec in specs:
        shape: list[Size] = [
            f"{spec.name}_{axis}" if size is None else size for axis, size in enumerate(spec.shape or ())
        ]
        for axis, detail in _axes(spec, free.get(spec.name, ())).items():
            if isinstance(detail, str):
                shape[axis] = detail
            elif isinstance(shape[axis], int):
                shape[axis] = f"{spec.name}_{axis}"
            if isinstance(detail, range):
                limits[str(shape[axis])] = detail
        freed.append(replace(spec, shape=tuple(shape)))
    return tuple(freed), limits


def _axes(spec: TensorSpec, given: object) -> dict[int, str | range | None]:
    rank = len(spec.shape or ())
    if isinstance(given, Mapping):
        axes = dict(given)
    else:
        axes = dict.fromkeys(given if isinstance(given, list | tuple | range) else [given])
    for axis, detail in axes.items():
        is_axis = type(axis) is int and -rank <= axis < rank
        is_detail = detail is None or (isinstance(detail, str | range) and len(detail) > 0)
        if not is_axis or not is_detail:
            raise ModelError(
                f"free={{{spec.name!r}: {given!r}}} doesn't suit {spec}. Give an axis, a list of axes, or "
                "a dict with a name or a range of sizes for each: {0: 'batch', 1: range(1, 513)}."
            )
    return {axis % rank: detail for axis, detail in axes.items()}


def with_examples(call: Call, given: Sequence[TensorSpec]) -> Iterator[Call]:
    """`given` are the inputs before `free=`, whose sizes the example keeps."""
    shapes = {spec.name: spec.shape or () for spec in given}
    known, unknown = dict[str, int](), dict[str, int]()
    for name, position, axis in call.free_axes():
        size = shapes[name][position]
        if not isinstance(size, int):
            unknown.setdefault(axis, position)
        elif known.setdefault(axis, size) != size:
            raise ModelError(
                f"The axes named {axis!r} are {known[axis]} and {size} in the example. Give them two names."
            )
        elif not size or not call.allows({axis: size}):
            raise ModelError(
                f"The example's {axis} is {size}. Give one with a size that the model will take."
            )
    tried: list[dict[str, int]] = []
    for guess in GUESSED_SIZES:
        sizes = {axis: guess if position else GUESSED_BATCH for axis, position in unknown.items()}
        for axis in sizes.keys() & call.limits.keys():
            sizes[axis] = _nearest(call.limits[axis], sizes[axis])
        sizes.update(known)
        values = sum(map(math.prod, call.shapes(sizes).values()))
        if tried and (sizes in tried or values > MAX_GUESSED_VALUES):
            continue
        tried.append(sizes)
        example = {
            spec.name: call.example[spec.name] if spec.name in call.example else _made_up(spec, sizes)
            for spec in call.inputs
        }
        yield replace(call, example=example)


def _nearest(allowed: range, size: int) -> int:
    index = round((size - allowed.start) / allowed.step)
    return allowed[min(max(index, 0), len(allowed) - 1)]


def _made_up(spec: TensorSpec, sizes: Mapping[str, int]) -> Array:
    """Zeros are valid as pixels, token ids and padding masks alike."""
    shape = shape_at(spec, sizes)
    if len(shape) > 8 or math.prod(shape) > MAX_MADE_UP_VALUES:
        raise ModelError(
            f"The list given for {spec.name!r} is read as a shape, and is too large for one. If it holds "
            "values, give them as a tensor; a tokenizer does so with return_tensors='pt'."
        )
    return np.zeros(shape, spec.dtype)
