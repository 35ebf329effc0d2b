"""What a tensor holds after a view of it was written to, as in `boxes[..., :2] += offsets`."""

from collections.abc import Callable

from nbconvert_kit.formats.torch.direct.builder import Symbol, TorchBuilder
from nbconvert_kit.formats.torch.direct.movement import END


def _whole(builder: TorchBuilder, base: Symbol, view: Symbol, *settings: object) -> str:
    return view.name if view.shape == base.shape else builder.reshape(view, base.shape)


def _slice(
    builder: TorchBuilder,
    base: Symbol,
    view: Symbol,
    axis: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> str | None:
    if step != 1:
        return None
    start, end, _ = slice(start, end).indices(base.shape[axis])
    return _with_part(builder, base, view.name, axis, start, end)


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


UPDATED_BASE: dict[str, Callable[..., str | None]] = {
    **dict.fromkeys(("alias", "detach", "reshape", "squeeze.dim", "unsqueeze", "view"), _whole),
    "slice.Tensor": _slice,
    "select.int": _element,
}
"""By the operator that made the view. Each takes the old base, the new view, and that operator's settings."""
