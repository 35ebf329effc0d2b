"""Compares two models layer by layer, and finds the first layer that makes an error of its own."""

import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nbconvert_kit.comparison.alignment import Alignment
from nbconvert_kit.comparison.background import Background
from nbconvert_kit.comparison.blame import divergence_at
from nbconvert_kit.comparison.matching import CLOSE, Match, is_certain, match
from nbconvert_kit.comparison.metrics import errors, peak
from nbconvert_kit.comparison.result import Comparison, Evidence, Layer
from nbconvert_kit.comparison.rounding import JITTERS, SQUASH_ERROR, jittered
from nbconvert_kit.comparison.tracing import Trace, fetch, trace
from nbconvert_kit.comparison.traits import SQUASHES, is_any, source_of
from nbconvert_kit.core import progress
from nbconvert_kit.core.artifact import Origin
from nbconvert_kit.core.specs import Array
from nbconvert_kit.worker import wait

ROUNDING = {"float32": 1e-5, "float16": 4e-3, "int8": 0.08}
"""The RMS error up to which a layer is as good as its precision allows."""
RISE = 4
"""A layer makes an error of its own if it has this many times what it was fed."""
STEEP_RISE = 20
GONE = 4e-6
"""An error that has shrunk to this is lost in float32's rounding."""
SUSPECTS = 8


@dataclass(frozen=True)
class Traces:
    reference: Trace
    candidate: Trace
    matches: Mapping[str, Match]

    def is_certain(self, tensor: str) -> bool:
        return is_certain(self.reference, self.candidate, self.matches[tensor])

    def pair(self, tensor: str) -> tuple[Array, Array]:
        """Both values, in the reference's layout if their sizes allow."""
        found = self.matches[tensor]
        ours, theirs = self.reference.values[tensor], self.candidate.values[found.candidate_tensor]
        return ours, found.alignment.apply(theirs, ours.shape) if found.alignment else theirs


def compare_layers(comparison: Comparison, origins: Mapping[str, Origin]) -> Comparison:
    if comparison.evidence is None:
        return comparison
    traces = _traces(comparison.evidence, origins)
    progress.stage("measuring the layers", 0.9)
    measured = {name: _errors(*traces.pair(name)) for name in traces.matches}
    lasting = _lasting_errors(traces.reference, measured)
    layers = _layers(traces, measured, lasting, ROUNDING[comparison.precision])
    culprit = _first_maker(comparison, traces, layers, lasting)
    divergence = culprit and divergence_at(
        culprit, layers, traces.reference, traces.candidate, traces.pair(culprit.tensor)
    )
    ways = {layer.tensor: traces.matches[layer.tensor].alignment for layer in layers}
    return replace(
        comparison,
        layers=tuple(layers),
        layer_count=len(traces.reference.producers.keys() & traces.reference.values.keys()),
        first_divergence=divergence,
        evidence=replace(comparison.evidence, alignments=ways),
    )


def _traces(evidence: Evidence, origins: Mapping[str, Origin]) -> Traces:
    pairing = evidence.pairing
    progress.stage("running every layer", 0.8)
    with Background() as background:
        running: Future[Trace] = background.submit(partial(trace, pairing.reference, evidence.sample))
        candidate = trace(pairing.candidate, pairing.feeds(evidence.sample))
        reference = wait(running)
    inputs = {link.candidate.name: link.reference.name for link in pairing.inputs}
    matches = match(reference, candidate, origins, inputs)
    for link in pairing.outputs:
        ours, theirs = link.reference.name, link.candidate.name
        expected, actual = evidence.outputs[ours]
        if ours in reference.producers and theirs in candidate.producers and expected.dtype.kind in "biuf":
            reference = replace(reference, values={**reference.values, ours: expected})
            candidate = replace(candidate, values={**candidate.values, theirs: link.forward(actual)})
            way = Alignment(link.permutation) if expected.shape == actual.shape else None
            basis = "provenance" if theirs in origins else "name" if ours == theirs else "structure"
            matches[ours] = Match(ours, theirs, basis, way)
    return Traces(reference, candidate, matches)


def _errors(expected: Array, actual: Array) -> tuple[float, float]:
    return errors(expected, actual) if expected.shape == actual.shape else (math.inf, math.inf)


