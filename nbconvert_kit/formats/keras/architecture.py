"""A model's config as one flat list of layer calls, whichever Keras wrote it.

A tensor is named after its layer: `dense`, or `lstm:1` for a further output, `dense@1` for a further
call of a shared layer, and `backbone/dense` inside a nested model.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core import limits
from nbconvert_kit.core.specs import TensorSpec
from nbconvert_kit.formats.keras import structure
from nbconvert_kit.formats.keras.aliases import Config, Nest
from nbconvert_kit.formats.keras.structure import setting


class _Reference(NamedTuple):
    """How a config names a tensor."""

    layer: str
    call: int
    output: int
    key: str | None = None
    """Its key, if it stands in a dict."""
    note: Config | None = None
    """Its type and shape, which Keras 3 writes beside it."""


def call_name(scope: str, layer: str, call: int) -> str:
    name = f"{scope}/{layer}" if scope else layer
    return f"{name}@{call}" if call else name


def tensor_name(call: str, output: int) -> str:
    return f"{call}:{output}" if output else call


def state_name(layer: str, index: int) -> str:
    return f"{layer}_state_{index}"


def one_or_list(ends: Sequence[Nest]) -> Nest:
    """A model with one input or output takes or gives it as it is, and not in a list."""
    return ends[0] if len(ends) == 1 else list(ends)


def unique(names: Iterable[str]) -> list[str]:
    """Keras 2's way to tell apart several model outputs from one layer."""
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        result.append(f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return result


@dataclass(frozen=True)
class Call:
    """One call of a layer. That of a nested model comes after those inside it, and reads their results."""

    name: str
    kind: str
    config: Config
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    keywords: Config = field(default_factory=dict)
    """Its keyword arguments: the very dict in the config. A Sequential's layers share its own."""
    training: bool = False
    """Whether it runs in training mode even when the whole model does not."""
    path: tuple[str, ...] = ()
    """The names of the nested models around the layer, then its own."""
    slot: tuple[str, ...] = ()
    """The same as `.keras` files spell it: each one's class, and its number among those of that class."""
    module: str | None = None
    is_operation: bool = False

    @property
    def wrapped_config(self) -> Config:
        """That of the layer inside a wrapper such as Bidirectional, or else its own."""
        layer = structure.inner_layer(self.config, "layer")
        return layer["config"] if layer else self.config

    @property
    def is_stateful(self) -> bool:
        return bool(self.wrapped_config.get("stateful"))


@dataclass
class Architecture:
    calls: list[Call] = field(default_factory=list)
    inputs: list[TensorSpec] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    """Each output's name, and the tensor that it is."""
    noted: dict[str, TensorSpec] = field(default_factory=dict)
    """Keras 3 notes the type and shape of every tensor that a layer reads."""


def is_model(config: object) -> bool:
    """Whether this is the config of a model made of layers, which a subclassed one is not."""
    if not isinstance(config, dict):
        return False
    inner = config.get("config")
    if config.get("class_name") == "Sequential":
        return isinstance(inner, list) or (isinstance(inner, dict) and "layers" in inner)
    return isinstance(inner, dict) and {"layers", "input_layers", "output_layers"} <= inner.keys()


def is_operation(layer: Config) -> bool:
    """Whether this entry of a model is one of Keras 3's operations, some of which share a layer's name."""
    if "module" in layer:
        return ".ops." in str(layer["module"])
    # In HDF5 files, only the settings that every layer has tell them apart.
    settings = setting(layer, "config", dict)
    if settings is None or layer["class_name"] == "InputLayer" or is_model(layer):
        return False
    return "trainable" not in settings


def is_searchable(lookup: Config) -> bool:
    """Whether plain arithmetic can do an IntegerLookup's work. It can't fail on an unknown value."""
    return bool(lookup.get("num_oov_indices") or lookup.get("invert")) and not lookup.get("sparse")


def parse(config: Config) -> Architecture:
    structure.check_object(config, "the model")
    architecture = Architecture()
    if is_model(config):
        architecture.outputs = _Level(architecture, Call("", "", config)).flatten()
    return architecture


def dtype_in(config: Config) -> np.dtype | None:
    """The type in which a layer computes; None where NumPy has none."""
    policy = config.get("dtype") or "float32"
    if isinstance(policy, dict):
        policy = setting(policy.get("config"), "name", str)
    name = str(policy).removeprefix("mixed_")
    if name == "string":
        return np.dtype(object)
    return np.dtype(name) if name in np.sctypeDict else None


class _Level:
    """The layers of one model: the whole, or one that is nested in it and called by `owner`."""

    def __init__(self, architecture: Architecture, owner: Call) -> None:
        limits.check_nesting(len(owner.path))
        self._architecture = architecture
        self._owner = owner
        self._is_sequential = owner.config["class_name"] == "Sequential"
        graph = _as_functional(owner.config) if self._is_sequential else owner.config["config"]
        structure.check_layers(graph["layers"])
        self._layers = {_name_of(layer): layer for layer in graph["layers"]}
        self._input_layers = [reference.layer for reference in _references(graph["input_layers"])]
        self._fed = dict(zip(self._input_layers, owner.inputs, strict=False))
        self._outputs = [self._counted_from_zero(output) for output in _references(graph["output_layers"])]

        used = list(self._outputs)
        for layer in self._layers.values():
            used += _references(layer.get("inbound_nodes", ()))
        # Keras 2 counts a nested model's calls from 1, or from 0 if the model was not built beforehand.
        self._first_call: dict[str, int] = {}
        self._output_counts: dict[str, int] = defaultdict(lambda: 1)
        for name, call, output, *_ in used:
            self._first_call[name] = min(self._first_call.get(name, call), call)
            self._output_counts[name] = max(self._output_counts[name], output + 1)
        limits.check_nodes(len(architecture.calls) + sum(self._output_counts.values()))

    def flatten(self) -> dict[str, str]:
        """Add the calls to the architecture. Returns each output's name, and the tensor that it is."""
        if not self._owner.path:
            self._architecture.inputs = [
                _input_spec(name, self._layers[name]["config"]) for name in self._input_layers
            ]
        counts: Counter[str] = Counter()
        for name, layer in self._layers.items():
            kind = layer["class_name"].rpartition(">")[2]
            slot = f"{kind.lower().replace('_', '')}{counts[kind] or ''}"
            counts[kind] += 1
            for number, node in enumerate(layer.get("inbound_nodes", ())):
                self._add(name, kind, slot, number, node)
        names = unique(output.key or output.layer for output in self._outputs)
        return dict(zip(names, map(self._tensor, self._outputs), strict=True))

    def _add(self, layer_name: str, kind: str, slot: str, number: int, node: Nest) -> None:
        layer, owner = self._layers[layer_name], self._owner
        name = call_name(owner.name, layer_name, number)
        keywords = owner.keywords if self._is_sequential else _keywords(node)
        flag = keywords.get("training")
        call = Call(
            name,
            kind,
            layer["config"],
            inputs=tuple(map(self._read, _references(node))),
            outputs=_output_names(name, self._output_counts[layer_name]),
            keywords=keywords,
            training=owner.training if flag is None else flag in (True, 1),
            path=(*owner.path, layer_name),
            slot=(*owner.slot, slot),
            module=layer.get("module"),
            is_operation=is_operation(layer),
        )
        if is_model(layer):
            results = tuple(_Level(self._architecture, replace(call, config=layer)).flatten().values())
            outputs = _output_names(name, len(results))
            call = replace(call, kind="Model", config={}, inputs=results, outputs=outputs)
        self._architecture.calls.append(call)

    def _read(self, reference: _Reference) -> str:
        tensor = self._tensor(reference)
        if note := reference.note:
            structure.check_shape(note["shape"])
            self._architecture.noted[tensor] = TensorSpec(tensor, dtype_in(note), tuple(note["shape"]))
        return tensor

    def _counted_from_zero(self, output: _Reference) -> _Reference:
        """Keras 3 counts the calls of a nested functional model from 1 among the outputs, and only there."""
        layer = self._layers[output.layer]
        is_keras_3 = any(isinstance(node, dict) for node in layer.get("inbound_nodes", ()))
        is_functional = is_model(layer) and layer["class_name"] != "Sequential"
        if is_keras_3 and is_functional:
            return output._replace(call=max(output.call - 1, 0))
        return output

    def _tensor(self, reference: _Reference) -> str:
        if reference.layer in self._fed:
            return self._fed[reference.layer]
        number = reference.call - self._first_call[reference.layer]
        return tensor_name(call_name(self._owner.name, reference.layer, number), reference.output)


def _name_of(layer: Config) -> str:
    return layer.get("name") or layer["config"]["name"]


def _output_names(call: str, count: int) -> tuple[str, ...]:
    return tuple(tensor_name(call, output) for output in range(count))


def _as_functional(sequential: Config) -> Config:
    settings = sequential["config"]
    if isinstance(settings, list):  # before Keras 2.2.3
        settings = {"layers": settings}
    structure.check_layers(settings["layers"])
    layers = list(settings["layers"])
    if layers[0]["class_name"] != "InputLayer":
        shape = (
            setting(layers[0]["config"], "batch_input_shape", list | dict)
            or settings.get("build_input_shape")
            or setting(sequential.get("build_config"), "input_shape", list)
        )
        input_settings = {"name": f"{_name_of(layers[0])}_input", "batch_shape": shape}
        layers.insert(0, {"class_name": "InputLayer", "config": input_settings})
    results = [[_name_of(layer), 0, 0] for layer in layers]
    linked = [layer | {"inbound_nodes": [[read]]} for layer, read in zip(layers[1:], results, strict=False)]
    return {"layers": [layers[0], *linked], "input_layers": results[:1], "output_layers": results[-1:]}


def _input_spec(name: str, config: Config) -> TensorSpec:
    if config.get("batch_shape") == []:
        return TensorSpec(name, dtype_in(config), ())
    shape = config.get("batch_shape") or config.get("batch_input_shape")
    if isinstance(shape, dict):  # how Keras 2 marks a tuple
        shape = shape["items"]
    if not shape:
        return TensorSpec(name, dtype_in(config), None)
    structure.check_shape(shape)
    return TensorSpec(name, dtype_in(config), tuple(shape))


def _is_reference(item: Nest) -> bool:
    """[layer, call, output], which in Keras 2 the call's keywords may follow."""
    return isinstance(item, list) and list(map(type, item[:3])) == [str, int, int]


def _references(item: Nest, key: str | None = None) -> Iterator[_Reference]:
    """The tensors in a nest, in Keras's order."""
    if _is_reference(item):
        layer, call, output, *keywords = item
        if layer != "_CONSTANT_VALUE":
            yield _Reference(layer, call, output, key)
        yield from _references(keywords)
    elif isinstance(item, dict) and item.get("class_name") == "__keras_tensor__":
        history = setting(item["config"], "keras_history", list)
        structure.check(history if _is_reference(history) else None, list, "the origin of a tensor")
        layer, call, output = history
        yield _Reference(layer, call, output, key, item["config"])
    elif isinstance(item, dict) and item.get("class_name") not in ("__numpy__", "__tensor__"):
        for name in sorted(item):
            yield from _references(item[name], key if "class_name" in item else name)
    elif isinstance(item, list):
        for part in item:
            yield from _references(part, key)


def _keywords(node: Nest) -> Config:
    if isinstance(node, dict) and "args" in node:
        structure.check(node["kwargs"], dict, "a call's keywords")
        return node["kwargs"]
    # Keras 2 repeats them after each tensor of the first argument.
    while node and not _is_reference(node) and isinstance(node, list | dict):
        node = node[0] if isinstance(node, list) else next(iter(node.values()))
    if not isinstance(node, list) or len(node) < 4:
        return {}
    structure.check(node[3], dict, "a call's keywords")
    return node[3]
