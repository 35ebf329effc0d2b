"""Sessions through TensorFlow's stable C API, which loads much faster than the Python package."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.formats.tensorflow.plan import Plan
from nbconvert_kit.formats.tensorflow.worker.session import UNKNOWN, config_for, failure
from nbconvert_kit.hub.tensorflow.dtypes import CODES, DTYPES, STRING
from nbconvert_kit.hub.tensorflow.proto import package_folder

Handle = int
"""The address of one of the library's objects."""

_STRING_BYTES = 24
"""The size of a TF_TString, the element of a tensor of strings."""
_POINTER = c_void_p
_TENSOR_LIST = (_POINTER, _POINTER, c_int)
# From tensorflow/c/c_api.h: each function's result, and then its arguments.
_PROTOTYPES: dict[str, tuple[type | None, ...]] = {
    "TF_NewStatus": (_POINTER,),
    "TF_DeleteStatus": (None, _POINTER),
    "TF_GetCode": (c_int, _POINTER),
    "TF_Message": (c_char_p, _POINTER),
    "TF_NewBufferFromString": (_POINTER, c_char_p, c_size_t),
    "TF_DeleteBuffer": (None, _POINTER),
    "TF_NewGraph": (_POINTER,),
    "TF_DeleteGraph": (None, _POINTER),
    "TF_NewImportGraphDefOptions": (_POINTER,),
    "TF_DeleteImportGraphDefOptions": (None, _POINTER),
    "TF_GraphImportGraphDef": (None, _POINTER, _POINTER, _POINTER, _POINTER),
    "TF_GraphOperationByName": (_POINTER, _POINTER, c_char_p),
    "TF_NewSessionOptions": (_POINTER,),
    "TF_DeleteSessionOptions": (None, _POINTER),
    "TF_SetConfig": (None, _POINTER, c_char_p, c_size_t, _POINTER),
    "TF_NewSession": (_POINTER, _POINTER, _POINTER, _POINTER),
    "TF_LoadSessionFromSavedModel": (*[_POINTER] * 3, c_char_p, _POINTER, c_int, *[_POINTER] * 3),
    "TF_DeleteSession": (None, _POINTER, _POINTER),
    "TF_SessionRun": (None, _POINTER, _POINTER, *_TENSOR_LIST * 2, _POINTER, c_int, _POINTER, _POINTER),
    "TF_AllocateTensor": (_POINTER, c_int, POINTER(c_int64), c_int, c_size_t),
    "TF_DeleteTensor": (None, _POINTER),
    "TF_TensorType": (c_int, _POINTER),
    "TF_NumDims": (c_int, _POINTER),
    "TF_Dim": (c_int64, _POINTER, c_int),
    "TF_TensorData": (_POINTER, _POINTER),
    "TF_StringInit": (None, _POINTER),
    "TF_StringCopy": (None, _POINTER, c_char_p, c_size_t),
    "TF_StringGetDataPointer": (_POINTER, _POINTER),
    "TF_StringGetSize": (c_size_t, _POINTER),
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """None if the installed TensorFlow has no C library that loads by itself."""
    # A wheel has it in the package, and conda beside its other libraries.
    folders = package_folder(), Path(sys.prefix, "lib")
    paths = [path for folder in folders for path in sorted(folder.glob("libtensorflow_cc.*"))]
    if not paths:
        return None
    try:
        loaded = ctypes.CDLL(str(paths[0]))
        for name, (result, *arguments) in _PROTOTYPES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError):
        return None
    return loaded


class _Output(ctypes.Structure):
    """TF_Output: a tensor in a graph."""

    _fields_ = (("operation", c_void_p), ("index", c_int))


