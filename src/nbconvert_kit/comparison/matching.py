"""Finds, for the tensors of a candidate, the tensors of the reference that they stand for."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np

from nbconvert_kit.comparison.alignment import Alignment, Shape, alignments, probe
from nbconvert_kit.comparison.metrics import energy
from nbconvert_kit.comparison.result import Basis
from nbconvert_kit.comparison.tracing import Trace
from nbconvert_kit.comparison.traits import MOVES_VALUES, kind
from nbconvert_kit.core import progress
from nbconvert_kit.core.artifact import Origin
from nbconvert_kit.core.specs import Array

EQUAL = 3e-5
SIMILAR = 0.3
"""Distances between probes: the same but for rounding, and the same but for a fault or for quantization."""
LOOKALIKES = 4
NEIGHBOURS = 12
_SEARCHED_NODES = 60


@dataclass(frozen=True)
class Match:
    """`alignment` is None if the two tensors have other sizes."""

    tensor: str
    candidate_tensor: str
    basis: Basis
    alignment: Alignment | None
    distance: float = 0.0


def match(
    reference: Trace, candidate: Trace, origins: Mapping[str, Origin], inputs: Mapping[str, str]
) -> dict[str, Match]:
    """By reference tensor. `inputs` gives the reference's name for each input of the candidate."""
    return _Matcher(reference, candidate, origins, inputs).run()


