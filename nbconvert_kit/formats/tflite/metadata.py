"""Images, labels and metadata in TFLite's metadata format, which MediaPipe and Android Studio read.

It has two parts: tables in a buffer of the model, and the files that they name, in a ZIP archive that
follows the flatbuffer.
"""

import json
import os
import struct
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.description import STANDARD_METADATA, Description
from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.images import Image, images_of
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.tflite import metadata_tables as tables
from nbconvert_kit.formats.tflite.byte_edits import with_entry
from nbconvert_kit.formats.tflite.metadata_tables import Fields
from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.formats.tflite.ports import Interface, Port
from nbconvert_kit.formats.tflite.schema import SchemaObject, metadata_entries

ENTRY = "TFLITE_METADATA"
SCALING_KEY = "nbconvert_kit.pixel_scaling"
"""Metadata that tells how the model's first operators turn pixels into the source's input."""
_LABELS, _OTHER_METADATA = "labels.txt", "metadata.json"
_MOST_TEXT_BYTES = 50 * 10**6
_DAMAGE = (ArithmeticError, LookupError, TypeError, ValueError, struct.error, zipfile.BadZipFile)


def described(source: Blob, interface: Interface, description: Description) -> Blob:
    """A copy of a file that we wrote, which has no such metadata yet."""
    inputs = [_input_table(name, description) for name in _names(interface.inputs)]
    outputs = [_tensor_table(name) for name in _names(interface.outputs)]
    fields: Fields = {"subgraphs": [{"inputs": inputs, "outputs": outputs}], "min_parser_version": "1.0.0"}
    files = {}
    if description.labels:
        files[_LABELS] = "".join(" ".join(str(label).splitlines()) + "\n" for label in description.labels)
        outputs[0]["files"] = [{"name": _LABELS, "kind": tables.LABELS_FILE}]
    others = dict(description.metadata)
    fields |= {key: others.pop(key) for key in STANDARD_METADATA if key in others}
    if others:
        files[_OTHER_METADATA] = json.dumps(others)
        fields["files"] = [{"name": _OTHER_METADATA, "kind": tables.DESCRIPTION_FILE}]

    blob = with_entry(source, ENTRY, tables.written(fields))
    return _with_files(blob, {name: text.encode() for name, text in files.items()})


def _names(ports: Sequence[Port]) -> list[str]:
    """One for each tensor, though a signature may give it several."""
    names: dict[int, str] = {}
    for port in ports:
        names.setdefault(port.index, port.spec.name)
    return list(names.values())


def _tensor_table(name: str) -> Fields:
    return {"name": name, "content": {"kind": tables.FEATURE_CONTENT, "properties": {}}}


def _input_table(name: str, description: Description) -> Fields:
    image = description.images.get(name)
    if image is None:
        return _tensor_table(name)
    count = 1 if image.is_uniform else len(image.scale)
    std = 1 / np.array(image.scale[:count])
    normalization = {"mean": 0 - np.array(image.bias[:count]) * std, "std": std}
    return {
        "name": name,
        "content": {"kind": tables.IMAGE_CONTENT, "properties": {"color": tables.COLORS[image.color]}},
        "steps": [{"kind": tables.NORMALIZATION_STEP, "options": normalization}],
    }


def _with_files(blob: Blob, files: Mapping[str, bytes]) -> Blob:
    """Uncompressed, since readers map them, and undated, so that one model always gives the same bytes."""
    if files:
        with blob.path.open("r+b") as stream:
            stream.seek(0, os.SEEK_END)
            with zipfile.ZipFile(stream, "w") as archive:
                for name, content in files.items():
                    archive.writestr(zipfile.ZipInfo(name), content)
    return blob


def repacked(model: SchemaObject, source: Blob) -> Blob:
    """An `fb.ModelT` made from the file in `source`, with the files of its metadata if it has kept that."""
    if metadata_entries(model).get(ENTRY) is None:
        return pack(model)
    files = {}
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(source.path) as archive:
        stored = [entry for entry in archive.infolist() if entry.compress_type == zipfile.ZIP_STORED]
        files = {entry.filename: archive.read(entry) for entry in stored}
    return _with_files(pack(model), files)


def description_of(model: SchemaObject, blob: Blob, interface: Interface) -> Description:
    """The metadata is about the first subgraph. No runtime needs it, so damage there only leaves it out."""
    content = metadata_entries(model).get(ENTRY)
    if content is None or interface.subgraph:
        return Description()
    with suppress(*_DAMAGE):
        return _description(tables.read(content.tobytes()), blob, interface)
    return Description()


def _description(fields: Fields, blob: Blob, interface: Interface) -> Description:
    graph = fields.get("subgraphs", [{}])[0]
    images: dict[str, Image] = {}
    for port, tensor in zip(interface.inputs, graph.get("inputs", ()), strict=False):
        images |= _image(port, tensor)
    files = graph.get("outputs", [{}])[0].get("files", ())
    label_files = [file["name"] for file in files if file.get("kind") == tables.LABELS_FILE]
    labels = _text(blob, label_files[0]).splitlines() if label_files else []
    metadata = {key: fields[key] for key in STANDARD_METADATA if key in fields}
    if any(file.get("name") == _OTHER_METADATA for file in fields.get("files", ())):
        metadata |= {key: str(text) for key, text in dict(json.loads(_text(blob, _OTHER_METADATA))).items()}
    return Description(images, labels, metadata)


def pixel_scaling(description: Description) -> dict[str, tuple[Array, Array]]:
    with suppress(*_DAMAGE):
        stored = dict(json.loads(description.metadata.get(SCALING_KEY, "{}")))
        pairs = {name: np.array(pair, np.float32).reshape(2, -1) for name, pair in stored.items()}
        return {name: (scale, bias) for name, (scale, bias) in pairs.items()}
    return {}


def _text(blob: Blob, name: str) -> str:
    with zipfile.ZipFile(blob.path) as archive, archive.open(name) as file:
        return file.read(_MOST_TEXT_BYTES).decode("utf-8-sig", errors="replace")


def _image(port: Port, tensor: Fields) -> dict[str, Image]:
    """Empty unless it is one. An input of plain integers takes the pixels themselves."""
    if tensor.get("content", {}).get("kind") != tables.IMAGE_CONTENT:
        return {}
    choice: dict[str, object] = {}
    takes_real_numbers = port.quantization or np.dtype(port.spec.dtype).kind == "f"
    for step in tensor.get("steps", ()):
        if "options" in step and takes_real_numbers and all(step["options"]["std"]):
            mean, std = np.array(step["options"]["mean"]), np.array(step["options"]["std"])
            choice = {"scale": 1 / std, "bias": 0 - mean / std}
    for channels_last in (True, False):
        with attempt():
            return images_of({port.spec.name: {**choice, "channels_last": channels_last}}, [port.spec])
    return {}
