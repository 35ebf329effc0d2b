"""Unpacks zip, tar and compressed files into a private folder. Only plain files come out."""

import bz2
import gzip
import io
import lzma
import posixpath
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, cast

from nbconvert_kit.core import limits
from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import first_bytes
from nbconvert_kit.sources.intake import Intake
from nbconvert_kit.sources.parts import is_litter
from nbconvert_kit.sources.unsupported_files import MODEL_SUFFIXES

LONGEST_LINK = 4096
ALWAYS_UNPACKED_BYTES = 10**9
"""Up to here, an archive may be compressed by any factor."""
ZIP_ENCRYPTED_FLAG = 1
Members = Iterator[tuple[str, IO[bytes]]]
_COMPRESSIONS: dict[bytes, Callable[[Path], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def unpack(path: Path, label: str) -> Blob | None:
    """None if `path` is no archive."""
    members = _members(path, label)
    if members is None:
        return None
    intake = Intake(label, max(ALWAYS_UNPACKED_BYTES, path.stat().st_size * limits.MAX_COMPRESSION))
    for name, content in members:
        with content:
            if not any(map(is_litter, PurePosixPath(name).parts)):
                intake.add(name.lstrip("/"), content)  # as tar and unzip do
    return intake.folder


def _members(path: Path, label: str) -> Members | None:
    head = first_bytes(path, 8)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zipped(path, label)
    if tarfile.is_tarfile(path):
        return _tarred(path, label)
    for magic, decompress in _COMPRESSIONS.items():
        if head.startswith(magic):
            return iter([(path.stem, cast(IO[bytes], decompress(path)))])
    return None


def _zipped(path: Path, label: str) -> Members:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.flag_bits & ZIP_ENCRYPTED_FLAG:
                raise ModelError(f"{label} is protected by a password. Unpack it first.")
            name = target = member.filename
            if stat.S_ISLNK(member.external_attr >> 16) and member.file_size < LONGEST_LINK:
                target = posixpath.normpath(posixpath.join(name, "..", archive.read(member).decode()))
            try:
                if not name.endswith(("/", "\\")):
                    yield name, archive.open(target)
            except KeyError:
                _refuse_link(label, name, target)


def _tarred(path: Path, label: str) -> Members:
    with tarfile.open(path) as archive:
        for member in archive:
            try:
                content = archive.extractfile(member)  # follows links among the members, never to the disk
            except KeyError:
                _refuse_link(label, member.name, member.linkname)
                continue
            if content is not None:
                yield member.name, content


def _refuse_link(label: str, name: str, target: str) -> None:
    """Links that are no model, such as those of a virtual environment, are passed over."""
    if PurePosixPath(name).suffix.lower() in MODEL_SUFFIXES:
        raise ModelError(
            f"{label} holds {name!r}, a link to {target!r} outside the archive. "
            "Pack it again with the files themselves, as `tar --dereference` does."
        ) from None
