"""Finds the files that hold samples, and reads those that hold arrays."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from nbconvert_kit.core import urls
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import counted, listed, printable
from nbconvert_kit.samples.fitting import SampleError

ARRAY_FILES = (".npy", ".npz")
PHOTO_FILES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".pjpeg", ".jp2", ".png", ".webp", ".avif", ".gif"),
    *(".tif", ".tiff", ".bmp", ".tga", ".pbm", ".pgm", ".ppm", ".pnm"),
)


def local_path(path: str | PathLike[str]) -> Path:
    text = os.fsdecode(path)
    public = urls.without_secrets(text)
    if urls.is_url(text) or public != text:
        raise SampleError(f"Samples are read from the disk. Download {public} first, and give its path.")
    return Path(os.path.expanduser(text))


def files_in(path: Path, suffixes: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The files with these suffixes, in the order of their paths, and a note if others were passed over."""
    if os.path.isfile(path):
        return [path], []
    if not os.path.isdir(path):
        raise SampleError(f"There is no file or folder {str(path)!r} to take samples from.")
    usable, others = [], []
    for file in sorted(_files_below(path, set())):
        if file.suffix.lower() in suffixes:
            usable.append(file)
        else:
            others.append(file.suffix or "no suffix")
    kinds = printable(listed(dict.fromkeys(others)))
    if not usable:
        arrays = " and no .npy or .npz files" if ARRAY_FILES[0] in suffixes else ""
        rest = f", only others ({kinds})" if others else ""
        raise SampleError(f"{str(path)!r} holds no images{arrays}{rest}.")
    if not others:
        return usable, []
    return usable, [f"Passed over in `samples`: {counted(len(others), 'other file')} ({kinds})."]


def read_arrays(file: Path) -> Array | dict[str, Array]:
    """The array in a .npy file, or those of a .npz file by their names."""
    try:
        content = np.load(file, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return dict(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise SampleError(f"{file} can't be read as NumPy arrays: {error}") from error


def _files_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Through linked folders too, but through each only once. Hidden files are left out."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            yield from _files_below(entry, seen)
        else:
            yield entry
