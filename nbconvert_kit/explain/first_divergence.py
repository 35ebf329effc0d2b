"""Finds, among matched layers, the first that makes an error and doesn't just inherit or amplify one."""

import math
from collections.abc import Mapping, Sequence

from nbconvert_kit.core.metrics import errors, peak
from nbconvert_kit.core.op_categories import SQUASHES, is_any, source_of
from nbconvert_kit.explain.matches import CLOSE, MatchedTraces
from nbconvert_kit.explain.tracing import fetch
from nbconvert_kit.verify import witnesses
from nbconvert_kit.verify.result import Comparison, Layer
from nbconvert_kit.verify.tolerances import SQUASH_ERROR

ROUNDING = {"float32": 1e-5, "float16": 4e-3, "int8": 0.08, "int4": 0.2}
"""The RMS error up to which a layer is as good as its precision allows."""
NOISE = 4e-6
"""An error that has shrunk to this is lost in float32's rounding."""
RISE = 4
"""A layer with this many times the error that it was fed may have made it."""
STEEP_RISE = 20
"""And with this many times, it clearly has."""
SUSPECTS = 8
_DOUBTFUL_FALL = 30
_USUAL_AMPLIFICATION = 6


def first_faulty_layer(
    comparison: Comparison, traces: MatchedTraces, layers: Sequence[Layer], lasting: Mapping[str, float]
) -> Layer | None:
    """`lasting` is the error of each tensor that reaches an output."""
    precision = comparison.precision
    is_float32, rounding = precision == "float32", ROUNDING[precision]
    if comparison.verdict == "agrees" and not is_float32:
        return None
    if comparison.broken:
        for layer in layers:
            if math.isinf(layer.error) and math.isinf(lasting[layer.tensor]):
                return layer
    erring = [layer for layer in layers if lasting[layer.tensor] > NOISE and _is_real(traces, layer)]
    if comparison.verdict != "differs" and is_float32:
        # Only an error that rounding could never make is worth naming. Ties have been judged already.
        floats = [layer for layer in erring if traces.reference.values[layer.tensor].dtype.kind == "f"]
        steep = [layer for layer in floats if _is_steep(layer, 10 * rounding)]
        suspects = [layer for layer in steep if lasting[layer.tensor] > rounding]
    else:
        suspects = [layer for layer in erring if layer.rms_error > max(rounding, RISE * layer.incoming_error)]
    suspects.sort(key=lambda layer: (not _is_steep(layer, 10 * rounding), not _is_steep(layer, rounding)))
    faulty = _without_amplifiers(traces, layers, suspects[:SUSPECTS], precision)
    for layer in faulty:
        if _is_steep(layer, rounding) and not _is_doubtful(traces, layer, lasting[layer.tensor]):
            return layer
    if faulty:
        return faulty[0]
    if erring and comparison.verdict == "differs" and (is_float32 or comparison.broken):
        return max(erring, key=lambda layer: layer.rms_error / (layer.incoming_error + rounding))
    return None


def _is_steep(layer: Layer, floor: float) -> bool:
    return layer.rms_error > max(floor, STEEP_RISE * layer.incoming_error)


def _is_doubtful(traces: MatchedTraces, layer: Layer, lasting: float) -> bool:
    """A guessed match with a large error that mostly vanishes may be a false one, beside the real fault."""
    is_guessed = layer.matched_by != "provenance" and not traces.is_certain(layer.tensor)
    return is_guessed and layer.rms_error > max(CLOSE, _DOUBTFUL_FALL * lasting)


def _is_real(traces: MatchedTraces, layer: Layer) -> bool:
    """False for what is left of a saturated sigmoid, which runtimes round differently."""
    if layer.error <= ROUNDING["float32"] or math.isinf(layer.error):
        return layer.error > 0
    value = traces.reference.values[layer.tensor]
    if value.dtype.kind != "f" or layer.error * (peak(value) or 1) > SQUASH_ERROR:
        return True
    node = traces.reference.producers.get(source_of(traces.reference.outline, layer.tensor))
    return node is None or not is_any(node, SQUASHES)


def _without_amplifiers(
    traces: MatchedTraces, layers: Sequence[Layer], suspects: Sequence[Layer], precision: str
) -> list[Layer]:
    """Drops the layers that blow up any small error, as the reference shows on a slightly moved input."""
    if not suspects:
        return []
    reference = traces.reference
    matched = {layer.tensor for layer in layers}
    feeding: dict[str, list[str]] = {}
    for layer in suspects:
        region = reference.region(layer.tensor, matched)
        feeding[layer.tensor] = [name for node in region for name in node.inputs if name in matched]
    names = dict.fromkeys([*feeding, *(name for inputs in feeding.values() for name in inputs)])
    moved = fetch(reference.runner, witnesses.jittered(reference.sample, witnesses.ROUNDING, 0), list(names))
    noise = {name: errors(reference.values[name], value)[1] for name, value in moved.items()}

    def inherited_error(layer: Layer) -> float:
        noise_out = noise.get(layer.tensor, 0.0)
        noise_in = max((noise.get(name, 0.0) for name in feeding[layer.tensor]), default=0.0)
        if not noise_out:  # integer inputs can't be moved
            return _USUAL_AMPLIFICATION * layer.incoming_error if precision == "float32" else 0.0
        amplification = noise_out / (noise_in or witnesses.ROUNDING)
        return max(noise_out, layer.incoming_error * amplification)

    return [
        layer
        for layer in suspects
        if math.isinf(layer.rms_error) or layer.rms_error > RISE * inherited_error(layer)
    ]
