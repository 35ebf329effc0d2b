"""Finds a model's description from its weights file, and the other way round."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import LFS_POINTER, first_bytes
from nbconvert_kit.core.text import listed, printable


@dataclass(frozen=True)
class FilePair:
    """The two kinds of file of a format. Each test is given a file's first bytes."""

    description_suffix: str
    weights_suffix: str
    is_description: Callable[[bytes], bool]
    is_weights: Callable[[bytes], bool]

    def recognises(self, source: object) -> bool:
        if not isinstance(source, Path) or not source.is_file():
            return False
        head = first_bytes(source)
        return self.is_description(head) or self.is_weights(head)

    def main_file(self, path: Path) -> Path:
        """The weights file, since several descriptions may share one."""
        found = self._weights_beside(path) if self._describes(path) else []
        return found[0] if len(found) == 1 else path

    def companions(self, path: Path) -> list[str]:
        is_description = self._describes(path)
        found = self._weights_beside(path) if is_description else self._descriptions_beside(path)
        return [other.name for other in found]

    def both(self, source: Path, weights: str | os.PathLike[str] | None) -> tuple[Path, Path]:
        """The description and the weights file, given either, or the description and `weights`."""
        example = f'nk.load("net{self.description_suffix}", weights="net{self.weights_suffix}")'
        if not self._describes(source):
            if weights is not None:
                raise ModelError(f"{printable(source.name)} holds weights too. Write {example}.")
            found = self._descriptions_beside(source)
            return _only(found, source, f"description ({self.description_suffix})", example), source
        if weights is None:
            weights = _only(self._weights_beside(source), source, f"weights ({self.weights_suffix})", example)
        path = Path(weights).expanduser()
        if not path.is_file():
            raise ModelError(f"weights={str(path)!r} is no file. Check the path.")
        if first_bytes(path).startswith(LFS_POINTER):
            raise ModelError(f"{printable(path.name)} is a Git LFS pointer. Run `git lfs pull`.")
        return source, path

    def _weights_beside(self, description: Path) -> list[Path]:
        def holds_weights(path: Path) -> bool:
            return path.suffix.lower() == self.weights_suffix or self.is_weights(first_bytes(path))

        return _partners(description, self.weights_suffix, holds_weights)

    def _describes(self, path: Path) -> bool:
        return self.is_description(first_bytes(path))

    def _descriptions_beside(self, weights: Path) -> list[Path]:
        found = _partners(weights, self.description_suffix, self._describes)
        return [path for path in found if "deploy" in path.name.lower()] or found


def _partners(file: Path, suffix: str, is_partner: Callable[[Path], bool]) -> list[Path]:
    """Those of the same stem or, failing that, those with this suffix that belong to no other model."""
    others = [path for path in sorted(file.parent.iterdir()) if path != file]
    namesakes = [path for path in others if path.stem == file.stem and path.is_file() and is_partner(path)]
    if namesakes:
        return [path for path in namesakes if path.suffix.lower() == suffix] or namesakes
    taken_stems = {path.stem for path in others if path.suffix == file.suffix}
    unclaimed = [path for path in others if path.suffix.lower() == suffix and path.stem not in taken_stems]
    return [path for path in unclaimed if path.is_file() and is_partner(path)]


def _only(found: list[Path], source: Path, wanted: str, example: str) -> Path:
    if len(found) == 1:
        return found[0]
    names = listed(printable(path.name) for path in found)
    beside = f"several lie beside it: {names}" if found else "none lies beside it"
    raise ModelError(
        f"{printable(source.name)} is half of a model. It needs a file with the {wanted}, and {beside}. "
        f"Name both files, as in {example}."
    )
