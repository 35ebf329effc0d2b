"""Lines up two tensors that hold the same values in other layouts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, permutations

from nbconvert_kit.core.specs import Array, inverse

MAX_PERMUTATIONS = 24
MAX_PERMUTED_AXES = 6

Shape = tuple[int, ...]
Order = tuple[int, ...]
"""A permutation of axes."""


@dataclass(frozen=True)
class Alignment:
    """Transposed by these orders, both tensors list their values in one sequence. None moves no axis."""

    reference_order: Order | None = None
    candidate_order: Order | None = None
    gain: float = 1.0
    """A constant by which the candidate has multiplied its values already, and the reference does later."""
    channel_gains: Array | None = field(default=None, compare=False)
    """By which a quantizer has scaled the candidate's channels, in the reference's layout."""

    def apply(self, candidate: Array, shape: Shape) -> Array:
        """The candidate's tensor in the layout of a reference tensor of `shape`."""
        values = candidate.transpose(self.candidate_order) if self.candidate_order else candidate
        if self.gain != 1:
            values = values / self.gain
        if self.reference_order is None:
            values = values.reshape(shape)
        else:
            values = values.reshape(permuted(shape, self.reference_order))
            values = values.transpose(inverse(self.reference_order))
        return values if self.channel_gains is None else values / self.channel_gains


@lru_cache(maxsize=4096)
def alignments(reference: Shape, candidate: Shape) -> tuple[Alignment, ...]:
    """The ways in which tensors of these shapes, of one size, may correspond. Likeliest first."""
    moves = _real_channel_moves(reference)
    has_same_axes = _long_sizes(reference) == _long_sizes(candidate)
    orders = [move for move in moves if _long_sizes(permuted(reference, move)) == _long_sizes(candidate)]
    orders += islice(transpositions(reference, candidate), MAX_PERMUTATIONS)
    transposed = [Alignment(order) for order in dict.fromkeys(orders)]
    if has_same_axes:
        return (Alignment(), *transposed)
    if transposed:
        return (*transposed, Alignment())
    # Axes were merged or split as well. The last one, often the channels, is likeliest to be kept.
    options = {Alignment(): reference[-1:] == candidate[-1:]}
    for move in moves:
        options[Alignment(move)] = reference[move[-1]] in candidate[-1:]
    for move in _real_channel_moves(candidate):
        options[Alignment(None, move)] = candidate[move[-1]] in reference[-1:]
    return tuple(sorted(options, key=lambda option: not options[option]))


def channel_moves(rank: int) -> list[Order]:
    """From channels-first to channels-last, and back."""
    if rank < 3:
        return []
    to_last, to_first = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))
    return list(dict.fromkeys([to_last, to_first]))


def transpositions(source: Shape, result: Shape) -> Iterator[Order]:
    """Permutations that reorder values and turn `source` into `result`, axes of size 1 apart."""
    axes = [axis for axis, size in enumerate(source) if size != 1]
    if sorted(_long_sizes(source)) != sorted(_long_sizes(result)) or len(axes) > MAX_PERMUTED_AXES:
        return
    for order in islice(permutations(axes), 1, None):
        if permuted(source, order) == _long_sizes(result):
            moved = iter(order)
            yield tuple(axis if size == 1 else next(moved) for axis, size in enumerate(source))


def permuted(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


def _long_sizes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _real_channel_moves(shape: Shape) -> list[Order]:
    """Those that change the sequence of the values."""

    def reorders(move: Order) -> bool:
        axes = [axis for axis in move if shape[axis] != 1]
        return axes != sorted(axes)

    return list(filter(reorders, channel_moves(len(shape))))
