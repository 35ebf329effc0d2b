"""Opens ONNX files and live ONNX models."""

import math
import re
import sys
from collections import defaultdict
from pathlib import Path

from google.protobuf.message import DecodeError

from nbconvert_kit.core import limits, wire
from nbconvert_kit.core.blobs import Blob, mapped
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import LFS_POINTER, first_bytes, inside
from nbconvert_kit.core.text import byte_size
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import GraphProto, ModelProto, TensorProto
from nbconvert_kit.hub.storage import parse_without_weights
from nbconvert_kit.hub.topology import subgraphs
from nbconvert_kit.hub.values import PLAIN_DTYPES, every_tensor
from nbconvert_kit.hub.weights import LARGE_BYTES, detach, place_of, point_at, span_of

HEAD_BYTES = 1 << 18
# The tags that can precede the graph in a model: versions, names, notes and opsets.
_NUMBER_TAGS = {field << 3 | wire.VARINT for field in (1, 5)}
_TEXT_TAGS = {field << 3 | wire.LENGTH_DELIMITED for field in (2, 3, 4, 6, 8, 14)}
_GRAPH_TAG = 7 << 3 | wire.LENGTH_DELIMITED


def recognises(source: object) -> bool:
    if not isinstance(source, Path):
        ir = sys.modules.get("onnx_ir")
        return isinstance(source, ModelProto) or (ir is not None and isinstance(source, ir.Model))
    if not source.is_file():
        return False
    head = memoryview(first_bytes(source, HEAD_BYTES))
    tag, position = wire.varint(head, 0)
    if tag not in _NUMBER_TAGS:
        return False
    while tag in _NUMBER_TAGS or tag in _TEXT_TAGS:
        value, position = wire.varint(head, position)
        tag, position = wire.varint(head, position + (value if tag in _TEXT_TAGS else 0))
    return tag == _GRAPH_TAG


def read(source: object) -> OnnxFile:
    if isinstance(source, Path):
        file = _read_file(source)
    elif isinstance(source, ModelProto):
        file = _read_proto(source)
    else:
        file = _read_proto(sys.modules["onnx_ir"].to_proto(source))
    limits.check_nodes(_checked_node_count(file.proto.graph, depth=0))
    if not file.proto.opset_import and file.proto.ir_version >= 3:
        raise ModelError(
            "This ONNX model doesn't say which opset it uses, most likely because its end is cut off "
            "(truncated). Download or export it again."
        )
    return file


def _read_file(source: Path) -> OnnxFile:
    blob = Blob.copy_of(source)
    model = _parse(blob.view(), blob.name, source)
    data_blobs = _take_data_files(model, blob, source)
    return OnnxFile(model, [blob, *data_blobs], original=None if data_blobs else blob)


def _read_proto(model: ModelProto) -> OnnxFile:
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in every_tensor(model)):
        raise ModelError("This model's weights are in external data files. Pass nk.load its path.")
    file = OnnxFile.from_proto(model)
    for tensor in every_tensor(file.proto):
        _check_stored(tensor)
    return file


def data_files(source: Path) -> list[str]:
    """The external data files that a model file names, relative to its folder."""
    model = _parse(mapped(source), source.name, source)
    return list(_by_data_file(model, source.name))


def _parse(view: memoryview, location: str, source: Path) -> ModelProto:
    try:
        return parse_without_weights(view, location)
    except DecodeError as error:
        if "depth" in str(error).lower():
            limits.check_nesting(limits.MAX_NESTING + 1)
        raise ModelError(
            f"{source.name} starts like an ONNX model, but is truncated or damaged: its "
            f"{byte_size(len(view))} don't parse to the end. Download or export it again."
        ) from None


def _by_data_file(model: ModelProto, own: str) -> dict[str, list[TensorProto]]:
    tensors = defaultdict(list)
    for tensor in every_tensor(model):
        is_external = tensor.data_location == TensorProto.EXTERNAL
        location = place_of(tensor).get("location", "") if is_external else own
        if location == own:
            _check_stored(tensor)
        else:
            tensors[location].append(tensor)
    return tensors


