"""Names that Core ML's compiler accepts."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product

KEYWORDS = {
    *("any", "bf16", "bool", "dict", "false", "func", "list", "program", "state", "string", "tensor"),
    *("true", "tuple"),
    *(f"{kind}{bits}" for kind, bits in product(("fp", "int", "uint"), (1, 2, 3, 4, 6, 8, 16, 32, 64))),
}
"""As in coremltools, they are avoided for every deployment target, although `state` came with iOS 18."""


class Identifiers:
    """Hands out each identifier once."""

    def __init__(self) -> None:
        self._taken = set(KEYWORDS)
        self._counts: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        """`wanted` itself if it is legal and free, or else the nearest name that is."""
        name = stem = _legal(wanted)
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def claim_interface(self, wanted: Sequence[str]) -> list[str]:
        """The names of inputs and outputs. Those that are legal as they are go first, and so stay.

        A state's `NAME_next` follows its `NAME`, if that changes.
        """
        states = {f"{name}_next": index for index, name in reversed(list(enumerate(wanted)))}
        must_change = [name in self._taken or _legal(name) != name for name in wanted]
        order = sorted(range(len(wanted)), key=must_change.__getitem__)
        names: dict[int, str] = {}
        for index in sorted(order, key=lambda index: wanted[index] in states):
            state = states.get(wanted[index])
            names[index] = self.claim(f"{names[state]}_next" if state in names else wanted[index])
        return [names[index] for index in range(len(wanted))]


def _legal(name: str) -> str:
    if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        return name
    name = re.sub("[^A-Za-z0-9_]", "_", name).strip("_")
    return name if name[:1].isalpha() else f"var_{name}"
