"""Source code and its weights as two files, and how to tell whether either has been changed since."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import google_crc32c

from nbconvert_kit.core.blobs import CHUNK_BYTES, Blob
from nbconvert_kit.core.specs import Array

SUFFIX = ".py"
_STAMP = "# nbconvert-kit replaces this file only while these checksums hold: {} {}\n"
_STAMPED = re.compile("(.*)" + _STAMP.format(r"(\w{8})", r"(\w{8})"), re.DOTALL)


class Draft(NamedTuple):
    """Code, and the weights that are yet to be written."""

    text: str
    weights: Mapping[str, Array]


@dataclass(frozen=True)
class SourceCode:
    text: str
    weights: Blob
    """The code finds it by its own name, with this blob's suffix."""

    @property
    def size(self) -> int:
        return len(self.text) + self.weights.size

    def save(self, path: Path) -> None:
        self.weights.copy_to(path.with_suffix(self.weights.path.suffix))
        body = f"{self.text}\n\n"
        stamp = _STAMP.format(_text_checksum(body), file_checksum(self.weights.path))
        path.write_text(body + stamp, "utf-8", newline="\n")


def _text_checksum(text: str) -> str:
    return f"{google_crc32c.value(text.encode()):08x}"


def file_checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum = google_crc32c.extend(checksum, chunk)
    return f"{checksum:08x}"


def weights_checksum(script: Path) -> str | None:
    """Of the weights that were saved with this code. None unless we wrote it, and it is as we left it."""
    found = _STAMPED.fullmatch(script.read_text("utf-8", errors="replace"))
    return found[3] if found and _text_checksum(found[1]) == found[2] else None
