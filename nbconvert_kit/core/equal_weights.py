"""Finds the weights that several signatures have in common, without holding them in memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.blobs import CHUNK_BYTES, release
from nbconvert_kit.core.specs import Array

_SAMPLE_BYTES = 1024

Place = TypeVar("Place")


class EqualWeights(Generic[Place]):
    """Remembers where each weight was stored.

    Weights are told apart by their two ends, so only those that are likely to be equal are read whole.
    """

    def __init__(self) -> None:
        self._stored: dict[Hashable, list[tuple[Array, Place]]] = defaultdict(list)

    def place_of(self, weight: Array, kind: Hashable, store: Callable[[], Place]) -> Place:
        """Where the same bytes of the same `kind` were stored before, or else what `store` returns."""
        content = np.ascontiguousarray(weight).reshape(-1).view(np.uint8)
        ends = content[:_SAMPLE_BYTES].tobytes() + content[-_SAMPLE_BYTES:].tobytes()
        similar = self._stored[kind, len(content), ends]
        for other, place in similar:
            if _are_equal(content, other):
                return place
        place = store()
        similar.append((content, place))
        return place


def _are_equal(first: Array, second: Array) -> bool:
    for start in range(0, len(first), CHUNK_BYTES):
        progress.checkpoint()
        chunk = slice(start, start + CHUNK_BYTES)
        is_equal = np.array_equal(first[chunk], second[chunk])
        release(first)
        release(second)
        if not is_equal:
            return False
    return True
