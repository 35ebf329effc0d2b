"""Reads the graph in a -symbol.json, as MXNet 0.7 to 1.9 wrote it."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from nbconvert_kit.core.limits import check_nodes
from nbconvert_kit.core.outline import Node
from nbconvert_kit.hub.builder import Names
from nbconvert_kit.hub.json_types import Json, typed

Setting = bool | int | float | str | tuple["Setting", ...] | None

VARIABLE = "null"
"""The operator of an input or a weight."""
LOSSES = frozenset(
    {"Softmax", "SoftmaxOutput"}
    | {"LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"}
)
"""Their second input is the label, which only training reads."""
_WORDS: dict[str, Setting] = {"None": None, "True": True, "true": True, "False": False, "false": False}
MAX_OUTPUTS = 4096


@dataclass(frozen=True)
class Symbol:
    """A node's first output has the node's name, and its others are `name:1` and so on."""

    nodes: tuple[Node, ...]
    """As in the file: variables too, and each after those that it reads."""
    outputs: tuple[str, ...]
    version: str

    @cached_property
    def places(self) -> dict[str, tuple[int, int]]:
        """For each tensor, the number of its node and of that node's output."""
        places: dict[str, tuple[int, int]] = {}
        for number, node in enumerate(self.nodes):
            places |= {name: (number, index) for index, name in enumerate(node.outputs)}
        return places

    def producer(self, tensor: str) -> Node:
        return self.nodes[self.places[tensor][0]]

    def needed(self, tensors: Iterable[str]) -> list[Node]:
        """What computes `tensors`, in order."""
        wanted, found = set(tensors), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                found.append(node)
                wanted.update(node.inputs)
        return found[::-1]


def parse(text: bytes) -> Symbol:
    graph = typed(json.loads(text), dict)
    entries = [typed(entry, dict) for entry in typed(graph["nodes"], list)]
    check_nodes(len(entries))
    names = _distinct_names(entries)
    counts = [_declared_outputs(entry) for entry in entries]

    def tensor(link: Json, limit: int) -> str:
        number, index = (typed(part, int) for part in typed(link, list)[:2])
        if not 0 <= number < limit or not 0 <= index < MAX_OUTPUTS:
            raise ValueError(f"no earlier node has the output {link}")
        counts[number] = max(counts[number], index + 1)
        return _tensor_name(names[number], index)

    reads = []
    for number, entry in enumerate(entries):
        reads.append([tensor(link, number) for link in typed(entry["inputs"], list)])
    heads = [tensor(link, len(entries)) for link in typed(graph["heads"], list)]
    nodes = []
    for entry, name, inputs, count in zip(entries, names, reads, counts, strict=True):
        op = typed(entry["op"], str)
        if op in LOSSES:
            del inputs[1:]
        if op == "BatchNorm" and len(inputs) == 3:  # before MXNet 0.9, its statistics had no nodes
            inputs += [f"{entry['name']}_moving_mean", f"{entry['name']}_moving_var"]
        outputs = tuple(_tensor_name(name, index) for index in range(count))
        nodes.append(Node(name, op, tuple(inputs), outputs, _settings(entry)))
    return Symbol(tuple(nodes), tuple(dict.fromkeys(heads)), _version(graph))


def _texts(entry: Json) -> dict[str, Json]:
    """A node's attributes, under whichever key its version of MXNet used."""
    texts = {}
    for key in ("attr", "attrs", "param"):
        texts.update(typed(entry.get(key, {}), dict))
    return texts


def _settings(entry: Json) -> dict[str, Setting]:
    return {key: _setting(str(text)) for key, text in _texts(entry).items()}


def _setting(text: str) -> Setting:
    """Every attribute is stored as Python printed it."""
    text = text.strip()
    if text.startswith(("(", "[")):
        return tuple(_scalar(item.strip()) for item in text[1:-1].split(",") if item.strip())
    return _scalar(text)


def _scalar(text: str) -> Setting:
    if re.fullmatch(r"[-+]?\d{1,18}L?", text):
        return int(text.removesuffix("L"))
    with suppress(ValueError):
        return float(text)
    return _WORDS.get(text, text)


def _distinct_names(entries: list[Json]) -> list[str]:
    """Gluon gives several nodes one name. Variables that share one are the same variable."""
    stated = [typed(entry["name"], str) for entry in entries]
    variables = {name for name, entry in zip(stated, entries, strict=True) if entry["op"] == VARIABLE}
    names = Names(taken=variables, reserved=stated)
    return [
        name if entry["op"] == VARIABLE else names.claim(name)
        for name, entry in zip(stated, entries, strict=True)
    ]


def _declared_outputs(entry: Json) -> int:
    count = _settings(entry).get("num_outputs") if entry["op"] != VARIABLE else 1
    return count if isinstance(count, int) and 0 < count <= MAX_OUTPUTS else 1


def _tensor_name(node: str, index: int) -> str:
    return f"{node}:{index}" if index else node


def _version(graph: Json) -> str:
    match typed(graph.get("attrs", {}), dict).get("mxnet_version"):
        case ["int", int(number)]:
            return f"{number // 10000}.{number // 100 % 100}.{number % 100}"
    return ""
