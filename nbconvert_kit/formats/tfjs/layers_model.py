"""A layers model is a Keras config, with its weights by name. Keras's HDF5 file has them by position."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import h5py

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.limits import check_nesting
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.keras.format import FORMAT as KERAS
from nbconvert_kit.hub.json_types import Json, typed

_KERAS_2 = "2.15.0"
"""TensorFlow.js writes its own version into a config that is Keras 2's."""
_MODELS = ("Sequential", "Model", "Functional")
_HAS_WEIGHTS = re.compile(
    r"Dense|(Depthwise|Separable)?Conv\dD(Transpose)?|LSTM|GRU|SimpleRNN|Bidirectional"
    r"|Embedding|BatchNormalization|PReLU"
)
_PARTS = ("forward", "backward", "query", "key", "value", "attention_output")
_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
_WEIGHTS = (
    *("embeddings", "depthwise_kernel", "pointwise_kernel", "kernel", "recurrent_kernel", "bias"),
    *("alpha", "gamma", "beta", *_STATISTICS),
)
"""In the order in which Keras's layers make them, as are the parts of a layer in `_PARTS`."""
_ADVICE = "Take the JSON file and its shards from one export."


def read(
    topology: Json, weights: Mapping[str, Array], trust: bool, custom_objects: Mapping[str, object] | None
) -> ModelFile:
    config = typed(topology.get("model_config", topology), dict)
    version = str(topology.get("keras_version", ""))
    if not version[:1].isdigit():
        version = _KERAS_2
        _match_tfjs(config)
    groups = _grouped(config, weights)

    folder = Blob.empty_folder(is_scratch=True)
    architecture, weights_file = folder.path / "model.json", folder.path / "model.h5"
    content = {"class_name": config["class_name"], "keras_version": version, "config": config["config"]}
    architecture.write_text(json.dumps(content))
    _write(weights_file, groups, weights, version)
    assert KERAS.loader
    return KERAS.loader.read(architecture, weights=weights_file, trust=trust, custom_objects=custom_objects)


def _match_tfjs(config: Json) -> None:
    """Make a model that TensorFlow.js saved compute as it did there, where two layers differ from Keras's."""
    leaves = [leaf for layer in _layers(config) for leaf in _leaves(layer, depth=0)]
    for layer in map(_unwrapped, leaves):
        kind, settings = layer.get("class_name"), typed(layer["config"], dict)
        if kind == "DepthwiseConv2D":  # TensorFlow.js ignores its dilation
            settings["dilation_rate"] = [1, 1]
        if kind == "UpSampling2D" and settings.get("interpolation") == "bilinear":
            raise ModelError(
                f"The layer {_name(layer)!r} enlarges bilinearly, and TensorFlow.js samples half a pixel "
                "away from where Keras does. If the model was trained in Keras, or that is close enough, "
                f'set "keras_version" in the JSON file to "{_KERAS_2}".'
            )


def _grouped(config: Json, weights: Mapping[str, Array]) -> dict[str, list[str]]:
    """For each of the model's own layers, the names of its weights in the order that Keras reads them."""
    members = {_name(layer): list(_leaves(layer, depth=0)) for layer in _layers(config)}
    owned: dict[str, list[str]] = {_name(leaf): [] for leaves in members.values() for leaf in leaves}
    for name in weights:
        owned[_owner(name, owned)].append(name)

    groups, used = {}, set()
    for group, leaves in members.items():
        names = []
        for leaf in leaves:
            own = owned[_name(leaf)]
            if not own and _HAS_WEIGHTS.fullmatch(str(leaf.get("class_name"))):
                raise ModelError(f"The weights lack those of the layer {_name(leaf)!r}. {_ADVICE}")
            if own and _name(leaf) in used:
                raise ModelError(
                    f"Several layers are named {_name(leaf)!r}, so their weights are ambiguous. Rename one."
                )
            used.add(_name(leaf))
            names += _in_order(own, _name(leaf))
        groups[group] = sorted(names, key=lambda name: _last_part(name) in _STATISTICS)
    return groups


def _layers(model: Json) -> list[Json]:
    config = model["config"]  # that of an early Sequential is the list itself
    layers = config if isinstance(config, list) else typed(config, dict)["layers"]
    return [typed(layer, dict) for layer in typed(layers, list)]


def _name(layer: Json) -> str:
    return str(typed(typed(layer["config"], dict)["name"], str))


def _leaves(layer: Json, depth: int) -> Iterator[Json]:
    """The layer itself, or all those inside a nested model.

    Keras reads a nested model's trainable weights first. These layers are unfrozen, so that only
    statistics come last.
    """
    check_nesting(depth)
    config = typed(layer["config"], dict)
    inner = _unwrapped(layer)
    is_model = inner.get("class_name") in _MODELS
    if (depth or is_model) and "trainable" in config:  # an InputLayer takes no such setting
        config["trainable"] = True
    if is_model:
        for member in _layers(inner):
            yield from _leaves(member, depth + 1)
    else:
        yield layer


def _unwrapped(layer: Json) -> Json:
    """What a TimeDistributed applies, or else the layer itself."""
    wrapped = layer["config"].get("layer") if layer.get("class_name") == "TimeDistributed" else None
    return wrapped if isinstance(wrapped, dict) else layer


def _owner(weight: str, layers: Mapping[str, object]) -> str:
    """The first layer that is named on the weight's path. A layer's name may hold slashes too."""
    parts = weight.split("/")[:-1]
    check_nesting(len(parts))
    for start in range(len(parts)):
        for end in range(len(parts), start, -1):
            if "/".join(parts[start:end]) in layers:
                return "/".join(parts[start:end])
    raise ModelError(f"The weight {weight!r} belongs to no layer of this model. {_ADVICE}")


def _in_order(names: list[str], layer: str) -> list[str]:
    """A layer that Keras doesn't have keeps the manifest's order."""
    if not all(_last_part(name) in _WEIGHTS for name in names):
        return names
    folders = list(dict.fromkeys(name.rpartition("/")[0] for name in names))

    def position(name: str) -> tuple[int, int, int]:
        within = name.partition(f"{layer}/")[2]
        part = next((number for number, word in enumerate(_PARTS) if within.startswith(word)), 0)
        return part, folders.index(name.rpartition("/")[0]), _WEIGHTS.index(_last_part(name))

    return sorted(names, key=position)


def _last_part(name: str) -> str:
    return name.rpartition("/")[2]


def _write(path: Path, groups: Mapping[str, list[str]], weights: Mapping[str, Array], version: str) -> None:
    with h5py.File(path, "w") as file:
        file.attrs["keras_version"] = version  # without one, Keras transposes kernels as if from Keras 1
        file.attrs["layer_names"] = [name for name, names in groups.items() if names]
        for name, names in groups.items():
            if names:
                group = file.require_group(name)
                group.attrs["weight_names"] = names
                group.update({weight: weights[weight] for weight in names})
