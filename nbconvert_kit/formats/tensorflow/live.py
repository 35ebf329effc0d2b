"""Takes the graph out of a live object, and leaves that object as it was."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tensorflow.assembling import assembled
from nbconvert_kit.formats.tensorflow.checkpoint import with_values
from nbconvert_kit.formats.tensorflow.inlining import inline_calls
from nbconvert_kit.formats.tensorflow.model import OtherSignature, Source, TensorFlowGraph
from nbconvert_kit.formats.tensorflow.opening import NO_CHECKPOINT, restored
from nbconvert_kit.formats.tensorflow.parsing import graph_from, parse_without_weights
from nbconvert_kit.formats.tensorflow.signatures import chosen_name, other_live_signatures
from nbconvert_kit.hub.tensorflow.dtypes import RESOURCE
from nbconvert_kit.hub.tensorflow.graph import Op, constant, variable
from nbconvert_kit.hub.tensorflow.proto import GraphDef
from nbconvert_kit.hub.tensorflow.stored import Stored
from nbconvert_kit.hub.tensorflow.tracing import LiveObject, arguments_of, read_trace, trace_to, write_trace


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
    signatures = getattr(source, "signatures", {})
    name = chosen_name(sorted(signatures), wanted)
    function = _concrete(tf, source) if name is None else signatures[name]
    model = open_trace(_traced(tf, function))
    if name is None:
        return model
    interfaces = other_live_signatures(signatures, name) if wanted is None else {}
    others = {key: OtherSignature(interfaces[key], _opener(tf, signatures[key])) for key in interfaces}
    return replace(model, source=replace(model.source, signature_name=name, other_signatures=others))


def _traced(tf: LiveObject, function: LiveObject) -> Blob:
    folder = Blob()
    trace_to(folder.path, function, arguments_of(function), _output_names(tf, function))
    return folder


def _opener(tf: LiveObject, function: LiveObject) -> Callable[[], TensorFlowGraph]:
    """It is traced now, since the object may change. One that can't be is refused only when it is used."""
    failures: list[ModelError] = []
    with attempt(failures):
        return partial(open_trace, _traced(tf, function))
    return partial(_refuse, str(failures[0]))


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


def open_trace(folder: Blob, index: Path | None = None) -> TensorFlowGraph:
    trace = read_trace(folder)
    graph = graph_from(parse_without_weights(GraphDef(), trace.graph), trace.graph)
    captures = [op for op in graph.of_kind({"Placeholder"}) if op.name in trace.values]
    graph = graph.changed(_captured(op, trace.values[op.name]) for op in captures)
    graph = with_values(graph, trace.values)
    if index:
        graph, _ = restored(graph, index)
    # The user's own process made this graph, so it needs no more trust than their code has.
    source = Source("live object", is_trusted=True)
    return assembled(inline_calls(graph), source, trace.inputs, trace.outputs)


def _captured(op: Op, value: Stored) -> Op:
    return variable(op.name, value) if op.attrs["dtype"] == RESOURCE else constant(op.name, value)
