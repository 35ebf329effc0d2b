"""The types and constants of an ML Program as Python values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from nbconvert_kit.core.specs import Array, Size, TensorSpec
from nbconvert_kit.formats.coreml import storage
from nbconvert_kit.formats.coreml.proto import Message, mil, stages_of

TYPE_CODES: dict[np.dtype, int] = {
    np.dtype(name): getattr(mil, name.upper())
    for name in (
        *("bool", "float16", "float32", "float64"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
}
PACKED_BITS = {mil.INT4: 4, mil.UINT1: 1, mil.UINT2: 2, mil.UINT3: 3, mil.UINT4: 4, mil.UINT6: 6}
DTYPES: dict[int, np.dtype] = {
    **{code: dtype for dtype, code in TYPE_CODES.items()},
    **{code: np.dtype(np.int8 if code == mil.INT4 else np.uint8) for code in PACKED_BITS},
    mil.STRING: np.dtype(str),
}
LIST_FIELDS = {
    mil.FLOAT32: "floats",
    mil.INT32: "ints",
    mil.INT64: "longInts",
    mil.BOOL: "bools",
    mil.STRING: "strings",
}
"""The field that holds a constant of each type. Those of other types are held as bytes."""
DTYPE_NAMES = {dtype.name.replace("float", "fp"): dtype for dtype in TYPE_CODES}
"""The types as operators such as `cast` spell them."""


def spec_of(name: str, value_type: Message) -> TensorSpec:
    """A list is described as its elements stacked along a new first axis."""
    if value_type.HasField("listType"):
        element = spec_of(name, value_type.listType.type)
        return TensorSpec(name, element.dtype, (None, *(element.shape or ())))
    if not value_type.HasField("tensorType"):
        return TensorSpec(name, None, None)
    tensor = value_type.tensorType
    shape = tuple(axis.constant.size if axis.HasField("constant") else None for axis in tensor.dimensions)
    return TensorSpec(name, DTYPES.get(tensor.dataType), shape if tensor.rank >= 0 else None)


def set_type(value_type: Message, dtype: np.dtype, shape: Sequence[Size]) -> None:
    value_type.tensorType.dataType = mil.STRING if dtype.kind == "U" else TYPE_CODES[dtype]
    set_shape(value_type, shape)


def set_shape(value_type: Message, shape: Sequence[Size]) -> None:
    tensor = value_type.tensorType
    tensor.rank = len(shape)
    del tensor.dimensions[:]
    for size in shape:
        if isinstance(size, int):
            tensor.dimensions.add().constant.size = size
        else:
            tensor.dimensions.add().unknown.SetInParent()


def _constant_shape(value: Message) -> list[int]:
    return [axis.constant.size for axis in value.type.tensorType.dimensions]


def stored_length(value: Message) -> int:
    """The bytes that a constant takes in a weight file."""
    code = value.type.tensorType.dataType
    bits = PACKED_BITS.get(code) or 8 * DTYPES[code].itemsize
    return (math.prod(_constant_shape(value)) * bits + 7) // 8


def array_of(value: Message, files: Mapping[str, memoryview]) -> Array:
    """A read-only array, mapped and not copied if it lies in a weight file."""
    if value.immediateValue.HasField("list"):
        return np.array([array_of(item, files) for item in value.immediateValue.list.values])
    code, shape = value.type.tensorType.dataType, _constant_shape(value)
    if value.HasField("blobFileValue"):
        content = storage.locate(files[value.blobFileValue.fileName], value.blobFileValue.offset)
    else:
        field = value.immediateValue.tensor.WhichOneof("value") or "floats"
        content = getattr(value.immediateValue.tensor, field).values
        if field != "bytes":
            return np.array(content[:], DTYPES[code]).reshape(shape)
    if code not in PACKED_BITS:
        return np.frombuffer(content, DTYPES[code]).reshape(shape)
    numbers = unpacked(np.frombuffer(content, np.uint8), PACKED_BITS[code], math.prod(shape))
    if code == mil.INT4:
        numbers = (numbers << 4).view(np.int8) >> 4  # extends the sign
    return numbers.reshape(shape)


def set_value(value: Message, data: Array) -> None:
    """Hold a constant in the specification itself."""
    set_type(value.type, data.dtype, data.shape)
    tensor = value.immediateValue.tensor
    field = LIST_FIELDS.get(value.type.tensorType.dataType)
    if field:
        getattr(tensor, field).SetInParent()
        getattr(tensor, field).values.extend(data.ravel().tolist())
    else:
        tensor.bytes.values = data.tobytes()


def unpacked(content: Array, bits: int, count: int, order: Literal["little", "big"] = "little") -> Array:
    """`count` unsigned numbers of `bits` bits each."""
    if bits == 8:
        return content[:count]
    digits = np.unpackbits(content, bitorder=order)[: count * bits].reshape(count, bits)
    numbers = np.packbits(digits, axis=1, bitorder=order)[:, 0]
    return numbers if order == "little" else numbers >> (8 - bits)


def all_operations(block: Message) -> Iterator[Message]:
    """Those of the block and of every block inside it."""
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from all_operations(inner)


def literals(operation: Message) -> Iterator[tuple[str, Message]]:
    """The constants that an operation holds itself, by parameter."""
    yield from ((key, value) for key, value in operation.attributes.items() if key != "name")
    for key, argument in operation.inputs.items():
        yield from ((key, binding.value) for binding in argument.arguments if binding.HasField("value"))


def stored_values(model: Message) -> dict[str, list[Message]]:
    """The constants that lie in each weight file, over all functions and all models of a pipeline."""
    found: dict[str, list[Message]] = {}
    for stage in stages_of(model):
        for function in stage.mlProgram.functions.values():
            for value in stored_constants(function):
                found.setdefault(value.blobFileValue.fileName, []).append(value)
    return found


def stored_constants(function: Message) -> Iterator[Message]:
    """Those of a function's constants that lie in a weight file."""
    for block in function.block_specializations.values():
        for operation in all_operations(block):
            yield from (value for _, value in literals(operation) if value.HasField("blobFileValue"))


def title_of(operation: Message) -> str:
    """An operation's own name, or else that of its result."""
    if "name" in operation.attributes:
        for name in operation.attributes["name"].immediateValue.tensor.strings.values:
            return str(name)
    return str(operation.outputs[0].name if operation.outputs else operation.type)
