"""Finds, for the tensors of a candidate, the tensors of the reference that they stand for.

Provenance decides where there is any. Otherwise a tensor is matched by its name, by its values, or last by
structure: the same kind of work since the same matched tensors. Throughout, `name` is a tensor of the
candidate, and `twin` one of the reference.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.op_categories import activates, family, kind, readers
from nbconvert_kit.core.outline import Node
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.explain.matches import CLOSE, EQUAL, SIMILAR, Match, is_same_tensor
from nbconvert_kit.explain.probes import correlation, distance, probe, statistics
from nbconvert_kit.explain.tracing import Trace
from nbconvert_kit.verify.alignment import Alignment, Order, alignments, channel_moves, permuted
from nbconvert_kit.verify.result import Basis

LOOKALIKES = 4
"""How many tensors from anywhere in the reference are tried, for their like statistics."""
NEIGHBOURS = 12
"""And how many from just after the last match."""
_SEARCHED_NODES = 60
_SEARCHED_FOR_GAINS = 12
_ROUNDS = frozenset({"quantize", "dequantize", "quantizelinear", "dequantizelinear"})
_PROPORTIONAL = 0.99995
"""The correlation of tensors that differ only by a scale and an offset."""

Work = tuple[str, ...]
"""The families of the nodes on a path."""


def match_tensors(
    reference: Trace, candidate: Trace, origins: Mapping[str, Origin], inputs: Mapping[str, str]
) -> dict[str, Match]:
    """By reference tensor. `inputs` gives the reference's name for each input of the candidate."""
    return _Matcher(reference, candidate, origins, inputs).run()