class LibrarySession:
    """Whatever it allocates is freed by `cleanup`."""

    def __init__(self, api: ctypes.CDLL, plan: Plan, threads: int, cleanup: ExitStack) -> None:
        self._api, self._cleanup = api, cleanup
        self._graph = self._owned(api.TF_NewGraph(), api.TF_DeleteGraph)
        options = self._owned(api.TF_NewSessionOptions(), api.TF_DeleteSessionOptions)
        config = config_for(optimizes=plan.optimizes, threads=threads).SerializeToString()
        self._checked(api.TF_SetConfig, options, config, len(config))
        if plan.tags is None:
            self._import_graph(plan.path.read_bytes())
            self._session = self._checked(api.TF_NewSession, self._graph, options)
        else:
            tags = (c_char_p * len(plan.tags))(*(tag.encode() for tag in plan.tags))
            arguments = options, None, os.fsencode(plan.path), tags, len(tags), self._graph, None
            self._session = self._checked(api.TF_LoadSessionFromSavedModel, *arguments, is_loading=True)
        cleanup.callback(self._checked, api.TF_DeleteSession, self._session)
        self._weights = {
            name: self._owned(self._to_tensor(weight.read()), api.TF_DeleteTensor)
            for name, weight in plan.weights.items()
        }

    def run(self, feeds: Feeds, fetches: Sequence[str] = (), targets: Sequence[str] = ()) -> list[Array]:
        fed = {name: self._to_tensor(np.asarray(value)) for name, value in feeds.items()}
        inputs = self._weights | fed
        results = (c_void_p * len(fetches))()
        try:
            self._checked(
                self._api.TF_SessionRun,
                self._session,
                None,  # run options
                *(self._outputs(list(inputs)), _pointers(list(inputs.values())), len(inputs)),
                *(self._outputs(fetches), results, len(fetches)),
                *(_pointers([self._operation(name) for name in targets]), len(targets)),
                None,  # run metadata
            )
        finally:
            for tensor in fed.values():
                self._api.TF_DeleteTensor(tensor)
        return [self._take_array(tensor) for tensor in results if tensor]

    def _owned(self, handle: Handle, delete: Callable[[Handle], None]) -> Handle:
        self._cleanup.callback(delete, handle)
        return handle

    def _checked(
        self, function: Callable[..., Handle], *arguments: object, is_loading: bool = False
    ) -> Handle:
        """Call a function whose last argument is a status."""
        status = self._api.TF_NewStatus()
        try:
            result = function(*arguments, status)
            code = self._api.TF_GetCode(status)
            if code:
                message = self._api.TF_Message(status).decode(errors="replace")
                raise failure(code, message, is_loading=is_loading)
            return result
        finally:
            self._api.TF_DeleteStatus(status)

    def _import_graph(self, graph_def: bytes) -> None:
        api = self._api
        buffer = self._owned(api.TF_NewBufferFromString(graph_def, len(graph_def)), api.TF_DeleteBuffer)
        options = self._owned(api.TF_NewImportGraphDefOptions(), api.TF_DeleteImportGraphDefOptions)
        self._checked(api.TF_GraphImportGraphDef, self._graph, buffer, options)

    def _operation(self, name: str) -> Handle:
        operation: Handle | None = self._api.TF_GraphOperationByName(self._graph, name.encode())
        if operation is None:
            raise failure(UNKNOWN, f"it has no node named {name!r}")
        return operation

    def _outputs(self, tensors: Sequence[str]) -> ctypes.Array[_Output]:
        outputs = (_Output * len(tensors))()
        for place, tensor in enumerate(tensors):
            name, _, index = tensor.partition(":")
            outputs[place] = _Output(self._operation(name), int(index or 0))
        return outputs

    def _to_tensor(self, array: Array) -> Handle:
        api = self._api
        is_text = array.dtype.kind in "OSU"
        size = array.size * _STRING_BYTES if is_text else array.nbytes
        code = CODES[STRING if is_text else array.dtype]
        tensor: Handle = api.TF_AllocateTensor(code, (c_int64 * array.ndim)(*array.shape), array.ndim, size)
        address = api.TF_TensorData(tensor)
        if is_text:
            for index, item in enumerate(array.flat):
                text = item.encode() if isinstance(item, str) else bytes(item)
                element = address + index * _STRING_BYTES
                api.TF_StringInit(element)
                api.TF_StringCopy(element, text, len(text))
        elif size:
            _array_at(address, like=array)[...] = array
        return tensor

    def _take_array(self, tensor: Handle) -> Array:
        """Copy the tensor, and delete it."""
        api = self._api
        shape = [api.TF_Dim(tensor, axis) for axis in range(api.TF_NumDims(tensor))]
        array = np.empty(shape, DTYPES[api.TF_TensorType(tensor)])
        address = api.TF_TensorData(tensor)
        if array.dtype == STRING:
            for index in range(array.size):
                element = address + index * _STRING_BYTES
                text = ctypes.string_at(api.TF_StringGetDataPointer(element), api.TF_StringGetSize(element))
                array.flat[index] = text
        elif array.size:
            array[...] = _array_at(address, like=array)
        api.TF_DeleteTensor(tensor)
        return array


def _pointers(handles: Sequence[Handle]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(handles))(*handles)


def _array_at(address: int, like: Array) -> Array:
    """A view of the library's memory, with the type and shape of `like`."""
    memory = (ctypes.c_uint8 * like.nbytes).from_address(address)
    return np.ctypeslib.as_array(memory).view(like.dtype).reshape(like.shape)
