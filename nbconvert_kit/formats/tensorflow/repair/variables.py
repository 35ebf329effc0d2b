"""Variables: which of them are state, and turning the others into constants."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nbconvert_kit.hub.tensorflow.dropout import is_random
from nbconvert_kit.hub.tensorflow.dtypes import RESOURCE, DType
from nbconvert_kit.hub.tensorflow.graph import (
    IFS,
    SAVED_VALUE,
    SHARED_STATE,
    VARIABLES,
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
from nbconvert_kit.hub.tensorflow.statistics import HANDING_ON, averaged

_WRITER = re.compile(
    r"Assign|(Resource)?(Sparse)?Apply|Resource(Scatter|StridedSliceAssign|CountUpTo)|CountUpTo|RngReadAndSkip"
    r"|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)"
)
_READERS = {"ReadVariableOp": "Identity", "ResourceGatherNd": "GatherNd", "VariableShape": "Shape"}
ARITHMETIC = {"AssignAdd": "AddV2", "AssignSub": "Sub", "Assign": "Identity"}


def is_writer(op: Op) -> bool:
    return bool(op.inputs) and writes(op.kind)


def has_writers(graph: Graph) -> bool:
    """Whether a run may leave a variable changed."""
    return bool(graph.of_kind(VARIABLES)) and any(map(is_writer, graph.all_ops()))


@functools.cache
def writes(kind: str) -> bool:
    return _WRITER.match(kind) is not None


def variable_of(graph: Graph, tensor: str) -> Op:
    return graph.source(graph.behind(tensor, HANDING_ON))


def passed_inputs(op: Op) -> tuple[str, ...]:
    """The inputs that a branch or a loop hands to its functions."""
    return op.inputs[1:] if op.kind in IFS else op.inputs


def written_inputs(graph: Graph, op: Op) -> list[str]:
    """Those of its inputs that are variables which it may change, moving averages aside."""
    if is_writer(op):
        return [] if averaged(graph, op) else [op.inputs[0]]
    written: list[str] = []
    for name in op.callees if graph.functions else ():
        function = graph.functions.get(name)
        changed = _changed_inside(graph.body(function)) if function else set()
        if function and op.kind in IFS | WHILES and changed <= set(function.params):
            pairs = zip(passed_inputs(op), function.params, strict=False)
            written += [argument for argument, param in pairs if param in changed]
        elif changed:  # it could be any that it is handed
            written += op.inputs
    return written


def _changed_inside(body: Graph) -> set[str]:
    changed: set[str] = set()
    for op in body.ops.values():
        changed.update(variable_of(body, tensor).name for tensor in written_inputs(body, op))
    return changed


def _state(graph: Graph, outputs: Sequence[str]) -> dict[Op, list[Op]]:
    """The variables that make calls differ, each with what changes it when these outputs are computed."""
    variables = graph.of_kind(VARIABLES)
    if not variables:
        return {}
    needed = graph.pruned(outputs).ops
    updates: dict[Op, list[Op]] = defaultdict(list)
    for op in needed.values():
        for tensor in written_inputs(graph, op):
            updates[variable_of(graph, tensor)].append(op)
    shared = [op for op in variables if SHARED_STATE in op.attrs and op.name in needed]
    if not updates and not shared:
        return {}

    # A variable counts if the outputs read it, or the update of one that counts. A random seed never does.
    state = set(shared)
    while True:
        roots = list(outputs)
        for variable in state:
            roots += [op.name for op in updates.get(variable, ())]
        read = graph.needed(roots, controls=False, stop=is_random)
        found = {variable for variable in updates if variable.name in read}
        if found <= state:
            return {op: updates.get(op, []) for op in variables if op in state}
        state |= found


def state_variables(graph: Graph, outputs: Sequence[str]) -> list[Op]:
    return list(_state(graph, outputs))


def state_updates(graph: Graph, outputs: Sequence[str]) -> list[Op]:
    updates: set[Op] = set().union(*_state(graph, outputs).values())
    return sorted(updates, key=lambda op: op.name)


def as_arithmetic(update: Op, dtype: DType | None) -> Op:
    kind = ARITHMETIC[update.kind.removesuffix("VariableOp")]
    inputs = update.inputs[1:] if kind == "Identity" else update.inputs
    return Op(update.name, kind, inputs, {"T": dtype}, update.controls)


def freezable(graph: Graph, outputs: Sequence[str]) -> list[Op]:
    variables = [op for op in graph.of_kind(VARIABLES) if SAVED_VALUE in op.attrs]
    state = set(state_variables(graph, outputs)) if variables else set()
    return [op for op in variables if op not in state]


def frozen(graph: Graph, variables: Sequence[Op]) -> Graph:
    return reading_values(graph.changed(constant(op.name, op.attrs[SAVED_VALUE]) for op in variables))


def reading_values(graph: Graph, also: Mapping[str, DType] | None = None) -> Graph:
    """Rewrite whatever expects a variable and is given a plain tensor, as freezing leaves it.

    Constants and placeholders are plain, and so are the tensors in `also`.
    """
    plain = dict(also or {})
    functions = dict(graph.functions)
    ops: list[Op] = []
    for op in graph.order:
        dtype = plain.get(op.inputs[0]) if op.inputs else None
        if op.kind in ("Const", "Placeholder") and op.attrs["dtype"] != RESOURCE:
            plain[op.name] = op.attrs["dtype"]
        elif op.kind in IFS | WHILES:
            ops.append(_retyped(graph, op, plain, functions))
        elif dtype is not None and op.kind in HANDING_ON:
            plain |= {op.name: dtype, op.output(1): dtype}
            if op.kind.startswith("Ref") or op.attrs.get("T") == RESOURCE:
                ops.append(replace(op.with_attrs(T=dtype), kind=op.kind.removeprefix("Ref")))
        elif dtype is not None:
            ops += _on_value(graph, op, dtype)
    return Graph(graph.changed(ops).ops, functions, graph.producer) if ops else graph


def _on_value(graph: Graph, op: Op, dtype: DType) -> Iterator[Op]:
    """What takes the operator's place once its first input is a value and no variable."""
    if op.kind in _READERS:
        kind = _READERS[op.kind]
        attrs = {key: op.attrs[key] for key in ("Tindices", "out_type") if key in op.attrs}
        attrs["Tparams" if kind == "GatherNd" else "T"] = dtype
        yield Op(op.name, kind, op.inputs, attrs, op.controls)
    elif op.kind == "ResourceGather":
        batch_dims = op.attrs.get("batch_dims", 0)
        anchor = (graph.parents(op)[1],)  # in a TF1 loop, a constant must be tied to its frame
        axis = constant(fresh(f"{op.name}/axis", graph.ops), np.array(batch_dims, np.int32), anchor)
        attrs = {"Tparams": dtype, "Tindices": op.attrs["Tindices"], "Taxis": axis.attrs["dtype"]}
        yield axis
        yield Op(
            op.name, "GatherV2", (*op.inputs, axis.name), {**attrs, "batch_dims": batch_dims}, op.controls
        )
    elif op.kind in ("VarIsInitializedOp", "IsVariableInitialized"):
        yield constant(op.name, np.array(True), op.controls)
    elif op.kind.removesuffix("VariableOp") in ARITHMETIC:
        yield as_arithmetic(op, dtype)
    elif is_writer(op) or op.kind == "DisableCopyOnRead":
        yield identity(op.name, op.inputs[0], dtype, op.controls)


