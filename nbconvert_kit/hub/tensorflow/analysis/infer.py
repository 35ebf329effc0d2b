"""Goes through a graph, and works out a Fact for every tensor."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nbconvert_kit.core.limits import check_nesting
from nbconvert_kit.core.specs import Array

# Importing these enters their rules in the table.
from nbconvert_kit.hub.tensorflow.analysis import images, lists  # noqa: F401
from nbconvert_kit.hub.tensorflow.analysis.facts import (
    UNKNOWN,
    Described,
    Fact,
    Free,
    either,
    element_count,
    sizes_of,
)
from nbconvert_kit.hub.tensorflow.analysis.shapes import rule
from nbconvert_kit.hub.tensorflow.analysis.values import ARITHMETIC, SYMBOLIC, VIEWS, fold
from nbconvert_kit.hub.tensorflow.dtypes import RESOURCE, STRING, DType
from nbconvert_kit.hub.tensorflow.graph import (
    COPIES,
    ENTERS,
    EXITS,
    IFS,
    MERGES,
    SWITCHES,
    VARIABLES,
    WHILES,
    Function,
    Graph,
    Op,
)
from nbconvert_kit.hub.tensorflow.op_signatures import output_types
from nbconvert_kit.hub.tensorflow.stored import Stored

LARGEST_FOLDED = 1 << 16
"""In elements."""
LONGEST_SHAPE = 16
DEQUEUES = frozenset(f"QueueDequeue{how}{version}" for how in ("", "Many", "UpTo") for version in ("", "V2"))
MEASURING = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike"})
"""Operators that need only the shape of their input."""
_INDEX_TYPES = (np.dtype("int32"), np.dtype("int64"))
_PASSING = (COPIES - {"EnsureShape", "PlaceholderWithDefault"}) | ENTERS | EXITS | {"NextIteration"}
_MOST_PASSES = 8
"""Over a loop's body, until what is known of its variables no longer changes."""
_NOT_KNOWN = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, StopIteration)
"""What a rule or a fold raises when it meets an unknown rank or value, or a broken graph."""

Description = Fact | Described | None
"""What a rule says of one output."""


def infer(graph: Graph, given: Mapping[str, Fact] | None = None) -> dict[str, Fact]:
    """Large weights are not read, so their checksums are not verified."""
    return Analysis(graph).facts(given)


def constants(graph: Graph, tensors: Sequence[str]) -> dict[str, Array]:
    """The values of those of the tensors that no input or variable has a say in."""

    def is_measuring(op: Op) -> bool:
        return op.kind in MEASURING

    before = graph.part(graph.needed(tensors, controls=False, stop=is_measuring))
    changing = [op.name for op in before.of_kind(VARIABLES | {"Placeholder", "RandomUniform"})]
    ruled_out = before.downstream(changing, stop=is_measuring).union(changing)
    candidates = [tensor for tensor in tensors if graph.locate(tensor)[0] not in ruled_out]
    facts = infer(graph.part(graph.needed(candidates, controls=False)))
    return {
        name: np.asarray(facts[name].value) for name in candidates if facts.get(name, UNKNOWN).is_constant
    }


class Analysis:
    """`depth` is how many branches and loops the graph lies inside."""

    def __init__(self, graph: Graph, depth: int = 0) -> None:
        check_nesting(depth)
        self.graph, self.depth = graph, depth

    def facts(self, given: Mapping[str, Fact] | None = None) -> dict[str, Fact]:
        facts = dict(given or {})
        with np.errstate(all="ignore"):
            for op in self.graph.order:
                if op.name not in facts:
                    results = self.results(op, [facts.get(tensor, UNKNOWN) for tensor in op.inputs])
                    facts.update((op.output(index), fact) for index, fact in enumerate(results))
        return facts

    def results(self, op: Op, inputs: Sequence[Fact]) -> list[Fact]:
        """A Fact for each of the operator's outputs."""
        dtypes = output_types(op)
        try:
            found = self._described(op, inputs)
        except _NOT_KNOWN:
            found = []
        descriptions = found if isinstance(found, list) else [found]
        facts = []
        for index, dtype in enumerate(dtypes):
            fact = _typed(descriptions[index] if index < len(descriptions) else None, dtype)
            facts.append(_with_recorded_shape(fact, op, index) if fact.shape is None else fact)
        if op.kind in fold and _can_fold(op, inputs, facts):
            facts = _folded(op, inputs, dtypes) or facts
        return [with_symbols(fact) for fact in facts]

    def _described(self, op: Op, inputs: Sequence[Fact]) -> Description | list[Description]:
        kind = op.kind
        if kind in _PASSING:
            return inputs[0]
        if kind in SWITCHES:
            return [inputs[0], inputs[0]]
        if kind in rule:
            return rule.apply(kind, inputs, op.attrs)
        if op.weight is not None:
            value = op.weight.unverified() if isinstance(op.weight, Stored) else op.weight
            return Fact(value.dtype, value.shape, value)
        if kind in VARIABLES or kind == "Placeholder":
            return Fact(op.attrs["dtype"], sizes_of(op.attrs["shape"].sizes))
        if kind == "PlaceholderWithDefault":
            return inputs[0].shape
        if kind in MERGES:
            return [self._merged(op, inputs), ()]
        if kind in DEQUEUES:
            batch = () if kind.removesuffix("V2") == "QueueDequeue" else (Free(),)
            return [(*batch, *shape.sizes) for shape in self.graph.source(op.inputs[0]).attrs["shapes"]]
        if kind in IFS:
            if_true = self._returned(self.function(op, "then_branch"), inputs[1:])
            if_false = self._returned(self.function(op, "else_branch"), inputs[1:])
            return list(map(either, if_true, if_false))
        if kind in WHILES:
            return list(self._loop_state(op, inputs))
        return []

    def _merged(self, op: Op, inputs: Sequence[Fact]) -> Fact:
        if any(self.graph.source(tensor).kind == "NextIteration" for tensor in op.inputs):
            # The loop may change any size, though not the rank.
            start = next(fact for fact in inputs if fact is not UNKNOWN)
            return Fact(start.dtype, start.shape and sizes_of([None] * len(start.shape)))
        return either(inputs[0], inputs[-1]) if len(inputs) <= 2 else UNKNOWN

    def function(self, op: Op, attribute: str) -> Function:
        return self.graph.functions[op.attrs[attribute].name]

    def _returned(self, function: Function, arguments: Sequence[Fact]) -> list[Fact]:
        inner = Analysis(self.graph.body(function), self.depth + 1)
        facts = inner.facts(dict(zip(function.params, arguments, strict=True)))
        return [facts.get(result, UNKNOWN) for result in function.results]

    def _loop_state(self, op: Op, initial: Sequence[Fact]) -> list[Fact]:
        """What holds for each variable of a While in every iteration."""
        body = self.function(op, "body")
        changing = set(range(len(initial))) - invariants(self.graph, body)
        state = list(initial)
        for index in changing:
            state[index] = with_symbols(replace(state[index], value=None))
        freed: dict[int, set[Hashable]] = {index: set() for index in changing}
        for _ in range(_MOST_PASSES):
            is_stable = True
            after = self._returned(body, state)
            for index in changing:
                changes = _changes(state[index], after[index]) - freed[index]
                if changes:
                    freed[index] |= changes
                    state[index] = with_symbols(either(state[index], after[index]))
                    is_stable = False
            if is_stable:
                return state
        return [Fact(fact.dtype) for fact in state]


