"""Keeps what a model has given, so that its next conversion or comparison need not run it again."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from nbconvert_kit.core.model_file import ModelFile, cached
from nbconvert_kit.core.specs import Feeds, Results

KEPT_BYTES = 32 << 20
"""For each model. Results that come after it is full are computed each time."""
_BYTES_AROUND_AN_ARRAY = 1000

Request = TypeVar("Request")


def fingerprint(sample: Feeds) -> Hashable:
    """Equal for samples of the same values, which it doesn't hold."""
    parts = []
    for name, value in sorted(sample.items()):
        content = repr(value.tolist()) if value.dtype.kind == "O" else value.tobytes()
        parts.append((name, value.shape, value.dtype.name, hash(content)))
    return tuple(parts)


def bytes_in(arrays: Feeds) -> int:
    return sum(value.nbytes + _BYTES_AROUND_AN_ARRAY for value in arrays.values())


class KeptResults:
    def __init__(self) -> None:
        self._results: dict[Hashable, Results] = {}
        self._room = KEPT_BYTES

    def recall(
        self,
        requests: Sequence[Request],
        key_of: Callable[[Request], Hashable],
        run: Callable[[list[Request]], list[Results]],
    ) -> list[Results]:
        """The results for each request. Those that are not kept come from one call of `run`."""
        keys = list(map(key_of, requests))
        missing = {key: each for key, each in zip(keys, requests, strict=True) if key not in self._results}
        fresh = dict(zip(missing, run(list(missing.values())), strict=True)) if missing else {}
        for key, results in fresh.items():
            if bytes_in(results) <= self._room:
                self._room -= bytes_in(results)
                self._results[key] = results
        return [fresh[key] if key in fresh else self._results[key] for key in keys]


@cached
def kept_results(file: ModelFile) -> KeptResults:
    return KeptResults()
