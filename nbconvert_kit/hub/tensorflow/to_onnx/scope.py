"""Translates the operators of the main graph or of one function, each with its kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.refusals import MALFORMED, UnsupportedError
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.hub.quantized.weights import KnownWeight
from nbconvert_kit.hub.tensorflow.analysis.facts import UNKNOWN, Fact
from nbconvert_kit.hub.tensorflow.analysis.infer import Analysis, constants
from nbconvert_kit.hub.tensorflow.dropout import is_random
from nbconvert_kit.hub.tensorflow.graph import COPIES, Function, Graph, Op
from nbconvert_kit.hub.tensorflow.to_onnx import fusing
from nbconvert_kit.hub.tensorflow.to_onnx.complex_numbers import (
    apply_complex_kernel,
    complex_kernel,
    is_complex,
)
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.lists import JOINING
from nbconvert_kit.hub.tensorflow.to_onnx.table import Laid, Result, Tensor, kernel
from nbconvert_kit.hub.tensorflow.to_onnx.widening import apply_kernel

NO_KERNEL = "has no equivalent in other formats"


@dataclass
class Record:
    """What the translation of a graph, with all its branches and loops, has found so far."""

    outputs: frozenset[str]
    origins: dict[str, Origin] = field(default_factory=dict)
    ungrouped: list[str] = field(default_factory=list)
    """Convolutions whose number of groups only a run can tell."""
    quantized: list[KnownWeight] = field(default_factory=list)
    """The constants that lie on the steps of 8-bit integers."""


class Scope:
    """`depth` is how many branches and loops the graph lies inside."""

    def __init__(self, graph: Graph, results: Sequence[str], record: Record, depth: int = 0) -> None:
        self.results, self.record, self.depth = results, record, depth
        graph = fusing.with_biases(computing_part(graph, results), results)
        self.graph = fusing.with_usual_gelu(graph).pruned(results)
        self.analysis = Analysis(self.graph, depth)
        self.joins_lists = bool(self.graph.of_kind(JOINING))
        self.tensors: dict[str, Tensor] = {}
        self.untranslated: set[str] = set()
        """The operators that were refused, and all that follow from them."""
        self._result_names = {self.graph.behind(name): name for name in results}

    def run(self, builder: Emitter, given: Mapping[str, Tensor]) -> list[Tensor]:
        """`given` has a Tensor for each placeholder. Returns one for each result."""
        self.tensors = dict(given)
        for tensor in given.values():
            builder.note_sizes(tensor)
        with np.errstate(all="ignore"):
            for op in self.graph.order:
                progress.checkpoint()
                if op.name not in given:
                    outputs = self._translate(builder, op, [self._tensor(name) for name in op.inputs])
                    self.tensors.update((op.output(index), x) for index, x in enumerate(outputs))
        return [self._tensor(name) for name in self.results]

    def follows_refusal(self, op: Op) -> bool:
        if not self.untranslated:
            return False
        return not self.untranslated.isdisjoint([op.name, *self.graph.parents(op)])

    def _tensor(self, name: str) -> Tensor:
        return self.tensors.get(name) or Tensor(UNKNOWN, name)

    def _translate(self, builder: Emitter, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        facts = self.analysis.results(op, [x.fact for x in inputs])
        if facts and all(fact.is_constant for fact in facts):
            weight_name = inputs[0].name if op.kind in COPIES else ""
            return [Tensor(fact, weight_name or op.output(index)) for index, fact in enumerate(facts)]

        builder.scope, builder.results, builder.place = op.name, facts, Place(self, op)
        node_count = builder.node_count
        results = self._apply_kernel(builder, op, inputs)
        if results is None or self.follows_refusal(op):
            self.untranslated.add(op.name)
        if results is None:
            return [Tensor(fact, op.output(index)) for index, fact in enumerate(facts)]
        return [
            self._named(builder, op.output(index), result, fact, node_count)
            for index, (result, fact) in enumerate(zip(results, builder.results, strict=False))
        ]

    def _apply_kernel(self, builder: Emitter, op: Op, inputs: Sequence[Tensor]) -> list[Result] | None:
        """None if the operator is refused."""
        if op.kind not in kernel and op.kind not in complex_kernel:
            builder.refusals.add(op.kind, op.name, NO_KERNEL)
            return None
        try:
            _refuse_foreign_types(op, inputs)
            is_real = not any(map(is_complex, (*builder.results, *(x.fact for x in inputs))))
            return (apply_kernel if is_real else apply_complex_kernel)(builder, op, inputs)
        except UnsupportedError as error:
            reason = error
        except MALFORMED as error:
            reason = UnsupportedError(f"has inputs or attributes that don't fit together: {error}")
        # What follows a refusal often lacks its shapes for that reason alone.
        if not self.follows_refusal(op):
            builder.refusals.add(op.kind, op.name, reason)
        return None

    def _named(self, builder: Emitter, name: str, result: Result, fact: Fact, node_count: int) -> Tensor:
        """A kernel's result as the Tensor `name`, with the ONNX tensor named after it if that is new."""
        if isinstance(result, Tensor):
            return result if result.fact.is_constant else replace(result, fact=fact)
        held, permutation = result if isinstance(result, Laid) else (result, None)
        if not held or fact.is_constant:
            return Tensor(fact, "")

        # An output's name is saved for the tensor in the main graph that has its layout too.
        could_be_output = not permutation and not self.depth
        if could_be_output and name not in self.record.outputs:
            name = self._result_names.get(name, name)
        wanted = f"{name}/inner" if name in self.record.outputs and not could_be_output else name
        renamed = builder.rename(held, wanted, since=node_count)
        if renamed != held and not self.depth and not fact.items and fact.dtype is not None:
            self.record.origins[renamed] = Origin(name, permutation)
        tensor = Tensor(fact, renamed, permutation)
        builder.note_sizes(tensor)
        return tensor


