"""Drops what inference doesn't need: optimizers, savers, asserts and updates."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from nbconvert_kit.formats.tensorflow.repair.variables import state_updates, writes
from nbconvert_kit.formats.tensorflow.rewiring import redirected, trimmed
from nbconvert_kit.hub.tensorflow.flow import Contexts
from nbconvert_kit.hub.tensorflow.graph import Graph, Op, identity
from nbconvert_kit.hub.tensorflow.statistics import averaged

_GRADIENT_SCOPE = re.compile(r"(^|/)gradients(_\d+)?/")
_UNNAMED_COPY = re.compile(r"(^|/)(Identity|Merge|read|ReadVariableOp|(Stateful)?PartitionedCall)[_:\d]*$")
_PURPOSES = {
    "optimizer": re.compile(r"(Resource)?(Sparse)?Apply"),
    "gradient": re.compile(r".*Grad(V\d)?$"),
    "saver": re.compile(r"Save|Restore|MergeV2Checkpoints"),
    "assert": re.compile(r"Assert$"),
    "summary": re.compile(r".*Summary|Print"),
    "loss": re.compile(r".*(CrossEntropy|Loss)"),
}
PURPOSES = (*_PURPOSES, "update")


def purpose(op: Op) -> str | None:
    """What in training an operator is for, if that can be told."""
    if "gradients" in op.name and _GRADIENT_SCOPE.search(op.name):
        return "gradient"
    return _purpose_of_kind(op.kind)


@functools.cache
def _purpose_of_kind(kind: str) -> str | None:
    found = next((name for name, pattern in _PURPOSES.items() if pattern.match(kind)), None)
    return found or ("update" if writes(kind) else None)


def for_inference(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
    """Just what computes the outputs, and the updates of any state that they depend on."""
    ends = [*inputs, *outputs]
    graph = trimmed(graph, ends)
    if state_updates(graph, outputs):
        return graph
    if graph.functions:
        functions = {name: replace(function, targets=()) for name, function in graph.called.items()}
        graph = replace(graph, functions=functions)
    return trimmed(graph.everywhere(without_waiting), ends)


def without_waiting(graph: Graph) -> Graph:
    """Without control edges, except in TF1's branches and loops, which they hold together."""
    contexts = Contexts(graph)
    waiting = (op for op in graph.ops.values() if op.controls and not contexts.of_op(op.name))
    return graph.changed(replace(op, controls=()) for op in waiting)


def without_copies(graph: Graph, ends: Sequence[str]) -> Graph:
    """Without the Identity operators that nobody gave a name."""
    contexts = Contexts(graph)
    aliases: dict[str, str] = {}
    for op in graph.order:
        is_plain = op.kind == "Identity" and not op.controls and op.attrs.keys() <= {"T", "_output_shapes"}
        if is_plain and op.name not in ends and _UNNAMED_COPY.search(op.name) and not contexts.of_op(op.name):
            aliases[op.name] = aliases.get(op.inputs[0], op.inputs[0])
    return trimmed(graph.changed(redirected(graph.ops.values(), aliases)), ends)


def without_moving_averages(graph: Graph) -> Graph:
    return graph.changed(_without_effect(op) for op in graph.ops.values() if averaged(graph, op))


def _without_effect(update: Op) -> Op:
    """An update of a resource gives nothing, and one of a TF1 variable gives that variable."""
    if update.kind.endswith("VariableOp"):
        return Op(update.name, "NoOp", controls=update.controls)
    return identity(update.name, update.inputs[0], update.attrs.get("T"), update.controls)
