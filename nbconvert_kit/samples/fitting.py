"""Turns one sample, as a user has it, into the arrays that a model takes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nbconvert_kit.core import limits
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.names import spelling
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array, Feeds, Size, TensorSpec, as_array
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.samples.stacks import Batch


class SampleError(ModelError):
    """The user's samples are at fault, not a model."""


def fit(specs: Sequence[TensorSpec], sample: object) -> Feeds:
    """A dict by input name, a sequence in input order, or a bare array for the only input."""
    values = _by_name(specs, sample)
    unknown = values.keys() - {spec.name for spec in specs}
    if unknown:
        raise SampleError(
            f"The model has no input named {listed(map(repr, sorted(unknown)))}. {_takes(specs)}"
        )
    return {spec.name: _shaped(spec, _typed(spec, values[spec.name])) for spec in specs}


def fit_batch(
    specs: Sequence[TensorSpec], sample: object, quantization: Mapping[str, Quantization]
) -> Iterator[Feeds]:
    """As `fit`, but labels beside the inputs are ignored, and a stack of samples is taken apart.

    A quantized input may be given as the real numbers that its integers stand for.
    """
    if isinstance(sample, tuple | list) and len(sample) > 1 and _is_labelled(specs, sample):
        sample = sample[0]
    values = _by_name(specs, sample)
    arrays = {spec.name: _typed(spec, values[spec.name], quantization.get(spec.name)) for spec in specs}
    if arrays and all(array.shape[:1] == (0,) for array in arrays.values()):
        raise SampleError(f"The arrays are empty, so they hold no sample. {_takes(specs)}")
    pieces = {spec.name: _unstacked(spec, arrays[spec.name]) for spec in specs}
    counts = {len(parts) for parts in pieces.values()} - {1}
    if len(counts) > 1:
        raise SampleError(f"The inputs hold different numbers of samples: {listed(sorted(counts))}.")
    rows, size = _rows_and_batch_size(specs, arrays)
    for index in range(max(counts, default=1)):
        feeds = {}
        for spec in specs:
            parts = pieces[spec.name]
            feeds[spec.name] = _shaped(spec, parts[index] if len(parts) > 1 else parts[0])
        yield Batch(feeds, min(size, rows - index * size), size) if size > 1 else feeds


def _rows_and_batch_size(specs: Sequence[TensorSpec], arrays: Feeds) -> tuple[int, int]:
    """Of a stack that is cut into batches of a fixed size; 1 and 1 if there is none."""
    for spec in specs:
        size = _batch_size_for(spec, arrays[spec.name])
        if size:
            return len(arrays[spec.name]), size
    return 1, 1


def _batch_size_for(spec: TensorSpec, array: Array) -> int:
    """0 unless the array fits the input in all but its number of rows."""
    if not spec.shape or not array.size or not array.ndim or matches(spec.shape, array.shape):
        return 0
    size = spec.shape[0]
    return size if isinstance(size, int) and matches(spec.shape[1:], array.shape[1:]) else 0


def matches(declared: tuple[Size, ...] | None, shape: tuple[Size, ...] | None) -> bool:
    """Whether one tensor could have both shapes."""
    if declared is None or shape is None:
        return True
    if len(declared) != len(shape):
        return False
    for wanted, size in zip(declared, shape, strict=True):
        if isinstance(wanted, int) and isinstance(size, int) and wanted != size:
            return False
    return True


def _is_labelled(specs: Sequence[TensorSpec], sample: Sequence[object]) -> bool:
    if len(specs) == 1:
        return hasattr(sample[0], "shape") or isinstance(sample[0], Mapping)
    return isinstance(sample[0], Mapping | tuple) and len(sample[0]) >= len(specs)


def _by_name(specs: Sequence[TensorSpec], sample: object) -> dict[str, object]:
    names = [spec.name for spec in specs]
    if isinstance(sample, Mapping):
        values = {spelling(str(key), names) or str(key): value for key, value in sample.items()}
        missing = [name for name in names if name not in values]
        if missing:
            given = f"; it has {listed(map(repr, values))}" if values else ""
            raise SampleError(f"The sample lacks {listed(map(repr, missing))}{given}. {_takes(specs)}")
        return values
    if len(names) == 1:
        if isinstance(sample, tuple | list) and len(sample) == 1 and hasattr(sample[0], "shape"):
            sample = sample[0]
        return {names[0]: sample}
    if isinstance(sample, tuple | list) and len(sample) in (len(names), len(names) + 1):
        return dict(zip(names, sample, strict=False))
    raise SampleError(f"Give a dict with {counted(len(names), 'array')}, by input name. {_takes(specs)}")


def _takes(specs: Sequence[TensorSpec]) -> str:
    return f"It takes {listed(specs, 12)}." if specs else "It takes no inputs."


def _typed(spec: TensorSpec, value: object, quantization: Quantization | None = None) -> Array:
    try:
        array = as_array(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SampleError(f"The value for {spec.name!r} is no array ({error}). Expected {spec}.") from error
    if spec.dtype is None or array.dtype == spec.dtype:
        return array
    if spec.dtype.kind in "OSU":
        return array.astype(object)
    if array.dtype.kind not in "biuf" + spec.dtype.kind:
        raise SampleError(f"The value for {spec.name!r} holds no real numbers. Expected {spec}.")
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
    if spec.dtype.kind in "biu" and not np.array_equal(converted, array):
        if quantization and array.dtype.kind == "f":
            return np.asarray(quantization.quantize(array, spec.dtype))
        raise SampleError(
            f"The values for {spec.name!r} ({array.dtype}, from {array.min():g} to {array.max():g}) "
            f"can't be held in {spec.dtype}. Expected {spec}."
        )
    return converted


def _unstacked(spec: TensorSpec, array: Array) -> Sequence[Array]:
    if not spec.shape or matches(spec.shape, array.shape) or not array.size:
        return [array]
    if array.ndim and matches(spec.shape, array.shape[1:]):
        return list(array)
    batch = _batch_size_for(spec, array)
    if batch > 0:
        limits.check_filled(spec.name, (batch, *array.shape[1:]))
        starts = range(0, len(array), batch)  # the last batch is filled up from the start
        return [array.take(range(start, start + batch), 0, mode="wrap") for start in starts]
    return [array]


def _shaped(spec: TensorSpec, array: Array) -> Array:
    if spec.shape is None or matches(spec.shape, array.shape):
        return array
    if array.size == 1 and spec.shape in ((), (1,)):
        return array.reshape((1,) * len(spec.shape))
    if matches(spec.shape, (1, *array.shape)):
        return array[None]
    raise SampleError(
        f"{spec.name!r} has shape {list(array.shape)}, but the model takes {spec.type_text}."
        + _layout_advice(spec.shape, array)
    )


def _layout_advice(declared: tuple[Size, ...], array: Array) -> str:
    skipped = len(declared) - array.ndim  # 1 if the batch axis is missing too
    if skipped not in (0, 1) or len(declared) < 3:
        return ""
    shape = (1,) * skipped + array.shape
    channel = 1 - skipped
    if matches(declared[1:], (shape[-1], *shape[1:-1])):
        return (
            f" It looks channels-last, and the model is channels-first: pass np.moveaxis(x, -1, {channel})."
        )
    if matches(declared[1:], (*shape[2:], shape[1])):
        return (
            f" It looks channels-first, and the model is channels-last: pass np.moveaxis(x, {channel}, -1)."
        )
    return ""
