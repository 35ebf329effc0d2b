"""Opens a TensorFlow.js model from its JSON file, or from one of its shards."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import first_bytes
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.formats.tfjs import manifest
from nbconvert_kit.hub.json_types import typed

SEARCHED_BYTES = 1 << 20
_KEY = re.compile(rb'"(modelTopology|weightsManifest)"\s*:')
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")


def recognises(source: object) -> bool:
    return isinstance(source, Path) and _is_model(main_file(source))


def main_file(path: Path) -> Path:
    """A shard is bare numbers, and is known by the model.json or the namesake beside it that lists it."""
    if path.is_file() and not _is_model(path):
        for model in (path.with_suffix(".json"), path.with_name("model.json")):
            if _is_model(model) and path.name in _shards(model):
                return model
    return path


def companions(path: Path) -> list[str]:
    model = main_file(path)
    return [name for name in (model.name, *_shards(model)) if name != path.name]


def read(
    source: Path, *, trust: bool = False, custom_objects: Mapping[str, object] | None = None
) -> ModelFile:
    """`custom_objects` are the Keras classes and functions that a layers model names."""
    path = main_file(source)
    model = typed(json.loads(path.read_bytes()), dict)
    topology = model.get("modelTopology")
    if topology is None:
        raise ModelError(
            f"{path.name} lists TensorFlow.js weights, and no model. Save the whole model, with `model.save`."
        )
    weights = manifest.read_weights(model.get("weightsManifest", []), path)
    # Every file is offered to this module, so what reading needs is imported only now.
    if "node" in typed(topology, dict):
        from nbconvert_kit.formats.tfjs import graph_model

        return graph_model.read(model, weights, trust)
    from nbconvert_kit.formats.tfjs import layers_model

    return layers_model.read(topology, weights, trust, custom_objects)


def _shards(model: Path) -> list[str]:
    with suppress(ValueError, KeyError, RecursionError):  # reading it will name the damage
        groups = typed(typed(json.loads(model.read_bytes()), dict)["weightsManifest"], list)
        return [name for group in groups for name in manifest.shards_of(group)]
    return []


def _is_model(path: Path) -> bool:
    if not os.access(path, os.R_OK):
        return False
    return bool(_JSON_OBJECT.match(first_bytes(path, 256)) and _KEY.search(first_bytes(path, SEARCHED_BYTES)))
