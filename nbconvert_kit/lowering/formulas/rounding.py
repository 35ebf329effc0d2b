"""Rounding to the steps of quantized integers, in float32 arithmetic."""

from nbconvert_kit.lowering import ops
from nbconvert_kit.lowering.graph import Value


def rounded(x: Value, *, scale: float, low: int, high: int) -> Value:
    return ops.clip(ops.round_even(x / scale), low=float(low), high=float(high)) * scale


def steps_that_span(x: Value) -> tuple[Value, Value]:
    """The scale and the zero point of 256 levels that span its own values and zero."""
    axes = range(x.rank)
    low = ops.reshape(ops.minimum(ops.reduce_min(x, axes), 0), ())
    high = ops.reshape(ops.maximum(ops.reduce_max(x, axes), 0), ())
    scale = ops.where(high > low, (high - low) / 255, 1)
    return scale, ops.round_even(-low / scale)


def rounded_as_it_runs(x: Value) -> Value:
    scale, zero = steps_that_span(x)
    return (ops.clip(ops.round_even(x / scale) + zero, low=0.0, high=255.0) - zero) * scale
