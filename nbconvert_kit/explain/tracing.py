"""Runs a model on one sample and keeps what each of its layers computed."""

import math
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.blobs import Blob, append
from nbconvert_kit.core.errors import ModelError, attempt
from nbconvert_kit.core.op_categories import READS_SIZES_ONLY, kind
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.verify.runner import Runner

BATCH_BYTES = 64 << 20, 400 << 20
"""The least and the most that one run fetches. Between these, a trace takes a few runs."""
RUNS = 4
MAX_FAILED_RUNS = 12


@dataclass(frozen=True)
class Trace:
    """`nodes` lead from the inputs' values to the outputs, in order; `values` are their float results."""

    runner: Runner
    sample: Feeds
    results: tuple[str, ...]
    """The tensors that are the model's outputs."""
    nodes: tuple[Node, ...]
    values: Mapping[str, Array]

    @property
    def outline(self) -> Outline:
        return self.runner.file.outline

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def position(self) -> Mapping[str, int]:
        return {name: index for index, name in enumerate(self.producers)}

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        return {name: value.size for name, value in self.values.items()}

    def including(self, values: dict[str, Array]) -> "Trace":
        return replace(self, values=ChainMap(values, self.values))  # type: ignore[arg-type]

    def region(self, tensor: str, known: Container[str]) -> list[Node]:
        """The nodes, in order, that make `tensor` from the nearest `known` tensors."""
        found, pending = {}, [tensor]
        while pending:
            node = self.producers.get(pending.pop())
            if node and node.outputs not in found:
                found[node.outputs] = node
                pending += [name for name in node.inputs if name not in known]
        return sorted(found.values(), key=lambda node: self.position[node.outputs[0]])


def trace(runner: Runner, sample: Feeds, gains: Mapping[str, Array] | None = None) -> Trace:
    """Tensors are divided by their `gains`, with which a lower precision has scaled their channels."""
    outline = runner.file.outline
    results = [spec.name for spec in runner.outputs]
    if not sample.keys().isdisjoint(results):
        # An output that has an input's name goes by another in the graph, and is among what nothing reads.
        results += [name for name in outline.producers if name not in outline.consumers]
    nodes = tuple(_computed(_in_order(outline, results, sample), sample))
    computed = [name for node in nodes for name in node.outputs if name]
    floats = [name for name in computed if _may_be_float(outline, name)]
    return Trace(runner, sample, tuple(results), nodes, fetch(runner, sample, floats, gains))


def fetch(
    runner: Runner, sample: Feeds, names: Sequence[str], gains: Mapping[str, Array] | None = None
) -> Mapping[str, Array]:
    """Those of the tensors that are float arrays and that the runtime will give."""
    guess = 2 * max((value.nbytes for value in sample.values()), default=0)
    pending = list(_batches(runner.file.outline, names, guess))[::-1]
    values: dict[str, Array] | _OnDisk = _OnDisk() if len(pending) > 1 else {}
    failures: list[ModelError] = []
    while pending:
        progress.checkpoint()
        batch = pending.pop()
        with attempt(failures):
            results = _divided(runner.run([sample], batch)[0], gains or {}).items()
            values.update({name: value for name, value in results if value.dtype.kind == "f" and value.size})
            del results
            continue
        # One tensor that the runtime won't give must not cost all the others.
        if len(batch) > 1 and len(failures) < MAX_FAILED_RUNS:
            pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return values


class _OnDisk(Mapping[str, Array]):
    """Arrays in a file, each mapped only while it is in use."""

    def __init__(self) -> None:
        self._blob = Blob(is_scratch=True)
        self._places: dict[str, tuple[np.dtype, int, tuple[int, ...]]] = {}

    def update(self, values: Mapping[str, Array]) -> None:
        with self._blob.path.open("ab") as file:
            for name, value in values.items():
                self._places[name] = value.dtype, append(file, value), value.shape

    def __getitem__(self, name: str) -> Array:
        dtype, offset, shape = self._places[name]
        return np.frombuffer(self._blob.view(), dtype, math.prod(shape), offset).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def _may_be_float(outline: Outline, name: str) -> bool:
    """Quantized tensors count, since they are fetched as the numbers that they stand for."""
    dtype = outline.specs([name])[0].dtype
    return dtype is None or dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize < 4)


def _divided(values: Mapping[str, Array], gains: Mapping[str, Array]) -> dict[str, Array]:
    divided = dict(values)
    for name in values.keys() & gains.keys():
        with suppress(ValueError):  # a later step may have reshaped the tensor
            divided[name] = values[name] / gains[name]
    return divided


def _batches(outline: Outline, names: Iterable[str], guess: int) -> Iterator[list[str]]:
    """The names in groups that fit in memory. `guess` is the least size of a tensor with a free size."""

    def size_of(spec: TensorSpec) -> int:
        known = 4 * math.prod(size for size in spec.shape or () if isinstance(size, int))
        return known if spec.is_static else max(known, guess)

    sizes = {spec.name: size_of(spec) for spec in outline.specs(names)}
    room = np.clip(sum(sizes.values()) / RUNS, *BATCH_BYTES)
    batch, total = list[str](), 0
    for name, size in sizes.items():
        batch.append(name)
        total += size
        if total >= room:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _in_order(outline: Outline, outputs: Iterable[str], fed: Container[str]) -> list[Node]:
    """The main graph's nodes that the outputs need, each after those that feed it, loops apart."""
    producers: dict[str, Node] = {}
    for node in outline.nodes:
        if node.inside is None:
            producers.update((name, node) for name in node.outputs if name)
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
    """Those that depend on the inputs' values, and not only on their sizes."""
    live = set(inputs)
    for node in nodes:
        if kind(node) not in READS_SIZES_ONLY and not live.isdisjoint(node.inputs):
            live.update(filter(None, node.outputs))
            yield node