def invariants(graph: Graph, body: Function) -> set[int]:
    """The variables that a loop's body hands on unchanged."""
    inner = graph.body(body)
    pairs = enumerate(zip(body.params, body.results, strict=True))
    return {index for index, (param, result) in pairs if inner.behind(result, {"Identity"}) == param}


def _changes(before: Fact, after: Fact) -> set[Hashable]:
    """The aspects in which two facts differ."""
    old, new = _aspects(before), _aspects(after)
    return {aspect for aspect in old if old[aspect] != new.get(aspect)}


def _aspects(fact: Fact) -> dict[Hashable, object]:
    aspects: dict[Hashable, object] = {"rank": None if fact.shape is None else len(fact.shape)}
    aspects.update(enumerate(fact.shape or ()))
    if fact.items:
        aspects["length"] = fact.items.length
        aspects["is blank"] = fact.items.is_blank
        if not fact.items.is_blank:
            aspects.update((("item", axis), size) for axis, size in enumerate(fact.items.shape or ()))
    return aspects


def _typed(description: Description, dtype: DType | None) -> Fact:
    """What a rule says of an output, with the type that the operator's signature gives it."""
    if not isinstance(description, Fact):
        return Fact(dtype, sizes_of(description))
    # A variable's handle stands for its value, and keeps the value's type.
    if dtype is None or dtype == RESOURCE or description.dtype is dtype:
        return description
    value = None if description.value is None else _as_value(description.value, dtype)
    return Fact(dtype, description.shape, value, description.items)


def _with_recorded_shape(fact: Fact, op: Op, index: int) -> Fact:
    recorded = op.attrs.get("_output_shapes", ())
    return replace(fact, shape=sizes_of(recorded[index].sizes)) if index < len(recorded) else fact


def _as_value(value: ArrayLike, dtype: DType | None) -> Array | None:
    """In that type, unless it holds a Free. Only integers can."""
    array = np.asarray(value)
    if array.dtype == object and dtype != STRING and any(isinstance(item, Free) for item in array.flat):
        return array if dtype in _INDEX_TYPES else None
    return array.astype(dtype, copy=False)


def with_symbols(fact: Fact) -> Fact:
    """A few integers may be part of a shape, so each is tracked."""
    if fact.value is not None or fact.dtype not in _INDEX_TYPES:
        return fact
    count = element_count(fact.shape)
    if not count or count > LONGEST_SHAPE:
        return fact
    symbols = np.array([Free(is_size=False) for _ in range(count)])
    return replace(fact, value=symbols.reshape(fact.shape))


def _can_fold(op: Op, inputs: Sequence[Fact], results: Sequence[Fact]) -> bool:
    if any(fact.value is None or fact.value.dtype.names or fact.dtype == STRING for fact in inputs):
        return False
    if op.kind not in SYMBOLIC and not all(fact.is_constant for fact in inputs):
        return False
    if op.kind in VIEWS:
        return True
    counts = [element_count(fact.shape) for fact in (*inputs, *results)]
    limits_itself = op.kind.startswith(("ListDiff", "MatrixDiag"))
    if None in counts and not limits_itself:
        return False
    return max(filter(None, counts), default=0) <= LARGEST_FOLDED


def _folded(op: Op, inputs: Sequence[Fact], dtypes: Sequence[DType | None]) -> list[Fact] | None:
    arrays = [np.asarray(fact.value) for fact in inputs]
    if op.kind in ARITHMETIC and not all(fact.is_constant for fact in inputs):
        # Python's integers add to a Free, and numpy's don't.
        arrays = [array.astype(object) for array in arrays]
    try:
        computed = fold.apply(op.kind, arrays, op.attrs)
        if computed is None:
            return None
        values = computed if isinstance(computed, list) else [computed]
        typed = zip(values, dtypes, strict=True)
        return [Fact(dtype, np.shape(value), _as_value(value, dtype)) for value, dtype in typed]
    except _NOT_KNOWN:
        return None
