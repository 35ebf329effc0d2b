"""ONNX for the few TFLite operators that TensorFlow has no name for."""

import math

import numpy as np
from numpy.typing import DTypeLike

from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.tensorflow.analysis.shapes import rule
from nbconvert_kit.hub.tensorflow.to_onnx.elementwise import Formula, formula
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import Laid, Tensor, kernel

rule("TfliteReluN1To1 TfliteRelu0To1 TfliteHardSwish TflitePRelu TfliteGelu")(lambda x, *_: x.shape)
rule("TfliteQuantize TfliteDequantize TfliteRound TfliteUpdateSlice")(lambda x, *_: x.shape)
rule("TfliteWeight")(lambda *, stored: stored.shape)
rule("TfliteTiedHead")(lambda table, *_: table.shape[::-1])


def _gelu(f: Formula, x: str) -> str:
    if f.attrs["approximate"]:
        gate = f.Tanh(f.Mul(f.Add(x, f.Mul(f.Pow(x, 3), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        gate = f.Erf(f.Div(x, math.sqrt(2)))
    return f.Mul(f.Mul(x, f.Add(gate, 1)), 0.5)


def _parameters(steps: Quantization, dtype: DTypeLike) -> tuple[Array, Array]:
    shape = () if steps.scale.size == 1 else (-1,)
    return steps.scale.reshape(shape), steps.zero_point.astype(dtype).reshape(shape)


# Until opset 21, QuantizeLinear and DequantizeLinear have no 16-bit integers.
def _quantized(builder: Emitter, x: str, steps: Quantization, dtype: np.dtype) -> str:
    if dtype.itemsize == 1:
        return builder.add("QuantizeLinear", x, *_parameters(steps, dtype))
    f, limits = Formula(builder, np.dtype(np.float32), {}), np.iinfo(dtype)
    scale, zero_point = _parameters(steps, np.float32)
    whole = f.Add(f.Round(f.Div(x, scale)), zero_point)
    return f.Cast(f.Clip(whole, limits.min, limits.max), to=dtype)


def _dequantized(builder: Emitter, x: str, steps: Quantization, dtype: np.dtype) -> str:
    if dtype.itemsize == 1:
        return builder.add("DequantizeLinear", x, *_parameters(steps, dtype))
    scale, zero_point = _parameters(steps, np.float32)
    return builder.add("Mul", builder.add("Sub", builder.cast(x, np.float32), zero_point), scale)


def _rounded(f: Formula, x: str) -> str:
    steps, dtype = f.attrs["steps"], f.attrs["to"]
    return _dequantized(f.builder, _quantized(f.builder, x, steps, dtype), steps, dtype)


formula("TfliteReluN1To1", lambda f, x: f.Clip(x, -1, 1))
formula("TfliteRelu0To1", lambda f, x: f.Clip(x, 0, 1))
formula("TfliteHardSwish", lambda f, x: f.HardSwish(x))
formula("TflitePRelu", lambda f, x, slope: f.PRelu(x, slope))
formula("TfliteGelu", _gelu)
formula("TfliteQuantize", lambda f, x: _quantized(f.builder, x, f.attrs["steps"], f.attrs["T"]))
formula("TfliteDequantize", lambda f, x: _dequantized(f.builder, x, f.attrs["steps"], f.dtype))
formula("TfliteRound", _rounded)


@kernel("TfliteWeight")
def weight(builder: Emitter, *, stored: Array, steps: Quantization, title: str) -> Laid:
    """Stored in the layout that its layer takes, so that nothing comes between the two."""
    rank = stored.ndim
    layout = (rank - 1, rank - 2, *range(rank - 2)) if rank > 2 else None
    integers = builder.constant(stored.transpose(layout) if layout else stored, title)
    axis = layout.index(steps.axis) if layout else steps.axis
    real = builder.add("DequantizeLinear", integers, *_parameters(steps, stored.dtype), axis=axis)
    return Laid(real, layout)


@kernel("TfliteTiedHead")
def tied_head(builder: Emitter, table: Tensor) -> str:
    """An embedding's table, transposed by a node, since a transposed constant would be stored as well."""
    return builder.add("Transpose", table, perm=[1, 0])


@kernel("TfliteUpdateSlice")
def update_slice(builder: Emitter, x: Tensor, update: Tensor, start: Tensor) -> Tensor | str:
    """Scatters whole rows: the last axes, which the update spans, need no indices."""
    count = max((axis + 1 for axis in range(x.rank) if x.shape[axis] != update.shape[axis]), default=0)
    if not count:
        return update
    extent = builder.shape_entries(update)[:count]
    starts, sizes = builder.entries(start), builder.shape_entries(x)
    indices = []
    for axis, length in enumerate(extent):
        # A start from which the update would stick out is moved back.
        last_start = builder.vector([builder.compute("Sub", sizes[axis], length)])
        first = builder.add("Max", builder.add("Min", builder.vector([starts[axis]]), last_start), 0)
        places = builder.add("Add", builder.add("Range", 0, builder.scalar(length), 1), first)
        along_axis = builder.reshaped(places, [-1] + [1] * (count - axis))
        indices.append(builder.add("Expand", along_axis, builder.vector([*extent, 1])))
    return builder.add("ScatterND", x, builder.add("Concat", *indices, axis=-1), update)