def _lasting_errors(reference: Trace, measured: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    """For each tensor, the largest error that holds on all the way from its readers to an output.

    A difference that later layers don't share is a false match, or a fault that does no harm.
    """
    lasting = {spec.name: math.inf for spec in reference.runner.outputs}
    for node in reversed(reference.nodes):
        onward = 0.0
        for name in node.outputs:
            lasting.setdefault(name, 0.0)
            counts = name in measured and reference.values[name].dtype.kind == "f"
            onward = max(onward, min(lasting[name], measured[name][1]) if counts else lasting[name])
        for name in node.inputs:
            lasting[name] = max(lasting.get(name, 0.0), onward)
    return lasting


def _layers(
    traces: Traces, measured: Mapping[str, tuple[float, float]], lasting: Mapping[str, float], rounding: float
) -> list[Layer]:
    """The matched layers in order, without the matches that their successors contradict."""
    layers, carried = [], dict[str, float]()
    for node in traces.reference.nodes:
        incoming = max(carried.get(name, 0.0) for name in node.inputs)
        for name in node.outputs:
            carried[name] = incoming
            if name not in measured:
                continue
            found, (error, rms_error) = traces.matches[name], measured[name]
            left = lasting[name]
            is_gone = left <= max(RISE * incoming, GONE, 1e-4 * min(rms_error, 1))
            if is_gone and rms_error > max(RISE * left, RISE * incoming, rounding):
                if not traces.is_certain(name):
                    continue
            else:
                carried[name] = rms_error
            twin = traces.candidate.producers[found.candidate_tensor]
            ours, theirs = (node.name, node.op, name), (twin.name, twin.op, found.candidate_tensor)
            shape = traces.reference.values[name].shape
            layers.append(Layer(*ours, *theirs, shape, error, rms_error, incoming, found.basis))
    return layers


def _first_maker(
    comparison: Comparison, traces: Traces, layers: list[Layer], lasting: Mapping[str, float]
) -> Layer | None:
    is_float32 = comparison.precision == "float32"
    if comparison.verdict == "agrees" and not is_float32:
        return None
    ruined = (layer for layer in layers if math.isinf(layer.error) and math.isinf(lasting[layer.tensor]))
    if comparison.broken and (first := next(ruined, None)):
        return first
    # While the outputs agree, only an error that rounding could never make is worth naming.
    is_harmless = comparison.verdict != "differs" and is_float32
    rounding = ROUNDING[comparison.precision]
    least, floor, rise = (rounding, 10 * rounding, STEEP_RISE) if is_harmless else (GONE, rounding, RISE)
    erring = [layer for layer in layers if lasting[layer.tensor] > least and _is_real(traces, layer)]
    if is_harmless:  # the outputs' ties have been judged already
        erring = [layer for layer in erring if traces.reference.values[layer.tensor].dtype.kind == "f"]
    suspects = [layer for layer in erring if layer.rms_error > max(floor, rise * layer.incoming_error)]
    suspects.sort(key=lambda layer: layer.rms_error < max(10 * rounding, STEEP_RISE * layer.incoming_error))
    makers = _without_amplifiers(traces, layers, suspects[:SUSPECTS], comparison.precision)
    if makers:
        return min(makers, key=lambda layer: _is_doubtful(traces, layer, lasting[layer.tensor]))
    if comparison.verdict == "differs" and (is_float32 or comparison.broken):
        return max(
            erring, key=lambda layer: layer.rms_error / (layer.incoming_error + rounding), default=None
        )
    return None


def _is_doubtful(traces: Traces, layer: Layer, lasting: float) -> bool:
    """A guessed match with a large error that mostly vanishes may be a false one, beside the real fault."""
    is_guessed = layer.matched_by != "provenance" and not traces.is_certain(layer.tensor)
    return is_guessed and layer.rms_error > max(CLOSE, 30 * lasting)


def _is_real(traces: Traces, layer: Layer) -> bool:
    """False for what is left of a saturated sigmoid, which runtimes round differently."""
    if layer.error <= ROUNDING["float32"] or math.isinf(layer.error):
        return layer.error > 0
    value = traces.reference.values[layer.tensor]
    return (
        value.dtype.kind != "f"
        or layer.error * (peak(value) or 1) > SQUASH_ERROR
        or not _squashes(traces, layer)
    )


def _squashes(traces: Traces, layer: Layer) -> bool:
    node = traces.reference.producers.get(source_of(traces.reference.outline, layer.tensor))
    return node is not None and is_any(node, SQUASHES)


def _without_amplifiers(
    traces: Traces, layers: list[Layer], suspects: list[Layer], precision: str
) -> list[Layer]:
    """Drops the layers that blow up any small error, as the reference shows on a slightly moved input."""
    if not suspects:
        return []
    reference, known = traces.reference, {layer.tensor for layer in layers}
    feeding = {
        layer.tensor: [n for node in reference.region(layer.tensor, known) for n in node.inputs if n in known]
        for layer in suspects
    }
    names = list(dict.fromkeys([*feeding, *(name for names in feeding.values() for name in names)]))
    moved = fetch(reference.runner, jittered(reference.sample, JITTERS[0], 0), names)
    noise = {name: _errors(reference.values[name], value)[1] for name, value in moved.items()}

    def explained(layer: Layer) -> float:
        own, fed = (
            noise.get(layer.tensor, 0.0),
            max((noise.get(n, 0.0) for n in feeding[layer.tensor]), default=0.0),
        )
        if not own:  # integer inputs can't be moved, so only a steep rise counts
            return 6 * layer.incoming_error if precision == "float32" else 0.0
        return max(own, layer.incoming_error * own / (fed or JITTERS[0]))

    return [k for k in suspects if np.isinf(k.rms_error) or k.rms_error > RISE * explained(k)]
