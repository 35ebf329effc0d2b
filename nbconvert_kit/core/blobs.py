"""Private, immutable files that back every Model.

Weights are mapped from them and workers open them by path, so nothing large is copied between
processes, and what the user later does to the original file can't change a Model.

A blob is written during one public call, and sealed when that call ends: its files become read-only,
and are held open, so that they can be put back if a cleaner of temporary files or a parent process
deletes them.
"""

from __future__ import annotations

import mmap
import os
import shutil
import stat
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nbconvert_kit.core import progress, system
from nbconvert_kit.core.context import assigned
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.spool import Spool, remove

ALIGNMENT = 64
CHUNK_BYTES = 1 << 22
RELEASED_BYTES = 1 << 20
_CACHED_ELEMENTS = 2**16
_FAR_STRIDE_BYTES = 256
_COLUMNS = 16
# Most descriptors are left to the user. On Windows an open file could not be deleted with its blob.
MAX_HELD_FILES = os.sysconf("SC_OPEN_MAX") // 4 if system.IS_POSIX else 0

Descriptors = dict[str, int | None]
"""The files of a sealed blob by their paths inside it, each with its descriptor if it is held open."""


class Blob:
    """A file or folder that is written once, then only read, and deleted with this object."""

    def __init__(self, suffix: str = "", *, name: str | None = None, is_scratch: bool = False) -> None:
        """Reserve a path; the caller or a worker then writes it. Scratch is never sealed, nor in a Model."""
        self.name = name or uuid.uuid4().hex + suffix
        self.is_scratch = is_scratch
        self._descriptors: Descriptors = {}
        self._is_lost = False
        weakref.finalize(self, _STORE.discard, self.name, self._descriptors)
        _STORE.blobs[self.name] = self
        unsealed = _unsealed.get()
        if unsealed is not None and not is_scratch:
            unsealed.append(self.name)

    @classmethod
    def copy_of(cls, source: Path, suffix: str = "") -> Blob:
        blob = cls(suffix)
        # What was unpacked or downloaded is private already, and is dropped when loading ends.
        _copy(source, blob.path, _link if _STORE.is_scratch(source) else shutil.copyfile)
        return blob

    @classmethod
    def holding(cls, content: bytes | memoryview, suffix: str = "") -> Blob:
        blob = cls(suffix)
        blob.path.write_bytes(content)
        return blob

    @classmethod
    def empty_folder(cls, *, is_scratch: bool = False) -> Blob:
        blob = cls(is_scratch=is_scratch)
        blob.path.mkdir()
        return blob

    @property
    def path(self) -> Path:
        """All blobs lie in one folder, which differs in a forked child: keep the blob, not its path."""
        path = _STORE.folder() / self.name
        if self._is_lost:
            raise ModelError(
                f"This model's temporary files in {path.parent} were deleted, most likely by a cleaner "
                "of old files. Make it again: `model.history.code` has the lines."
            )
        return path

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in _files(self.path))

    def view(self) -> memoryview:
        return mapped(self.path)

    def copy_to(self, path: Path) -> None:
        self.restore(_STORE.folder())
        _copy(self.path, path, shutil.copyfile)

    def link_to(self, path: Path) -> None:
        """Like `copy_to`, for a temporary copy that nothing writes to."""
        self.restore(_STORE.folder())
        _copy(self.path, path, _link)

    def seal(self) -> None:
        root = self.path
        for file in _files(root):
            if system.IS_POSIX:  # Windows refuses to delete a read-only file
                file.chmod(stat.S_IRUSR)
            self._descriptors[file.relative_to(root).as_posix()] = _STORE.hold(file)

    def restore(self, folder: Path, inherited: Path | None = None) -> None:
        """Put back what is missing from `folder`, taking it from the parent's folder or the open files."""
        if inherited and not self.is_scratch:
            with suppress(FileNotFoundError):
                _copy(inherited / self.name, folder / self.name, _link)
        files = {folder / self.name / relative: held for relative, held in self._descriptors.items()}
        for file, descriptor in files.items():
            if descriptor is not None and not file.exists():
                with suppress(OSError):  # on a full disk, only this blob is lost
                    _write(file, _mapped_descriptor(descriptor))
        self._is_lost = not all(file.exists() for file in files)

    def __reduce__(self) -> tuple[Callable[..., Blob], tuple[str, dict[str, bytes]]]:
        self.restore(_STORE.folder())
        root = self.path
        contents = {file.relative_to(root).as_posix(): file.read_bytes() for file in _files(root)}
        return _unpickled, (self.name, contents)


