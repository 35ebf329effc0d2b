"""Shares the times of a runtime's kernels out among a model's nodes, and among the layers of its source."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import family, kind
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.profiling import Kernel, milliseconds
from nbconvert_kit.core.text import listed
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.verify.ancestry import Ancestry

ADDED_BY_RUNTIME = "(added by the runtime)"


@dataclass(frozen=True)
class LayerTime:
    """One layer of the source, with those that were fused into it."""

    name: str
    op: str
    seconds: float
    share: float
    """Of the time of all the layers."""
    fused: tuple[str, ...]
    """The source's other layers that are in this time, and have none of their own."""
    kernels: tuple[str, ...]
    """What the runtime ran for it, in its own words."""
    nodes: tuple[str, ...]
    """Its nodes in the profiled model."""

    @property
    def time_text(self) -> str:
        return milliseconds(self.seconds)


def by_own_node(file: ModelFile, kernels: Sequence[Kernel]) -> dict[str, float]:
    """Seconds by the name of each node that is the main one of a kernel."""
    times: dict[str, float] = defaultdict(float)
    for kernel, nodes in zip(kernels, _nodes_by_kernel(file, kernels), strict=True):
        if nodes:
            times[_main(nodes).name] += kernel.seconds
    return dict(times)


def _nodes_by_kernel(file: ModelFile, kernels: Sequence[Kernel]) -> list[list[Node]]:
    """A node that has no kernel of its own was fused into the next that has one, or dropped."""
    groups = dict.fromkeys(kernel.tensors for kernel in kernels)
    nodes = dict(zip(groups, _with_fused(file, list(groups)), strict=True))
    return [nodes[kernel.tensors] for kernel in kernels]


def _with_fused(file: ModelFile, groups: Sequence[Iterable[str]]) -> list[list[Node]]:
    """For each group of tensors: their producers, and the nodes before those that are in no other group."""
    producers = file.outline.producers
    computed = Ancestry(file).input_dependent
    found = [[producers[name] for name in tensors if name in producers] for tensors in groups]
    taken = {id(node) for nodes in found for node in nodes}
    for nodes in found:
        for node in nodes:  # it grows meanwhile
            for name in node.inputs:
                if name in computed and name in producers and id(producers[name]) not in taken:
                    taken.add(id(producers[name]))
                    nodes.append(producers[name])
    positions = {id(node): position for position, node in enumerate(file.outline.nodes)}
    distinct = [{positions[id(node)] for node in nodes} for nodes in found]
    return [[file.outline.nodes[position] for position in sorted(group)] for group in distinct]


def _main(nodes: Sequence[Node]) -> Node:
    """The one that does most of the work."""
    heavy = [node for node in nodes if family(node) in ("window", "product", "softmax")]
    working = [node for node in nodes if family(node) != "move" and "quantize" not in kind(node)]
    return heavy[0] if heavy else (working or nodes)[-1]


def by_source_layer(
    file: ModelFile, kernels: Sequence[Kernel], source: ModelFile, origins: Mapping[str, Origin]
) -> tuple[LayerTime, ...]:
    """Kernels that work towards the same tensor of the source make one layer."""
    own_nodes = _nodes_by_kernel(file, kernels)
    goals = _source_tensors(file.outline, source.outline, origins)
    members: dict[str, list[int]] = defaultdict(list)
    for position, nodes in enumerate(own_nodes):
        goal = goals.get(nodes[-1].outputs[0], "") if nodes else ""
        members[goal].append(position)

    total = sum(kernel.seconds for kernel in kernels) or 1.0
    layers = []
    source_nodes = _with_fused(source, [[goal] for goal in members])
    for positions, covered in zip(members.values(), source_nodes, strict=True):
        seconds = sum(kernels[position].seconds for position in positions)
        ops = tuple(dict.fromkeys(kernels[position].op for position in positions))
        own = chain.from_iterable(own_nodes[position] for position in positions)
        own_names = tuple(dict.fromkeys(node.name for node in own))
        name, op = ADDED_BY_RUNTIME, listed(ops, 2)
        if covered:
            name, op = _main(covered).name, _main(covered).op
        fused = tuple(node.name for node in covered if node.name != name)
        layers.append(LayerTime(name, op, seconds, seconds / total, fused, ops, own_names))
    return tuple(layers)


def _source_tensors(outline: Outline, source: Outline, origins: Mapping[str, Origin]) -> dict[str, str]:
    """For each computed tensor: the source's tensor that it holds, or else is a step towards."""
    goals: dict[str, str] = {}
    for node in reversed(outline.nodes):
        held = [origins.get(name, Origin(name)).tensor for name in node.outputs]
        options = [name for name in held if name in source.producers]
        for name in node.outputs:
            for reader in outline.consumers.get(name, ()):
                options += filter(None, map(goals.get, reader.outputs))
        goals.update(dict.fromkeys(node.outputs, options[0] if options else ""))
    # What follows the source's last layer, such as a cast, belongs to that.
    for node in outline.nodes:
        if node.outputs and not goals[node.outputs[0]]:
            earlier = filter(None, map(goals.get, node.inputs))
            goals.update(dict.fromkeys(node.outputs, next(earlier, "")))
    return goals
