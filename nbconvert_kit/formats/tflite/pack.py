"""Writes a TFLite model to a blob without copying its weights in memory.

A flatbuffer is built from its end, and refers only forwards. So the tables can point past their
own end, to where the weights are then streamed. The result is an ordinary file for any runtime.
"""

import copy

import flatbuffers
import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.blobs import Blob, contiguous, release
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import byte_size
from nbconvert_kit.formats.tflite.ports import IDENTIFIER
from nbconvert_kit.formats.tflite.schema import SchemaObject, fb

ALIGNMENT = 16
LARGEST_FILE = 2**31 - 2**24
"""A flatbuffer's offsets are signed 32-bit numbers; the margin is for the graph."""
_LENGTH_BYTES = 4


class _StreamedBuffer:
    """Stands in for a BufferT whose vector starts `position` bytes after the tables."""

    def __init__(self, position: int | None) -> None:
        self.position = position

    def Pack(self, builder: flatbuffers.Builder) -> int:
        fb.BufferStart(builder)
        if self.position is not None:
            builder.Prep(_LENGTH_BYTES, 0)
            builder.PrependUint32(builder.Offset() + _LENGTH_BYTES + self.position)
            builder.Slot(0)
        return int(fb.BufferEnd(builder))


class _SharingBuilder(flatbuffers.Builder):
    """Stores equal vectors once. Zero points, at 8 bytes a channel, would be much of a small int8 file."""

    def __init__(self) -> None:
        super().__init__(2**16)
        self._vectors: dict[tuple[np.dtype, bytes], int] = {}

    def CreateNumpyVector(self, x: Array) -> int:
        key = (x.dtype, x.tobytes())
        if key not in self._vectors:
            self._vectors[key] = super().CreateNumpyVector(x)
        return self._vectors[key]


def pack(model: SchemaObject) -> Blob:
    """`model` is an `fb.ModelT`. A buffer's `data` may be an array of any dtype, shape and strides."""
    arrays: list[Array] = []
    tables, end = copy.copy(model), 0
    tables.buffers = []
    for buffer in model.buffers:
        if buffer.data is None or not np.size(buffer.data):
            tables.buffers.append(_StreamedBuffer(None))
            continue
        start = end + _gap(end)
        tables.buffers.append(_StreamedBuffer(start))
        arrays.append(buffer.data)
        end = start + _LENGTH_BYTES + buffer.data.nbytes
    if end > LARGEST_FILE:
        raise ModelError(
            f"The weights take {byte_size(end)}, and a TFLite flatbuffer holds 2 GB at most. "
            "Convert the model in parts, with nk.load(..., inputs=, outputs=), or to ONNX or Core ML."
        )
    builder = _SharingBuilder()
    builder.Prep(ALIGNMENT, 0)  # makes the tables' length a multiple of it
    builder.Finish(tables.Pack(builder), IDENTIFIER)
    blob = Blob(".tflite")
    with blob.path.open("wb") as file:
        file.write(builder.Output())
        for array in arrays:
            progress.checkpoint()
            file.write(bytes(_gap(file.tell())) + array.nbytes.to_bytes(_LENGTH_BYTES, "little"))
            file.write(contiguous(array).data)
            release(array)
    return blob


def _gap(position: int) -> int:
    """Padding that aligns a vector's data, which follows its length."""
    return -(position + _LENGTH_BYTES) % ALIGNMENT