class _Matcher:
    """Walks the candidate in order, so that each tensor is looked for near what fed it."""

    def __init__(
        self, reference: Trace, candidate: Trace, origins: Mapping[str, Origin], inputs: Mapping[str, str]
    ) -> None:
        self._reference = reference
        self._candidate = candidate
        self._origins = origins
        self._is_same_format = reference.runner.file.format == candidate.runner.file.format
        self._matches: dict[str, Match] = {}
        self._anchors: dict[str, tuple[str, ...]] = {name: (twin,) for name, twin in inputs.items()}
        """For each candidate tensor, the nearest reference tensors that are known to lead to it."""
        self._work: dict[str, Work] = {}
        """And what the candidate has done since then."""
        self._twins_by_size: dict[int, list[str]] = defaultdict(list)
        self._twins_by_name: dict[str, str] = {}
        for twin, size in reference.sizes.items():
            if twin in reference.producers:
                self._twins_by_size[size].append(twin)
                self._twins_by_name.setdefault(_plain(reference.producers[twin].name), twin)
        self._twins_by_name.update({_plain(twin): twin for twin in reference.values})
        self._statistics: dict[int, Array] = {}
        self._probes: dict[tuple[str, Order | None], Array] = {}

    def run(self) -> dict[str, Match]:
        for node in self._candidate.nodes:
            progress.checkpoint()
            reached = [anchor for name in node.inputs for anchor in self._anchors.get(name, ())]
            anchors = tuple(dict.fromkeys(reached))[-NEIGHBOURS:]
            work = max((self._work.get(name, ()) for name in node.inputs), key=_kernel_count)
            for name in node.outputs:
                self._anchors[name] = anchors
                self._work[name] = (*work[-_SEARCHED_NODES:], _family(node))
                match = self._match(name) if name in self._candidate.values else None
                if match:
                    self._keep(match)
        return self._matches

    def _keep(self, match: Match) -> None:
        held = self._matches.get(match.tensor)
        is_better = held is None or (held.basis != "provenance" and match.distance < 0.9 * held.distance)
        if is_better:
            self._matches[match.tensor] = match
        # A weak guess may be replaced by a later tensor, which must then find the same neighbours.
        name = match.candidate_tensor
        is_weak = match.basis == "structure" and not _kernel_count(self._work[name])
        if match.distance < EQUAL or (is_better and not is_weak):
            self._anchors[name] = (match.tensor,)
            self._work[name] = ()

    def _match(self, name: str) -> Match | None:
        traced = self._by_provenance(name)
        if traced:
            return traced
        named = sorted(self._by_name(name), key=lambda match: match.distance)
        for match in named:
            if match.distance < EQUAL or is_same_tensor(self._reference, self._candidate, match):
                return match
        return self._by_place(name, named)

    def _by_provenance(self, name: str) -> Match | None:
        origin = self._origins.get(name)
        if origin is None or origin.tensor not in self._reference.values:
            return None
        expected, actual = self._reference.values[origin.tensor], self._candidate.values[name]
        order = origin.permutation or tuple(range(expected.ndim))
        if len(order) == expected.ndim and permuted(expected.shape, order) == actual.shape:
            return self._measured(origin.tensor, name, "provenance", [Alignment(origin.permutation)])
        return self._measured(origin.tensor, name, "provenance") if expected.size == actual.size else None

    def _by_name(self, name: str) -> Iterator[Match]:
        node, actual = self._candidate.producers[name], self._candidate.values[name]
        # TensorFlow's converter joins the names of what it fused with semicolons, the last layer first.
        spellings = (name, name.partition(";")[0], node.name if len(node.outputs) == 1 else name)
        twins = [name, *(self._twins_by_name.get(_plain(spelling), "") for spelling in spellings)]
        for twin in dict.fromkeys(twins):
            if twin not in self._reference.values:
                continue
            expected = self._reference.values[twin]
            if self._is_same_format and twin == name and expected.shape == actual.shape:
                yield self._measured(twin, name, "name", [Alignment()])
            elif expected.size == actual.size:
                yield self._measured(twin, name, "name")
            elif twin == name and expected.ndim == actual.ndim:
                yield Match(twin, name, "name", None, math.inf)

    def _by_place(self, name: str, named: list[Match]) -> Match | None:
        """Weighs the names, the values and the kind of work among the tensors after the last match."""
        following = self._following(self._anchors[name])
        size = self._candidate.sizes[name]
        near = [twin for twin in following if self._reference.sizes.get(twin) == size][:NEIGHBOURS]
        by_values = self._by_values(name, near)
        value_distance = by_values.distance if by_values else math.inf
        if _summed_operands(self._candidate, name) == 1:  # half a layer, without its bias
            return by_values if value_distance < EQUAL else None
        paths = self._work_since(self._anchors[name], following)
        kernel_count = _kernel_count(self._work[name])
        equally_deep = {twin: work for twin, work in paths.items() if _kernel_count(work) == kernel_count}
        for match in named:
            # Generated names, such as "Relu_1", are often the same by chance.
            if match.distance < CLOSE or match.tensor in equally_deep:
                if value_distance >= 0.2 * min(match.distance, SIMILAR):
                    return match
                break
        if value_distance < CLOSE:
            return by_values
        options = {twin: equally_deep[twin] for twin in near if twin in equally_deep}
        return self._by_moved_gain(name, options) or self._by_structure(name, options)

    def _by_values(self, name: str, near: list[str]) -> Match | None:
        value = self._candidate.values[name]
        if value.size > 1 and not np.ptp(probe(value)):
            return None  # a constant tensor would equal any other

        def twins() -> Iterator[str]:
            yield from near
            yield from (twin for twin in self._lookalikes(value) if twin not in near)

        best = None
        for twin in twins():
            match = self._measured(twin, name, "values")
            if best is None or self._rank(match) < self._rank(best):
                best = match
            if match.distance < EQUAL and twin not in self._matches:
                break
        if best and best.distance >= EQUAL and activates(self._candidate.producers[name]):
            return self._past_activation(best)
        return best

    def _rank(self, match: Match) -> tuple[float, bool]:
        """Among tensors of equal values, such as the two sides of a Reshape, one that is still free."""
        return match.distance if match.distance >= EQUAL else 0.0, match.tensor in self._matches

    def _past_activation(self, match: Match) -> Match:
        """A wrong activation may be more like its own input than like the right one."""
        following = self._reference.outline.consumers.get(match.tensor, ())
        if len(following) != 1 or activates(self._reference.producers[match.tensor]):
            return match
        [node] = following
        if _family(node) != "activation" or node.outputs[0] not in self._reference.values:
            return match
        return self._measured(node.outputs[0], match.candidate_tensor, "structure")

    def _by_moved_gain(self, name: str, twins: Iterable[str]) -> Match | None:
        """Converters fold a later scale, such as attention's, into the weights of an earlier product."""
        if _family(self._candidate.producers[name]) not in ("product", "window"):
            return None
        shape = self._candidate.values[name].shape
        options = []
        for twin in twins:
            layouts = alignments(self._reference.values[twin].shape, shape)
            for gain in self._later_gains(twin):
                scaled = [replace(layout, gain=gain) for layout in layouts]
                options.append(self._measured(twin, name, "values", scaled))
        # Of tensors with the same values, the first is the nearest to the layer that made them.
        best = min(options, key=lambda match: round(match.distance / EQUAL), default=None)
        return best if best and best.distance < CLOSE else None

    def _later_gains(self, twin: str) -> list[float]:
        """The constants by which the reference goes on to multiply a tensor, or its product with another."""

        def is_linear(node: Node) -> bool:
            return _family(node) in ("move", "product") or kind(node) in ("mul", "div")

        gains = []
        for node, operand in islice(readers(self._reference.outline, twin, is_linear), _SEARCHED_FOR_GAINS):
            if _family(node) == "arithmetic" and is_linear(node):
                gain = self._ratio(node.outputs[0], operand)
                gains += [gain, gain * gain] if gain else []  # queries and keys may each take its root
        return gains

    def _ratio(self, twin: str, base: str) -> float | None:
        """The one factor between two tensors of the reference, if there is one."""
        sizes = self._reference.sizes
        if twin not in sizes or sizes[twin] != sizes.get(base):
            return None
        after, before = self._probe(twin, None), self._probe(base, None)
        factor = float(after @ before / (before @ before)) if before.any() else 0.0
        return factor if distance(after, before * factor) < EQUAL else None

    def _by_structure(self, name: str, twins: Mapping[str, Work]) -> Match | None:
        alike = (twin for twin, work in twins.items() if self._is_like_work(name, twin, work))
        options = [self._measured(twin, name, "structure") for twin in islice(alike, LOOKALIKES)]
        options = [match for match in options if not self._is_regrouped(match)]
        closest = min(options, key=lambda match: match.distance, default=None)
        return closest if closest is None or closest.distance < SIMILAR else options[0]

    def _is_like_work(self, name: str, twin: str, twin_work: Work) -> bool:
        node, twin_node = self._candidate.producers[name], self._reference.producers[twin]
        is_taken = twin in self._matches and self._matches[twin].distance < CLOSE
        if is_taken or "move" in (_family(node), _family(twin_node)):
            return False
        # A large kernel may be split into a sum of smaller ones, none of which is the layer.
        if _summed_operands(self._candidate, name) == 2 and not self._is_summed_later(twin):
            return False
        if _family(node) == "arithmetic" and _family(twin_node) == "activation":
            return True  # spelled out
        starts_alike = _kernel_count(twin_work) > 0 and self._work[name][0] in twin_work
        return (_family(node) in twin_work or starts_alike) and activates(node) == activates(twin_node)

    def _is_summed_later(self, twin: str) -> bool:
        """Whether the reference adds the tensor to another before its next kernel."""
        ahead = readers(self._reference.outline, twin, lambda node: not _kernel_count((_family(node),)))
        return any(_addends(self._reference, node) == 2 for node, _ in islice(ahead, _SEARCHED_NODES))

    def _is_regrouped(self, match: Match) -> bool:
        """Converters move scales and offsets about, which leaves steps that the reference never takes."""
        if match.alignment is None or _family(self._reference.producers[match.tensor]) != "arithmetic":
            return False
        expected = self._probe(match.tensor, match.alignment.reference_order)
        actual = probe(self._candidate.values[match.candidate_tensor], match.alignment.candidate_order)
        return correlation(expected, actual) > _PROPORTIONAL

    def _following(self, anchors: tuple[str, ...]) -> list[str]:
        """These reference tensors and those that follow them, nearest first."""
        pending, found = deque(anchors[::-1]), dict.fromkeys(anchors)
        while pending and len(found) < _SEARCHED_NODES:
            for node in self._reference.outline.consumers.get(pending.popleft(), ()):
                fresh = [new for new in node.outputs if new not in found and new in self._reference.producers]
                found.update(dict.fromkeys(fresh))
                pending.extend(fresh)
        return list(found)

    def _work_since(self, anchors: tuple[str, ...], following: Sequence[str]) -> dict[str, Work]:
        """The work on the deepest path to each tensor, so that a residual connection is no short cut.

        A tensor is left out if one of its paths runs beyond `following`.
        """
        position = self._reference.position
        start = min((position.get(anchor, -1) for anchor in anchors), default=-1)
        work = dict.fromkeys(anchors, Work())
        for twin in sorted(set(following).difference(anchors), key=position.__getitem__):
            node = self._reference.producers[twin]
            operands = [name for name in node.inputs if name in work or position.get(name, -1) > start]
            if operands and all(name in work for name in operands):
                work[twin] = (*max((work[name] for name in operands), key=_kernel_count), _family(node))
        return work

    def _lookalikes(self, value: Array) -> list[str]:
        """The reference tensors of this size whose statistics are closest."""
        twins = self._twins_by_size.get(value.size, [])
        if len(twins) <= LOOKALIKES:
            return twins
        if value.size not in self._statistics:  # sorted once, so that each search looks only at a few
            rows = np.array([statistics(self._reference.values[twin]) for twin in twins])
            order = np.argsort(rows[:, 0], kind="stable")
            self._statistics[value.size] = rows[order]
            twins[:] = [twins[index] for index in order]
        wanted, rows = statistics(value), self._statistics[value.size]
        start = max(int(np.searchsorted(rows[:, 0], wanted[0])) - 4 * LOOKALIKES, 0)
        gaps = np.abs(rows[start : start + 8 * LOOKALIKES] - wanted).sum(1)
        return [twins[start + index] for index in np.argsort(gaps, kind="stable")[:LOOKALIKES]]

    def _measured(self, twin: str, name: str, basis: Basis, layouts: Iterable[Alignment] = ()) -> Match:
        """In the layout that fits best. An unusual one must fit well, and the first wins a tie."""
        shape, value = self._reference.values[twin].shape, self._candidate.values[name]
        options = []
        for layout in layouts or alignments(shape, value.shape):
            expected = self._probe(twin, layout.reference_order)
            actual = probe(value, layout.candidate_order) / layout.gain
            match = Match(twin, name, basis, layout, distance(expected, actual))
            if match.distance < EQUAL:
                return match
            likeness = round(correlation(expected, actual), 1)
            is_usual = layout.reference_order in (None, *channel_moves(len(shape)))
            options.append(((likeness >= 0.9 or is_usual, likeness), match))
        return max(options, key=lambda option: option[0])[1]

    def _probe(self, twin: str, order: Order | None) -> Array:
        if (twin, order) not in self._probes:
            self._probes[twin, order] = probe(self._reference.values[twin], order)
        return self._probes[twin, order]


def _summed_operands(trace: Trace, tensor: str) -> int:
    """If the tensor's only use is in an addition, how many operands of that are computed. Otherwise 0."""
    ahead = readers(trace.outline, tensor, lambda node: _family(node) == "move")
    users = list(islice((node for node, _ in ahead if _family(node) != "move"), 2))
    return _addends(trace, users[0]) if len(users) == 1 else 0


def _addends(trace: Trace, node: Node) -> int:
    if kind(node) not in ("add", "biasadd") or len(node.inputs) != 2:
        return 0
    return sum(name in trace.producers or name in trace.sample for name in node.inputs)


def _family(node: Node) -> str:
    """Rounding is no work of its own here."""
    return "move" if kind(node) in _ROUNDS else family(node)


def _kernel_count(work: Work) -> int:
    """Converters fuse and split much, but seldom these."""
    return sum(map(work.count, ("window", "product", "resize")))


def _plain(name: str) -> str:
    """Formats forbid different characters in names."""
    return "".join(filter(str.isalnum, name.removesuffix(":0"))).lower() or name
