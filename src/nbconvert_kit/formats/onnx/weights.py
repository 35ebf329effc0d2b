"""Keeps an ONNX model's weights in blobs, so that its graph is small and cheap to copy.

A large tensor is ONNX external data whose location is the name of a blob.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from nbconvert_kit.core.blob import Blob
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.onnx.proto import ModelProto, TensorProto
from nbconvert_kit.formats.onnx.values import ELEMENT_TYPES, PLAIN_DTYPES, inline_array

LARGE_BYTES = 4096
"""Smaller tensors stay in the graph, where shape inference can read them."""
ALIGNMENT = 64

# Field numbers in onnx.proto that lead from a model to the data of its initializers.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9


def point_at(tensor: TensorProto, blob: Blob, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", blob.path.name), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def stored_bytes(tensor: TensorProto, views: Mapping[str, memoryview]) -> memoryview:
    place = {entry.key: entry.value for entry in tensor.external_data}
    return views[place["location"]][int(place["offset"]) :][: int(place["length"])]


def read_array(tensor: TensorProto, views: Mapping[str, memoryview]) -> Array:
    """A read-only array, mapped and not copied if the tensor is large."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return inline_array(tensor)
    content = stored_bytes(tensor, views)
    if tensor.data_type in PLAIN_DTYPES:
        return np.frombuffer(content, PLAIN_DTYPES[tensor.data_type]).reshape(tensor.dims)
    return inline_array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(content)))


class WeightWriter:
    """Makes tensors for a new or edited graph. Hand `.blob` to the OnnxFile that uses them."""

    def __init__(self) -> None:
        self.blob = Blob.holding(b"")

    def tensor(self, name: str, value: Array) -> TensorProto:
        if value.dtype not in ELEMENT_TYPES:
            from onnx import numpy_helper

            return numpy_helper.from_array(value.astype(object) if value.dtype.kind == "S" else value, name)
        tensor = TensorProto(name=name, dims=value.shape, data_type=ELEMENT_TYPES[value.dtype])
        if value.nbytes < LARGE_BYTES:
            tensor.raw_data = value.tobytes()
            return tensor
        with self.blob.path.open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            point_at(tensor, self.blob, file.tell(), value.nbytes)
            file.write(np.ascontiguousarray(value).data)
        return tensor


def parse_without_weights(blob: Blob) -> ModelProto:
    """Parse a model file, leaving large initializers where they lie. Raises protobuf's DecodeError."""
    view, model = blob.view(), ModelProto()
    for number, head, start, end in _fields(view, 0, len(view)):
        if number != _GRAPH:
            model.MergeFromString(view[head:end])
            continue
        model.graph.SetInParent()
        pending = start
        for number, head, inner, inner_end in _fields(view, start, end):
            if number == _INITIALIZER and inner_end - inner >= LARGE_BYTES:
                model.graph.MergeFromString(view[pending:head])
                _parse_tensor(model.graph.initializer.add(), blob, view, inner, inner_end)
                pending = inner_end
        model.graph.MergeFromString(view[pending:end])
    return model


def _parse_tensor(tensor: TensorProto, blob: Blob, view: memoryview, start: int, end: int) -> None:
    for number, head, data, data_end in _fields(view, start, end):
        if number == _RAW_DATA:
            tensor.MergeFromString(bytes(view[start:head]) + bytes(view[data_end:end]))
            point_at(tensor, blob, data, data_end - data)
            return
    tensor.MergeFromString(view[start:end])


def _fields(view: memoryview, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, the offset of its tag, and the range of its value."""
    from google.protobuf.message import DecodeError

    while position < end:
        head = position
        tag, start = _varint(view, position)
        if tag & 7 == 2:
            length, start = _varint(view, start)
            position = start + length
        elif tag & 7 == 0:
            position = _varint(view, start)[1]
        else:
            position = start + {1: 8, 5: 4}.get(tag & 7, math.inf)  # type: ignore[assignment]
        if position > end:
            raise DecodeError("a field runs past the end of its message")
        yield tag >> 3 if tag & 7 == 2 else 0, head, start, position


def _varint(view: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(view[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    return 0, len(view) + 1