class _Store:
    """The blobs of this process, and the folder that they lie in."""

    def __init__(self) -> None:
        self.blobs: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._spool: Spool | None = None
        self._held: set[int] = set()
        self._reset_lock()
        system.after_fork(self._reset_lock)

    def _reset_lock(self) -> None:
        self.lock = threading.RLock()

    def folder(self) -> Path:
        """With every blob in it: a forked child gets its own folder, and a cleaned one is filled again."""
        with self.lock:
            if self._spool is None:
                self._spool = Spool()
            elif self._spool.is_inherited:
                inherited, self._spool = self._spool, Spool()
                self._restore(self._spool.folder, inherited.folder)
            elif self._spool.was_cleaned:
                self._spool.reopen()
                self._restore(self._spool.folder)
            return self._spool.folder

    def _restore(self, folder: Path, inherited: Path | None = None) -> None:
        for blob in list(self.blobs.values()):
            blob.restore(folder, inherited)

    def is_scratch(self, path: Path) -> bool:
        folder = self.folder()
        if not path.is_relative_to(folder):
            return False
        blob = self.blobs.get(path.relative_to(folder).parts[0])
        return blob is not None and blob.is_scratch

    def hold(self, file: Path) -> int | None:
        if len(self._held) >= MAX_HELD_FILES:
            return None
        descriptor = os.open(file, os.O_RDONLY)
        self._held.add(descriptor)
        return descriptor

    def discard(self, name: str, descriptors: Descriptors) -> None:
        for descriptor in descriptors.values():
            if descriptor is not None:
                self._held.remove(descriptor)
                os.close(descriptor)
        if self._spool and not self._spool.is_inherited:
            remove(self._spool.folder / name)


_STORE = _Store()
_unsealed: ContextVar[list[str] | None] = ContextVar("unsealed", default=None)


@contextmanager
def sealing() -> Iterator[None]:
    """At the end of the outermost such block, seal the blobs that were made in it and are still in use."""
    if _unsealed.get() is not None:
        yield
        return
    names: list[str] = []
    if _STORE.blobs:
        _STORE.folder()  # puts deleted files back, even if the block only uses paths that it has kept
    with assigned(_unsealed, names):
        yield
    for name in names:
        blob = _STORE.blobs.get(name)
        if blob is not None:
            blob.seal()


def mapped(path: Path) -> memoryview:
    """The file's bytes, mapped for as long as the view or an array over it lives."""
    with path.open("rb") as file:
        return _mapped_descriptor(file.fileno())


def append(file: BinaryIO, content: Array | bytes | memoryview) -> int:
    """Write at the file's end, aligned so that it can be mapped as an array. Returns the offset."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.write(contiguous(content).data if isinstance(content, np.ndarray) else content)
    return offset


def contiguous(array: Array) -> Array:
    """A large transposed matrix is copied a few columns at a time, so that its rows stay in the cache."""
    if array.size < _CACHED_ELEMENTS or array.strides[-1] < _FAR_STRIDE_BYTES:
        return np.ascontiguousarray(array)
    result = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[-1], _COLUMNS):
        result[..., start : start + _COLUMNS] = array[..., start : start + _COLUMNS]
    return result


def release(array: Array) -> None:
    """If a large array is mapped from a blob, give back the pages that were read. It stays readable."""
    if array.nbytes < RELEASED_BYTES or not hasattr(mmap, "MADV_DONTNEED"):
        return
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    # A writable map has no file behind it, and would lose its contents.
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)


def _mapped_descriptor(descriptor: int) -> memoryview:
    if not os.fstat(descriptor).st_size:
        return memoryview(b"")
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))


def _files(path: Path) -> list[Path]:
    entries = path.rglob("*") if path.is_dir() else [path]
    return [entry for entry in entries if entry.is_file()]


def _write(path: Path, content: bytes | memoryview) -> None:
    """Whole or not at all, so that a full disk leaves nothing that passes for the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.write_bytes(content)
    except BaseException:
        remove(path)
        raise


def _copy(source: Path, destination: Path, copy_file: Callable[[Path, Path], object]) -> None:
    progress.checkpoint()
    if not source.is_dir():
        copy_file(source, destination)
        return
    destination.mkdir()  # not copytree, which would carry over read-only modes
    for entry in source.iterdir():
        if entry.is_file() or entry.is_dir():
            _copy(entry, destination / entry.name, copy_file)


def _link(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def _unpickled(name: str, contents: dict[str, bytes]) -> Blob:
    # The name is kept because ONNX graphs refer to their weight blobs by it.
    with _STORE.lock, sealing():
        blob = _STORE.blobs.get(name)
        if blob is None:
            blob = Blob(name=name)
            for relative, content in contents.items():
                _write(blob.path / relative, content)
        return blob
