"""Opens a Darknet model from its .cfg and .weights files."""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from os import PathLike
from pathlib import Path

from nbconvert_kit.core import limits
from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.text import printable
from nbconvert_kit.formats.darknet import cfg
from nbconvert_kit.formats.darknet.layers import ACTIVATIONS, INPUT, RULES
from nbconvert_kit.formats.darknet.model import DarknetFile
from nbconvert_kit.hub.layered.layer import Layer, Shape, StoredWeight, needed_for
from nbconvert_kit.hub.layered.model import text_of
from nbconvert_kit.hub.layered.pairs import FilePair
from nbconvert_kit.hub.layered.tracing import Trace

_VERSION = struct.Struct("<3i")
"""A weights file starts with Darknet's major, minor and patch version."""
_OPENCV_STEMS = {
    "convolutional": "conv",
    "connected": "fullyConnected",
    "maxpool": "pool",
    "dropout": "identity",
    "cost": "identity",
}
_ADVICE = (
    "Use the .cfg that these weights were trained with, and compare its `classes` and `filters`. "
    "If it is the right one, download the weights again."
)


def _is_cfg(head: bytes) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?(?:\s|[#;].*+)*+\[(net|network)\]", head) is not None


def _is_weights(head: bytes) -> bool:
    if len(head) <= _VERSION.size:
        return False
    major, minor, patch = _VERSION.unpack_from(head)
    return major == 0 and minor in (1, 2) and 0 <= patch < 10


FILES = FilePair(*DarknetFile.suffixes, _is_cfg, _is_weights)


def recognises(source: object) -> bool:
    return FILES.recognises(source)


def read(source: Path, *, weights: str | PathLike[str] | None = None) -> DarknetFile:
    """`weights` names the .weights file, where it doesn't lie beside the .cfg."""
    cfg_path, weights_path = FILES.both(source, weights)
    description, weights_blob = Blob.copy_of(cfg_path), Blob.copy_of(weights_path)
    net, *sections = cfg.parse(text_of(description))
    if not sections:
        raise ModelError(f"{printable(cfg_path.name)} has no layers. Download it again.")
    limits.check_nodes(len(sections))
    input_shapes = {INPUT: _input_shape(net)}
    layers = _layers(sections)
    trace = Trace(layers, input_shapes, RULES, weights=None)
    layers = _with_weights(layers, trace, weights_blob.view(), printable(weights_path.name))
    heads = [layer.name for layer in layers if layer.kind in cfg.HEADS]
    outputs = tuple(dict.fromkeys([*heads, layers[-1].name]))
    facts = {"files": printable(f"{cfg_path.name}, {weights_path.name}")}
    return DarknetFile(description, weights_blob, needed_for(outputs, layers), input_shapes, outputs, facts)


def _input_shape(net: cfg.Section) -> Shape | None:
    """For one image: `batch` is a setting of training."""
    sizes = [int(net.settings.get(key, 0)) for key in ("channels", "height", "width")]
    return (1, *sizes) if min(sizes) > 0 else None


def _layers(sections: Sequence[cfg.Section]) -> list[Layer]:
    layers: list[Layer] = []
    results: list[str] = []
    for section in sections:
        layers += _layers_of(section, results)
        results.append(layers[-1].name)
    return layers


def _layers_of(section: cfg.Section, results: Sequence[str]) -> Iterator[Layer]:
    """As in OpenCV, a section's batch norm and activation are layers of their own: conv_0, bn_0, leaky_1.

    `results` holds the result of each section before this one.
    """
    position = len(results)
    settings = {key: tuple(value.split(",")) for key, value in section.settings.items()}
    activation = ",".join(settings.pop("activation", ["linear"]))
    if activation != "linear" and activation not in ACTIVATIONS:
        settings["activation"] = (activation,)  # no rule reads it, so the layer is refused

    inputs = [results[-1] if results else INPUT]
    if section.kind == "route":
        inputs = [_result_at(index, results) for index in settings.pop("layers", ())]
    elif section.kind == "yolo":
        inputs.append(INPUT)  # its anchors are in the image's pixels
    inputs += [_result_at(index, results) for index in settings.pop("from", ())]

    stem = _OPENCV_STEMS.get(section.kind, section.kind)
    if section.kind == "route":
        stem = _route_stem(len(inputs), is_sliced=settings.get("groups", ("1",)) != ("1",))
    is_first_region = section.kind == "region" and "detection_out" not in results
    name = "detection_out" if is_first_region else f"{stem}_{position}"
    yield Layer(name, section.kind, tuple(inputs), (name,), settings, position)

    further = []
    if section.kind == "convolutional" and settings.get("batch_normalize") == ("1",):
        further.append((f"bn_{position}", "batch_norm"))
    if activation in ACTIVATIONS:
        further.append((f"{activation}_{position + 1}", activation))
    for next_name, kind in further:
        yield Layer(next_name, kind, (name,), (next_name,), {}, position)
        name = next_name


def _route_stem(input_count: int, *, is_sliced: bool) -> str:
    if input_count > 1:
        return "concat"
    return "slice" if is_sliced else "identity"


def _result_at(index: str, results: Sequence[str]) -> str:
    """A negative index counts back from the section that has it."""
    return results[int(index)] if -len(results) <= int(index) < len(results) else f"layer {index}"


def _with_weights(layers: Sequence[Layer], trace: Trace, content: memoryview, file_name: str) -> list[Layer]:
    """The file is a run of float32 with no names or shapes, so only the .cfg says where a weight lies."""
    offset = _header_bytes(content)
    placed: list[Layer] = []
    for _, group in groupby(layers, key=lambda layer: layer.position):
        parts = list(group)
        if any(layer.name not in trace.steps for layer in parts):
            # Nothing says how many weights this section takes, and so where the later ones lie.
            return [*placed, *(replace(layer, are_weights_located=False) for layer in layers[len(placed) :])]
        shapes = {layer.name: trace.steps[layer.name].weight_shapes for layer in parts}
        stored: dict[str, dict[int, StoredWeight]] = {name: {} for name in shapes}
        for name, index in _storage_order(shapes):
            stored[name][index] = StoredWeight(offset, shapes[name][index])
            offset = stored[name][index].end
        if offset > len(content):
            raise ModelError(
                f"{file_name} doesn't fit the .cfg: it ends inside the layer {parts[0].name}, "
                f"after {len(content):,} bytes. {_ADVICE}"
            )
        for layer in parts:
            weights = tuple(weight for _, weight in sorted(stored[layer.name].items()))
            placed.append(replace(layer, weights=weights))
    if offset < len(content):
        last = next((layer.name for layer in reversed(placed) if layer.weights), placed[-1].name)
        raise ModelError(
            f"{file_name} doesn't fit the .cfg: {len(content) - offset:,} bytes are left over after the "
            f"layer {last}, the last one with weights. {_ADVICE}"
        )
    return placed


def _storage_order(shapes: dict[str, list[Shape]]) -> list[tuple[str, int]]:
    """Each weight of one section, as its layer and index. The kernel is asked for first, and stored last."""
    asked = [(name, index) for name, own in shapes.items() for index in range(len(own))]
    return asked[1:] + asked[:1]


def _header_bytes(content: memoryview) -> int:
    """After the version comes the number of images seen, which has 64 bits from version 0.2."""
    if len(content) < _VERSION.size:
        return _VERSION.size
    major, minor, _ = _VERSION.unpack_from(content)
    return _VERSION.size + (8 if (major, minor) >= (0, 2) else 4)
