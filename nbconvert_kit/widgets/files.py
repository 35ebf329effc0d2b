"""The server's files that the workbench lists, and the names that it suggests for new ones."""

import os
from dataclasses import dataclass
from pathlib import Path

from nbconvert_kit.formats import registry

PAGE = 100
_SUFFIXES = {"tensorflow": "", "torch": ".py"}
"""Where the usual way to save a model is not its format's first suffix. A SavedModel is a plain folder."""


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int | None
    """None for a folder."""


@dataclass(frozen=True)
class Listing:
    """One page of a folder. `first` counts from 0, among the `total` entries that the filter leaves."""

    folder: Path
    entries: list[Entry]
    first: int
    total: int
    problem: str = ""

    @property
    def place(self) -> str:
        """The whole path, which is unknown once the kernel's own folder is gone."""
        try:
            return os.path.abspath(self.folder)
        except FileNotFoundError:
            return str(self.folder)


@dataclass(frozen=True)
class Browser:
    """Where the user is in the server's folders. Only names that hold `part` are listed."""

    folder: Path = Path()
    part: str = ""
    first: int = 0

    def listing(self) -> Listing:
        """Folders first, without hidden entries. If the folder is gone, of the closest one above it."""
        folder = next(filter(os.path.isdir, (self.folder, *self.folder.parents)), self.folder)
        try:
            with os.scandir(folder) as scan:
                names = {entry.name: os.path.isdir(entry) for entry in scan if self._is_listed(entry.name)}
        except OSError as error:
            return Listing(folder, [], 0, 0, f"This folder can't be read: {error.strerror}.")
        ordered = sorted(names, key=lambda name: (not names[name], name.lower()))
        first = self.first if self.first < len(ordered) else 0
        paths = [folder / name for name in ordered[first : first + PAGE]]
        entries = [Entry(path, None if names[path.name] else _size(path)) for path in paths]
        return Listing(folder, entries, first, len(ordered))

    def _is_listed(self, name: str) -> bool:
        return not name.startswith(".") and self.part.lower() in name.lower()


def _size(file: Path) -> int:
    return os.path.getsize(file) if os.path.exists(file) else 0  # a link may lead nowhere


def stem(name: str) -> str:
    return name.partition(".")[0] or "model"


def suggested_name(opened: str, format: str) -> str:
    """What to save a model as, given the name that it was opened under."""
    suffix = _SUFFIXES.get(format, next(iter(registry.FORMATS[format].suffixes), ""))
    name = stem(opened) + suffix
    return f"{stem(opened)}-new{suffix}" if name == opened else name
