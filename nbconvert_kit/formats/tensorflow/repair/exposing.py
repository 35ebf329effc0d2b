"""Turns variables that calls change into inputs, and their last values into outputs.

Each update becomes an operator that gives the new value, and whatever waits for it reads that value:

    read(v) -> assign(v, a) -> read(v)      becomes      v,  v_1 = a,  v_1
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.formats.tensorflow.repair.variables import (
    ARITHMETIC,
    as_arithmetic,
    passed_inputs,
    reading_values,
    variable_of,
    written_inputs,
)
from nbconvert_kit.hub.tensorflow.dtypes import RESOURCE, DType
from nbconvert_kit.hub.tensorflow.graph import (
    IFS,
    WHILES,
    Callee,
    Function,
    Graph,
    Op,
    constant,
    fresh,
    identity,
    placeholder,
)

_SCATTER = re.compile(r"(Resource)?Scatter(?P<by_coordinates>Nd)?(?P<how>Update|Add|Sub|Min|Max)")
_INT = np.dtype(np.int32)

Counts = Mapping[str, int]
"""How many updates of each variable have run."""


def exposed(graph: Graph, variables: Sequence[Op]) -> tuple[Graph, dict[str, str]]:
    """Also gives the tensor of each variable's next value. Raises UnsupportedError with the obstacle."""
    graph, last_values = _Threading(graph, {op.name: op for op in variables}).run()
    next_names = {op.name: fresh(f"{op.name}_next", graph.ops) for op in variables}
    outputs = [identity(next_names[op.name], last_values[op.name], op.attrs["dtype"]) for op in variables]
    return graph.changed(outputs), next_names


class _Threading:
    """The work on the main graph or on a function. `variables` are by the names that they have there."""

    def __init__(self, graph: Graph, variables: Mapping[str, Op]) -> None:
        self._graph = graph
        self._variables = variables
        self._functions = dict(graph.functions)
        self._values = {name: [name] for name in variables}
        """Each variable's tensor at first, and after each update."""

    def run(self) -> tuple[Graph, dict[str, str]]:
        graph = self._graph
        ops = [
            placeholder(name, op.attrs["dtype"], op.attrs["shape"].sizes)
            for name, op in self._variables.items()
        ]
        counts: dict[str, Counts] = {}
        for op in graph.order:
            if op.name in self._variables:
                continue
            awaited = _merged(counts.get(name, {}) for name in (*graph.parents(op), *op.controls))
            updated = self._updated_by(op, awaited)
            reader = replace(op, inputs=tuple(self._value(tensor, awaited) for tensor in op.inputs))
            if not updated:
                ops.append(reader)
            elif op.kind in IFS | WHILES:
                ops.append(self._calling(op, reader, updated))
            else:
                ops += _as_new_value(graph, reader, self._variables[updated[0]])
                self._values[updated[0]].append(op.name)
            counts[op.name] = {**awaited, **{name: len(self._values[name]) - 1 for name in updated}}

        dtypes: dict[str, DType] = {}
        for name, tensors in self._values.items():
            dtypes |= dict.fromkeys(tensors, np.dtype(self._variables[name].attrs["dtype"]))
        threaded = Graph(graph.changed(ops).ops, self._functions, graph.producer)
        return reading_values(threaded, dtypes), {name: values[-1] for name, values in self._values.items()}

    def _handle(self, tensor: str) -> str:
        """A copy of a handle is the same variable. A copy of a TF1 variable is its value."""
        op = self._graph.source(tensor)
        is_copy = op.kind == "Identity" and op.attrs.get("T") == RESOURCE
        return self._handle(op.inputs[0]) if is_copy else tensor

    def _value(self, tensor: str, awaited: Counts) -> str:
        name = self._handle(tensor)
        return self._values[name][awaited.get(name, 0)] if name in self._values else tensor

    def _updated_by(self, op: Op, awaited: Counts) -> list[str]:
        updated = []
        for tensor in written_inputs(self._graph, op):
            name = variable_of(self._graph, tensor).name
            if name not in self._variables or name in updated:
                continue
            if self._handle(tensor) != name:
                raise UnsupportedError(f"{op.name} changes it inside a TF1 branch or loop")
            if awaited.get(name, 0) != len(self._values[name]) - 1:
                raise UnsupportedError(f"{op.name} and {self._values[name][-1]} change it in no set order")
            updated.append(name)
        return updated

    def _calling(self, op: Op, reader: Op, updated: Sequence[str]) -> Op:
        """A loop carries each variable in its own place. A branch gives them after its other results."""
        handles = [self._handle(tensor) for tensor in passed_inputs(op)]
        places = {handles.index(name): self._variables[name] for name in updated}
        types_key = "Tin" if op.kind in IFS else "T"
        dtypes = list(op.attrs[types_key])
        for place, variable in places.items():
            dtypes[place] = variable.attrs["dtype"]
        attrs: dict[str, object] = {types_key: dtypes, "output_shapes": None, "_output_shapes": None}
        for key, callee in op.attrs.items():
            if isinstance(callee, Callee):
                attrs[key] = self._function(callee, key, places)
        outputs: Iterable[int] = places
        if op.kind in IFS:
            attrs["Tout"] = [*op.attrs["Tout"], *(dtypes[place] for place in places)]
            outputs = range(len(op.attrs["Tout"]), len(op.attrs["Tout"]) + len(places))
        for name, index in zip(updated, outputs, strict=True):
            self._values[name].append(op.output(index))
        return reader.with_attrs(**attrs)

    def _function(self, callee: Callee, role: str, places: Mapping[int, Op]) -> Callee:
        """A copy that takes the variables at these places as values, and gives their last ones."""
        function = self._functions[callee.name]
        params = {function.params[place]: variable for place, variable in places.items()}
        body, last_values = _Threading(Graph(function.ops, self._functions), params).run()
        results = list(function.results)
        for place in places:
            param = function.params[place]
            if role == "body":
                results[place] = last_values[param]
            elif role != "cond":
                results.append(last_values[param])
            elif last_values[param] != param:
                raise UnsupportedError("the test of a loop changes it")
        self._functions.update(body.functions)
        name = fresh(f"{callee.name}_with_state", self._functions)
        self._functions[name] = Function(function.params, body.ops, tuple(results), function.targets)
        return Callee(name)


