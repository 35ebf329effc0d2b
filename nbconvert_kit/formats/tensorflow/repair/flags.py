"""Inputs that only choose between training and inference, whatever their names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tensorflow.repair.branches import BRANCHING, fold_branches, predicate
from nbconvert_kit.formats.tensorflow.rewiring import replacing
from nbconvert_kit.hub.tensorflow import dropout, statistics
from nbconvert_kit.hub.tensorflow.graph import Graph, Op, constant

_USUAL_NAME = re.compile(r"(is_?)?train(ing)?|(learning|train)_phase|phase(_train)?", re.IGNORECASE)
_ON_SCALARS = frozenset(
    {"Identity", "Cast", "Squeeze", "Reshape", "Switch", "Enter", "Sub", "RealDiv", "Equal", "NotEqual"}
    | {"LogicalNot", "LogicalAnd", "LogicalOr", "Less", "LessEqual", "Greater", "GreaterEqual"}
)
"""What a flag may pass through on its way to a branch or a dropout's rate."""


class Flag(NamedTuple):
    """`value` is the one for inference."""

    name: str
    value: Array


def bound(graph: Graph, name: str, value: Array, kept: Sequence[str]) -> Graph:
    """With the tensor a constant, and without the branches and dropouts that this leaves idle."""
    return settled(replacing(graph, [constant(name, value)]), kept)


def settled(graph: Graph, kept: Sequence[str]) -> Graph:
    """Without the branches on constants, and the dropouts whose rate is zero."""
    folded = fold_branches(graph, kept)
    if graph.functions and folded is not graph:  # a function's updates couldn't be traced to variables
        folded = statistics.with_learned_statistics_noted(folded)
    _, idle = dropout.by_effect(folded)
    return dropout.without(folded, idle)


def without_flags(graph: Graph, outputs: Sequence[str]) -> tuple[Graph, list[Flag]]:
    """What the outputs need at inference, and the flags that were bound to get there.

    Each scalar that steers something is tried at 0 and at 1. For a flag, one leaves fewer layers training.
    """
    flags = []
    whole = graph.pruned(outputs)
    remaining = whole
    for name in steering(whole):
        op = whole.ops[name]
        is_still_read = name in remaining.ops  # an earlier flag may have cut it off
        shape = [1] * len(op.attrs["shape"].sizes or ())
        values = [np.full(shape, number, op.attrs["dtype"]) for number in (0, 1)]
        tried = remaining if is_still_read else whole
        trials = [bound(tried, name, value, outputs).pruned(outputs) for value in values]
        at_zero, at_one = map(_count_training_layers, trials)
        if at_zero == at_one and not _is_named_like_a_flag(op):
            continue
        at_inference = 1 if at_one < at_zero else 0
        flags.append(Flag(name, values[at_inference]))
        if is_still_read:
            remaining = trials[at_inference]
    return settled(remaining, outputs).pruned(outputs), flags


def _is_named_like_a_flag(op: Op) -> bool:
    word = op.name.rpartition("/")[2].removeprefix("keras_")
    return op.attrs["dtype"].kind != "f" and _USUAL_NAME.fullmatch(word) is not None


def _count_training_layers(graph: Graph) -> int:
    count = sum(statistics.is_fused_in_training(op) for op in graph.all_ops())
    for body in graph.bodies():
        dropping, _ = dropout.by_effect(body)
        count += len(dropping) + len(statistics.batch_statistics(body))
    return count


def steering(graph: Graph) -> dict[str, list[Op]]:
    """The scalar inputs that decide branches or dropouts, each with those operators."""
    placeholders = graph.of_kind({"Placeholder", "PlaceholderWithDefault"})
    steered: dict[str, list[Op]] = {op.name: [] for op in placeholders if _holds_one_number(op)}
    if not steered:
        return {}
    decisions = [(predicate(op), op) for op in graph.of_kind(BRANCHING)]
    decisions += [(found.scale, found.result) for found in dropout.dropouts(graph)]
    scalars_behind: dict[str, set[str]] = {}
    for tensor, op in decisions:
        if tensor not in scalars_behind:
            behind = graph.needed([tensor], controls=False, stop=lambda op: op.kind not in _ON_SCALARS)
            scalars_behind[tensor] = behind & steered.keys()
        for name in scalars_behind[tensor]:
            steered[name].append(op)
    # A loop that is handed a scalar may branch on it inside.
    for op in graph.ops.values() if graph.functions else ():
        if op.callees and op.kind not in BRANCHING:
            for name in {graph.behind(tensor, {"Identity"}) for tensor in op.inputs} & steered.keys():
                steered[name].append(op)
    return {name: ops for name, ops in steered.items() if ops}


def _holds_one_number(op: Op) -> bool:
    return op.attrs["dtype"].kind in "biuf" and all(size == 1 for size in op.attrs["shape"].sizes or ())
