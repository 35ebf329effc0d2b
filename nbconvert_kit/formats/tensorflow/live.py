"""Takes the graph out of a live object, and leaves that object as it was."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tensorflow import shared_state
from nbconvert_kit.formats.tensorflow.assembling import assembled
from nbconvert_kit.formats.tensorflow.checkpoint import with_values
from nbconvert_kit.formats.tensorflow.inlining import inline_calls
from nbconvert_kit.formats.tensorflow.model import OtherSignature, Source, TensorFlowGraph
from nbconvert_kit.formats.tensorflow.opening import NO_CHECKPOINT, restored
from nbconvert_kit.formats.tensorflow.parsing import graph_from, parse_without_weights
from nbconvert_kit.formats.tensorflow.signatures import chosen_name, other_live_signatures
from nbconvert_kit.hub.tensorflow.dtypes import RESOURCE
from nbconvert_kit.hub.tensorflow.graph import (
    VARIABLES,
    Function,
    Graph,
    Op,
    constant,
    fresh,
    rewired,
    tensor_name,
    variable,
)
from nbconvert_kit.hub.tensorflow.proto import GraphDef
from nbconvert_kit.hub.tensorflow.stored import Stored
from nbconvert_kit.hub.tensorflow.tracing import (
    LiveObject,
    Trace,
    arguments_of,
    read_trace,
    trace_to,
    write_trace,
)


def read(source: LiveObject, signature: str | None, index: Path | None) -> TensorFlowGraph:
    """`index` is a checkpoint's, for a graph that has no weights of its own."""
    folder = Blob()
    if isinstance(source, GraphDef):  # which the user can have without importing TensorFlow
        write_trace(folder.path, source)
        return open_trace(folder, index)
    tf = sys.modules["tensorflow"]
    if isinstance(source, tf.Graph):
        write_trace(folder.path, source.as_graph_def())
        return open_trace(folder, index)
    if index:
        raise ModelError(NO_CHECKPOINT)
    if isinstance(source, tf.compat.v1.Session | tf.compat.v1.InteractiveSession):
        write_trace(folder.path, source.graph.as_graph_def(), _session_values(tf, source))
        return open_trace(folder)
    return _read_function(tf, source, signature)


def _session_values(tf: LiveObject, session: LiveObject) -> Iterator[tuple[str, Array]]:
    keys = tf.compat.v1.GraphKeys
    for collection in (keys.GLOBAL_VARIABLES, keys.LOCAL_VARIABLES):
        for live_variable in session.graph.get_collection(collection):
            with suppress(tf.errors.FailedPreconditionError):  # never initialized, which a finding reports
                yield live_variable.op.name, session.run(live_variable)


def _read_function(tf: LiveObject, source: LiveObject, wanted: str | None) -> TensorFlowGraph:
    functions = getattr(source, "signatures", {})
    name = chosen_name(list(functions), wanted)
    if name is None:
        return open_trace(_traced(tf, _concrete(tf, source), {}))
    interfaces = other_live_signatures(functions, name)
    variable_names = _variable_names([functions[key] for key in sorted(functions)])
    # All are traced now, since the object may change. One that can't be is refused only when it is used.
    folders = {name: _traced(tf, functions[name], variable_names)}
    openers: dict[str, Callable[[], TensorFlowGraph]] = {}
    for key in interfaces:
        failures: list[ModelError] = []
        with attempt(failures):
            folders[key] = _traced(tf, functions[key], variable_names)
        if failures:
            openers[key] = partial(_refuse, str(failures[0]))
    state = _state_of_all(folders.values()) if interfaces else []
    if wanted is not None:
        model = shared_state.alone(open_trace(folders[name], state=state), state)
        return replace(model, source=replace(model.source, signature_name=name))
    for key, folder in folders.items():
        openers[key] = partial(_one_of_several, folder, state, folders[name].name)
    model = openers[name]()
    others = {key: OtherSignature(interface, openers[key]) for key, interface in interfaces.items()}
    return replace(model, source=replace(model.source, signature_name=name, other_signatures=others))


