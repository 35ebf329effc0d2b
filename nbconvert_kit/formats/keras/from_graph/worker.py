"""Turns a graph into a functional model. Imported in the Keras worker only."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from nbconvert_kit.core import progress
from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.formats.keras import internals
from nbconvert_kit.formats.keras.aliases import Config, Nest, Tensor
from nbconvert_kit.formats.keras.architecture import call_name, one_or_list, tensor_name
from nbconvert_kit.formats.keras.from_graph import layers, operators, planning
from nbconvert_kit.formats.keras.from_graph.layers import Layer
from nbconvert_kit.formats.keras.from_graph.operators import PLAIN_NUMBER_TYPES
from nbconvert_kit.formats.keras.from_graph.planning import Planned
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.lowering.graph import FLOAT, Graph, Node, Value
from nbconvert_kit.lowering.learned_weights import trained_constants
from nbconvert_kit.lowering.naming import holder_name, layer_name, plain
from nbconvert_kit.lowering.rebuild import as_list

MAX_DEPTH = 600
"""Keras recurses once for each layer on a path when it opens a model. Deeper ones become nested parts."""
MAX_PART_NODES = 4000
"""It also compares the name of each layer with all others, so no part has more nodes than this."""
INLINE_ELEMENTS = 256
"""Float constants up to this size are written into the config, and larger ones are frozen weights."""


def write_model(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], weights_file: Path
) -> tuple[str, str, dict[str, TensorSpec], dict[str, Origin]]:
    """Returns the config, Keras's version, the weights written, and where the layers' results come from."""
    builder = _Builder(graph, inputs, outputs)
    config, weights = builder.model()
    return json.dumps(config), keras.version(), planning.write_weights(weights, weights_file), builder.origins


class _Part(NamedTuple):
    """A nested model."""

    model: Planned
    inputs: list[Value]
    outputs: list[Value]


class _Builder:
    def __init__(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.origins: dict[str, Origin] = {}
        self._graph = graph
        self._input_names = dict(zip(graph.inputs, inputs, strict=True))
        self._output_names = outputs
        self._planner = planning.Planner()
        self._trained = trained_constants(graph)
        self._names = Names([*inputs, *outputs])
        # Layers with weights choose their names first, since users look them up.
        self._layer_names: dict[Node, str] = {}
        for node in graph.nodes:
            if name := layer_name(node):
                self._layer_names[node] = self._names.claim(name)
        self._parts: list[_Part] = []
        self._start()

    def _start(self) -> None:
        """Begin the model, or its next part."""
        self._fed: dict[Value, Tensor] = {}
        """Its inputs. A part has only those that it reads, so that a skip connection passes it by."""
        self._tensors: dict[Value, Tensor] = {}
        self._depths: dict[int, int] = {}
        """By the `id` of a tensor, since tensors overload `==`. Their operations keep them alive."""
        self._results: list[Value] = []
        self._zero: Tensor = None
        self._layers_by_weight: dict[tuple[object, ...], list[tuple[Layer, Planned]]] = defaultdict(list)

    def model(self) -> tuple[Config, planning.Weights]:
        graph = self._graph
        last_use: dict[Value, int] = {}
        for index, node in enumerate(graph.nodes):
            last_use |= dict.fromkeys(node.reads(), index)
        last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))

        for index, node in enumerate(progress.each(graph.nodes)):
            depth = self._add(node)
            is_full = depth > MAX_DEPTH or len(self._results) > MAX_PART_NODES
            ends_last_part = bool(self._parts) and node is graph.nodes[-1]
            if is_full or ends_last_part:
                self._close_part([value for value in self._results if last_use.get(value, -1) > index])
        self._join_parts()
        self._connect([value for value in graph.inputs if value not in last_use])
        self._note_origins("")

        outputs = []
        for value, name in zip(graph.outputs, self._output_names, strict=True):
            tensor = self._registered(self._symbolic(value), name)
            outputs.append(self._planner.layer(layers.identity(value), name)(tensor))
        inputs = [self._symbolic(value) for value in graph.inputs]
        return planning.functional(one_or_list(inputs), one_or_list(outputs), "model")

    def _close_part(self, needed_later: list[Value]) -> None:
        name = self._names.claim(f"part_{len(self._parts) + 1}")
        outputs = []
        for value in needed_later:
            output = self._planner.layer(layers.identity(value))(self._tensors[value])
            outputs.append(self._registered(output, name))
        model = planning.nested(list(self._fed.values()), outputs, name)
        self._parts.append(_Part(model, list(self._fed), needed_later))
        self._note_origins(name)
        self._start()

    def _join_parts(self) -> None:
        for part in self._parts:
            results = as_list(part.model([self._symbolic(value) for value in part.inputs]))
            self._tensors.update(zip(part.outputs, results, strict=True))
            self._depths.update({id(result): 1 for result in results})

    def _note_origins(self, scope: str) -> None:
        for value in self._results:
            operation, _, output = internals.source_of(self._tensors[value])
            if value.origin and internals.call_count(operation) == 1:
                self.origins[tensor_name(call_name(scope, operation.name, 0), output)] = value.origin

    def _add(self, node: Node) -> int:
        """Returns how deep its results lie."""
        try:
            results = as_list(self._emit(node))
        except (ValueError, TypeError, NotImplementedError) as error:
            reason = str(error).strip()[:500]
            message = f"Keras refuses the {node.op} of layer {node.name!r} on {list(node.inputs)}: {reason}"
            raise BlockedError([Finding("unsupported-operator", "error", message, (node.name,))]) from error
        for value, result in zip(node.outputs, results, strict=True):
            if result.dtype != value.dtype.name:
                result = ops.cast(result, value.dtype.name)
            self._tensors[value] = self._registered(result, plain(node.name) or node.op.lower())
        self._results += node.outputs
        return max(self._depths[id(self._tensors[value])] for value in node.outputs)

    def _registered(self, tensor: Tensor, name: str) -> Tensor:
        """Name the new operations behind a tensor after their layer, and note how deep each lies."""
        if id(tensor) in self._depths:
            return tensor
        operation, call_index, _ = internals.source_of(tensor)
        call = internals.symbolic_call(operation, call_index)
        if not getattr(operation, "weights", None):
            operation.name = self._names.claim(name)
        depth = 1 + max(self._depths[id(self._registered(read, name))] for read in call.inputs)
        self._depths.update({id(output): depth for output in call.outputs})
        return tensor

    def _emit(self, node: Node) -> Nest:
        first = node.inputs[0]
        if node.op == "Gather" and node["axis"] == 0 and first.rank == 2 and first in self._trained:
            return self._embedding(first, first.data)(self._symbolic(node.inputs[1]))
        layer = layers.layer_for(node)
        if layer is not None:
            return self._call(node, self._planned(layer, node.inputs[1:2], self._layer_names.get(node)))
        return operators.applied(node, self._symbolic, self._operand)

    def _call(self, node: Node, layer: Planned) -> Nest:
        if node.op in layers.MERGES:
            return layer([self._symbolic(value) for value in node.inputs])
        data = operators.with_known_channels(node, self._symbolic(node.inputs[0]))
        if node.op != "Recurrent":
            return layer(data)
        state = [self._symbolic(value) for value in node.inputs[4:]]
        sequence, *last = layer(ops.transpose(data, (1, 0, 2)), initial_state=state)
        return [ops.transpose(sequence, (1, 0, 2)), *last]

    def _planned(self, layer: Layer, sources: Sequence[Value], name: str | None) -> Planned:
        """One stored weight that is used again in the same way, as in an unrolled loop, is one layer."""
        if not layer.weights:
            return self._planner.layer(layer)
        stored = [value.weight for value in sources if value is not None and value.weight]
        alike = self._layers_by_weight[layer.kind, *stored] if stored else []
        for other, planned in alike:
            if other.settings == layer.settings and all(map(np.array_equal, other.weights, layer.weights)):
                return planned
        planned = self._planner.layer(layer, name or self._names.claim(holder_name(sources[0].weight)))
        alike.append((layer, planned))
        return planned

    def _is_weight(self, constant: Value) -> bool:
        """Whether it goes into the weights file, and not into the config."""
        is_large = constant.dtype == FLOAT and math.prod(constant.shape) > INLINE_ELEMENTS
        return is_large or constant in self._trained

    def _embedding(self, value: Value, table: Array) -> Planned:
        return self._planned(layers.embedding(table, trainable=value in self._trained), [value], None)

    def _operand(self, value: Value) -> Tensor:
        """A tensor or, for a small constant, its numbers."""
        data = value.data
        if data is None or not data.size or self._is_weight(value):
            return self._symbolic(value)
        if data.ndim:
            return data
        return data.item() if data.dtype.name in PLAIN_NUMBER_TYPES else self._symbolic(value)

    def _connect(self, unused: Iterable[Value]) -> None:
        output = self._graph.outputs[0]
        for value in unused:
            result = operators.connected(self._symbolic(output), self._symbolic(value))
            self._tensors[output] = self._registered(result, "connected")

    def _symbolic(self, value: Value) -> Tensor:
        if value in self._tensors:
            return self._tensors[value]
        if value.data is None:
            tensor = self._input(value)
        else:
            tensor = self._registered(self._constant(value), holder_name(value.weight))
        self._tensors[value] = tensor
        return tensor

    def _input(self, value: Value) -> Tensor:
        """For an input of the graph, or a result of an earlier part."""
        name = self._input_names.get(value) or self._names.claim("part_input")
        tensor = keras.Input(batch_shape=value.known_shape, dtype=value.dtype.name, name=name)
        self._fed[value] = tensor
        self._depths[id(tensor)] = 0
        return tensor

    def _constant(self, value: Value) -> Tensor:
        """Every tensor must come from an input, and only an Embedding is nothing but a weight."""
        if self._zero is None:
            # Only its shape is read, so a later conversion sees a constant.
            first_input = self._symbolic(self._graph.inputs[0])
            scalar = ops.any(ops.ravel(first_input)[:0,])
            self._zero = self._registered(ops.zeros_like(scalar, "int32"), "zero")
        data = np.asarray(value.data)
        if self._is_weight(value):
            row = self._embedding(value, data.reshape(1, -1))(self._zero)
            return ops.reshape(row, data.shape)
        zero = ops.cast(self._zero, value.dtype.name)
        if not data.size:
            return ops.broadcast_to(zero, data.shape)
        add = ops.logical_or if value.dtype == bool else ops.add
        if data.ndim:
            return add(zero, data)
        if data.dtype.name in PLAIN_NUMBER_TYPES:
            return add(zero, data.item())
        return ops.squeeze(add(zero, data.reshape(1)), 0)
