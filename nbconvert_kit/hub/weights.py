"""Keeps an ONNX model's weights in blobs, so that its graph is small and cheap to copy.

A large tensor is ONNX external data whose location is the name of a blob.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from nbconvert_kit.core.blobs import Blob, append
from nbconvert_kit.core.quantization import packed_int4
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.proto import TensorProto
from nbconvert_kit.hub.values import ELEMENT_TYPES, PLAIN_DTYPES, dtype_of, inline_array, inline_tensor

LARGE_BYTES = 4096
"""Smaller tensors stay in the graph, where shape inference can read them."""


def point_at(tensor: TensorProto, blob: Blob, offset: int, length: int) -> None:
    refer_to(tensor, blob.name, offset, length)


def refer_to(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Make the tensor external data, in the file or blob of this name."""
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


class Span(NamedTuple):
    """Where a large tensor's bytes lie."""

    blob: str
    offset: int
    length: int


def place_of(tensor: TensorProto) -> dict[str, str]:
    """Its external data entries as they stand. In a user's file, any of them may be missing."""
    return {entry.key: entry.value for entry in tensor.external_data}


def span_of(tensor: TensorProto) -> Span:
    place = place_of(tensor)
    return Span(place["location"], int(place["offset"]), int(place["length"]))


def detach(tensor: TensorProto) -> None:
    """Drop its reference to external data."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


class Views:
    """Maps a blob while arrays over it live. A map holds a descriptor, and the pages that were read."""

    def __init__(self, blobs: Iterable[Blob]) -> None:
        self._blobs = {blob.name: blob for blob in blobs}
        self._maps = WeakValueDictionary[str, Any]()

    def __getitem__(self, name: str) -> memoryview:
        mapped = self._maps.get(name)
        if mapped is None:
            mapped = self._maps[name] = self._blobs[name].view().obj
        return memoryview(mapped)


def stored_bytes(tensor: TensorProto, views: Views) -> memoryview:
    span = span_of(tensor)
    return views[span.blob][span.offset :][: span.length]


def read_array(tensor: TensorProto, views: Views) -> Array:
    """A read-only array, mapped and not copied if the tensor is large."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return inline_array(tensor)
    content = stored_bytes(tensor, views)
    if tensor.data_type in PLAIN_DTYPES:
        return np.frombuffer(content, PLAIN_DTYPES[tensor.data_type]).reshape(tensor.dims)
    return inline_array(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(content)))


def int4_dtype() -> np.dtype[Any]:
    """The one that stands for ONNX's INT4. It holds each number in a byte."""
    return np.dtype(dtype_of(TensorProto.INT4))


def as_int4(integers: Array) -> Array:
    return integers.astype(int4_dtype())


class WeightWriter:
    """Makes tensors for a new or edited graph. Hand `blobs` to the OnnxFile that uses them.

    `mapped` are a source's files, each with the view that its weights are read from. A weight that lies
    in one of those is referred to where it is, and not copied.
    """

    def __init__(self, mapped: Iterable[tuple[Blob, memoryview]] = ()) -> None:
        self.blob = Blob.holding(b"")
        self._mapped = [(blob, np.frombuffer(view, np.uint8)) for blob, view in mapped]
        self._referred_to: dict[Blob, None] = {}

    @property
    def blobs(self) -> list[Blob]:
        return [self.blob, *self._referred_to]

    def tensor(self, name: str, value: Array) -> TensorProto:
        if value.dtype.name == "int4" and value.size >= 2 * LARGE_BYTES:
            tensor = TensorProto(name=name, dims=value.shape, data_type=TensorProto.INT4)
            self.store(tensor, packed_int4(value))
            return tensor
        if value.nbytes < LARGE_BYTES or value.dtype not in ELEMENT_TYPES:
            return inline_tensor(name, value)
        tensor = TensorProto(name=name, dims=value.shape, data_type=ELEMENT_TYPES[value.dtype])
        place = self._place_in_source(value)
        if place:
            blob, offset = place
            self._referred_to[blob] = None
            point_at(tensor, blob, offset, value.nbytes)
        else:
            self.store(tensor, value)
        return tensor

    def store(self, tensor: TensorProto, content: Array | bytes | memoryview) -> None:
        with self.blob.path.open("ab") as file:
            offset = append(file, content)
            point_at(tensor, self.blob, offset, file.tell() - offset)

    def _place_in_source(self, value: Array) -> tuple[Blob, int] | None:
        if value.flags.c_contiguous and value.flags.aligned:
            for blob, content in self._mapped:
                offset = value.ctypes.data - content.ctypes.data
                if 0 <= offset < content.size:
                    return blob, offset
        return None
