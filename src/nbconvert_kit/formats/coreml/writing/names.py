"""Names that Core ML's compiler accepts."""

import re
from collections import Counter

KEYWORDS = {
    "any",
    "bool",
    "dict",
    "false",
    "func",
    "list",
    "program",
    "string",
    "tensor",
    "true",
    "tuple",
    "bf16",
}
KEYWORDS |= {f"{kind}{bits}" for kind in ("fp", "int", "uint") for bits in (1, 2, 3, 4, 6, 8, 16, 32, 64)}
STATE_VERSION = 9
"""The version of the specification that made `state` a type, and so a keyword."""


class Identifiers:
    """Hands out each identifier once."""

    def __init__(self, version: int) -> None:
        self._taken = KEYWORDS | ({"state"} if version >= STATE_VERSION else set())
        self._counts: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        """`wanted` itself if it is legal and free, or else the nearest name that is."""
        name = stem = wanted if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", wanted) else _legal(wanted)
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def _legal(name: str) -> str:
    name = re.sub("[^A-Za-z0-9_]", "_", name).strip("_")
    return name if name[:1].isalpha() else f"var_{name}"
