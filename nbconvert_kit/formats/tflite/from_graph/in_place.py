"""Finds the operators that LiteRT would let overwrite a tensor that is still needed.

Its planner gives a reshape the memory of its input, and lets arithmetic overwrite an operand that no other
operator reads. It counts the readers of that operand and of the first tensor in that memory, and misses those
between.

    a -> Add -> b -> Reshape -> Mul      Mul overwrites b,
                b -> Sub                 which Sub then reads.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_VIEWS = frozenset({"BITCAST", "EXPAND_DIMS", "RESHAPE"})
_OVERWRITING = frozenset({"ADD", "DIV", "DYNAMIC_UPDATE_SLICE", "MUL", "SOFTMAX", "SUB"})


class Wiring(NamedTuple):
    """An operator, with the indices of its tensors."""

    op: str
    inputs: list[int]
    result: int
    may_move: bool
    """Whether it runs between delegates' parts of the graph, which changes the order."""


def overwritten_operands(operators: Sequence[Wiring]) -> Iterator[tuple[int, int]]:
    """The number of each such operator, and the position of the operand that it must get a copy of."""
    readers = Counter(tensor for operator in operators for tensor in operator.inputs)
    first: dict[int, int] = {}  # for a view, the tensor that it shows
    missed: set[int] = set()  # the views of a tensor whose other readers the planner doesn't count
    shares_memory = {operator.result for operator in operators if operator.op in _VIEWS | _OVERWRITING}
    last_read: dict[int, int] = {}
    for number, operator in enumerate(operators):
        last_read.update((first.get(tensor, tensor), number) for tensor in operator.inputs)
        if operator.op in _VIEWS:
            source = operator.inputs[0]
            first[operator.result] = first.get(source, source)
            if source in missed or (source in shares_memory and readers[source] > 1):
                missed.add(operator.result)
    for number, operator in enumerate(operators):
        for position, tensor in enumerate(operator.inputs if operator.op in _OVERWRITING else ()):
            is_at_risk = tensor in missed and readers[tensor] == 1
            if is_at_risk and (operator.may_move or last_read[first[tensor]] > number):
                yield number, position
