"""Finds the branches that a check never entered."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nbconvert_kit.core.errors import attempt
from nbconvert_kit.core.model_file import cached
from nbconvert_kit.core.op_categories import BRANCHES, has_any
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.hub.model import OnnxFile
from nbconvert_kit.hub.proto import GraphProto, NodeProto
from nbconvert_kit.hub.topology import reads, subgraphs, title
from nbconvert_kit.hub.values import attribute_of, inline_tensor
from nbconvert_kit.verify.ancestry import descendants
from nbconvert_kit.verify.pairing import Pairing, with_onnx_form
from nbconvert_kit.verify.runner import Runner

ELSE, THEN, NOT_REACHED = 0, 1, 2
_SIDES = {THEN: "then", ELSE: "else"}
_PREFIX = "nbconvert_kit/taken"


@dataclass(frozen=True)
class _Branch:
    name: str
    probe: str
    """A tensor of the graph around it that holds the sides which were taken."""
    results: tuple[str, ...] = ()
    """What the main graph's node that holds it gives."""


class Branches:
    """Watches the conditions in a model's ONNX form, where every format's branches are If nodes.

    A condition on sizes alone is not watched: the samples' sizes lie on both sides of what it compares with.
    """

    def __init__(self, to_onnx: Pairing) -> None:
        file = to_onnx.candidate.file
        assert isinstance(file, OnnxFile)
        self._pairing = to_onnx
        self._taken: dict[str, set[int]] = defaultdict(set)
        watched, self._branches = _with_probes(file, tuple(spec.name for spec in to_onnx.candidate.inputs))
        self._runner = Runner(watched or file, watched or file, to_onnx.candidate.bound)

    @property
    def probes(self) -> list[str]:
        return [branch.probe for branch in self._branches]

    @property
    def is_complete(self) -> bool:
        return all(self._taken[probe] == _SIDES.keys() for probe in self.probes)

    def taken_by(self, sample: Feeds) -> dict[str, frozenset[int]]:
        with attempt():
            [results] = self._runner.run_once([self._pairing.feeds(sample)], self.probes)
            return {
                probe: frozenset(map(int, np.unique(sides))) - {NOT_REACHED}
                for probe, sides in results.items()
            }
        return {}

    def takes_a_new_side(self, sample: Feeds) -> bool:
        if self.is_complete:
            return False
        return any(sides - self._taken[probe] for probe, sides in self.taken_by(sample).items())

    def watch(self, samples: Sequence[Feeds]) -> None:
        for sample in samples:
            if self.is_complete:
                return
            for probe, sides in self.taken_by(sample).items():
                self._taken[probe] |= sides

    def missed(self) -> dict[str, list[str]]:
        """For each output of the reference, the sides that it depends on and no sample took."""
        found = defaultdict(list)
        for branch in self._branches:
            untaken = [word for side, word in _SIDES.items() if side not in self._taken[branch.probe]]
            if not untaken:
                continue
            phrase = f"the {untaken[0]} branch of {branch.name!r}" if len(untaken) == 1 else repr(branch.name)
            affected = descendants(self._pairing.candidate.file.outline, branch.results)
            for link in self._pairing.outputs:
                if link.candidate.name in affected:
                    found[link.reference.name].append(phrase)
        return found


def branches_of(model: Runner) -> Branches | None:
    """For a model of any format. None if it has no branches, or no ONNX form in which to watch them."""
    to_onnx = onnx_form_of_branches(model)
    return Branches(to_onnx) if to_onnx else None


def onnx_form_of_branches(model: Runner) -> Pairing | None:
    """A model that has branches, paired with its translation to ONNX."""
    if has_any(model.file.outline, BRANCHES):
        with attempt():
            return with_onnx_form(model)
    return None


@cached
def _with_probes(file: OnnxFile, inputs: tuple[str, ...]) -> tuple[OnnxFile | None, list[_Branch]]:
    """The branches that depend on these inputs and, if there are any, the graph that gives their probes."""
    if not any(node.op_type in ("If", "Loop", "Scan") for node in file.proto.graph.node):
        return None, []
    model = file.draft()
    branches = _Instrumenter().probes(model.graph, set(inputs))
    for branch in branches:  # as outputs, the probes need no copy of the graph for each run
        model.graph.output.add(name=branch.probe)
    return OnnxFile(model, file.blobs), branches


class _Instrumenter:
    """Passes the condition of each If out through the branches and loops around it."""

    def __init__(self) -> None:
        self._count = 0

    def probes(self, graph: GraphProto, varying: set[str]) -> list[_Branch]:
        """`varying` holds the outer tensors that depend on input values."""
        varying, found = set(varying), []
        for node in list(graph.node):
            if node.op_type in ("Shape", "Size") or varying.isdisjoint(reads(node)):
                continue
            results = tuple(node.output)
            inner = list(self._within(node, varying))
            if node.op_type == "If" and node.input[0] in varying:
                probe = self._add(graph, "Cast", [node.input[0]], to=np.dtype("float32"))
                inner.insert(0, _Branch(title(node), probe))
            found += [_Branch(branch.name, branch.probe, results) for branch in inner]
            varying.update(results)
        return found

    def _within(self, node: NodeProto, varying: set[str]) -> Iterator[_Branch]:
        bodies = list(subgraphs(node))
        nested = [self.probes(body, varying | _varying_inputs(node, body)) for body in bodies]
        for body, branches in zip(bodies, nested, strict=True):
            for branch in branches:
                for other in bodies:
                    source = branch.probe if other is body else self._not_reached(other)
                    other.output.add(name=self._add(other, "Identity", [source]))
                node.output.append(self._fresh())
                yield _Branch(branch.name, node.output[-1])

    def _not_reached(self, graph: GraphProto) -> str:
        return self._add(graph, "Constant", [], value=inline_tensor("", np.array(NOT_REACHED, np.float32)))

    def _add(self, graph: GraphProto, op: str, inputs: Sequence[str], **attributes: object) -> str:
        node = graph.node.add(op_type=op, input=inputs, output=[self._fresh()])
        node.attribute.extend(attribute_of(name, value) for name, value in attributes.items())
        return str(node.output[0])

    def _fresh(self) -> str:
        self._count += 1
        return f"{_PREFIX}_{self._count}"


def _varying_inputs(node: NodeProto, body: GraphProto) -> set[str]:
    """What a loop carries may depend on the inputs, but its counter doesn't."""
    carried = body.input[1:] if node.op_type == "Loop" else body.input
    return {info.name for info in carried}