@dataclass(frozen=True)
class Place:
    """An operator in its graph."""

    scope: Scope
    op: Op

    @property
    def graph(self) -> Graph:
        return self.scope.graph

    def is_read(self, index: int) -> bool:
        """Whether anything needs that output."""
        return self.op.output(index) in self.graph.readers or self.op.output(index) in self.scope.results

    def only_last_is_read(self, index: int) -> bool:
        """Whether nothing but `output[-1]` is taken of that output."""
        tensor = self.op.output(index)
        readers = self.graph.readers.get(tensor, ())
        return tensor not in self.scope.results and all(map(self._takes_last, readers))

    def _takes_last(self, op: Op) -> bool:
        if op.kind != "StridedSlice" or not op.attrs.get("shrink_axis_mask", 0) & 1:
            return False
        begin = constants(self.graph, [op.inputs[1]]).get(op.inputs[1])
        return begin is not None and bool(begin[0] == -1)

    def is_counting(self, index: int) -> bool:
        """Whether that input is a range from 0 in steps of 1."""
        op = self.graph.source(self.graph.behind(self.op.inputs[index]))
        if op.kind != "Range":
            return False
        start, _, step = (self.scope.tensors[name].fact.value for name in op.inputs)
        return [start, step] == [0, 1]

    def function(self, attribute: str) -> Function:
        return self.scope.analysis.function(self.op, attribute)

    def call(
        self, builder: Emitter, function: Function, arguments: Sequence[Tensor], results: Sequence[str]
    ) -> list[Tensor]:
        """Translate one of the operator's functions into `builder`, as far as these tensors of it need."""
        inner = Scope(self.graph.body(function), results, self.scope.record, self.scope.depth + 1)
        if not self.scope.untranslated.isdisjoint(self.graph.parents(self.op)):
            inner.untranslated.update(function.params)
        caller = builder.scope, builder.results, builder.place
        tensors = inner.run(builder, dict(zip(function.params, arguments, strict=True)))
        builder.scope, builder.results, builder.place = caller
        if inner.untranslated:
            self.scope.untranslated.add(self.op.name)
        return tensors


def computing_part(graph: Graph, results: Iterable[str]) -> Graph:
    """Without what is only waited for, or only seeds random numbers."""
    seeded = [op for op in graph.ops.values() if _has_running_seed(graph, op)]
    graph = graph.changed(replace(op, inputs=op.inputs[:1]) for op in seeded)
    waiting = [op for op in graph.ops.values() if op.controls]
    return graph.changed(replace(op, controls=()) for op in waiting).pruned(results)


def _has_running_seed(graph: Graph, op: Op) -> bool:
    if not (op.kind.startswith("Stateless") and is_random(op)):
        return False
    seeds = map(graph.source, graph.needed(op.inputs[1:], controls=False))
    return any(seed.kind in ("VarHandleOp", "RandomUniformInt") for seed in seeds)


def _refuse_foreign_types(op: Op, inputs: Sequence[Tensor]) -> None:
    for x in inputs:
        dtype = x.known_dtype
        if dtype is None:
            continue
        if dtype.names and dtype.names[0] not in ("resource", "variant") and op.kind != "Dequantize":
            raise UnsupportedError(f"works on {dtype.names[0]} numbers")
