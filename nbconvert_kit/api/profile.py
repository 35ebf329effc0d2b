"""`Model.profile`: where the time goes, under the names of the model as it was loaded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import TYPE_CHECKING

from nbconvert_kit.api.lineage import Descent, descent, examples_of, runner_of
from nbconvert_kit.api.model import Model
from nbconvert_kit.api.samples import samples_for
from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.profiling import milliseconds
from nbconvert_kit.core.public_call import public_call
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.specs import Feeds
from nbconvert_kit.core.text import byte_size, counted, listed, table
from nbconvert_kit.display.progress import shown
from nbconvert_kit.formats import registry
from nbconvert_kit.inspect.layer_times import LayerTime, by_own_node, by_source_layer
from nbconvert_kit.verify.recording import shapes_of, size_text
from nbconvert_kit.verify.sampler import Sampler

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from nbconvert_kit.display.netron import View

MOST_SAMPLES = 4
LAYERS_SHOWN = 10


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
        from nbconvert_kit.display.plots.profile import plot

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
    source = part.history[0].model
    origins = (descent(source, part) or Descent()).origins
    layers = by_source_layer(part.file, timings.kernels, source.file, origins)
    times = by_own_node(part.file, timings.kernels)
    return Profile(part, layers, cost.latency, cost.peak_memory, times, (*notes, *timings.notes))


def typical_sample(model: Model) -> Feeds:
    """The example that the model was loaded with, or else a generated sample."""
    runner = runner_of(model)
    return Sampler([runner], runner.inputs).ordinary(1, examples_of(model)).samples[-1]


def _calls(model: Model, samples: object) -> tuple[list[Feeds], list[str]]:
    """Feeds for the file, and what there is to say about them."""
    runner = runner_of(model)
    notes = []
    if samples is None:
        chosen = [typical_sample(model)]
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
