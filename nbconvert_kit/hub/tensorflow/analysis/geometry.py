"""Index arithmetic that shape rules, constant folding and translation share."""

import string
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.tensorflow.analysis.facts import Dim, Free, Sizes
from nbconvert_kit.hub.tensorflow.graph import Attributes
from nbconvert_kit.hub.windows import Padding, same_padding, spans

Item = TypeVar("Item")


class Cut(NamedTuple):
    """What a StridedSlice does at one place of its result or its input."""

    axis: int | None
    """Of the input; None for a new axis."""
    position: int | None = None
    """In begin, end and strides; None for an axis that is taken whole."""
    shrinks: bool = False
    from_start: bool = True
    to_end: bool = True


def cuts(rank: int, count: int, masks: Attributes) -> list[Cut]:
    """`count` is the length of `begin`, and `masks` holds the operator's attributes."""

    def has(mask: str, position: int) -> bool:
        return bool(masks.get(f"{mask}_mask", 0) >> position & 1)

    named_axes = sum(not has("new_axis", place) and not has("ellipsis", place) for place in range(count))
    found: list[Cut] = []
    axis = 0
    for position in range(count):
        if has("ellipsis", position):
            found += map(Cut, range(axis, axis + rank - named_axes))
            axis += rank - named_axes
        elif has("new_axis", position):
            found.append(Cut(None))
        else:
            flags = (has(mask, position) for mask in ("shrink_axis", "begin", "end"))
            found.append(Cut(axis, position, *flags))
            axis += 1
    return found + list(map(Cut, range(axis, rank)))


def python_slice(cut: Cut, begin: Array, end: Array, strides: Array) -> slice:
    """For a cut that keeps its axis."""
    if cut.position is None:
        return slice(None)
    start = None if cut.from_start else begin[cut.position]
    stop = None if cut.to_end else end[cut.position]
    return slice(start, stop, strides[cut.position])


def broadcast(*shapes: Sizes) -> Sizes:
    distinct = set(shapes) - {()}
    if len(distinct) <= 1:
        return distinct.pop() if distinct else ()
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(_broadcast_size(sizes) for sizes in zip(*padded, strict=True))


def _broadcast_size(sizes: Sizes) -> Dim:
    long_sizes = [size for size in dict.fromkeys(sizes) if size != 1]
    if len(long_sizes) <= 1:
        return long_sizes[0] if long_sizes else 1
    # Any of several free sizes could be 1.
    return next((size for size in long_sizes if isinstance(size, int)), Free())


def spatial(values: Sequence[Item], data_format: str) -> list[Item]:
    """The entries for height and width, of a list that has one for each axis."""
    return list(values[2:] if data_format[1] == "C" else values[1:-1])


def channel_axis(rank: int, data_format: str) -> int:
    return 1 if data_format[1] == "C" else rank - 1


class Window:
    """How a convolution or a pool slides over its input. Each list has an entry for each spatial axis."""

    def __init__(self, sizes: Sequence[int], attrs: Attributes) -> None:
        self.sizes = list(sizes)
        self.rank = len(sizes) + 2
        self.data_format: str = attrs.get("data_format", "NHWC")
        self.is_same = attrs["padding"] == "SAME"
        self.strides: list[int] = self.of(attrs.get("strides") or [1] * self.rank)
        self.dilations: list[int] = self.of(attrs.get("dilations") or [1] * self.rank)
        self.spans = spans(sizes, self.dilations)
        flat_pads = attrs.get("explicit_paddings") or [0] * 2 * self.rank
        self.explicit_pads: list[Padding] = self.of(list(zip(flat_pads[0::2], flat_pads[1::2], strict=True)))

    def of(self, values: Sequence[Item]) -> list[Item]:
        """The entries for its spatial axes."""
        return spatial(values, self.data_format)

    def pads_for(self, shape: Sizes) -> list[Padding] | None:
        """None where they depend on a free size."""
        if not self.is_same:
            return self.explicit_pads
        return same_padding(self.of(shape), self.spans, self.strides)

    def result_sizes(self, shape: Sizes) -> list[Dim]:
        sizes = []
        axes = zip(self.of(shape), self.spans, self.strides, self.explicit_pads, strict=True)
        for size, span, stride, padding in axes:
            lost = 0 if self.is_same else span - 1 - sum(padding)
            sizes.append((size - lost + (stride - 1)) // stride)
        return sizes


def einsum_terms(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The inputs' subscripts and the output's, with letters in place of any ellipsis."""
    inputs, _, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    hidden_counts = [
        rank - len(term.replace("...", "")) if "..." in term else 0
        for term, rank in zip(terms, ranks, strict=True)
    ]
    unused = "".join(letter for letter in reversed(string.ascii_lowercase) if letter not in equation)
    letters = unused[: max(hidden_counts)]
    # Ellipses broadcast, so a shorter one stands for the last of the letters.
    spelled = [
        term.replace("...", letters[len(letters) - count :])
        for term, count in zip(terms, hidden_counts, strict=True)
    ]
    return spelled, result.replace("...", letters)
