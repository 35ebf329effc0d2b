"""From a parsed graph to a model whose inputs and outputs are settled."""

from collections.abc import Mapping
from dataclasses import replace

from nbconvert_kit.formats.tensorflow.input_ranks import with_input_ranks
from nbconvert_kit.formats.tensorflow.interface import inputs_for, ranked_outputs
from nbconvert_kit.formats.tensorflow.model import Source, TensorFlowGraph
from nbconvert_kit.formats.tensorflow.rewiring import named
from nbconvert_kit.hub.tensorflow.graph import Graph
from nbconvert_kit.hub.tensorflow.statistics import with_learned_statistics_noted

Tensors = Mapping[str, str]
"""The tensor behind each name."""


def assembled(graph: Graph, source: Source, inputs: Tensors, outputs: Tensors) -> TensorFlowGraph:
    """`inputs` and `outputs` are those of a signature. If they are empty, they are worked out."""
    graph = with_learned_statistics_noted(with_input_ranks(graph))
    if not outputs:
        best, others = ranked_outputs(graph)
        return TensorFlowGraph(graph, inputs_for(graph, best), best, replace(source, other_outputs=others))
    inputs = _one_name_each(inputs)
    outputs = {output_name(key, tensor, inputs): tensor for key, tensor in outputs.items()}
    graph = named(graph, inputs, outputs)
    return TensorFlowGraph(graph, inputs_for(graph, outputs, list(inputs)), tuple(outputs), source)


def output_name(key: str, tensor: str, inputs: Tensors) -> str:
    """A signature may use one key for an input and for an output. A graph's names must differ."""
    is_taken = key in inputs and inputs[key] != tensor
    return f"{key}_out" if is_taken else key


def _one_name_each(inputs: Tensors) -> Tensors:
    """A tensor can be fed under one name only: its own, or else the first."""
    names: dict[str, str] = {}
    for name, tensor in inputs.items():
        if tensor not in names or name == tensor:
            names[tensor] = name
    return {name: tensor for name, tensor in inputs.items() if names[tensor] == name}
