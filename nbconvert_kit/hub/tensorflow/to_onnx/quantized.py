"""TensorFlow's fake quantization, and the 8-bit weights of its old graph transforms."""

from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.quantized.weights import KnownWeight
from nbconvert_kit.hub.tensorflow.graph import Attributes
from nbconvert_kit.hub.tensorflow.to_onnx.elementwise import Formula, computed
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import Laid, Result, Tensor, constant, kernel


class _Levels(NamedTuple):
    """TensorFlow's range, moved so that zero is one of its levels. They count from 0 or 1."""

    first: float
    last: float
    zero: Array
    step: Array

    @classmethod
    def of(cls, low: Array, high: Array, attrs: Attributes) -> "_Levels":
        first, last = float(attrs.get("narrow_range", False)), float(2 ** attrs.get("num_bits", 8) - 1)
        step = np.asarray((high - low) / np.float32(last - first))
        zero = np.floor(np.clip(np.float32(first) - low / step, first, last) + np.float32(0.5))
        return cls(first, last, np.asarray(zero, np.float32), step)

    @property
    def low(self) -> Array:
        return np.asarray((self.first - self.zero) * self.step, np.float32)

    @property
    def high(self) -> Array:
        return np.asarray((self.last - self.zero) * self.step, np.float32)

    @property
    def int8_steps(self) -> Quantization | None:
        """None unless they fit a byte. A narrow range around zero is symmetric at any width."""
        if self.last > 255 or not (self.step > 0).all():
            return None
        middle = (self.last + 1) / 2
        return Quantization(self.step.ravel(), (self.zero.ravel() - middle).astype(np.int64))


@kernel("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(builder: Emitter, x: Tensor, *limits: Tensor, attrs: Attributes) -> Result:
    given = [limit.value for limit in limits] or [attrs.get("min", -6.0), attrs.get("max", 6.0)]
    levels = _Levels.of(np.asarray(given[0], np.float32), np.asarray(given[1], np.float32), attrs)
    steps = levels.int8_steps
    if x.fact.is_constant:
        if steps:
            builder.place.scope.record.quantized.append(KnownWeight(x.name, x.value.size, steps))
        offsets = np.clip(x.value, levels.low, levels.high) - levels.low
        counts = np.floor(offsets * np.reciprocal(levels.step) + np.float32(0.5))
        return constant((counts + (np.float32(levels.first) - levels.zero)) * levels.step, x.name)
    if steps and steps.scale.size == 1 and x.dtype == np.float32:
        return Laid(_through_int8(builder, builder.held(x), levels, steps), x.permutation)

    def rounded(f: Formula, value: str, least: str, most: str, unit: str, per_unit: str) -> str:
        offset = f.Sub(f.Max(f.Min(value, most), least), least)
        level = f.Floor(f.Add(f.Mul(offset, per_unit), 0.5))
        return f.Add(f.Mul(level, unit), least)

    numbers = (levels.low, levels.high, levels.step, np.reciprocal(levels.step))
    return computed(Formula(builder, x.dtype), rounded, x, *(constant(np.asarray(each)) for each in numbers))


def _through_int8(builder: Emitter, x: str, levels: _Levels, steps: Quantization) -> str:
    """A value on a tie goes to the even step, as in integer kernels. TensorFlow takes the upper one."""
    if (levels.first, levels.last) != (0, 255):
        x = builder.add("Clip", x, levels.low.reshape(()), levels.high.reshape(()))
    parameters = steps.scale.reshape(()), steps.zero_point.astype(np.int8).reshape(())
    return builder.add("DequantizeLinear", builder.add("QuantizeLinear", x, *parameters), *parameters)


@kernel("Dequantize")
def dequantize(
    builder: Emitter, x: Tensor, low: Tensor, high: Tensor, *, mode: str = "MIN_COMBINED"
) -> Tensor:
    if x.dtype.names != ("quint8",) or mode == "SCALED":
        raise UnsupportedError("can be converted only for quint8 weights with a minimum and a maximum")
    step = (high.value - low.value) / np.float32(255)
    stored = x.value.view(np.uint8)
    if mode != "MIN_FIRST" or not step:
        return constant(stored * step + low.value, x.name)
    zero_level = -np.round(low.value / step)
    if 0 <= zero_level <= 255:
        steps = Quantization.of(step, int(zero_level.item()) - 128)
        builder.place.scope.record.quantized.append(KnownWeight(x.name, stored.size, steps))
    return constant((stored - zero_level) * step, x.name)
