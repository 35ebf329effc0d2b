"""Variables that one signature changes and another reads. Neither's own graph shows that they are state."""

from collections.abc import Collection
from dataclasses import replace

from nbconvert_kit.core.errors import attempt
from nbconvert_kit.formats.tensorflow.inlining import inline_calls
from nbconvert_kit.formats.tensorflow.model import TensorFlowGraph
from nbconvert_kit.formats.tensorflow.parsing import graph_from
from nbconvert_kit.formats.tensorflow.repair.flags import without_flags
from nbconvert_kit.formats.tensorflow.repair.variables import has_writers, state_variables
from nbconvert_kit.formats.tensorflow.signatures import names_in
from nbconvert_kit.hub.tensorflow.graph import SHARED_STATE, VARIABLES, Graph, tensor_name
from nbconvert_kit.hub.tensorflow.proto import Message
from nbconvert_kit.hub.tensorflow.stored import Shard


def state_of_all(graph: Graph, outputs: Collection[str]) -> list[str]:
    """`graph` holds all signatures, and `outputs` are all of theirs."""
    if not has_writers(graph):
        return []
    at_inference, _ = without_flags(graph, list(outputs))
    return [op.name for op in state_variables(at_inference, list(outputs))]


def state_in(meta: Message, shard: Shard) -> list[str]:
    """That of all signatures of a MetaGraphDef."""
    outputs = []
    for name in names_in(meta):
        outputs += [tensor_name(info.name) for info in meta.signature_def[name].outputs.values() if info.name]
    with attempt():  # a signature that can't be read is refused when it is used
        return state_of_all(inline_calls(graph_from(meta.graph_def, shard, outputs)), outputs)
    return []


def sharing(model: TensorFlowGraph, state: Collection[str], origin: str) -> TensorFlowGraph:
    """The signature with those variables marked. `origin` tells them from another model's namesakes."""
    variables = [op for op in model.graph.of_kind(VARIABLES) if op.name in state]
    if not variables:
        return model
    marked = [op.with_attrs(**{SHARED_STATE: f"{origin}/{op.name}"}) for op in variables]
    return replace(model, graph=model.graph.changed(marked))


def alone(model: TensorFlowGraph, state: Collection[str]) -> TensorFlowGraph:
    """A signature that the user has chosen. What only the others change keeps its saved value."""
    if not state:
        return model
    own = {spec.name for spec in model.state}
    needed = model.graph.needed(model.output_names, controls=False)
    frozen = tuple(name for name in state if name in needed and name not in own)
    return replace(model, source=replace(model.source, frozen_state=frozen))
