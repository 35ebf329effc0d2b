"""The constants of an ML Program as arrays. Those stored quantized, as a palette or sparse are expanded.

Each function is the operator `constexpr_<its name>`, and has that operator's parameters.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.coreml import values
from nbconvert_kit.formats.coreml.proto import Message
from nbconvert_kit.hub.quantized.weights import KnownWeight, signed


def affine_dequantize(quantized_data: Array, zero_point: Array, scale: Array, axis: Array) -> Array:
    along_axis = [1] * quantized_data.ndim
    along_axis[int(axis)] = -1
    return blockwise_shift_scale(quantized_data, scale.reshape(along_axis), zero_point.reshape(along_axis))


def blockwise_shift_scale(data: Array, scale: Array, offset: Array | None = None) -> Array:
    weights = data.astype(np.float32)
    if offset is not None:
        weights -= _repeat_blocks(offset, data.shape)
    weights *= _repeat_blocks(scale, data.shape)
    return weights.astype(scale.dtype, copy=False)


def _repeat_blocks(blocks: Array, shape: tuple[int, ...]) -> Array:
    """One value for each block, repeated until it broadcasts to `shape`."""
    for axis, (count, size) in enumerate(zip(blocks.shape, shape, strict=True)):
        if 1 < count < size:
            blocks = np.repeat(blocks, size // count, axis)
    return blocks


def lut_to_dense(
    indices: Array, lut: Array, shape: Array | None = None, vector_axis: Array | None = None
) -> Array:
    if shape is not None:  # before iOS 18: one palette, and packed indices
        bits = lut.size.bit_length() - 1
        return lut[values.unpacked(indices, bits, math.prod(shape.tolist()))].reshape(shape)
    *groups, entries, width = lut.shape
    palette = _repeat_blocks(np.arange(math.prod(groups)).reshape(groups), indices.shape)
    vectors = lut.reshape(-1, entries, width)[palette, indices]
    axis = 0 if vector_axis is None else int(vector_axis) % indices.ndim
    return np.moveaxis(vectors, -1, axis + 1).reshape(*indices.shape[:axis], -1, *indices.shape[axis + 1 :])


def sparse_to_dense(nonzero_data: Array, mask: Array, shape: Array | None = None) -> Array:
    if shape is not None:  # before iOS 18: a packed mask
        mask = values.unpacked(mask, 1, math.prod(shape.tolist())).reshape(shape)
    dense = np.zeros(mask.shape, nonzero_data.dtype)
    dense[mask != 0] = nonzero_data
    return dense


def lut_to_sparse(
    indices_mask: Array, indices_nonzero_data: Array, lut: Array, vector_axis: Array | None = None
) -> list[Array]:
    dense = lut_to_dense(sparse_to_dense(indices_nonzero_data, indices_mask), lut, None, vector_axis)
    mask = np.repeat(indices_mask, lut.shape[-1], 0 if vector_axis is None else int(vector_axis))
    return [mask, dense[mask != 0]]


def sparse_blockwise_shift_scale(
    data_mask: Array, nonzero_data: Array, scale: Array, offset: Array | None = None
) -> list[Array]:
    dense = blockwise_shift_scale(sparse_to_dense(nonzero_data, data_mask), scale, offset)
    return [data_mask, dense[data_mask != 0]]


def cast(source_val: Array, output_dtype: Array) -> Array:
    """Always from float16 to float32, which readers do with every float16 constant anyway."""
    return source_val


CONSTANT_OPERATORS: dict[str, Callable[..., Array | list[Array]]] = {
    "const": lambda val: val,
    "constexpr_affine_dequantize": affine_dequantize,
    "constexpr_blockwise_shift_scale": blockwise_shift_scale,
    "constexpr_cast": cast,
    "constexpr_lut_to_dense": lut_to_dense,
    "constexpr_lut_to_sparse": lut_to_sparse,
    "constexpr_sparse_blockwise_shift_scale": sparse_blockwise_shift_scale,
    "constexpr_sparse_to_dense": sparse_to_dense,
}
_QUANTIZED = ("constexpr_affine_dequantize", "constexpr_blockwise_shift_scale")


def _arguments(
    operation: Message, earlier: Callable[[str], Array], files: Mapping[str, memoryview]
) -> dict[str, Array]:
    arguments = {key: values.array_of(value, files) for key, value in values.literals(operation)}
    for key, argument in operation.inputs.items():
        if key not in arguments:
            arguments[key] = earlier(argument.arguments[0].name)
    return arguments


def evaluate(
    operation: Message,
    earlier: Callable[[str], Array],
    files: Mapping[str, memoryview],
    *,
    widen: bool = False,
) -> list[Array]:
    """The results of a constant operator. `earlier` gives those of the constants that it reads.

    With `widen`, quantized weights are expanded in float32, where they lie exactly on their steps.
    """
    arguments = _arguments(operation, earlier, files)
    if widen and operation.type in _QUANTIZED:
        arguments["scale"] = arguments["scale"].astype(np.float32)
    results = CONSTANT_OPERATORS[operation.type](**arguments)
    return results if isinstance(results, list) else [results]


class Constants:
    """A program's constants by name, each read when it is asked for."""

    def __init__(self, block: Message, files: Mapping[str, memoryview]) -> None:
        self._files = files
        self._makers: dict[str, tuple[Message, int]] = {}
        for operation in values.all_operations(block):
            if operation.type in CONSTANT_OPERATORS:
                for index, result in enumerate(operation.outputs):
                    self._makers[result.name] = operation, index

    def __getitem__(self, name: str) -> Array:
        operation, index = self._makers[name]
        return np.asarray(evaluate(operation, self.__getitem__, self._files)[index])

    def quantized(self) -> Iterator[KnownWeight]:
        """Those that are integers with one scale, one for each channel, or blocks along one axis."""
        for name, (operation, _) in self._makers.items():
            if operation.type in _QUANTIZED:
                arguments = _arguments(operation, self.__getitem__, self._files)
                integers = arguments.get("quantized_data", arguments.get("data"))
                assert integers is not None
                steps = _steps_of(arguments, integers.shape)
                if steps and integers.dtype.kind in "iu":
                    yield KnownWeight(name, integers.size, signed(steps, integers))


def _steps_of(arguments: Mapping[str, Array], shape: tuple[int, ...]) -> Quantization | None:
    zero_point = arguments.get("zero_point", arguments.get("offset", np.zeros((), np.int8)))
    scale, zero_point = np.broadcast_arrays(arguments["scale"], zero_point)
    if scale.size == max(scale.shape, default=1) and (scale.size == 1 or scale.size in shape):
        return Quantization(scale.ravel(), zero_point.ravel())
    blocked = [axis for axis, size in enumerate(shape) if scale.shape[axis] < size]
    if len(blocked) != 1:
        return None
    [axis] = blocked
    return Quantization(scale, zero_point, axis, shape[axis] // scale.shape[axis])
