"""An ML Program's weight file: a header, then a record and the data of each tensor, all aligned."""

import os
import struct
from typing import BinaryIO

import numpy as np

from nbconvert_kit.core.blobs import Blob, contiguous, release
from nbconvert_kit.core.quantization import packed_int4
from nbconvert_kit.core.specs import Array

FILE_NAME = "@model_path/weights/weight.bin"
ALIGNMENT = 64
HEADER = struct.Struct("<II56x")
"""The number of tensors and the version."""
RECORD = struct.Struct("<IIQQQ32x")
"""A sentinel, the type's code, the data's length and offset, and the unused bits of its last byte."""
VERSION, SENTINEL = 2, 0xDEADBEEF
TYPE_CODES = {"float16": 1, "float32": 2, "uint8": 3, "int8": 4}
"""The types that every deployment target reads from a weight file."""
INT4_CODE = 8
CHUNK_BYTES = 1 << 20


def locate(view: memoryview, offset: int) -> memoryview:
    """The data whose record lies at `offset`."""
    _, _, length, start, _ = RECORD.unpack_from(view, offset)
    return view[start : start + length]


def fault(file: BinaryIO, offset: int, expected_length: int) -> str | None:
    """Unless the tensor is there, why not, as the end of a sentence about the file."""
    size = file.seek(0, os.SEEK_END)
    if offset + RECORD.size > size:
        return "is cut short"
    file.seek(offset)
    sentinel, _, length, start, _ = RECORD.unpack(file.read(RECORD.size))
    if sentinel != SENTINEL or length != expected_length:
        return "is damaged, or belongs to another model"
    return "is cut short" if start + length > size else None


class WeightFile:
    """Appends tensors to a new weight file."""

    def __init__(self) -> None:
        self.blob = Blob.holding(HEADER.pack(0, VERSION))
        self.count = 0

    def append(self, value: Array) -> int:
        """Returns the offset of the tensor's record. A transposed view is copied a piece at a time."""
        return self._append(value, TYPE_CODES[value.dtype.name])

    def append_int4(self, integers: Array) -> int:
        return self._append(packed_int4(integers), INT4_CODE, unused_bits=integers.size % 2 * 4)

    def append_copy(self, source: memoryview, offset: int) -> int:
        """The tensor of any type whose record lies at `offset` in another weight file."""
        _, type_code, _, _, unused_bits = RECORD.unpack_from(source, offset)
        content = np.frombuffer(locate(source, offset), np.uint8)
        new_offset = self._append(content, type_code, unused_bits)
        release(content)
        return new_offset

    def _append(self, value: Array, type_code: int, unused_bits: int = 0) -> int:
        self.count += 1
        with self.blob.path.open("r+b") as file:
            file.write(HEADER.pack(self.count, VERSION))
            end = file.seek(0, os.SEEK_END)
            file.write(bytes(-end % ALIGNMENT))
            offset = file.tell()
            file.write(RECORD.pack(SENTINEL, type_code, value.nbytes, offset + RECORD.size, unused_bits))
            rows = max(1, CHUNK_BYTES // max(value[:1].nbytes, 1))
            for start in range(0, len(value), rows):
                file.write(contiguous(value[start : start + rows]).data)
        return offset
