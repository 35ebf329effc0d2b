"""Adds a metadata entry to a TFLite file without unpacking it.

A flatbuffer refers only forwards. So a new root table goes in front of the whole old file, and points to
the graphs and buffers in there:

    new root, lists of buffers and entries, the new buffer | old root (unused), graphs, weights
"""

import shutil

import flatbuffers
import numpy as np
from flatbuffers.table import Table

from nbconvert_kit.core.blobs import ALIGNMENT, Blob
from nbconvert_kit.formats.tflite.ports import IDENTIFIER
from nbconvert_kit.formats.tflite.schema import fb

_OFFSET_BYTES = 4
_BUFFERS_SLOT, _METADATA_SLOT = 4, 6
_KEPT_SLOTS = (1, 2, 3, 7)
"""The operator codes, the subgraphs, the description and the signatures."""


def with_entry(source: Blob, name: str, content: bytes) -> Blob:
    root = fb.Model.GetRootAs(source.view())
    old: Table = root._tab
    builder = flatbuffers.Builder()
    builder.Prep(ALIGNMENT, 0)  # makes the new part's length a multiple of it

    def extended(slot: int, new: int) -> int:
        """The old list in this slot, with one more table."""
        field = old.Offset(_vtable_place(slot))
        places = range(old.VectorLen(field)) if field else ()
        items = [_offset_in(old, old.Vector(field) + _OFFSET_BYTES * place) for place in places] + [new]
        builder.StartVector(_OFFSET_BYTES, len(items), _OFFSET_BYTES)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return int(builder.EndVector())

    buffers = extended(_BUFFERS_SLOT, fb.BufferT(data=np.frombuffer(content, np.uint8)).Pack(builder))
    entries = extended(_METADATA_SLOT, fb.MetadataT(name=name, buffer=root.BuffersLength()).Pack(builder))
    fb.ModelStart(builder)
    fb.ModelAddVersion(builder, root.Version())
    fb.ModelAddBuffers(builder, buffers)
    fb.ModelAddMetadata(builder, entries)
    for slot in _KEPT_SLOTS:
        if field := old.Offset(_vtable_place(slot)):
            builder.PrependUOffsetTRelativeSlot(slot, _offset_in(old, old.Pos + field), 0)
    builder.Finish(fb.ModelEnd(builder), IDENTIFIER)

    blob = Blob(".tflite")
    with blob.path.open("wb") as file, source.path.open("rb") as old_file:
        file.write(builder.Output())
        shutil.copyfileobj(old_file, file)
    return blob


def _vtable_place(slot: int) -> int:
    """A vtable starts with two sizes, and has two bytes for each slot."""
    return 4 + 2 * slot


def _offset_in(old: Table, position: int) -> int:
    """What the offset at this position leads to. A builder counts back from its end, so that is negative."""
    return -int(old.Indirect(position))
