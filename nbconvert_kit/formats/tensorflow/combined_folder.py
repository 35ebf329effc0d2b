"""Writes several models as the signatures of one SavedModel, with equal weights as one variable."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nbconvert_kit.core.equal_weights import EqualWeights
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.tensorflow import saving
from nbconvert_kit.formats.tensorflow.from_graph.objects import Module, Serving, Variable, write_folder
from nbconvert_kit.formats.tensorflow.repair.variables import freezable, frozen
from nbconvert_kit.formats.tensorflow.rewiring import table_fillers, trimmed
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.tensorflow.dtypes import RESOURCE
from nbconvert_kit.hub.tensorflow.graph import (
    SHARED_STATE,
    VARIABLES,
    Callee,
    Function,
    Graph,
    Op,
    placeholder,
    rewired,
)
from nbconvert_kit.hub.tensorflow.op_signatures import dtype_of
from nbconvert_kit.hub.tensorflow.stored import Stored

if TYPE_CHECKING:
    from nbconvert_kit.formats.tensorflow.model import TensorFlowGraph


def write_combined(files: Mapping[str, TensorFlowGraph], folder: Path) -> list[str]:
    """Returns the names of the variables that are state."""
    graphs = {name: _as_function_body(name, file) for name, file in files.items()}
    state = {_variable_key(graphs[name].ops[spec.name]) for name in files for spec in files[name].state}
    combination = _Combination(state)
    signatures = {name: combination.serving(file, graphs[name]) for name, file in files.items()}
    write_folder(Module(signatures, combination.functions, combination.variables, combination.names), folder)
    return combination.state_names


def refuse_if_uncombinable(name: str, file: TensorFlowGraph) -> None:
    graph = trimmed(file.fed, file.ends)
    has_old_state = any(graph.source(spec.name).kind != "VarHandleOp" for spec in file.state)
    if has_old_state or table_fillers(graph, graph.ops):
        raise ModelError(
            f"The signature {name!r} has a lookup table or TF1 state, so it can't share a new SavedModel. "
            f"Save each signature by itself, as with model.signatures[{name!r}].save(...)."
        )


def _as_function_body(name: str, file: TensorFlowGraph) -> Graph:
    """What the outputs need, with every large weight as a resource variable."""
    refuse_if_uncombinable(name, file)
    graph = trimmed(file.fed, file.ends)
    if file.inference.missing or any(op.weight is None for op in graph.of_kind(VARIABLES)):
        raise ModelError(f"The signature {name!r} lacks nodes or weights. `model.diagnose()` says which.")
    old_style = [op for op in freezable(graph, file.output_names) if op.kind != "VarHandleOp"]
    return saving.with_large_constants_as_variables(frozen(graph, old_style))


def _variable_key(variable: Op) -> Hashable:
    """The same for one variable of a file, through whichever signature it is reached."""
    if SHARED_STATE in variable.attrs:
        return str(variable.attrs[SHARED_STATE])
    value = variable.weight
    return (value.shard.blob, value.shard.relative, value.offset) if isinstance(value, Stored) else id(value)


class _Combination:
    def __init__(self, state: set[Hashable]) -> None:
        """`state` identifies the variables that some signature changes. Equal values don't make those one."""
        self.names = Names([])
        self.functions: dict[str, Function] = {}
        self.variables: list[Variable] = []
        self.state_names: list[str] = []
        self._state = state
        self._places = EqualWeights[int]()

    def serving(self, file: TensorFlowGraph, graph: Graph) -> Serving:
        inputs, outputs = _sorted(graph, file.inputs), _sorted(graph, file.outputs)
        handles = graph.of_kind(VARIABLES)
        places = self._variable_places(file, handles)
        params = {spec.name: placeholder(spec.name, spec.dtype, spec.shape) for spec in inputs}
        params |= {op.name: placeholder(op.name, RESOURCE, ()) for op in handles}
        # A function's arguments allow fewer characters than its nodes.
        taken = Names(list(graph.ops))
        new_names = {name: taken.claim("argument") for name in params}

        def rename(name: str) -> str:
            return new_names.get(name, name)

        ops = [rewired(op, rename) for op in graph.changed(params.values()).ops.values()]
        results = tuple(rename(spec.name) for spec in outputs)
        function = Function(tuple(new_names.values()), {op.name: op for op in ops}, results)
        return Serving(self._add_function(function, graph.called), inputs, outputs, places)

    def _variable_places(self, file: TensorFlowGraph, handles: Sequence[Op]) -> list[int]:
        """Two variables of one signature stay two, however equal: training would otherwise tie them."""
        saved = file.source.saved_signature
        trainable = saved.trainable if saved else ()
        places = []
        uses = Counter[int]()
        for op in handles:
            value = np.asarray(op.weight)
            kind = (value.dtype, value.shape, _variable_key(op) if _variable_key(op) in self._state else None)
            store = partial(self._add_variable, op, op.name in trainable)
            place = first = self._places.place_of(value, kind, store)
            if uses[first]:
                place = self._places.place_of(value, (kind, uses[first]), store)
            uses[first] += 1
            places.append(place)
        return places

    def _add_variable(self, op: Op, is_trainable: bool) -> int:
        self.variables.append(Variable(self.names.claim(op.name), op.weight, is_trainable))
        if _variable_key(op) in self._state:
            self.state_names.append(self.variables[-1].name)
        return len(self.variables) - 1

    def _add_function(self, function: Function, called: Mapping[str, Function]) -> Callee:
        """With those that it calls, which another model may know by the same names."""
        callees = {name: Callee(self.names.claim(name)) for name in called}
        for name, callee in callees.items():
            self.functions[callee.name] = _calling(called[name], callees)
        serve = Callee(self.names.claim("serve"))
        self.functions[serve.name] = _calling(function, callees)
        return serve


def _sorted(graph: Graph, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """With TensorFlow's own types, some of which a spec can't name."""
    typed = [replace(spec, dtype=dtype_of(graph, spec.name)) for spec in specs]
    return sorted(typed, key=lambda spec: spec.name)


def _calling(function: Function, callees: Mapping[str, Callee]) -> Function:
    def renamed(value: object) -> object:
        if isinstance(value, list):
            return [renamed(item) for item in value]
        return callees.get(value.name, value) if isinstance(value, Callee) else value

    ops = dict(function.ops)
    for name, op in function.ops.items():
        if op.callees:
            ops[name] = replace(op, attrs={key: renamed(value) for key, value in op.attrs.items()})
    return replace(function, ops=ops)
