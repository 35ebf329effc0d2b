"""ONNX's branches, loops, sequences and optionals.

A sequence is a Python list of values, so its length and positions must be known while converting.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.from_onnx.registry import RULES, Setting, Traced, rule, single_number, sizes
from nbconvert_kit.lowering.graph import UnsupportedError, Value, constant
from nbconvert_kit.lowering.sizes import fixed

Body = Callable[..., list[Traced]]
Values = list[Value]


@rule("If")
def if_(condition: Value, *, then_branch: Body, else_branch: Body) -> Values:
    def tensors_of(body: Body) -> Values:
        results = body()
        if condition.data is None and not all(isinstance(result, Value) for result in results):
            raise UnsupportedError("returns a sequence or an optional")
        return results

    return ops.branch(condition, lambda: tensors_of(then_branch), lambda: tensors_of(else_branch))


@rule("Loop")
def loop(
    count: Value | None = None, go_on: Value | None = None, *start: Traced, body: Body, unrolled_steps: int
) -> Values:
    def step(index: Value, state: Values, inner_steps: int) -> ops.StepResult:
        again, *results = body(index, constant(True), *state, unrolled_steps=inner_steps)
        return again, results[: len(start)], results[len(start) :]

    state, collected = ops.scan(step, list(start), count, go_on, unrolled_steps=unrolled_steps)
    return state + collected


@rule("Scan")
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
    unrolled_steps: int,
) -> Values:
    if opset < 9:
        raise UnsupportedError("is in its opset 8 form")
    state_count = len(inputs) - num_scan_inputs
    scanned = [
        _in_direction(ops.move_axis(x, axis, 0), direction)
        for x, axis, direction in _with_settings(inputs[state_count:], scan_input_axes, scan_input_directions)
    ]

    def step(index: Value, state: Values, inner_steps: int) -> ops.StepResult:
        rows = [ops.gather(x, index, axis=0) for x in scanned]
        results = body(*state, *rows, unrolled_steps=inner_steps)
        return constant(True), results[:state_count], results[state_count:]

    start, count = list(inputs[:state_count]), scanned[0].shape[0]
    state, collected = ops.scan(step, start, count, unrolled_steps=unrolled_steps)
    stacked = [
        ops.move_axis(_in_direction(y, direction), 0, axis)
        for y, axis, direction in _with_settings(collected, scan_output_axes, scan_output_directions)
    ]
    return state + stacked


def _with_settings(
    values: Sequence[Value], axes: Sequence[int], directions: Sequence[int]
) -> Iterator[tuple[Value, int, int]]:
    zeros = [0] * len(values)
    return zip(values, axes or zeros, directions or zeros, strict=True)


def _in_direction(rows: Value, is_backwards: int) -> Value:
    return ops.reverse(rows, axes=[0]) if is_backwards else rows


# A rule's list of results holds the sequence as its one item.
RULES.update(
    SequenceEmpty=lambda *, dtype=1: [[]],
    SequenceConstruct=lambda *items: [list(items)],
    SequenceLength=lambda items: ops.scalar(len(items)),
    Identity=lambda x: [x],
    Optional=lambda x=None, *, type=None: [x],
    OptionalGetElement=lambda x: [x],
    OptionalHasElement=lambda x=None: constant(x is not None),
)


@rule("SequenceAt")
def sequence_at(items: Values, position: Value) -> Value:
    if position.data is not None:
        return items[single_number(position)]
    return ops.gather(ops.stack(items), ops.from_end(ops.reshape(position, ()), len(items)), axis=0)


@rule("SequenceInsert")
def sequence_insert(items: Values, item: Value, position: Value | None = None) -> list[Values]:
    at = len(items) if position is None else single_number(position)
    return [[*items[:at], item, *items[at:]]]


@rule("SequenceErase")
def sequence_erase(items: Values, position: Setting = -1) -> list[Values]:
    return [[item for index, item in enumerate(items) if index != single_number(position) % len(items)]]


@rule("ConcatFromSequence")
def concat_from_sequence(items: Values, *, axis: int, new_axis: int = 0) -> Value:
    return ops.stack(items, axis) if new_axis else ops.concat(*items, axis=axis % items[0].rank)


@rule("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Values]:
    if split is not None and split.rank:
        bounds = list(itertools.accumulate(sizes(split), initial=0))
    else:
        chunk = 1 if split is None else single_number(split)
        bounds = [*range(0, fixed(x.shape[axis]), chunk), x.shape[axis]]
    parts = [ops.slice_axis(x, axis, start, end) for start, end in itertools.pairwise(bounds)]
    if split is None and not keepdims:
        parts = [ops.squeeze(part, axis) for part in parts]
    return [parts]