def _merged(all_counts: Iterable[Counts]) -> Counts:
    merged: dict[str, int] = {}
    for counts in all_counts:
        for name, count in counts.items():
            merged[name] = max(count, merged.get(name, 0))
    return merged


def _as_new_value(graph: Graph, update: Op, variable: Op) -> list[Op]:
    """The operators that compute what `update` leaves in the variable. The last one has its name."""
    dtype = variable.attrs["dtype"]
    if update.kind.removesuffix("VariableOp") in ARITHMETIC:
        return [as_arithmetic(update, dtype)]
    steps = _Steps(graph, update)
    if scatter := _SCATTER.fullmatch(update.kind):
        old, indices, updates = update.inputs
        index_type = update.attrs["Tindices"]
        if not scatter["by_coordinates"]:
            indices = steps.add("ExpandDims", indices, steps.integers(-1), T=index_type, Tdim=_INT)
        steps.add(f"TensorScatter{scatter['how']}", old, indices, updates, T=dtype, Tindices=index_type)
    elif update.kind == "ResourceStridedSliceAssign" and variable.weight is not None:
        _assign_slice(steps, update, variable.weight.shape)
    else:
        raise UnsupportedError(f"{update.name} changes it with {update.kind}")
    *earlier, last = steps.ops
    return [*earlier, replace(last, name=update.name, controls=update.controls)]


def _assign_slice(steps: "_Steps", update: Op, shape: tuple[int, ...]) -> None:
    """The same slice of the elements' numbers says where the new ones go."""
    old, begin, end, strides, new = update.inputs
    dtype = update.attrs["T"]
    numbers = steps.integers(np.arange(math.prod(shape)).reshape(shape))
    chosen = steps.add("StridedSlice", numbers, begin, end, strides, **{**update.attrs, "T": _INT})
    places = steps.reshape(chosen, [-1, 1], _INT)
    flat_old, flat_new = steps.reshape(old, [-1], dtype), steps.reshape(new, [-1], dtype)
    flat = steps.add("TensorScatterUpdate", flat_old, places, flat_new, T=dtype, Tindices=_INT)
    steps.reshape(flat, shape, dtype)


class _Steps:
    """The operators that take the place of one update."""

    def __init__(self, graph: Graph, update: Op) -> None:
        self.ops: list[Op] = []
        self._graph, self._update = graph, update

    def _name(self, kind: str) -> str:
        return fresh(f"{self._update.name}/{kind}_{len(self.ops)}", self._graph.ops)

    def add(self, kind: str, *inputs: str, **attrs: object) -> str:
        self.ops.append(Op(self._name(kind), kind, inputs, attrs))
        return self.ops[-1].name

    def integers(self, value: object) -> str:
        self.ops.append(constant(self._name("Const"), np.array(value, _INT)))
        return self.ops[-1].name

    def reshape(self, tensor: str, shape: Sequence[int], dtype: object) -> str:
        return self.add("Reshape", tensor, self.integers(shape), T=dtype, Tshape=_INT)
