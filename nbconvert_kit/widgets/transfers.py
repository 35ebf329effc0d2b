"""Files on their way between the browser and the server, in pieces that Jupyter's socket takes."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.text import counted
from nbconvert_kit.widgets.files import stem
from nbconvert_kit.widgets.messages import Message

UPLOADS = Path("uploads")
PIECE_BYTES = 1 << 20
"""As in `transfers.js`. Cancel waits behind at most one piece."""


class Upload:
    """One file, or several of one model. They appear in `uploads/` when whole, and replace nothing."""

    def __init__(self, names: Sequence[str], size: int) -> None:
        self._names = [Path(name).name for name in names]
        if len(set(self._names)) < len(names) or {"", ".."} & set(self._names):
            raise ModelError("Each uploaded file needs a name of its own. Pack them as a zip instead.")
        self.title = f"Uploading {self._names[0] if len(names) == 1 else counted(len(names), 'file')}"
        self.size = size
        self.bytes_done = 0
        UPLOADS.mkdir(exist_ok=True)
        self._temporary = tempfile.TemporaryDirectory(prefix=".", dir=UPLOADS.absolute())
        self._folder = Path(self._temporary.name, "files")
        self._folder.mkdir()
        for name in self._names:
            (self._folder / name).touch()

    def append(self, index: int, piece: bytes) -> None:
        with (self._folder / self._names[index]).open("ab") as file:
            self.bytes_done += file.write(piece)

    def finish(self, folder_name: str = "") -> Path:
        """The file or, if there are several, their new folder, by default named after the first."""
        first = self._names[0]
        with self._temporary:
            if len(self._names) == 1:
                return (self._folder / first).rename(_unused(UPLOADS / first))
            return self._folder.rename(_unused(UPLOADS / (folder_name or stem(first))))

    def close(self) -> None:
        self._temporary.cleanup()


def _unused(path: Path) -> Path:
    """`path` or, if that is taken, the same with a number."""
    start, dot, suffixes = path.name.partition(".")
    numbered = (path.with_name(f"{start}-{number}{dot}{suffixes}") for number in itertools.count(2))
    return next(choice for choice in itertools.chain([path], numbered) if not os.path.lexists(choice))


class Download:
    """What is written into `folder`: as it is if that is one file, and else as a zip."""

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name, "files")
        self.name = self.title = ""
        self.size = self.bytes_done = 0
        self.outcome: Message | None = None
        """What to say once the last piece has gone."""

    def pack(self, name: str) -> None:
        [self._file, *others] = self.folder.iterdir()
        if others or self._file.is_dir():
            self._file = Path(shutil.make_archive(str(self.folder), "zip", self.folder))
            name += ".zip"
        self.name = name
        self.title = f"Downloading {name}"
        self.size = self._file.stat().st_size

    def next_piece(self) -> bytes:
        with self._file.open("rb") as file:
            file.seek(self.bytes_done)
            piece = file.read(PIECE_BYTES)
        self.bytes_done += len(piece)
        return piece

    def close(self) -> None:
        self._temporary.cleanup()
