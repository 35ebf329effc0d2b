"""What a tensor holds after a view of it was written to, as in `boxes[..., :2] += offsets`."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nbconvert_kit.formats.torch.direct.builder import Symbol, TorchBuilder
from nbconvert_kit.formats.torch.direct.movement import END, transpose


def _whole(builder: TorchBuilder, base: Symbol, view: Symbol, *settings: object) -> str:
    return view.name if view.shape == base.shape else builder.reshape(view, base.shape)


def _transposed(builder: TorchBuilder, base: Symbol, view: Symbol, *axes: int) -> str:
    return transpose(builder, view, *axes)


def _permuted(builder: TorchBuilder, base: Symbol, view: Symbol, axes: Sequence[int]) -> str:
    return builder.transposed(view, np.argsort(np.mod(axes, base.rank)).tolist())


def _slice(
    builder: TorchBuilder,
    base: Symbol,
    view: Symbol,
    axis: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> str:
    size = base.shape[axis]
    start, end, _ = slice(start, end).indices(size)
    if step == 1:
        return _with_part(builder, base, view.name, axis, start, end)
    sources = np.arange(size, dtype=np.int64)
    sources[start:end:step] = size + np.arange(view.shape[axis])
    return builder.add("Gather", builder.add("Concat", base, view, axis=axis), sources, axis=axis)


def _element(builder: TorchBuilder, base: Symbol, view: Symbol, axis: int, position: int) -> str:
    start = position % base.shape[axis]
    return _with_part(builder, base, builder.add("Unsqueeze", view, [axis]), axis, start, start + 1)


def _with_part(builder: TorchBuilder, base: Symbol, part: str, axis: int, start: int, end: int) -> str:
    parts = [part]
    if start > 0:
        parts.insert(0, builder.add("Slice", base, [0], [start], [axis]))
    if end < base.shape[axis]:
        parts.append(builder.add("Slice", base, [end], [END], [axis]))
    return builder.add("Concat", *parts, axis=axis) if len(parts) > 1 else part


UPDATED_BASE: dict[str, Callable[..., str]] = {
    **dict.fromkeys(("alias", "detach", "reshape", "squeeze", "squeeze.dim", "unsqueeze", "view"), _whole),
    "permute": _permuted,
    "select.int": _element,
    "slice.Tensor": _slice,
    "t": _transposed,
    "transpose.int": _transposed,
}
"""By the operator that made the view. Each takes the old base, the new view, and that operator's settings."""

Shapes = Sequence[Sequence[int]]
Recipe = tuple[str, list[int]]
"""An operator and its settings."""


def _as_slices(parts: Shapes, sizes: object, axis: int = 0) -> Iterator[Recipe]:
    start = 0
    for shape in parts:
        yield "slice.Tensor", [axis, start, start + shape[axis]]
        start += shape[axis]


def _as_elements(parts: Shapes, axis: int = 0) -> Iterator[Recipe]:
    for position in range(len(parts)):
        yield "select.int", [axis, position]


SINGLE_VIEWS: dict[str, Callable[..., Iterator[Recipe]]] = {
    "split.Tensor": _as_slices,
    "split_with_sizes": _as_slices,
    "unbind.int": _as_elements,
}
"""How each of an operator's several views is made by itself. Each takes their shapes and its settings."""
