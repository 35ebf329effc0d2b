"""A model's graph without its weights, as the viewer in the page takes it."""

from __future__ import annotations

import base64
import gzip
import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from nbconvert_kit.core.errors import ModelError, reading
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.formats import registry

MOST_NODES_WITH_DETAIL = 2000
"""Above this, shapes are not inferred and small constants are not read, so that the graph opens at once."""
MOST_VALUES_SHOWN = 8
LONGEST_ATTRIBUTE = 200


def pack(data: object) -> str:
    """JSON in a form that is small, and safe inside any page or script."""
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def attribute_text(value: object) -> str:
    text = str(list(value) if isinstance(value, tuple) else value)
    return text if len(text) <= LONGEST_ATTRIBUTE else text[:LONGEST_ATTRIBUTE] + "…"


@reading("this model")
def drawn_outline(file: ModelFile) -> Outline:
    is_small = len(file.outline.nodes) <= MOST_NODES_WITH_DETAIL
    return file.detailed_outline if is_small else file.outline


def constants(outline: Outline, apart: Collection[str] = ()) -> dict[str, str]:
    """The weight behind each tensor that is read, and made by a constant node or an Identity of a weight.

    The nodes that are named in `apart` don't count as constants.
    """
    found = {name: name for name in outline.weights if name not in outline.producers}
    for node in outline.nodes:
        if len(node.outputs) != 1 or node.outputs[0] not in outline.consumers or node.name in apart:
            continue
        if node.op.lower() in ("const", "constant") and node.outputs[0] in outline.weights:
            found[node.outputs[0]] = node.outputs[0]
        elif node.op == "Identity" and node.inputs and node.inputs[0] in found:
            found[node.outputs[0]] = found[node.inputs[0]]
    return found


def own_names(outline: Outline, names: Iterable[str]) -> tuple[str, ...]:
    """A finding may name a part of a layer's translation, as "layer/Equal". The graph has only the layer."""
    known = {node.name for node in outline.nodes} | outline.producers.keys() | outline.consumers.keys()
    found = []
    for name in names:
        while name not in known and "/" in name:
            name = name.rpartition("/")[0]
        found.append(name)
    return tuple(found)


class Scene:
    """The nodes to draw. A node that only holds a constant is drawn inside those that read it.

    Those named in `apart` get a box all the same, so that a mark on them doesn't fall on their readers.
    """

    def __init__(
        self, file: ModelFile, nodes: Sequence[Node] | None = None, apart: frozenset[str] = frozenset()
    ) -> None:
        self.file = file
        self.outline = drawn_outline(file)
        self._apart = apart
        self._constants = constants(self.outline, apart)
        self.nodes = [node for node in nodes or self.outline.nodes if not self._is_constant(node)]

    def locate(self, names: Iterable[str]) -> list[int]:
        """Where the nodes of these names, or those that make or else read these tensors, stand."""
        return sorted({index for name in names for index in self._places.get(name, ())})

    def around(self, names: Iterable[str], count: int) -> Scene:
        """The `count` nodes nearest to those named."""
        near = dict.fromkeys(self.locate(names)[:count] or self._start or [0])
        waiting = deque(near)
        followed = set()
        while waiting and len(near) < count:
            node = self.nodes[waiting.popleft()]
            for tensor in (*node.inputs, *node.outputs):
                if tensor and tensor not in followed and tensor not in self._constants:
                    followed.add(tensor)
                    fresh = [index for index in self._touching[tensor] if index not in near]
                    near.update(dict.fromkeys(fresh[: count - len(near)]))
                    waiting.extend(fresh)
        return Scene(self.file, [self.nodes[index] for index in sorted(near)], self._apart)

    def packed(self, *, attributes: bool = True) -> str:
        made = {name for node in self.nodes for name in node.outputs}
        read = (name for node in self.nodes for name in node.inputs if name not in self._constants)
        return pack(
            {
                "title": registry.TITLES[self.file.format],
                "start": self._start,
                "nodes": [self._node(node, attributes) for node in self.nodes],
                "inputs": [self._spec(name) for name in dict.fromkeys(read) if name and name not in made],
                "outputs": [spec.name for spec in self.file.outputs if spec.name in made],
            }
        )

    def _is_constant(self, node: Node) -> bool:
        return len(node.outputs) == 1 and node.outputs[0] in self._constants

    @property
    def _start(self) -> list[int]:
        """Where the data comes in: at the input of the highest rank, which is no flag."""
        widest = sorted(self.file.inputs, key=lambda spec: -len(spec.shape or ()))[:1]
        return self.locate(spec.name for spec in widest)[:1]

    @cached_property
    def _touching(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for index, node in enumerate(self.nodes):
            for tensor in {*node.inputs, *node.outputs}:
                found[tensor].append(index)
        return found

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = {tensor: list(indices) for tensor, indices in self._touching.items()}
        for tensor, weight in self._constants.items():
            if tensor != weight:
                places.setdefault(weight, []).extend(places.get(tensor, ()))
        for node in filter(self._is_constant, self.outline.nodes):
            places[node.name] = places.get(node.outputs[0], [])
        places.update((name, [index]) for index, node in enumerate(self.nodes) for name in node.outputs)
        places.update((node.name, [index]) for index, node in enumerate(self.nodes))
        return places

    def _node(self, node: Node, attributes: bool) -> dict[str, object]:
        inputs = [
            self._weight(self._constants[name]) if name in self._constants else name for name in node.inputs
        ]
        data: dict[str, object] = {"name": node.name, "op": node.op, "inputs": inputs}
        data["outputs"] = [self._spec(name) for name in node.outputs if name]
        if attributes and node.attributes:
            data["attributes"] = {key: attribute_text(value) for key, value in node.attributes.items()}
        if node.control_inputs:
            data["after"] = node.control_inputs
        if node.inside:
            data["inside"] = node.inside
        return data

    def _spec(self, name: str) -> list[object]:
        spec = self.outline.tensors.get(name)
        if spec is None:
            return [name]
        shape = spec.shape and [size if size is None else str(size) for size in spec.shape]
        return [name, None if spec.dtype is None else str(spec.dtype), shape]

    def _weight(self, name: str) -> list[object]:
        """Shapes, axes and single numbers come with their values: they are settings, not learned."""
        if self._is_setting(name):
            with suppress(ModelError):  # a graph without its checkpoint
                values = ",".join(map(str, self.file.weight(name).flat))
                return [*self._spec(name), attribute_text(values)]
        return self._spec(name)

    def _is_setting(self, name: str) -> bool:
        spec = self.outline.tensors.get(name)
        if spec is None or spec.dtype is None or len(self.nodes) > MOST_NODES_WITH_DETAIL:
            return False
        if spec.element_count is None:
            return False
        return spec.shape == () or (spec.dtype.kind == "i" and spec.element_count <= MOST_VALUES_SHOWN)
