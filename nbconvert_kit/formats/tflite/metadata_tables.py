"""The tables of TFLite's metadata, a flatbuffer of its own, as dictionaries.

LiteRT's package has no generated classes for it. These are the fields of `metadata_schema.fbs` that we use.
"""

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from nbconvert_kit.formats.tflite.offsets import OFFSET_BYTES, field_offset, write_list
from nbconvert_kit.formats.tflite.schema import text_of

Fields = dict[str, Any]
"""A table's values by field, with the types that `_SCHEMA` gives."""

IDENTIFIER = b"M001"
_SCHEMA: Mapping[str, Mapping[str, tuple[int, str]]] = {
    # Each field's slot and type. A union is read as the one member that we know, so check its `kind` first.
    "Model": {
        "description": (1, "string"),
        "version": (2, "string"),
        "subgraphs": (3, "[Subgraph]"),
        "author": (4, "string"),
        "license": (5, "string"),
        "files": (6, "[File]"),
        "min_parser_version": (7, "string"),
    },
    "Subgraph": {"inputs": (2, "[Tensor]"), "outputs": (3, "[Tensor]")},
    "Tensor": {
        "name": (0, "string"),
        "content": (3, "Content"),
        "steps": (4, "[Step]"),
        "files": (6, "[File]"),
    },
    "Content": {"kind": (0, "byte"), "properties": (1, "Image")},
    "Image": {"color": (0, "byte")},
    "Step": {"kind": (0, "byte"), "options": (1, "Normalization")},
    "Normalization": {"mean": (0, "[float]"), "std": (1, "[float]")},
    "File": {"name": (0, "string"), "kind": (2, "byte")},
}
FEATURE_CONTENT, IMAGE_CONTENT = 1, 2
NORMALIZATION_STEP = 1
DESCRIPTION_FILE, LABELS_FILE = 1, 2
COLORS = {"RGB": 1, "GRAYSCALE": 2}
_KNOWN_MEMBERS = {"Image": IMAGE_CONTENT, "Normalization": NORMALIZATION_STEP}


def written(model: Fields) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, "Model", model), IDENTIFIER)
    return bytes(builder.Output())


def _write(builder: flatbuffers.Builder, kind: str, value: Any) -> int:
    """Returns the offset of a value of this type."""
    if kind == "string":
        return int(builder.CreateString(value))
    if kind == "[float]":
        return int(builder.CreateNumpyVector(np.array(value, np.float32)))
    if kind.startswith("["):
        return write_list(builder, [_write(builder, kind[1:-1], item) for item in value])
    return _write_table(builder, kind, value)


def _write_table(builder: flatbuffers.Builder, kind: str, fields: Fields) -> int:
    schema = _SCHEMA[kind]
    offsets = {}
    for name, value in fields.items():  # what a table refers to must be written before it
        _, field_kind = schema[name]
        if field_kind != "byte":
            offsets[name] = _write(builder, field_kind, value)
    builder.StartObject(1 + max(slot for slot, _ in schema.values()))
    for name, value in fields.items():
        slot, _ = schema[name]
        if name in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[name], 0)
        else:
            builder.PrependUint8Slot(slot, value, 0)
    return int(builder.EndObject())


def read(content: bytes) -> Fields:
    """A field that is not set is left out."""
    fields: Fields = _read(content, "Model", 0)
    return fields


def _read(content: bytes, kind: str, position: int) -> Any:
    """`position` is that of a byte, or of the offset that leads to any other value."""
    anywhere = Table(content, 0)
    if kind == "byte":
        return content[position]
    if kind == "string":
        return text_of(anywhere.String(position))
    start = anywhere.Indirect(position)
    if not kind.startswith("["):
        return _read_table(Table(content, start), kind)
    count = anywhere.Get(number_types.Uint32Flags, start)
    if kind == "[float]":
        return np.frombuffer(content, np.float32, count, start + OFFSET_BYTES).tolist()
    return [_read(content, kind[1:-1], start + OFFSET_BYTES * (1 + index)) for index in range(count)]


def _read_table(table: Table, kind: str) -> Fields:
    fields: Fields = {}
    for name, (slot, field_kind) in _SCHEMA[kind].items():
        offset = field_offset(table, slot)
        is_other_member = field_kind in _KNOWN_MEMBERS and fields.get("kind") != _KNOWN_MEMBERS[field_kind]
        if offset and not is_other_member:
            fields[name] = _read(table.Bytes, field_kind, table.Pos + offset)
    return fields
