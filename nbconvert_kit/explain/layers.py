"""Compares two models layer by layer. This explains a verdict, and never changes one."""

import math
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from nbconvert_kit.core import progress
from nbconvert_kit.core.metrics import errors
from nbconvert_kit.core.op_categories import MOVES_VALUES, kind
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.translation import Origin
from nbconvert_kit.explain.causes import divergence_at
from nbconvert_kit.explain.channel_gains import with_channel_gains
from nbconvert_kit.explain.error_patterns import is_rescaled
from nbconvert_kit.explain.first_divergence import NOISE, RISE, ROUNDING, first_faulty_layer
from nbconvert_kit.explain.matches import CLOSE, Match, MatchedTraces
from nbconvert_kit.explain.matching import match_tensors
from nbconvert_kit.explain.tracing import Trace, trace
from nbconvert_kit.verify.alignment import Alignment
from nbconvert_kit.verify.result import Basis, Comparison, Divergence, Evidence, Layer
from nbconvert_kit.workers.background import Background
from nbconvert_kit.workers.process import wait

Errors = Mapping[str, tuple[float, float]]
"""For each matched tensor of the reference, the largest error and the RMS one."""


def compare_layers(comparison: Comparison, origins: Mapping[str, Origin]) -> Comparison:
    if comparison.evidence is None:
        return comparison
    gains = {name: origin.gains for name, origin in origins.items() if origin.gains is not None}
    evidence = replace(comparison.evidence, gains=gains)
    traces = _matched_traces(evidence, origins, comparison.precision)
    progress.stage("measuring the layers", 0.9)
    measured = {name: errors(*traces.values(name)) for name in traces.matches}
    wrong_outputs = [output.name for output in comparison.outputs if output.problem]
    lasting = _lasting_errors(traces.reference, measured, wrong_outputs)
    layers = _layers(traces, measured, lasting, ROUNDING[comparison.precision])
    faulty = first_faulty_layer(comparison, traces, layers, lasting)
    divergence = divergence_at(faulty, layers, traces) if faulty else None
    layers = _as_reported(layers, comparison, divergence)
    if divergence:
        reported = next(layer for layer in layers if layer.tensor == divergence.layer.tensor)
        divergence = replace(divergence, layer=reported)
    alignments = {layer.tensor: traces.matches[layer.tensor].alignment for layer in layers}
    return replace(
        comparison,
        layers=tuple(layers),
        layer_count=len(traces.reference.producers.keys() & traces.reference.values.keys()),
        first_divergence=divergence,
        evidence=replace(evidence, alignments=alignments),
    )


def _as_reported(layers: list[Layer], comparison: Comparison, divergence: Divergence | None) -> list[Layer]:
    """So that no tensor has two errors, and no layer two names.

    An output keeps its error over all samples. The first layer that differs is measured after those that it
    was fused with, and keeps its own name.
    """
    output_errors = {output.name: output.error for output in comparison.outputs}
    reported = []
    for layer in layers:
        if divergence and layer.tensor == divergence.layer.tensor:
            layer = replace(layer, name=divergence.name, op=divergence.op)
        reported.append(replace(layer, error=output_errors.get(layer.tensor, layer.error)))
    return reported


def _matched_traces(evidence: Evidence, origins: Mapping[str, Origin], precision: str) -> MatchedTraces:
    pairing = evidence.pairing
    progress.stage("running every layer", 0.8)
    with Background() as background:
        running: Future[Trace] = background.submit(partial(trace, pairing.reference, evidence.sample))
        candidate = trace(pairing.candidate, pairing.feeds(evidence.sample), evidence.gains)
        reference = wait(running)
    inputs = {link.candidate.name: link.reference.name for link in pairing.inputs}
    matches = match_tensors(reference, candidate, origins, inputs)
    if precision in ("int8", "int4") and not origins:
        matches = with_channel_gains(MatchedTraces(reference, candidate, matches))
    # The outputs are paired and lined up already, and are taken as the verdict saw them.
    reference_outputs: dict[str, Array] = {}
    candidate_outputs: dict[str, Array] = {}
    for link in pairing.outputs:
        name, candidate_name = link.reference.name, link.candidate.name
        expected, actual = evidence.outputs[name]
        are_computed = name in reference.producers and candidate_name in candidate.producers
        if are_computed and expected.dtype.kind in "biuf":
            reference_outputs[name] = expected
            candidate_outputs[candidate_name] = actual
            alignment = Alignment() if expected.shape == actual.shape else None
            matches[name] = Match(name, candidate_name, _basis(name, candidate_name, origins), alignment)
    return MatchedTraces(
        reference.including(reference_outputs), candidate.including(candidate_outputs), matches
    )


