"""Takes out the branches that can never run."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from nbconvert_kit.formats.tensorflow.inlining import expand
from nbconvert_kit.formats.tensorflow.rewiring import redirected
from nbconvert_kit.hub.tensorflow.analysis.facts import UNKNOWN
from nbconvert_kit.hub.tensorflow.analysis.infer import constants, infer
from nbconvert_kit.hub.tensorflow.graph import IFS, MERGES, SWITCHES, Graph, Op, constant, identity

BRANCHING = SWITCHES | IFS | {"Select", "SelectV2"}


def predicate(op: Op) -> str:
    """The tensor that it branches on."""
    if not op.inputs:
        return ""
    return op.inputs[-1] if op.kind in SWITCHES else op.inputs[0]


def _selected(select: Op, side: bool) -> str:
    return select.inputs[1] if side else select.inputs[2]


def decided(graph: Graph) -> dict[str, bool]:
    """The side that each Switch, If and Select takes, where that is always the same."""
    ops = graph.of_kind(BRANCHING)
    if not ops:
        return {}
    values = constants(graph, list({predicate(op) for op in ops}))
    truths = {tensor: bool(value) for tensor, value in values.items() if value.size == 1}
    sides = {op.name: truths[predicate(op)] for op in ops if predicate(op) in truths}
    selects = [op for op in ops if op.name in sides and op.kind == "SelectV2"]
    facts = infer(graph.pruned(op.name for op in selects)) if selects else {}
    for op in selects:  # the side not taken can still widen the result
        if facts[op.name].shape != facts.get(_selected(op, sides[op.name]), UNKNOWN).shape:
            del sides[op.name]
    return sides


def fold_branches(graph: Graph, kept: Collection[str]) -> Graph:
    """`kept` are tensors that must keep their names."""
    sides = decided(graph)
    while sides:  # a folded branch can make another's predicate a constant
        graph = _Folder(graph, sides, kept).fold()
        sides = decided(graph)
    return graph


class _Folder:
    """Follows TensorFlow's own rule: what reads a dead tensor is dead, unless it is a Merge."""

    def __init__(self, graph: Graph, sides: Mapping[str, bool], kept: Collection[str]) -> None:
        self.graph, self.sides = graph, sides
        self.must_keep_name = {*kept, *(name for op in graph.ops.values() for name in op.controls)}
        self.taken = set(graph.ops)
        self.dead_ops: set[str] = set()
        self.dead_tensors: set[str] = set()
        self.aliases: dict[str, str] = {}

    def fold(self) -> Graph:
        ops: list[Op] = []
        for op in self.graph.order:
            if op.kind in MERGES:
                ops += self._merge(op)
            elif self._follows_dead(op):
                self.dead_ops.add(op.name)
            elif op.name in self.sides:
                ops += self._choose(op, self.sides[op.name])
            else:
                ops.append(op)
        return self.graph.having(ops + redirected(ops, self.aliases))

    def _follows_dead(self, op: Op) -> bool:
        before = [*self.graph.parents(op), *op.controls]
        return not self.dead_ops.isdisjoint(before) or not self.dead_tensors.isdisjoint(op.inputs)

    def _merge(self, op: Op) -> list[Op]:
        sources = zip(op.inputs, self.graph.parents(op), strict=True)
        live = [
            tensor
            for tensor, maker in sources
            if maker not in self.dead_ops and tensor not in self.dead_tensors
        ]
        if all(self.graph.source(tensor).kind == "NextIteration" for tensor in live):  # or there are none
            self.dead_ops.add(op.name)
            return []
        if len(live) == len(op.inputs):
            return [op]
        controls = tuple(name for name in op.controls if name not in self.dead_ops)
        reduced = replace(op, inputs=tuple(live), controls=controls)
        if len(live) > 1:
            return [reduced.with_attrs(N=len(live))]
        ops = [replace(reduced.with_attrs(N=None), kind="Identity")]
        if op.output(1) in self.graph.readers:  # which says what input was taken
            ops.append(constant(op.output(1), np.array(op.inputs.index(live[0]), np.int32)))
        return ops

    def _choose(self, op: Op, side: bool) -> list[Op]:
        if op.kind in IFS:
            function = self.graph.functions[op.attrs["then_branch" if side else "else_branch"].name]
            return list(expand(self.graph, op, function, op.inputs[1:], self.taken))
        if op.kind not in SWITCHES:
            return [identity(op.name, _selected(op, side), op.attrs.get("T"), op.controls)]
        self.dead_tensors.add(op.output(int(not side)))
        result = op.output(int(side))
        if op.controls or op.name in self.must_keep_name or result in self.must_keep_name:
            names = dict.fromkeys((op.name, result))
            return [identity(name, op.inputs[0], op.attrs.get("T"), op.controls) for name in names]
        self.aliases[result] = self.aliases.get(op.inputs[0], op.inputs[0])
        return []
