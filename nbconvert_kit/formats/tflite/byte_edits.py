"""Copies of a TFLite file with one small addition, made without unpacking it."""

import shutil
import struct
from collections.abc import Sequence

import flatbuffers
import numpy as np
from flatbuffers.table import Table

from nbconvert_kit.core.blobs import ALIGNMENT, Blob
from nbconvert_kit.formats.tflite.offsets import OFFSET_BYTES, field_offset, write_list
from nbconvert_kit.formats.tflite.ports import IDENTIFIER
from nbconvert_kit.formats.tflite.schema import fb

_BUFFERS_SLOT, _METADATA_SLOT = 4, 6
_KEPT_SLOTS = (1, 2, 3, 7)
"""A Model's operator codes, subgraphs, description and signatures."""
_OUTPUTS_SLOT = 2
"""Of a SubGraph."""


def with_entry(source: Blob, name: str, content: bytes) -> Blob:
    """With one more metadata entry.

    A flatbuffer refers only forwards. So a new root table goes in front of the whole old file, and points to
    the graphs and buffers in there:

        new root, lists of buffers and entries, the new buffer | old root (unused), graphs, weights
    """
    root = fb.Model.GetRootAs(source.view())
    old: Table = root._tab
    builder = flatbuffers.Builder()
    builder.Prep(ALIGNMENT, 0)  # makes the new part's length a multiple of it

    buffer = fb.BufferT(data=np.frombuffer(content, np.uint8)).Pack(builder)
    buffers = write_list(builder, [*_listed_tables(old, _BUFFERS_SLOT), buffer])
    entry = fb.MetadataT(name=name, buffer=root.BuffersLength()).Pack(builder)
    entries = write_list(builder, [*_listed_tables(old, _METADATA_SLOT), entry])
    fb.ModelStart(builder)
    fb.ModelAddVersion(builder, root.Version())
    fb.ModelAddBuffers(builder, buffers)
    fb.ModelAddMetadata(builder, entries)
    for slot in _KEPT_SLOTS:
        if field := field_offset(old, slot):
            builder.PrependUOffsetTRelativeSlot(slot, _offset_in(old, old.Pos + field), 0)
    builder.Finish(fb.ModelEnd(builder), IDENTIFIER)

    blob = Blob(".tflite")
    with blob.path.open("wb") as file, source.path.open("rb") as old_file:
        file.write(builder.Output())
        shutil.copyfileobj(old_file, file)
    return blob


def _listed_tables(old: Table, slot: int) -> list[int]:
    field = field_offset(old, slot)
    count = old.VectorLen(field) if field else 0
    return [_offset_in(old, old.Vector(field) + OFFSET_BYTES * index) for index in range(count)]


def _offset_in(old: Table, position: int) -> int:
    """What the offset at this position leads to. A builder counts back from its end, so that is negative."""
    return -int(old.Indirect(position))


def with_outputs(source: Blob, subgraph: int, tensors: Sequence[int]) -> Blob:
    """With a new list of outputs at its end, to which the subgraph is pointed."""
    table: Table = fb.Model.GetRootAs(source.view()).Subgraphs(subgraph)._tab
    field_position = table.Pos + field_offset(table, _OUTPUTS_SLOT)
    list_position = source.size + -source.size % OFFSET_BYTES
    blob = Blob(".tflite")
    source.copy_to(blob.path)
    with blob.path.open("r+b") as file:
        file.seek(list_position)
        file.write(struct.pack(f"<I{len(tensors)}i", len(tensors), *tensors))
        file.seek(field_position)
        file.write(struct.pack("<I", list_position - field_position))
    return blob
