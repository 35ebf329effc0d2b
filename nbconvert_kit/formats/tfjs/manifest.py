"""Reads the weights that a `weightsManifest` lists.

Each group's shards are one stream of bytes, cut anywhere, that holds its weights in order.
"""

import math
from pathlib import Path

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.files import inside
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import listed, printable
from nbconvert_kit.hub.json_types import Json, typed

_DTYPES = {"float32": "<f4", "int32": "<i4", "bool": "?", "complex64": "<c8"}
_QUANTIZED_DTYPES = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}
_ADVICE = "Download the JSON file and all its shards again, from one export."


def shards_of(group: Json) -> list[str]:
    return [typed(name, str) for name in typed(typed(group, dict)["paths"], list)]


def read_weights(groups: Json, model: Path) -> dict[str, Array]:
    """Quantized weights come back as the numbers that they stand for."""
    weights, seen = {}, set[Path]()
    for group in typed(groups, list):
        names, content = shards_of(group), bytearray()
        for name in names:
            shard = inside(model.parent, name, also=model.resolve().parent)
            if not shard.is_file():
                raise ModelError(f"The shard {name!r} is missing. Put it beside {model.name}.")
            if shard in seen:
                raise ValueError(f"the shard {name!r} is listed twice")
            seen.add(shard)
            content += shard.read_bytes()
        stream = _Stream(content, listed(map(printable, names), 3))
        for entry in typed(group["weights"], list):
            name = typed(typed(entry, dict)["name"], str)
            weights[name] = _weight(entry, stream)
        stream.check_is_used_up()
    return weights


class _Stream:
    def __init__(self, content: bytearray, label: str) -> None:
        self._rest = memoryview(content)
        self._label = label

    def take(self, count: int, weight: str) -> memoryview:
        if count > len(self._rest):
            raise ModelError(f"The weights in {self._label} end before the end of {weight!r}. {_ADVICE}")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def check_is_used_up(self) -> None:
        if self._rest:
            raise ModelError(f"{self._label}: {len(self._rest):,} bytes belong to no weight. {_ADVICE}")


def _weight(entry: Json, stream: _Stream) -> Array:
    name, kind = entry["name"], typed(entry["dtype"], str)
    shape = [typed(size, int) for size in typed(entry["shape"], list)]
    if min(shape, default=0) < 0:
        raise ValueError(f"{name!r} has the shape {shape}")
    count = math.prod(shape)
    if kind == "string":  # each has its length before it
        texts = []
        for _ in range(count):
            length = int.from_bytes(stream.take(4, name), "little")
            texts.append(bytes(stream.take(length, name)))
        return np.array(texts, object).reshape(shape)

    dtype = np.dtype(_DTYPES[kind])
    quantization = typed(entry.get("quantization") or {}, dict)
    stored = np.dtype(_QUANTIZED_DTYPES[typed(quantization["dtype"], str)]) if quantization else dtype
    values = np.frombuffer(stream.take(count * stored.itemsize, name), stored).reshape(shape)
    if quantization and stored.kind == "u":
        scale, low = (float(str(quantization[key])) for key in ("scale", "min"))
        values = values * scale + low
        if dtype.kind == "i":
            values = np.floor(values + 0.5)  # JavaScript's rounding
    return np.asarray(values, dtype)