def _variable_names(functions: Sequence[LiveObject]) -> dict[int, str]:
    """By the `id` of a handle. TensorFlow lets variables share a name."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    for function in functions:
        for live_variable in function.variables:
            if id(live_variable.handle) not in names:
                names[id(live_variable.handle)] = name = fresh(tensor_name(live_variable.name), taken)
                taken.add(name)
    return names


def _traced(tf: LiveObject, function: LiveObject, variable_names: Mapping[int, str]) -> Blob:
    folder = Blob()
    outputs = _output_names(tf, function)
    trace_to(folder.path, function, arguments_of(function), outputs, variable_names=variable_names)
    return folder


def _state_of_all(folders: Iterable[Blob]) -> list[str]:
    """Found in one graph of all traces, which have only their variables in common."""
    ops: list[Op] = []
    functions: dict[str, Function] = {}
    outputs: list[str] = []
    for folder in folders:
        trace = read_trace(folder)
        graph = _graph_of(trace, None)
        rename = partial(_in_common_graph, folder.name, trace.variable_names)
        ops += [rewired(op, rename) for op in graph.ops.values()]
        functions.update(graph.functions)
        outputs += map(rename, trace.outputs.values())
    return shared_state.state_of_all(Graph({op.name: op for op in ops}, functions), outputs)


def _in_common_graph(scope: str, variable_names: Mapping[str, str], name: str) -> str:
    return variable_names.get(name) or f"{scope}/{name}"


def _one_of_several(folder: Blob, state: Collection[str], origin: str) -> TensorFlowGraph:
    return shared_state.sharing(open_trace(folder, state=state), state, origin)


def _refuse(reason: str) -> NoReturn:
    raise ModelError(reason)


def _concrete(tf: LiveObject, source: LiveObject) -> LiveObject:
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        return source
    function = source
    if callable(source) and not hasattr(source, "get_concrete_function"):
        function = source.__call__
    if getattr(function, "input_signature", None) is None:
        raise ModelError(
            f"This {type(source).__name__} doesn't say what its inputs are. Pass a traced function: "
            "nk.load(tf.function(f).get_concrete_function(tf.TensorSpec([None, 224, 224, 3], name='image')))."
        )
    return function.get_concrete_function()


def _output_names(tf: LiveObject, function: LiveObject) -> list[str]:
    """The keys of a flat dictionary, the fields of a named tuple, or numbers."""
    results = function.structured_outputs
    count = len(function.outputs)
    if isinstance(results, Mapping) and len(results) == len(tf.nest.flatten(results)) == count:
        return [str(key) for key in sorted(results)]
    if len(getattr(results, "_fields", ())) == count:
        return list(results._fields)
    return [f"output_{index}" for index in range(count)]


def open_trace(folder: Blob, index: Path | None = None, *, state: Collection[str] = ()) -> TensorFlowGraph:
    """Variables that are state get their own names, as do those that `state` names."""
    trace = read_trace(folder)
    graph = _graph_of(trace, index)
    own_state = shared_state.state_of_all(graph, trace.outputs.values()) if trace.variable_names else []
    for node, name in trace.variable_names.items():
        if node != name and (node in own_state or name in state):
            graph = _with_name(graph, node, name, trace)
    # The user's own process made this graph, so it needs no more trust than their code has.
    source = Source("live object", is_trusted=True)
    return assembled(graph, source, trace.inputs, trace.outputs)


def _graph_of(trace: Trace, index: Path | None) -> Graph:
    graph = graph_from(parse_without_weights(GraphDef(), trace.graph), trace.graph)
    captures = [op for op in graph.of_kind({"Placeholder"}) if op.name in trace.values]
    graph = graph.changed(_captured(op, trace.values[op.name]) for op in captures)
    graph = with_values(graph, trace.values)
    if index:
        graph, _ = restored(graph, index)
    return inline_calls(graph)


def _with_name(graph: Graph, node: str, name: str, trace: Trace) -> Graph:
    """An inner operator gives way. An input, an output or another variable keeps the name."""
    ends = {*trace.inputs, *trace.inputs.values(), *trace.outputs, *trace.outputs.values()}
    if name in ends or graph.source(name).kind in VARIABLES:
        return graph.renamed(node, fresh(name, {*graph.ops, *ends}))
    if name in graph.ops:
        graph = graph.renamed(name, fresh(name, graph.ops))
    return graph.renamed(node, name)


def _captured(op: Op, value: Stored) -> Op:
    return variable(op.name, value) if op.attrs["dtype"] == RESOURCE else constant(op.name, value)
