"""Finds the model at a path, and the format that reads it."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nbconvert_kit import formats
from nbconvert_kit.core import limits
from nbconvert_kit.core.blob import Blob
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.text import counted, listed, printable
from nbconvert_kit.sources import misfits

FOLDER_DEPTH = 6
ARCHIVE_DEPTH = 3
MODELS_SHOWN = 20


@dataclass(frozen=True)
class Found:
    format: str
    path: Path
    unpacked: tuple[Blob, ...] = ()
    """The temporary folders that `path` lies in."""


def locate(path: Path, label: str, member: str | None = None, depth: int = 0) -> Found:
    """`label` is what messages call `path`. `member` chooses among the models of a folder or an archive."""
    path = _existing(path, label)
    if path.is_file():
        misfits.refuse_placeholder(path, label)
    if member is None and (name := format_of(path)):
        _refuse_pointers(main_file(name, path))
        return Found(name, path)
    if path.is_dir():
        chosen = path / member if member else _only_model(path, label)
        return locate(chosen, f"{chosen.relative_to(path).as_posix()} in {label}", depth=depth)
    misfits.refuse_known(path, label)
    from nbconvert_kit.sources.archives import unpack

    if (folder := unpack(path, label)) is None:
        raise misfits.unknown(path, label)
    if depth == ARCHIVE_DEPTH:
        raise ModelError(f"{label} is packed over {ARCHIVE_DEPTH} archives deep. Unpack it first.")
    found = locate(folder.path, label, member, depth + 1)
    return Found(found.format, found.path, (folder, *found.unpacked))


def format_of(source: object) -> str | None:
    """By content. The suffix only decides who is asked first, which spares importing the other readers."""
    likely = formats.SUFFIXES.get(source.suffix.lower()) if isinstance(source, Path) else None
    names = sorted(formats.SOURCES, key=lambda name: name != likely)
    return next((name for name in names if formats.reader(name).recognises(source)), None)


def main_file(name: str, path: Path) -> Path:
    """The one path that stands for all the files of a model."""
    choose = getattr(formats.reader(name), "main_file", None)
    return choose(path) if choose else path


def is_litter(name: str) -> bool:
    return name.startswith("._") or name in ("__MACOSX", ".DS_Store", ".ipynb_checkpoints", ".git")


def _refuse_pointers(main: Path) -> None:
    """A clone without Git LFS has a model's small files, and pointers in place of the large ones."""
    parts = main.rglob("*") if main.is_dir() else main.parent.glob(f"{glob.escape(main.stem)}.data-*")
    for part in parts:
        if part.is_file():
            misfits.refuse_pointer(part, part.name)


def _existing(path: Path, label: str) -> Path:
    # A checkpoint is named by the prefix of its files.
    for form in (path, Path(f"{path}.index"), Path(f"{path}.meta")):
        if form.is_file() or form.is_dir():
            return form
    if path.exists():
        raise ModelError(f"{label} is no regular file. Pass its bytes, or an open file object.")
    nearby = sorted(os.listdir(path.parent)) if path.parent.is_dir() else []
    from difflib import get_close_matches

    if close := get_close_matches(path.name, nearby[: limits.MAX_FILES], n=3):
        hint = f"Did you mean {' or '.join(map(repr, close))}?"
    else:
        hint = "Check the path." if path.is_absolute() else f"Paths are taken from {Path.cwd()}."
    raise ModelError(f"{label} does not exist. {hint}")


def _only_model(folder: Path, label: str) -> Path:
    models: dict[Path, tuple[str, Path]] = {}
    others = []
    for path, name in _contents(folder, label):
        if name:
            models.setdefault(main_file(name, path), (name, path))
        else:
            others.append(path)
    found = [path for _, path in models.values()]
    if len(found) == 1:
        return found[0]
    if not found:
        return _stand_in(folder, others, label)
    versions = [path if path.name.isdecimal() else path.parent for path in found]
    is_serving = len({path.parent for path in versions}) == 1 and len(set(versions)) == len(found)
    if is_serving and all(path.name.isdecimal() and path.is_dir() for path in versions):
        return max(zip(versions, found, strict=True), key=lambda pair: int(pair[0].name))[1]  # the newest
    members = {path.relative_to(folder).as_posix(): name for name, path in models.values()}
    lines = [f"  member={member!r}  ({formats.TITLES[name]})" for member, name in members.items()]
    headline = (
        f"{label} holds {len(found):,} models. Load one by its path, or choose with nk.load(..., member=):"
    )
    raise ModelError("\n".join([headline, *lines[:MODELS_SHOWN]]))


def _stand_in(folder: Path, files: list[Path], label: str) -> Path:
    """The file to open or to explain, where none is a model."""
    archives = [path for path in files if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz")]
    if len(files) == 1 or len(archives) == 1:
        return (archives or files)[0]
    if meant := [path for path in files if path.suffix.lower() in misfits.MODEL_SUFFIXES]:
        return meant[0]
    names = listed(printable(path.relative_to(folder).as_posix()) for path in files)
    content = f"only {counted(len(files), 'other file')}: {names}" if files else "nor any other file"
    raise ModelError(f"{label} holds no model, {content}. {misfits.WHAT_IS_READ}")


def _contents(root: Path, label: str) -> Iterator[tuple[Path, str | None]]:
    """Every file and every folder that is a model, with its format if it has one."""
    paths = []
    for parent, folders, files in os.walk(root):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if not is_litter(name))
        for folder in list(folders):
            if name := format_of(here / folder):
                folders.remove(folder)
                yield here / folder, name
        if len(here.relative_to(root).parts) == FOLDER_DEPTH:
            folders.clear()
        paths += [here / name for name in sorted(files) if not is_litter(name)]
        if len(paths) > limits.MAX_FILES:
            raise ModelError(f"{label} holds over {limits.MAX_FILES:,} files. Give the model's own path.")
    yield from ((path, format_of(path) if path.stat().st_size else None) for path in paths if path.is_file())