def _basis(output: str, candidate_output: str, origins: Mapping[str, Origin]) -> Basis:
    if candidate_output in origins:
        return "provenance"
    return "name" if output == candidate_output else "structure"


def _lasting_errors(reference: Trace, measured: Errors, wrong_outputs: Collection[str]) -> dict[str, float]:
    """For each tensor, the largest error that holds on all the way from its readers to an output.

    A difference that later layers don't share is a false match, or a fault that does no harm. The
    `wrong_outputs` hide nothing, even if their error lies in small values beside large ones.
    """
    wrong = set(wrong_outputs)
    lasting = dict.fromkeys(reference.results, math.inf)
    for node in reversed(reference.nodes):
        only_moves = kind(node) in MOVES_VALUES and not kind(node).startswith("concat")
        onward = 0.0
        for name in node.outputs:
            error = lasting.setdefault(name, 0.0)
            if name in wrong and only_moves:
                wrong.update(node.inputs)
            if name in measured and name not in wrong and reference.values[name].dtype.kind == "f":
                error = min(error, measured[name][1])
            onward = max(onward, error)
        for name in node.inputs:
            lasting[name] = max(lasting.get(name, 0.0), onward)
    return lasting


def _layers(
    traces: MatchedTraces, measured: Errors, lasting: Mapping[str, float], rounding: float
) -> list[Layer]:
    """The matched layers in order, without the matches that their successors contradict."""
    layers = []
    carried: dict[str, float] = {}
    for node in traces.reference.nodes:
        incoming = max(carried.get(name, 0.0) for name in node.inputs)
        for name in node.outputs:
            carried[name] = incoming
            if name not in measured:
                continue
            match = traces.matches[name]
            error, rms_error = measured[name]
            vanishes = _vanishes(rms_error, incoming, lasting[name], rounding)
            if not traces.is_certain(name) and (vanishes or _is_unfinished(traces, name, rms_error, lasting)):
                continue
            if not vanishes:
                carried[name] = rms_error
            candidate_node = traces.candidate.producers[match.candidate_tensor]
            layer = Layer(
                name=node.name,
                op=node.op,
                tensor=name,
                candidate_name=candidate_node.name,
                candidate_op=candidate_node.op,
                candidate_tensor=match.candidate_tensor,
                shape=traces.reference.values[name].shape,
                error=error,
                rms_error=rms_error,
                incoming_error=incoming,
                matched_by=match.basis,
            )
            layers.append(layer)
    return layers


def _vanishes(error: float, incoming: float, lasting: float, rounding: float) -> bool:
    """Whether a layer seems to make an error, of which later layers show nothing."""
    is_new = error > max(RISE * lasting, RISE * incoming, rounding)
    return is_new and lasting <= max(RISE * incoming, NOISE, 1e-4 * min(error, 1))


def _is_unfinished(traces: MatchedTraces, name: str, error: float, lasting: Mapping[str, float]) -> bool:
    """Whether a guessed match lacks only gains or offsets that the candidate applies elsewhere.

    A converter may fold a norm's gains into the next product. The difference is then large, is a factor and
    an offset for each channel, and mostly goes away. What stays of it belongs to a fault nearby.
    """
    is_guessed = traces.matches[name].basis == "structure"
    return is_guessed and error > max(CLOSE, RISE * lasting[name]) and is_rescaled(*traces.values(name))
