"""The paths that a model file names, and the bytes by which a file is recognised."""

import os
from pathlib import Path

from nbconvert_kit.core.errors import ModelError

LFS_POINTER = b"version https://git-lfs"
"""How the text starts that Git LFS leaves in place of a file that it has not fetched."""


def inside(folder: Path, relative: str, *, also: Path | None = None) -> Path:
    """The file that a model in `folder` means by `relative`, which must not lead anywhere else.

    A link may also end in the folder `also`, as in a download cache, where the model is a link too.
    """
    root = Path(os.path.realpath(folder))
    if "\0" not in relative:
        named = Path(os.path.normpath(root / relative.replace("\\", "/")))
        path = Path(os.path.realpath(named))
        leads_inside = path.is_relative_to(root) or path.parent == also
        if named.is_relative_to(root) and leads_inside:
            return path
    raise ModelError(
        f"The model refers to {relative!r}, which lies outside its own folder and so is not read. "
        "Copy that file next to the model, and save the model with a path relative to it."
    )


def first_bytes(path: Path, count: int = 1 << 16) -> bytes:
    """The start of a file, by which to recognise it. Empty for a folder."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(count)
