"""Takes the place of Keras's layers and models, and writes the files that they would write.

To make, call and save a real layer takes Keras several milliseconds and further copies of its weights
(docs/keras.md has the figures). So one real layer is made for each distinct use, to learn the shapes of
its results, and is dropped. test_internals.py holds what is written here against Keras's own file.
"""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import keras
import numpy as np
from keras.saving import serialize_keras_object as serialized

from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.keras import internals
from nbconvert_kit.formats.keras.aliases import Config, KerasLayer, Nest, Tensor
from nbconvert_kit.formats.keras.defaults import changed_keywords, changed_settings
from nbconvert_kit.formats.keras.from_graph.layers import Layer

Weights = dict[str, Array]
"""By their paths in the file."""


class Description(NamedTuple):
    """Of one call of a layer."""

    config: Config
    group: str
    """What the weights file calls layers of this class."""
    results: Nest


class Planned(keras.Operation):
    """Takes a layer's or a nested model's place in a graph of symbolic tensors."""

    def __new__(cls, *_: object) -> "Planned":
        return object.__new__(cls)  # Keras would inspect the arguments, to make a config of them

    def __init__(self, name: str, describe: Callable[..., Description], weights: Weights) -> None:
        """`describe` takes the arguments of a call."""
        super().__init__(name)
        self._describe = describe
        self.weights = weights

    def compute_output_spec(self, *args: Nest, **kwargs: Nest) -> Nest:
        self.description = self._describe(*args, **kwargs)
        return _unconnected(self.description.results)


def _unconnected(tensors: Nest) -> Nest:
    return keras.tree.map_structure(lambda tensor: keras.KerasTensor(tensor.shape, tensor.dtype), tensors)


class Planner:
    def __init__(self) -> None:
        self._descriptions: dict[str, Description] = {}

    def layer(self, layer: Layer, name: str = "layer") -> Planned:
        def describe(*args: Nest, **kwargs: Nest) -> Description:
            types = [(tensor.shape, tensor.dtype) for tensor in keras.tree.flatten([args, kwargs])]
            key = repr((layer.kind, layer.settings, types))
            if key not in self._descriptions:
                self._descriptions[key] = _try_out(layer, args, kwargs)
            return self._descriptions[key]

        folder = "cell/vars" if issubclass(getattr(keras.layers, layer.kind), keras.layers.RNN) else "vars"
        weights = {f"{folder}/{index}": array for index, array in enumerate(layer.weights)}
        return Planned(name, describe, weights)


def _try_out(layer: Layer, args: Nest, kwargs: Nest) -> Description:
    # Without a dtype, the layer would follow the global policy of whoever opens the file.
    kind = getattr(keras.layers, layer.kind)
    settings = changed_settings(kind, {"dtype": "float32", **layer.settings})
    real = kind(**settings)
    results = real(*_unconnected(args), **_unconnected(kwargs))
    group = re.sub(r"_\d+$", "", real.name)
    return Description(serialized(real) | {"config": serialized(settings)}, group, _unconnected(results))


def nested(inputs: list[Tensor], outputs: list[Tensor], name: str) -> Planned:
    config, weights = functional(inputs, outputs, name)
    return Planned(name, lambda _: Description(config, "functional", outputs), weights)


def functional(inputs: Nest, outputs: Nest, name: str) -> tuple[Config, Weights]:
    """A file numbers the layers of each class in the order that Keras gives them when it opens it."""
    entries = []
    weights: Weights = {}
    counts: Counter[str] = Counter()
    for operation in keras.Function(inputs, outputs).operations:
        entries.append(_entry(operation))
        if isinstance(operation, Planned):
            group = operation.description.group
            numbered = f"{group}_{counts[group]}" if counts[group] else group
            weights |= {f"layers/{numbered}/{path}": array for path, array in operation.weights.items()}
            counts[group] += 1
    config = {
        "module": "keras.src.models.functional",
        "class_name": "Functional",
        "config": {
            "name": name,
            "trainable": True,  # if it is left out, Keras takes None for it
            "layers": entries,
            "input_layers": _references(inputs),
            "output_layers": _references(outputs),
        },
        "registered_name": "Functional",
    }
    return config, weights


def _entry(operation: KerasLayer) -> Config:
    if isinstance(operation, Planned):
        config = operation.description.config
        settings = config["config"]
    else:
        config = serialized(operation)
        settings = changed_settings(type(operation), config["config"])
    nodes = []
    for index in range(internals.call_count(operation)):
        call = internals.symbolic_call(operation, index)
        if call.inputs:
            keywords = changed_keywords(type(operation), call.kwargs)
            nodes.append({"args": serialized(list(call.args)), "kwargs": serialized(keywords)})
    name = {"name": operation.name}
    return config | name | {"config": settings | name, "inbound_nodes": nodes}


def _references(tensors: Nest) -> Nest:
    if isinstance(tensors, list):
        return [_references(tensor) for tensor in tensors]
    source = internals.source_of(tensors)
    return [source.operation.name, source.call_index, source.output_index]


def write_weights(weights: Weights, path: Path) -> dict[str, TensorSpec]:
    with h5py.File(path, "w") as file:
        for name, array in weights.items():
            file[name] = np.ascontiguousarray(array)
    return {name: TensorSpec(name, array.dtype, array.shape) for name, array in weights.items()}
