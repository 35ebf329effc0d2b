"""What a file tells apps about its model, and the options `labels` and `metadata` that say it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.images import Image
from nbconvert_kit.core.specs import Feeds

Labels = list[str] | list[int]
OPTIONS = ("images", "labels", "metadata")
"""Those of `convert` that make a Description."""
STANDARD_METADATA = ("description", "author", "license", "version")
"""The keys for which formats have fields of their own."""


@dataclass(frozen=True)
class Description:
    images: Mapping[str, Image] = field(default_factory=dict)
    """By input, what the caller must make of pixels before `run`."""
    labels: Labels = field(default_factory=list)
    """The classes along the last axis of the first output."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    initial_state: Feeds = field(default_factory=dict)
    """What to feed exposed state in the first call."""

    def __bool__(self) -> bool:
        return bool(self.images or self.labels or self.metadata)


def metadata_of(given: object) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ModelError("`metadata` is a dictionary, such as {'author': ..., 'description': ...}.")
    return {str(key): str(text) for key, text in given.items()}


def labels_of(given: object) -> Labels | None:
    """`given` is the option `labels`. None means the model's own, and an empty list none."""
    if given is None:
        return None
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, list | tuple) and not given:
        return []
    if isinstance(given, str | PathLike):
        given = _lines_of(given)
    if isinstance(given, Mapping):
        given = _in_class_order(given)
    is_unordered = isinstance(given, set | frozenset)
    items = given if isinstance(given, Collection) and not is_unordered else ()
    labels = [label.item() if isinstance(label, np.generic) else label for label in items]
    if {type(label) for label in labels} not in ({str}, {int}):
        raise ModelError(
            "`labels` is a list of strings or of integers, or the path of a file with one on each line."
        )
    return labels


def _in_class_order(labels: Mapping[object, object]) -> list[object]:
    by_number = {str(number): label for number, label in labels.items()}  # JSON has only strings for keys
    numbers = [str(number) for number in range(len(labels))]
    if by_number.keys() != set(numbers):
        raise ModelError(
            f"As a dictionary, `labels` goes from each class number, 0 to {len(labels) - 1}, to its name. "
            "Or give a list in the order of the classes."
        )
    return [by_number[number] for number in numbers]


def _lines_of(path: str | PathLike[str]) -> list[str]:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig").strip("\n").split("\n")
    except (OSError, UnicodeError) as error:
        raise ModelError(
            f"The labels can't be read from {path}, a UTF-8 file with one on each line: {error}"
        ) from error
