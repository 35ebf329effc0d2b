"""Opens a Caffe model from its .prototxt and .caffemodel files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path

from google.protobuf.message import DecodeError

from nbconvert_kit.core import limits
from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.text import printable
from nbconvert_kit.formats.caffe import caffemodel, prototxt
from nbconvert_kit.formats.caffe.deploy import DeployNet, deployed
from nbconvert_kit.formats.caffe.model import CaffeFile
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.layered.findings import check_weights_fit
from nbconvert_kit.hub.layered.layer import Layer, Shape, StoredWeight
from nbconvert_kit.hub.layered.model import text_of
from nbconvert_kit.hub.layered.pairs import FilePair

_FIRST_FIELD = re.compile(rb"(\xef\xbb\xbf)?(?:\s|#.*+)*+\w+\s*+[:{]")
_LAYER_FIELD = re.compile(rb"\blayers?\s*+:?\s*+\{")
_TOP_FIELD = re.compile(rb"\btop\s*+:")
_WIRING = ("name", "type", "bottom", "top")
_WITHOUT_EFFECT = {
    *("engine", "weight_filler", "bias_filler", "filler", "scale_filler", "force_nd_im2col", "dropout_ratio"),
    *("moving_average_fraction", "stable_prod_grad", "save_output_param", "visualize", "visualize_threshold"),
}
"""Settings that make no difference to the results at inference."""


def _is_prototxt(head: bytes) -> bool:
    return bool(_FIRST_FIELD.match(head) and _LAYER_FIELD.search(head) and _TOP_FIELD.search(head))


FILES = FilePair(*CaffeFile.suffixes, _is_prototxt, caffemodel.starts_like_one)


def recognises(source: object) -> bool:
    return FILES.recognises(source)


def read(source: Path, *, weights: str | PathLike[str] | None = None) -> CaffeFile:
    """`weights` names the .caffemodel file, where it doesn't lie beside the .prototxt."""
    prototxt_path, weights_path = FILES.both(source, weights)
    prototxt_name, weights_name = printable(prototxt_path.name), printable(weights_path.name)
    description, weights_blob = Blob.copy_of(prototxt_path), Blob.copy_of(weights_path)
    net = deployed(prototxt.parse(text_of(description)))
    limits.check_nodes(len(net.layers))
    try:
        stored = caffemodel.weights_by_layer(weights_blob.view())
    except DecodeError:
        raise ModelError(f"{weights_name} is cut short or damaged. Download it again.") from None
    layers = _layers(net, stored)
    if not layers:
        raise ModelError(f"{prototxt_name} has no layer that runs at inference. Download it again.")

    used = {name for layer in layers for name in layer.inputs}
    input_shapes = {name: _input_shape(net, name, layers) for name in net.input_shapes if name in used}
    outputs = tuple(name for layer in layers for name in layer.outputs if name not in used)
    facts = {"files": f"{prototxt_name}, {weights_name}"}
    file = CaffeFile(description, weights_blob, layers, input_shapes, outputs, facts, _remarks(net))
    check_weights_fit(file, f"{weights_name} doesn't fit {prototxt_name}")
    return file


def _layers(net: DeployNet, stored: Mapping[str, tuple[StoredWeight, ...]]) -> tuple[Layer, ...]:
    """With a name for each value of a blob, which a layer that works in place writes again.

    As in Caffe, a blob's name stands for its last value. Each earlier one is named after its layer too,
    as in "conv1@bn1". An input keeps its name.
    """
    last_writers = {top: layer for layer in net.layers for top in layer.texts("top")}
    names = Names(taken=net.input_shapes)
    current = {name: name for name in net.input_shapes}
    layers = []
    for position, message in enumerate(net.layers):
        name = message.text("name")
        inputs = tuple(current.get(bottom, f"{bottom} (unwritten)") for bottom in message.texts("bottom"))
        outputs = []
        for top in message.texts("top"):
            keeps_name = last_writers[top] is message and top not in net.input_shapes
            current[top] = names.claim(top if keeps_name else f"{top}@{name}")
            outputs.append(current[top])
        settings = dict(_settings(message))
        if outputs:
            kind, weights = message.text("type"), stored.get(name, ())
            layers.append(Layer(name, kind, inputs, tuple(outputs), settings, position, weights))
    return tuple(layers)


def _settings(layer: prototxt.Message) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The fields of all its `*_param` messages as one table, with keys such as "axis" and "shape.dim"."""
    for key in layer.values:
        if key not in _WIRING:
            yield key, tuple(layer.texts(key))
    for key in layer.children:
        yield from _flattened(layer.message(key), prefix="" if key.endswith("_param") else f"{key}.")


def _flattened(message: prototxt.Message, prefix: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    for key in message.values:
        if key not in _WITHOUT_EFFECT:
            yield prefix + key, tuple(message.texts(key))
    for key in message.children:
        if key not in _WITHOUT_EFFECT:
            yield from _flattened(message.message(key), f"{prefix}{key}.")


def _input_shape(net: DeployNet, name: str, layers: Sequence[Layer]) -> Shape | None:
    """A data layer may give the height and width, and the first convolution then gives the channels."""
    if net.input_shapes[name] or name not in net.cropped_sizes:
        return net.input_shapes[name]
    for layer in layers:
        if layer.kind == "Convolution" and name in layer.inputs and layer.weights:
            [groups] = layer.settings.get("group", ["1"])
            return (1, layer.weights[0].shape[1] * int(groups), *net.cropped_sizes[name])
    return None


def _remarks(net: DeployNet) -> tuple[Finding, ...]:
    if not net.is_for_training:
        return ()
    message = (
        "This is a training net. It is read as its test phase, with inputs in place of its data layers, "
        "a softmax in place of each softmax loss, and no other loss."
    )
    if not net.preprocessing:
        return (Finding("training-net", "info", message),)
    applied = printable("; ".join(net.preprocessing))
    message += f" Its data layer computed (image - mean) * scale ({applied}): do that to what you feed it."
    return (Finding("training-net", "warning", message),)
