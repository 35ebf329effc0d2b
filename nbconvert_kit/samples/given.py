"""Reads samples as users have them: arrays, iterables, datasets, files and folders."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from nbconvert_kit.core.specs import Feeds, TensorSpec
from nbconvert_kit.core.text import listed, printable
from nbconvert_kit.samples.fitting import SampleError, fit_batch
from nbconvert_kit.samples.folders import ARRAY_FILES, PHOTO_FILES, files_in, local_path, read_arrays
from nbconvert_kit.samples.photos import Photos
from nbconvert_kit.samples.preparation import Settings, prepare, refuse_a_guess
from nbconvert_kit.samples.scaling import Statement
from nbconvert_kit.samples.stacks import Batch, Stacking, with_values

STREAM_LIMIT = 1000
"""Items taken from an iterable of unknown length, which may be endless."""

Layout = tuple[Sequence[TensorSpec], Callable[[Feeds], Feeds]]
"""Inputs that a sample may be meant for, and how such a sample becomes one for the reference."""


class Samples:
    """Yields feeds for the reference, one at a time. `notes` fills up with what was assumed."""

    def __init__(
        self,
        source: object,
        layouts: Sequence[Layout],
        stacking: Stacking | None = None,
        statement: Statement | None = None,
        *,
        may_guess: bool = True,
    ) -> None:
        """`may_guess` allows photos for a float input of which nobody says how it is scaled."""
        self._stacking = stacking
        self._statement = statement or Statement()
        self._may_guess = may_guess
        self._source = source
        self._layouts = layouts
        self._inputs = layouts[0][0]
        self.notes: dict[str, None] = {}

    def __iter__(self) -> Iterator[Feeds]:
        is_empty = True
        is_listed = isinstance(self._source, list | tuple)
        for label, item in self._items():
            is_empty = False
            try:
                for feeds in self._fitted(item):
                    yield from self._stacking.calls(feeds, is_listed=is_listed) if self._stacking else [feeds]
            except SampleError as error:
                raise SampleError(f"{label}: {error}" if label else str(error)) from None
        if is_empty:
            raise SampleError("`samples` is empty. If it is a generator, it may have been used up already.")

    def _fitted(self, item: object) -> list[Feeds]:
        failures = []
        for specs, to_reference in self._layouts:
            try:
                fitted = list(fit_batch(specs, item, self._statement.quantization))
            except SampleError as error:
                failures.append(error)
                continue
            if isinstance(item, Mapping) and len(item) > len(specs):
                used = listed(repr(spec.name) for spec in specs)
                self.notes[f"Of each sample, only {used} was used."] = None
            if isinstance(item, Batch) and len(fitted) == 1 and not isinstance(fitted[0], Batch):
                fitted = [with_values(item, fitted[0])]  # it has been read once before, as in a sweep
            return [with_values(feeds, to_reference(_copied(feeds))) for feeds in fitted]
        raise failures[0]

    def _items(self) -> Iterator[tuple[str, object]]:
        source = self._source
        if callable(source) and not isinstance(source, Iterable):
            source = _called(source)
        if isinstance(source, Photos):
            self.notes |= dict.fromkeys(source.notes)
            for file in source.files:
                yield printable(file.name), self._read_photo(file, source.settings)
        elif isinstance(source, str | PathLike):
            files, notes = files_in(local_path(source), ARRAY_FILES + PHOTO_FILES)
            self.notes |= dict.fromkeys(notes)
            for file in files:
                yield printable(file.name), self._read(file)
        elif isinstance(source, Mapping) or hasattr(source, "__array__") or self._is_one_tuple(source):
            yield "", source
        elif _is_collection(source):
            for index, item in enumerate(self._limited(source)):
                if isinstance(item, str | PathLike):
                    item = self._read(local_path(item))
                yield f"Sample {index}", item
        else:
            raise SampleError(
                f"`samples` can't be of type {type(source).__name__}. Give a dict of arrays by input name, "
                "an iterable of them, or a folder of images or .npy or .npz files."
            )

    def _is_one_tuple(self, source: object) -> bool:
        """Whether it has one array for each of several inputs, and so is one sample."""
        if not isinstance(source, tuple | list) or len(self._inputs) < 2:
            return False
        return len(source) == len(self._inputs) and all(hasattr(value, "__array__") for value in source)

    def _limited(self, source: Any) -> Iterator[object]:
        length = None
        with suppress(TypeError):  # datasets have __len__ even when they are endless
            length = len(source) if isinstance(source, Sized) else None
        items = iter(source)
        yield from islice(items, STREAM_LIMIT if length is None else length)
        if length is None and next(items, None) is not None:
            self.notes[f"Only the first {STREAM_LIMIT:,} items of `samples` were used."] = None

    def _read_photo(self, file: Path, settings: Settings) -> object:
        sample, note = prepare(file, self._inputs, settings, self._statement)
        self.notes[note] = None
        return sample

    def _read(self, file: Path) -> object:
        if file.suffix.lower() not in ARRAY_FILES:
            if not self._may_guess:
                refuse_a_guess(self._inputs, self._statement, self._source)
            return self._read_photo(file, Settings())
        arrays = read_arrays(file)
        if not isinstance(arrays, dict):
            return arrays
        is_unnamed = all(name.startswith("arr_") for name in arrays)
        if is_unnamed or len(arrays) == len(self._inputs) == 1:
            return tuple(arrays.values())
        return arrays


def _called(function: Callable[[], object]) -> object:
    """A representative dataset, as TFLiteConverter takes it."""
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        raise SampleError(
            "A function given as `samples` must take no arguments, and yield the samples."
        ) from None
    return function()


def _copied(feeds: Feeds) -> Feeds:
    """The arrays are the user's, who may change them later, as a generator that refills its buffer does."""
    return {name: array.copy() for name, array in feeds.items()}


def _is_collection(source: object) -> bool:
    """A torch Dataset can be indexed, but has no iterator."""
    return not isinstance(source, bytes) and (isinstance(source, Iterable) or hasattr(source, "__getitem__"))