class _Matcher:
    """Walks the candidate in order, so that each tensor is looked for near what fed it."""

    def __init__(
        self, reference: Trace, candidate: Trace, origins: Mapping[str, Origin], inputs: Mapping[str, str]
    ) -> None:
        self._reference, self._candidate, self._origins = reference, candidate, origins
        self._is_same_format = reference.runner.artifact.format == candidate.runner.artifact.format
        self._found: dict[str, Match] = {}
        self._anchors = {theirs: (ours,) for theirs, ours in inputs.items()}
        """For each candidate tensor, the nearest reference tensors that are known to lead to it."""
        self._by_size: dict[int, list[str]] = defaultdict(list)
        self._names: dict[str, str] = {}
        for name, value in reference.values.items():
            if node := reference.producers.get(name):
                self._by_size[value.size].append(name)
                self._names.setdefault(_plain(node.name), name)
        self._names.update({_plain(name): name for name in reference.values})
        self._moments: dict[int, Array] = {}
        self._probes: dict[tuple[str, Shape | None], Array] = {}

    def run(self) -> dict[str, Match]:
        for node in self._candidate.nodes:
            progress.checkpoint()
            anchors = tuple(dict.fromkeys(a for name in node.inputs for a in self._anchors.get(name, ())))[-8:]
            for name in node.outputs:
                self._anchors[name] = anchors
                if name in self._candidate.values and (found := self._match(name, anchors)):
                    self._keep(found)
        return self._found

    def _keep(self, found: Match) -> None:
        holder = self._found.get(found.tensor)
        is_better = holder is None or (holder.basis != "provenance" and found.distance < 0.9 * holder.distance)
        if is_better:
            self._found[found.tensor] = found
        if is_better or found.distance < EQUAL:
            own = self._anchors[found.candidate_tensor] if found.distance > EQUAL else ()
            self._anchors[found.candidate_tensor] = (*own[-3:], found.tensor)

    def _match(self, name: str, anchors: tuple[str, ...]) -> Match | None:
        if traced := self._by_provenance(name):
            return traced
        named = self._by_name(name)
        if named and named.distance < EQUAL:
            return named
        value = self._candidate.values[name]
        near = list(islice(self._downstream(anchors, value.size), NEIGHBOURS))
        # A constant tensor would equal any other.
        options = [*near, *self._lookalikes(value)] if np.ptp(probe(value, None)) or value.size == 1 else []
        best = None
        for twin in dict.fromkeys(options):
            found = self._measured(twin, name, "values")
            if best is None or self._rank(found) < self._rank(best):
                best = found
            if found.distance < EQUAL and twin not in self._found:
                break
        if named and not (best and best.distance < 0.2 * min(named.distance, SIMILAR)):
            return named
        if best and best.distance < SIMILAR:
            return best
        return self._by_structure(name, near)

    def _rank(self, found: Match) -> tuple[float, bool]:
        """Among tensors of equal values, such as the two sides of a Reshape, one that is still free."""
        return found.distance if found.distance >= EQUAL else 0.0, found.tensor in self._found

    def _by_provenance(self, name: str) -> Match | None:
        origin = self._origins.get(name)
        if origin is None or origin.tensor not in self._reference.values:
            return None
        ours, theirs = self._reference.values[origin.tensor], self._candidate.values[name]
        order = origin.permutation or range(ours.ndim)
        if len(order) != ours.ndim or tuple(ours.shape[axis] for axis in order) != theirs.shape:
            return self._measured(origin.tensor, name, "provenance") if ours.size == theirs.size else None
        return self._measured(origin.tensor, name, "provenance", [Alignment(origin.permutation)])

    def _by_name(self, name: str) -> Match | None:
        """TensorFlow's converter joins the names of what it fused with semicolons, the last layer first."""
        node = self._candidate.producers[name]
        spellings = (name, name.partition(";")[0], node.name if len(node.outputs) == 1 else name)
        twin = name if name in self._reference.values else None
        twin = twin or next((self._names[key] for key in map(_plain, spellings) if key in self._names), None)
        if twin is None:
            return None
        ours, theirs = self._reference.values[twin], self._candidate.values[name]
        is_same_graph = self._is_same_format and twin == name
        if ours.size != theirs.size:
            return Match(twin, name, "name", None, math.inf) if twin == name and ours.ndim == theirs.ndim else None
        return self._measured(twin, name, "name", [Alignment()] if is_same_graph and ours.shape == theirs.shape else None)

    def _by_structure(self, name: str, near: Iterable[str]) -> Match | None:
        """The closest of the free tensors that follow the same layers, however unlike it is."""
        if kind(self._candidate.producers[name]) in MOVES_VALUES:
            return None
        free = (twin for twin in near if twin not in self._found or self._found[twin].basis == "structure")
        options = [self._measured(twin, name, "structure") for twin in islice(free, 4)]
        best = min(options, key=lambda found: found.distance, default=None)
        return best if best is None or best.distance < 2 * SIMILAR else options[0]

    def _downstream(self, anchors: tuple[str, ...], size: int) -> Iterator[str]:
        """Reference tensors of this size, nearest first."""
        pending, seen = deque(anchors[::-1]), set(anchors)
        while pending and len(seen) < _SEARCHED_NODES:
            for node in self._reference.outline.consumers.get(pending.popleft(), ()):
                for name in node.outputs:
                    if name not in seen and name in self._reference.producers:
                        seen.add(name)
                        pending.append(name)
                        if name in self._reference.values and self._reference.values[name].size == size:
                            yield name

    def _lookalikes(self, value: Array) -> list[str]:
        """The reference tensors of this size whose statistics, which no layout changes, are closest."""
        names = self._by_size.get(value.size, [])
        if len(names) <= LOOKALIKES:
            return names
        if value.size not in self._moments:
            self._moments[value.size] = np.array([_moments(self._reference.values[name]) for name in names])
        gaps = np.abs(self._moments[value.size] - _moments(value)).sum(1)
        return [names[index] for index in np.argsort(gaps, kind="stable")[:LOOKALIKES]]

    def _measured(self, twin: str, name: str, basis: Basis, ways: Iterable[Alignment] | None = None) -> Match:
        ours, theirs = self._reference.values[twin], self._candidate.values[name]
        best = None
        for way in ways or alignments(ours.shape, theirs.shape):
            if (twin, way.ours) not in self._probes:
                self._probes[twin, way.ours] = probe(ours, way.ours)
            distance = _distance(self._probes[twin, way.ours], probe(theirs, way.theirs))
            if best is None or distance < 0.8 * best.distance:
                best = Match(twin, name, basis, way, distance)
            if distance < EQUAL:
                break
        assert best
        return best


def _plain(name: str) -> str:
    """Formats forbid different characters in names."""
    return "".join(filter(str.isalnum, name.removesuffix(":0"))).lower() or name


def _moments(value: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.nan_to_num([value.mean(), math.sqrt(energy(value) / value.size), value.max() / 8], posinf=0, neginf=0)


def _distance(ours: Array, theirs: Array) -> float:
    scale = max(ours @ ours, theirs @ theirs)
    return math.sqrt((ours - theirs) @ (ours - theirs) / scale) if scale else 0.0