def _take_data_files(model: ModelProto, own: Blob, source: Path) -> list[Blob]:
    by_file = _by_data_file(model, own.name)
    copies = _copies_downloaded_with(source)
    real_folder = source.resolve().parent
    paths = {name: inside(source.parent, copies.get(name, name), also=real_folder) for name in by_file}
    missing = [name for name, path in paths.items() if not path.is_file()]
    if missing:
        more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise ModelError(
            f"This model's weights are in the external data file {missing[0]!r}{more}, missing from beside "
            f"{source.name}. Put it in the same folder under that name, and load the model by its path."
        )
    blobs = {name: Blob.copy_of(path) for name, path in paths.items()}
    for name, tensors in by_file.items():
        view = blobs[name].view()
        if view[: len(LFS_POINTER)] == LFS_POINTER:
            raise ModelError(f"The external data file {name!r} is a Git LFS pointer. Run `git lfs pull`.")
        for tensor in tensors:
            _attach(tensor, blobs[name], view, name)
    return list(blobs.values())


def _copies_downloaded_with(source: Path) -> dict[str, str]:
    """A browser numbers a second download, and the plain names then belong to the first."""
    number = re.search(r" ?\(\d+\)(?=\.|$)", source.name)
    if not number:
        return {}
    return {path.name.replace(number[0], "", 1): path.name for path in source.parent.glob(f"*{number[0]}*")}


def _attach(tensor: TensorProto, blob: Blob, view: memoryview, name: str) -> None:
    place = place_of(tensor)
    offset = int(place.get("offset", 0))
    length = int(place.get("length", 0)) or _expected_length(tensor)
    if length is None:
        length = len(view) - offset
    if min(offset, length) < 0 or offset + length > len(view):
        raise ModelError(
            f"The external data file {name!r} is truncated: it ends before the weight {tensor.name!r} does. "
            "Download it again."
        )
    _check_length(tensor, length)
    if length >= LARGE_BYTES:
        point_at(tensor, blob, offset, length)
    else:
        detach(tensor)
        tensor.raw_data = bytes(view[offset : offset + length])


def _expected_length(tensor: TensorProto) -> int | None:
    dtype = PLAIN_DTYPES.get(tensor.data_type)
    return None if dtype is None else math.prod(tensor.dims) * dtype.itemsize


def _check_stored(tensor: TensorProto) -> None:
    """For a tensor whose data is in the model's own file."""
    if tensor.data_location == TensorProto.EXTERNAL:
        _check_length(tensor, span_of(tensor).length)
    elif tensor.HasField("raw_data"):
        _check_length(tensor, len(tensor.raw_data))
    elif tensor.data_type in PLAIN_DTYPES:
        dtype = PLAIN_DTYPES[tensor.data_type]
        fields = (
            tensor.float_data,
            tensor.double_data,
            tensor.int32_data,
            tensor.int64_data,
            tensor.uint64_data,
        )
        numbers_per_element = 2 if dtype.kind == "c" else 1
        _check_length(tensor, sum(map(len, fields)) * dtype.itemsize // numbers_per_element)


def _check_length(tensor: TensorProto, length: int) -> None:
    if min(tensor.dims, default=0) < 0 or _expected_length(tensor) not in (None, length):
        raise ModelError(
            f"The weight {tensor.name!r} is damaged: {length:,} bytes don't make its shape "
            f"{list(tensor.dims)}. Download or export the model again."
        )


def _checked_node_count(graph: GraphProto, depth: int) -> int:
    limits.check_nesting(depth)
    count = len(graph.node)
    names = [info.name for info in (*graph.input, *graph.output)]
    names += (tensor.name for tensor in graph.initializer)
    for node in graph.node:
        names += (node.name, node.op_type, node.domain, *node.input, *node.output)
        count += sum(_checked_node_count(inner, depth + 1) for inner in subgraphs(node))
    if bytes in set(map(type, names)):  # how protobuf returns text that is not UTF-8
        raise ModelError("This ONNX model is damaged: a name in it is not text. Download or export it again.")
    return count
