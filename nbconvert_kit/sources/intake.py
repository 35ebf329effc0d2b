"""A private folder that streams are written into, within the limits."""

import math
from pathlib import Path
from typing import IO

from nbconvert_kit.core import limits, progress
from nbconvert_kit.core.blobs import CHUNK_BYTES, Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import inside
from nbconvert_kit.core.text import byte_size


class Intake:
    def __init__(self, label: str, byte_limit: float = math.inf) -> None:
        self.folder = Blob.empty_folder(is_scratch=True)
        self._label = label
        self._byte_limit = min(byte_limit, limits.MAX_UNPACKED_BYTES)
        self._bytes = self._files = 0

    def add(self, name: str, content: IO[bytes]) -> Path:
        try:
            path = inside(self.folder.path, name)
        except ModelError:
            raise ModelError(
                f"{self._label} holds {name!r}, which would land outside its folder. "
                "Pack it again with relative paths."
            ) from None
        self._files += 1
        if self._files > limits.MAX_FILES:
            raise self._over_limit(f"{limits.MAX_FILES:,} files")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            while chunk := content.read(CHUNK_BYTES):
                progress.checkpoint()
                self._bytes += file.write(chunk)
                if self._bytes > self._byte_limit:
                    raise self._over_limit(byte_size(self._byte_limit))
        return path

    def _over_limit(self, limit: str) -> ModelError:
        return ModelError(
            f"{self._label} holds over {limit}, which is the limit for it. "
            "Unpack or download the model yourself, and load it from the disk."
        )
