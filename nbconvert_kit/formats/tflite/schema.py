"""TFLite's generated flatbuffer classes, as `fb`, and the names of their enumerations."""

import struct
from contextlib import AbstractContextManager
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import flatbuffers
import numpy as np
from flatbuffers.number_types import SOffsetTFlags, VOffsetTFlags

from nbconvert_kit.core.errors import UnavailableError, reading
from nbconvert_kit.core.specs import Array

SchemaObject: TypeAlias = Any
"""An object of a generated class: a view of the bytes, such as `fb.Model`, or a mutable `fb.ModelT`."""
_LONGEST_VTABLE = 128
"""In bytes, two for each field. Only a damaged file states more."""


class _Table(flatbuffers.table.Table):
    """Reads its vtable once, and not for every field. A file then unpacks in half the time."""

    __slots__ = ("_vtable",)

    def __init__(self, buffer: memoryview, position: int) -> None:
        super().__init__(buffer, position)
        start = position - self.Get(SOffsetTFlags, position)
        size = min(super().Get(VOffsetTFlags, start), _LONGEST_VTABLE)  # raises if `start` is negative
        self._vtable = struct.unpack_from(f"<{size // 2}H", buffer, start)

    def Get(self, flags: SchemaObject, position: int) -> SchemaObject:
        return flags.packer_type.unpack_from(self.Bytes, position)[0]

    def Offset(self, place: int) -> int:
        return self._vtable[place // 2] if place // 2 < len(self._vtable) else 0


def _import_schema() -> SchemaObject:
    """Skips the package's `__init__`, which would put LiteRT's native symbols in the user's process."""
    package = find_spec("ai_edge_litert")
    if package is None or package.origin is None:
        raise UnavailableError("TFLite models need LiteRT. Install it with `pip install ai-edge-litert`.")
    spec = spec_from_file_location("tflite_schema", Path(package.origin).with_name("schema_py_generated.py"))
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    # Only this copy of the module gets the faster table.
    vars(module)["flatbuffers"] = SimpleNamespace(
        **vars(flatbuffers) | {"table": SimpleNamespace(Table=_Table)}
    )
    return module


fb = _import_schema()


def reporting_damage() -> AbstractContextManager[None]:
    """A flatbuffer is read on trust, so damage shows wherever its indices and sizes are first used."""
    return reading("this TFLite file")


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


OPERATOR_NAMES = names_of(fb.BuiltinOperator)
TENSOR_TYPES: dict[np.dtype, int] = {
    np.dtype(name): getattr(fb.TensorType, name.upper())
    for name in (
        *("float16", "float32", "float64", "bool", "complex64", "complex128"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
}
DTYPES = {code: dtype for dtype, code in TENSOR_TYPES.items()} | {
    fb.TensorType.STRING: np.dtype(object),
    fb.TensorType.INT4: np.dtype("int8"),
}


def text_of(raw: bytes | str | None) -> str:
    return raw if isinstance(raw, str) else (raw or b"").decode(errors="replace")


def operator_name(code: SchemaObject) -> str:
    """A builtin's name in the schema, or a custom operator's own."""
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    if number == fb.BuiltinOperator.CUSTOM:
        return text_of(code.customCode)
    return OPERATOR_NAMES.get(number, f"BUILTIN_{number}")


def metadata_entries(model: SchemaObject) -> dict[str, Array | None]:
    """The bytes that an `fb.ModelT` holds under each name."""
    return {text_of(entry.name): model.buffers[entry.buffer].data for entry in model.metadata or ()}


class OperatorCodes:
    """Builds a model's list of operator codes, with each operator and version once."""

    def __init__(self) -> None:
        self.codes: list[SchemaObject] = []
        self._indices: dict[tuple[str, int], int] = {}

    def builtin(self, name: str, version: int = 1) -> int:
        if (name, version) in self._indices:
            return self._indices[name, version]
        number = getattr(fb.BuiltinOperator, name)
        one_byte = min(number, fb.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        code = fb.OperatorCodeT(deprecatedBuiltinCode=one_byte, builtinCode=number, version=version)
        return self.index(code)

    def index(self, code: SchemaObject) -> int:
        index = self._indices.setdefault((operator_name(code), code.version), len(self.codes))
        if index == len(self.codes):
            self.codes.append(code)
        return index
