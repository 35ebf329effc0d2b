"""Runs LiteRT's profiler, which only its C library offers. Imported in a worker only.

The process ends after one call, so nothing that is created here is destroyed.
"""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from nbconvert_kit.core.errors import ModelError, UnavailableError
from nbconvert_kit.core.profiling import runs
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.formats.tflite.ports import Interface
from nbconvert_kit.formats.tflite.profiling.kernel_matching import Event

# From litert/c/litert_common.h, litert_tensor_buffer_types.h and litert_profiler_event.h.
_CPU = 1
_HOST_MEMORY = 1
_LOCK_FOR_WRITING = 1
_OPERATOR_EVENT = 1 << 1
_DELEGATE_EVENTS = (1 << 2, 1 << 3)
_SPARE_BYTES = 128
"""XNNPACK may read past the end of a tensor."""

_ONLY_SIGNATURE = c_size_t(0)
_PROFILING_ON = ctypes.create_string_buffer(b"enable_profiling = true\n")
_KEEP_PAYLOAD = ctypes.CFUNCTYPE(None, c_void_p)(lambda payload: None)


class _TensorType(ctypes.Structure):
    _fields_ = (("element", c_int32), ("rank", c_uint32), ("sizes", c_int32 * 8), ("strides", c_uint32 * 8))


class _EventData(ctypes.Structure):
    _fields_ = (
        ("tag", c_char_p),
        ("kind", c_int32),
        ("start", c_uint64),
        ("microseconds", c_uint64),
        ("memory", c_size_t * 6),
        ("position", c_uint64),
        ("subgraph", c_uint64),
        ("source", c_int32),
    )


def events(
    path: Path, interface: Interface, operators: int, calls: Sequence[Feeds]
) -> list[list[list[Event]]]:
    """For each call, the events of each of its runs, but for those of operators beyond this number.

    The file has one signature, with the inputs of `interface` and no outputs.
    """
    model = _ProfiledModel(path, interface)

    def run(buffers: ctypes.Array[c_void_p]) -> list[Event]:
        return [event for event in model.run(buffers) if event.is_delegated or event.position < operators]

    by_call = []
    for feeds in calls:
        buffers = model.buffers(feeds)
        by_call.append([run(buffers) for _ in runs()][1:])
    return by_call


class _ProfiledModel:
    def __init__(self, path: Path, interface: Interface) -> None:
        self._interface = interface
        self._environment = _get("CreateEnvironment", 0, None)
        model = _get("CreateModelFromFile", self._environment, bytes(path))
        options = _get("CreateOptions")
        _call("SetOptionsHardwareAccelerators", options, _CPU)
        profiling = _get("CreateOpaqueOptions", b"runtime_options_string", _PROFILING_ON, _KEEP_PAYLOAD)
        _call("AddOpaqueOptions", options, profiling)
        self._compiled = _get("CreateCompiledModel", self._environment, model, options)
        self._profiler = _get("CompiledModelGetProfiler", self._compiled)
        self._signature = _get("GetModelSignature", model, _ONLY_SIGNATURE)

    def buffers(self, feeds: Feeds) -> ctypes.Array[c_void_p]:
        """Resizes the inputs for these feeds, and returns them in the signature's order."""
        names = {port.index: port.spec.name for port in self._interface.inputs}
        buffers = []
        for position in map(c_size_t, range(_number("GetNumSignatureInputs", self._signature))):
            tensor = _get("GetSignatureInputTensorByIndex", self._signature, position)
            array = feeds[names[_number("GetTensorIndex", tensor)]]
            tensor_type = _type_for(tensor, array)
            if array.ndim:
                arguments = self._compiled, _ONLY_SIGNATURE, position, tensor_type.sizes, c_size_t(array.ndim)
                _call("CompiledModelResizeInputTensorNonStrict", *arguments)
            buffers.append(self._buffer(tensor_type, array))
        return (c_void_p * len(buffers))(*buffers)

    def _buffer(self, tensor_type: _TensorType, array: Array) -> c_void_p:
        size = c_size_t(array.nbytes + _SPARE_BYTES)
        buffer = _get("CreateManagedTensorBuffer", self._environment, _HOST_MEMORY, byref(tensor_type), size)
        address = c_void_p()
        _call("LockTensorBuffer", buffer, byref(address), _LOCK_FOR_WRITING)
        contiguous = np.ascontiguousarray(array)
        ctypes.memmove(address, contiguous.ctypes.data, array.nbytes)
        _call("UnlockTensorBuffer", buffer)
        return buffer

    def run(self, inputs: ctypes.Array[c_void_p]) -> list[Event]:
        """The events of the signature's own graph. A loop's or a branch's includes all that is inside it."""
        _call("ResetProfiler", self._profiler)
        _call("StartProfiler", self._profiler)
        _call(
            "RunCompiledModel",
            self._compiled,
            _ONLY_SIGNATURE,
            c_size_t(len(inputs)),
            inputs,
            c_size_t(0),
            None,
        )
        _call("StopProfiler", self._profiler)
        recorded = (_EventData * _number("GetNumProfilerEvents", self._profiler))()
        _call("GetProfilerEvents", self._profiler, len(recorded), recorded)
        return [
            Event(event.tag.decode(), event.position, event.microseconds / 1e6, event.kind != _OPERATOR_EVENT)
            for event in recorded
            if event.kind in (_OPERATOR_EVENT, *_DELEGATE_EVENTS)
            and event.subgraph == self._interface.subgraph
        ]


def _type_for(tensor: c_void_p, array: Array) -> _TensorType:
    if array.dtype.kind in "OSU":
        raise ModelError(
            "LiteRT's profiler takes no text. Cut that off, with nk.load(..., inputs=, outputs=)."
        )
    tensor_type = _TensorType()
    _call("GetRankedTensorType", tensor, byref(tensor_type))
    tensor_type.rank = array.ndim
    tensor_type.sizes[: array.ndim] = array.shape
    return tensor_type


@cache
def _library() -> ctypes.CDLL:
    package = find_spec("ai_edge_litert")
    assert package and package.origin
    # On Windows, the structures above have another layout.
    for name in ("libLiteRt.so", "libLiteRt.dylib"):
        path = Path(package.origin).with_name(name)
        if path.exists():
            return ctypes.CDLL(str(path))
    raise UnavailableError(
        "LiteRT's profiler runs on Linux and macOS. Here, profile `model.convert('onnx')`."
    )


def _call(function: str, *arguments: object) -> None:
    status = getattr(_library(), f"LiteRt{function}")(*arguments)
    if status:
        raise ModelError(
            f"LiteRT's profiler can't run this model: {function} gave the status {status}. "
            "Profile `model.convert('onnx')` instead."
        )


def _get(function: str, *arguments: object) -> c_void_p:
    """Call a function whose last parameter receives the result."""
    result = c_void_p()
    _call(function, *arguments, byref(result))
    return result


def _number(function: str, *arguments: object) -> int:
    return _get(function, *arguments).value or 0
