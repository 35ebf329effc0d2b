"""The padding of convolutions and pools, for the readers of formats that state it otherwise than ONNX."""

from collections.abc import Sequence

Ints = Sequence[int]
Padding = tuple[int, int]
"""Before and after one axis."""


def spans(kernel: Ints, dilations: Ints) -> list[int]:
    """How far a dilated kernel reaches along each axis."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def same_padding(sizes: Sequence[object], spans: Ints, strides: Ints) -> list[Padding] | None:
    """The padding that gives one window for each stride, with the larger half after the axis.

    A size that is no number is free. Returns None if the padding depends on one.
    """
    paddings = []
    for size, span, stride in zip(sizes, spans, strides, strict=True):
        if stride == 1 or span == 1:
            total = span - 1
        elif isinstance(size, int):
            total = max(span - (size % stride or stride), 0)
        else:
            return None
        paddings.append((total // 2, total - total // 2))
    return paddings


def as_pads(paddings: Sequence[Padding]) -> list[int]:
    """In ONNX's order: all the amounts before, then all those after."""
    return [before for before, _ in paddings] + [after for _, after in paddings]


def transposed_padding(surpluses: Ints, before: Ints) -> dict[str, list[int]]:
    """The attributes of a ConvTranspose whose windows cover `surpluses` more than its result along each axis.

    `before` is what is cut off at the start. The rest is cut off at the end or, if negative, added there.
    """
    after = [surplus - first for surplus, first in zip(surpluses, before, strict=True)]
    return {
        "pads": [*before, *(max(count, 0) for count in after)],
        "output_padding": [max(-count, 0) for count in after],
    }
