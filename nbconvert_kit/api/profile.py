"""`Model.profile`: where the time goes, under the names of the model as it was loaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import TYPE_CHECKING

from nbconvert_kit.api.lineage import Descent, descent, examples_of, runner_of
from nbconvert_kit.api.model import Model
from nbconvert_kit.api.samples import samples_for
from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.op_categories import family, kind
from nbconvert_kit.core.outline import Node, Outline
from nbconvert_kit.core.profiling import Kernel, milliseconds
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.core.text import byte_size, counted, listed, table
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.display.progress import shown
from nbconvert_kit.formats import registry
from nbconvert_kit.verify.ancestry import Ancestry
from nbconvert_kit.verify.recording import Sampler, shapes_of, size_text

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from nbconvert_kit.display.netron import View

MOST_SAMPLES = 4
LAYERS_SHOWN = 10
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


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Shown):
    """Measured on one thread of this machine's CPU."""

    model: Model
    layers: tuple[LayerTime, ...]
    """In the order in which they run."""
    latency: float
    """Seconds for one call, with the profiler off."""
    peak_memory: int | None
    """The bytes that opening and running the saved file take."""
    times: Mapping[str, float] = field(default_factory=dict)
    """Seconds by the profiled model's own nodes. Among fused ones, the main one has them all."""
    notes: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        runtime = registry.runtime(self.model.file).title
        memory = (
            "" if self.peak_memory is None else f", and {byte_size(self.peak_memory)} of memory at the peak"
        )
        return f"{milliseconds(self.latency)} for a call in {runtime} on one thread of this CPU{memory}."

    @property
    def slowest(self) -> list[LayerTime]:
        return sorted(self.layers, key=lambda layer: -layer.seconds)

    @public_call()
    def plot(self) -> Figure:
        """The slowest layers, and the time of each kind of layer."""
        from nbconvert_kit.display.plots_profile import plot

        return plot(self)

    def view(self, **options: object) -> View:
        """Netron, with each node coloured by its share of the time."""
        view: View = self.model.view(**{"times": self.times, **options})
        return view

    def to_pandas(self) -> pandas.DataFrame:
        import pandas

        return pandas.DataFrame(map(vars, self.layers), columns=[column.name for column in fields(LayerTime)])

    def __repr__(self) -> str:
        rows = [("layer", "operator", "time", "share", "fused")]
        for layer in self.slowest[:LAYERS_SHOWN]:
            fused = counted(len(layer.fused), "layer") if layer.fused else ""
            rows.append((layer.name, layer.op, layer.time_text, f"{layer.share:.1%}", fused))
        hidden = len(self.layers) - LAYERS_SHOWN
        more = [f"and {counted(hidden, 'faster layer')}"] if hidden > 0 else []
        return "\n".join([self.headline, table(rows), *more, *self.notes])


def profile(model: Model, samples: object) -> Profile:
    profiler = registry.FORMATS[model.format].profiler
    if profiler is None:
        raise ModelError(
            f"Only TFLite and ONNX models can be profiled, and this is {registry.TITLES[model.format]}. "
            "Use model.convert('tflite').profile() or model.convert('onnx').profile()."
        )
    (signature, part), *others = model.signatures.items()
    with shown("Profiling"):
        progress.stage("preparing samples", 0.0)
        calls, notes = _calls(part, samples)
        progress.stage("timing the layers", 0.2)
        timings = profiler.timings(part.file, calls)
        progress.stage("measuring memory", 0.7)
        cost = profiler.cost(part.file, calls[0])

    if others:
        notes.insert(
            0, f"This is the signature {signature!r}. For another, use `model.signatures[name].profile()`."
        )
    total = sum(kernel.seconds for kernel in timings.kernels)
    if not 0.8 * cost.latency <= total <= 1.2 * cost.latency:
        notes.append(
            f"With the profiler on, the layers add up to {milliseconds(total)}. It has a cost of its own, "
            "misses what lies between kernels, and counts whole microseconds. A busy machine shows here too."
        )
    own_nodes = _nodes_by_kernel(part.file, timings.kernels)
    times: dict[str, float] = defaultdict(float)
    for kernel, nodes in zip(timings.kernels, own_nodes, strict=True):
        if nodes:
            times[_main(nodes).name] += kernel.seconds
    layers = _layers(part, timings.kernels, own_nodes)
    return Profile(part, layers, cost.latency, cost.peak_memory, dict(times), (*notes, *timings.notes))


def _calls(model: Model, samples: object) -> tuple[list[Feeds], list[str]]:
    """Feeds for the file, and what there is to say about them."""
    runner = runner_of(model)
    notes = []
    if samples is None:
        # An example that came with the model is the last.
        chosen = Sampler([runner], runner.inputs).ordinary(1, examples_of(model)).samples[-1:]
    else:
        chosen = list(islice(samples_for(model, samples), MOST_SAMPLES))
    if len(chosen) > 1:
        notes.append(
            f"The layers' times are the mean over the first {len(chosen)} samples; the rest is for the first."
        )
    if not all(spec.is_static for spec in runner.inputs):
        sizes = dict.fromkeys(size_text(runner.inputs, shapes_of(sample)) for sample in chosen)
        advice = " For other sizes, pass `samples=`." if samples is None else ""
        notes.append(f"Measured at {listed(sizes)}.{advice}")
    return [{**runner.bound, **sample} for sample in chosen], notes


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
    order = {id(node): position for position, node in enumerate(file.outline.nodes)}
    return [
        sorted({id(node): node for node in nodes}.values(), key=lambda n: order[id(n)]) for nodes in found
    ]


def _main(nodes: Sequence[Node]) -> Node:
    """The one that does most of the work."""
    heavy = [node for node in nodes if family(node) in ("window", "product", "softmax")]
    working = [node for node in nodes if family(node) != "move" and "quantize" not in kind(node)]
    return heavy[0] if heavy else (working or nodes)[-1]


def _layers(
    model: Model, kernels: Sequence[Kernel], own_nodes: Sequence[list[Node]]
) -> tuple[LayerTime, ...]:
    """Kernels that work towards the same tensor of the source make one layer."""
    source = model.history[0].model
    origins = (descent(source, model) or Descent()).origins
    goals = _source_tensors(model.file.outline, source.file.outline, origins)
    members: dict[str, list[int]] = defaultdict(list)
    for position, nodes in enumerate(own_nodes):
        goal = goals.get(nodes[-1].outputs[0], "") if nodes else ""
        members[goal].append(position)

    total = sum(kernel.seconds for kernel in kernels) or 1.0
    layers = []
    source_nodes = _with_fused(source.file, [[goal] for goal in members])
    for positions, covered in zip(members.values(), source_nodes, strict=True):
        seconds = sum(kernels[position].seconds for position in positions)
        ops = tuple(dict.fromkeys(kernels[position].op for position in positions))
        nodes = dict.fromkeys(node.name for position in positions for node in own_nodes[position])
        name, op = ADDED_BY_RUNTIME, listed(ops, 2)
        if covered:
            name, op = _main(covered).name, _main(covered).op
        fused = tuple(node.name for node in covered if node.name != name)
        layers.append(LayerTime(name, op, seconds, seconds / total, fused, ops, tuple(nodes)))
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
