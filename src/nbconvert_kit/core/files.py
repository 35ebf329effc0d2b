"""Paths that a model file names."""

import os
from pathlib import Path

from nbconvert_kit.core.errors import ModelError


def inside(folder: Path, relative: str) -> Path:
    """The file that a model in `folder` means by `relative`, which must not lead anywhere else."""
    root = Path(os.path.realpath(folder))
    if "\0" not in relative:
        path = Path(os.path.realpath(root / relative.replace("\\", "/")))
        if path.is_relative_to(root):
            return path
    raise ModelError(
        f"The model refers to {relative!r}, which lies outside its own folder and so is not read. "
        "Copy that file next to the model, and save the model with a path relative to it."
    )
