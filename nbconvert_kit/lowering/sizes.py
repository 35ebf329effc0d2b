"""What can be proved about free sizes. Each is a whole number times a product of unknowns."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from nbconvert_kit.lowering.graph import BUILDERS, INT, INT32_MAX, Dim, FreeSizeError, Operand, Shape, Value
from nbconvert_kit.lowering.graph import are_fixed as are_fixed

_KEEPING_SIGN = {"Add", "Mul", "FloorDiv", "Mod", "Min", "Max", "Cast"}
_PROOF_DEPTH = 8


def dim(size: Operand) -> Dim:
    """A plain int where the size is known, or else an int64 scalar."""
    if type(size) is not Value:
        return int(size)
    if size.data is not None:
        return int(size.item())
    scalar = BUILDERS["Reshape"](size, shape=()) if size.rank else size
    return BUILDERS["Cast"](scalar, to=INT)


def dims(sizes: Iterable[Operand]) -> Shape:
    return tuple([size if type(size) is int else dim(size) for size in sizes])


def fixed(size: Dim) -> int:
    """For a rule that can't work with a free size."""
    if type(size) is Value and size.data is None:
        raise FreeSizeError
    return int(size)


def is_size(value: Value, depth: int = _PROOF_DEPTH) -> bool:
    """Whether an integer scalar is made of sizes, and so is not negative."""
    if value.rank or value.dtype.kind != "i" or not depth:
        return False
    if value.data is not None:
        return bool(0 <= value.data <= INT32_MAX)
    if value.op == "Size":
        return True
    if value.node is None or value.op not in _KEEPING_SIGN:
        return False
    return all(is_size(operand, depth - 1) for operand in value.node.inputs)


def factors(sizes: Iterable[Dim]) -> tuple[int, Counter[Value]]:
    """The product of `sizes`, as a number and its unknowns."""
    number, unknowns, pending = 1, Counter[Value](), list(sizes)
    while pending:
        size = pending.pop()
        if type(size) is int or size.data is not None:
            number *= int(size)
        elif size.op == "Mul" or (size.op == "Cast" and is_size(size)):
            pending += size.node.inputs
        else:
            unknowns[size] += 1
    return number, unknowns


def same(left: Dim, right: Dim) -> bool:
    """True only if they are equal on every run."""
    if type(left) is int:
        return type(right) is int and left == right
    if type(left) is Value and type(right) is Value:
        return left is right or factors([left]) == factors([right])
    return False


def same_shape(left: Sequence[Dim], right: Sequence[Dim]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def whole_factor(old: Dim, new: Dim) -> int | None:
    """The whole number that `new` is of `old` on every run, if there is one."""
    old_number, old_unknowns = factors([old])
    new_number, new_unknowns = factors([new])
    if old_unknowns != new_unknowns or not old_number or new_number % old_number:
        return None
    return new_number // old_number


def quotient(whole: Sequence[Dim], part: Sequence[Dim]) -> Dim:
    """The size that is left when the product of `part` is taken out of the product of `whole`."""
    if are_fixed(*whole, *part):
        return math.prod(whole) // math.prod(part) if all(part) else 0
    whole_number, whole_unknowns = factors(whole)
    part_number, part_unknowns = factors(part)
    if not part_number:
        return 0
    common = math.gcd(whole_number, part_number)
    dividend = math.prod((whole_unknowns - part_unknowns).elements(), start=whole_number // common)
    divisor = math.prod((part_unknowns - whole_unknowns).elements(), start=part_number // common)
    return dim(dividend // divisor)


def reshape_groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that a reshape maps onto each other. Axes of size 1 are left out.

    From (2, 3, 4) to (6, 2, 2), they are ([0, 1], [0]) and ([2], [1, 2]).
    """
    old_axes = [axis for axis, size in enumerate(before) if size != 1]
    new_axes = [axis for axis, size in enumerate(after) if size != 1]
    groups = []
    old_start = new_start = 0
    product = math.prod if are_fixed(*before, *after) else factors
    for old_end in range(1, len(old_axes)):
        elements = product([before[axis] for axis in old_axes[:old_end]])
        for new_end in range(new_start + 1, len(new_axes)):
            if product([after[axis] for axis in new_axes[:new_end]]) == elements:
                groups.append((old_axes[old_start:old_end], new_axes[new_start:new_end]))
                old_start, new_start = old_end, new_end
                break
    return [*groups, (old_axes[old_start:], new_axes[new_start:])]