def _retyped(graph: Graph, op: Op, plain: dict[str, DType], functions: dict[str, Function]) -> Op:
    """An If or a While that is handed values in place of variables, with functions to match."""
    types_key = "Tin" if op.kind in IFS else "T"
    dtypes = list(op.attrs[types_key])
    changed = {}
    for index, tensor in enumerate(passed_inputs(op)):
        if tensor in plain and dtypes[index] == RESOURCE:
            changed[index] = dtypes[index] = plain[tensor]
    if not changed:
        return op
    callees = {
        key: _retyped_function(value, changed, functions)
        for key, value in op.attrs.items()
        if isinstance(value, Callee)
    }
    if op.kind in WHILES:
        plain |= {op.output(index): dtype for index, dtype in changed.items()}
    return op.with_attrs(**{types_key: dtypes}, **callees, output_shapes=None, _output_shapes=None)


def _retyped_function(callee: Callee, dtypes: Mapping[int, DType], functions: dict[str, Function]) -> Callee:
    """Adds a copy of the function to `functions`, in which the parameters at these places are values."""
    function = functions[callee.name]
    params = [placeholder(function.params[index], dtype) for index, dtype in dtypes.items()]
    body = reading_values(Graph(function.ops, functions).changed(params))
    functions.update(body.functions)
    name = fresh(f"{callee.name}_frozen", functions)
    functions[name] = replace(function, ops=body.ops)
    return Callee(name)
