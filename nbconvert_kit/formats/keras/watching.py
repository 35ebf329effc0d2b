"""Traces a live Keras 2 or 3 model, and notes what each of its layers returns."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.keras import internals
from nbconvert_kit.formats.keras.aliases import KerasLayer, KerasModel, Nest, Tensor, Variable
from nbconvert_kit.formats.keras.architecture import call_name, state_name, tensor_name, unique
from nbconvert_kit.hub.tensorflow.tracing import trace_to

LayerCall = Callable[..., Nest]

_NOT_IN_A_SCOPE = re.compile(r"^[^A-Za-z0-9]+|[^\w./-]", re.ASCII)
"""What TensorFlow refuses in the name of a scope."""


def as_argument(model: KerasModel, inputs: Sequence[Tensor | Array], nest: Nest = None) -> Nest:
    """A flat list of inputs, nested as the model takes them. Give `nest` if the model doesn't know how."""
    if nest is None:
        nest = getattr(model, "input", None)
    return inputs[0] if nest is None else tf.nest.pack_sequence_as(nest, list(inputs))


def _is_model(layer: KerasLayer) -> bool:
    return hasattr(layer, "fit")


def _layers_in(layer: KerasLayer) -> list[KerasLayer]:
    """Only models are looked into, as in the outline."""
    if not _is_model(layer):
        return []
    return list(getattr(layer, "operations", None) or layer.layers)


def state_variables(model: KerasModel, scope: str = "") -> dict[str, Variable]:
    """What stateful recurrent layers keep between calls, named as in the outline."""
    variables: dict[str, Variable] = {}
    for layer in model.layers:
        name = call_name(scope, layer.name, 0)
        if _is_model(layer):
            variables |= state_variables(layer, name)
            continue
        recurrent = [part for part in internals.all_layers(layer) if hasattr(part, "cell")]
        states = tf.nest.flatten([part.states for part in recurrent if getattr(part, "stateful", False)])
        built = [state for state in states if state is not None]
        variables |= {state_name(name, index): state for index, state in enumerate(built)}
    return variables


@contextmanager
def _watched(model: KerasModel) -> Iterator[dict[str, Tensor]]:
    """Yields a dict that the next call of the model fills with tensors, named as in its outline."""
    seen: dict[str, Tensor] = {}
    call_counts: Counter[tuple[str, str]] = Counter()
    scopes = [""]

    def watch(layer: KerasLayer) -> LayerCall:
        own_call = layer.call

        def call(*args: Nest, **kwargs: Nest) -> Nest:
            scope = scopes[-1]
            name = call_name(scope, layer.name, call_counts[scope, layer.name])
            call_counts[scope, layer.name] += 1
            scopes.append(name)
            with tf.name_scope(_NOT_IN_A_SCOPE.sub("x", name) + "/"):
                outputs = own_call(*args, **kwargs)
            scopes.pop()
            for index, output in enumerate(tf.nest.flatten(outputs)):
                seen[tensor_name(name, index)] = output
            return outputs

        return call

    layers = {}
    pending = _layers_in(model)
    while pending:
        layer = pending.pop()
        layers[id(layer)] = layer
        pending += _layers_in(layer)
    with replaced_calls([(layer, watch(layer)) for layer in layers.values()]):
        yield seen


def _of_graph(seen: Mapping[str, Tensor], graph: tf.Graph) -> dict[str, Tensor]:
    """Without what a layer made inside a loop or a branch, and without sparse or ragged results."""
    return {
        name: tensor
        for name, tensor in seen.items()
        if tf.is_symbolic_tensor(tensor) and tensor.graph is graph
    }


@contextmanager
def replaced_calls(replacements: Sequence[tuple[KerasLayer, LayerCall]]) -> Iterator[None]:
    """Through each layer's `__dict__`, so that Keras's tracking of attributes sees nothing."""
    own_calls = [(layer, layer.__dict__.get("call")) for layer, _ in replacements]
    try:
        for layer, call in replacements:
            layer.__dict__["call"] = call
        yield
    finally:
        for layer, own_call in own_calls:
            layer.__dict__.pop("call", None)
            if own_call is not None:
                layer.__dict__["call"] = own_call


class Traced(NamedTuple):
    """A model as a graph."""

    function: tf.types.experimental.ConcreteFunction
    fetched: list[str]
    """The tensors that `function` returns, in a list."""
    names: dict[str, str]
    """The name in the graph of each layer's result."""


def trace(
    model: KerasModel,
    inputs: Sequence[tf.TensorSpec],
    outputs: Sequence[str] = (),
    wanted: Sequence[str] = (),
    *,
    nest: Nest = None,
    autograph: bool = True,
) -> Traced:
    """`outputs` names the model's own. It fetches them, or those of `wanted` that no loop or branch hides."""
    fetched: list[str] = []

    def serve(*tensors: Tensor) -> list[Tensor]:
        results = model(as_argument(model, tensors, nest), training=False)
        output_names = outputs or _output_names(model, results)
        known = _of_graph(seen, tensors[0].graph)
        known.update(zip(output_names, tf.nest.flatten(results), strict=True))
        fetched[:] = [name for name in wanted or output_names if name in known]
        return [known[name] for name in fetched]

    with _watched(model) as seen:
        function = tf.function(serve, autograph=autograph).get_concrete_function(*inputs)
    names = {name: tensor.name.removesuffix(":0") for name, tensor in _of_graph(seen, function.graph).items()}
    return Traced(function, fetched, names)


def write_trace(
    model: KerasModel,
    traced: Traced,
    folder: Path,
    inputs: Sequence[TensorSpec],
    *,
    allow_tables: bool = False,
) -> None:
    function, outputs, _ = traced
    input_names = [spec.name for spec in inputs]
    state_names = {id(variable.handle): name for name, variable in state_variables(model).items()}
    trace_to(folder, function, input_names, outputs, allow_tables=allow_tables, variable_names=state_names)


def placeholders(inputs: Sequence[TensorSpec]) -> tuple[tf.TensorSpec, ...]:
    return tuple(map(_placeholder, inputs))


def _placeholder(spec: TensorSpec) -> tf.TensorSpec:
    if spec.shape is None:
        raise ModelError(
            f"The model doesn't say what shape {spec.name!r} has. "
            f"Pass it, as in nk.load(..., inputs={{{spec.name!r}: [None, 224, 224, 3]}})."
        )
    shape = [size if isinstance(size, int) else None for size in spec.shape]
    if spec.dtype is None:  # the one type of Keras's that NumPy lacks
        return tf.TensorSpec(shape, tf.bfloat16)
    return tf.TensorSpec(shape, spec.dtype)


def _output_names(model: KerasModel, results: Nest) -> list[str]:
    count = len(tf.nest.flatten(results))
    if isinstance(results, Mapping) and len(results) == count:
        return [str(key) for key in sorted(results)]
    names = getattr(model, "output_names", None) or ()
    if len(names) == count:
        return unique(names)
    return [f"output_{number}" for number in range(count)]
