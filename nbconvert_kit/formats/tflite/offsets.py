"""Flatbuffer offsets, for the tables that are read or written without a generated class."""

from collections.abc import Sequence

import flatbuffers
from flatbuffers.table import Table

OFFSET_BYTES = 4


def field_offset(table: Table, slot: int) -> int:
    """From the start of the table to this field, or 0 if it is not set."""
    return int(table.Offset(4 + 2 * slot))  # a vtable starts with two sizes, and has two bytes for each slot


def write_list(builder: flatbuffers.Builder, offsets: Sequence[int]) -> int:
    """Returns the offset of a vector of the tables at these offsets."""
    builder.StartVector(OFFSET_BYTES, len(offsets), OFFSET_BYTES)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())
