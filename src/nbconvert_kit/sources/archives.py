"""Unpacks zip, tar and compressed files into a private folder. Only plain files come out."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from nbconvert_kit.core import limits
from nbconvert_kit.core.blob import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.sources.intake import Intake
from nbconvert_kit.sources.locate import is_litter

Members = Iterator[tuple[str, IO[bytes]]]
_COMPRESSIONS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def unpack(path: Path, label: str) -> Blob | None:
    """None if `path` is no archive."""
    if (members := _members(path, label)) is None:
        return None
    intake = Intake(label, max(10**9, path.stat().st_size * limits.MAX_COMPRESSION))
    for name, content in members:
        with content:
            if not any(map(is_litter, PurePosixPath(name).parts)):
                intake.add(name, content)
    return intake.folder


def _members(path: Path, label: str) -> Members | None:
    with path.open("rb") as file:
        head = file.read(8)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zipped(path, label)
    if tarfile.is_tarfile(path):
        return _tarred(path, label)
    for magic, decompress in _COMPRESSIONS.items():
        if head.startswith(magic):
            return iter([(path.stem, decompress(path))])
    return None


def _zipped(path: Path, label: str) -> Members:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.flag_bits & 1:
                raise ModelError(f"{label} is protected by a password. Unpack it first.")
            if not member.filename.endswith(("/", "\\")):
                yield member.filename, archive.open(member)


def _tarred(path: Path, label: str) -> Members:
    with tarfile.open(path) as archive:
        for member in archive:
            try:
                content = archive.extractfile(member)  # follows links among the members, never to the disk
            except KeyError:
                raise ModelError(
                    f"{label} holds {member.name!r}, a link to {member.linkname!r} outside the archive. "
                    "Pack it again with `tar --dereference`."
                ) from None
            if content is not None:
                yield member.name, content
