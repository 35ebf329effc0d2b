"""Runs a model on one sample and keeps what each of its layers computed."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nbconvert_kit.comparison.runner import Runner
from nbconvert_kit.comparison.traits import READS_SIZES_ONLY, kind
from nbconvert_kit.core import progress
from nbconvert_kit.core.blob import Blob
from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Array, Feeds

SLAB_BYTES = 400 << 20
"""About this much is fetched in one run. If there is more, it waits on disk."""
MAX_FAILED_RUNS = 12


@dataclass(frozen=True)
class Trace:
    """`nodes` lead from the inputs' values to the outputs, in order; `values` are their float results."""

    runner: Runner
    sample: Feeds
    nodes: tuple[Node, ...]
    values: Mapping[str, Array]

    @property
    def outline(self) -> Outline:
        return self.runner.artifact.outline

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def position(self) -> Mapping[str, int]:
        return {name: index for index, name in enumerate(self.producers)}

    def region(self, tensor: str, known: Container[str]) -> list[Node]:
        """The nodes, in order, that make `tensor` from the nearest `known` tensors."""
        found, pending = {}, [tensor]
        while pending:
            node = self.producers.get(pending.pop())
            if node and node.outputs not in found:
                found[node.outputs] = node
                pending += [name for name in node.inputs if name not in known]
        return sorted(found.values(), key=lambda node: self.position[node.outputs[0]])


def trace(runner: Runner, sample: Feeds) -> Trace:
    outline = runner.artifact.outline
    nodes = tuple(_computed(_in_order(outline, [spec.name for spec in runner.outputs], sample), sample))
    names = [name for node in nodes for name in node.outputs if name and _may_be_float(outline, name)]
    return Trace(runner, sample, nodes, fetch(runner, sample, names))


def fetch(runner: Runner, sample: Feeds, names: Sequence[str]) -> dict[str, Array]:
    """Those of the tensors that are float arrays and that the runtime will give."""
    guess = 2 * max((value.nbytes for value in sample.values()), default=0)
    pending = list(_slabs(runner.artifact.outline, names, guess))[::-1]
    is_large, failed, values = len(pending) > 1, 0, {}
    while pending:
        progress.checkpoint()
        slab, found = pending.pop(), None
        with attempt():
            found = {
                name: v for name, v in runner.run([sample], slab)[0].items() if v.dtype.kind == "f" and v.size
            }
            values.update(_parked(found) if is_large else found)
        if found is None and len(slab) > 1 and (failed := failed + 1) < MAX_FAILED_RUNS:
            pending += [slab[len(slab) // 2 :], slab[: len(slab) // 2]]
    return values


def _may_be_float(outline: Outline, name: str) -> bool:
    """Quantized tensors count, since they are fetched as the numbers that they stand for."""
    dtype = spec.dtype if (spec := outline.tensors.get(name)) else None
    return dtype is None or dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize < 4)


def _slabs(outline: Outline, names: Iterable[str], guess: int) -> Iterator[list[str]]:
    slab, total = list[str](), 0
    for name in names:
        shape = spec.shape if (spec := outline.tensors.get(name)) else None
        known = 4 * math.prod(size for size in shape or () if isinstance(size, int))
        total += known if spec and spec.is_static else max(known, guess)
        if slab and total > SLAB_BYTES:
            yield slab
            slab, total = [], 0
        slab.append(name)
    if slab:
        yield slab


def _parked(values: Mapping[str, Array]) -> dict[str, Array]:
    """The same arrays, mapped from a file, so that the system can page them out."""
    blob, places = Blob(), {}
    with blob.path.open("wb") as file:
        for name, value in values.items():
            places[name] = file.tell()
            file.write(np.ascontiguousarray(value).data)
            file.write(bytes(-file.tell() % 64))
    view = blob.view()
    return {n: np.frombuffer(view, v.dtype, v.size, places[n]).reshape(v.shape) for n, v in values.items()}


def _in_order(outline: Outline, outputs: Iterable[str], fed: Container[str]) -> list[Node]:
    """The main graph's nodes that the outputs need, each after those that feed it, loops apart."""
    producers = {name: node for node in outline.nodes if node.inside is None for name in node.outputs if name}
    ordered, seen = list[Node](), set[int]()
    stack = [(producers[name], False) for name in reversed(list(outputs)) if name in producers]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            ordered.append(node)
        elif id(node) not in seen and not any(name in fed for name in node.outputs):
            seen.add(id(node))
            stack.append((node, True))
            stack += [(producers[name], False) for name in reversed(node.inputs) if name in producers]
    return ordered


def _computed(nodes: Iterable[Node], inputs: Iterable[str]) -> Iterator[Node]:
    live = set(inputs)
    for node in nodes:
        if kind(node) not in READS_SIZES_ONLY and not live.isdisjoint(node.inputs):
            live.update(filter(None, node.outputs))
            yield node
