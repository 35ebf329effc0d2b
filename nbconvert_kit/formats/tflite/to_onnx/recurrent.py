"""TFLite's fused LSTM."""

from dataclasses import dataclass

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.formats.tflite.graph import FileTensor
from nbconvert_kit.formats.tflite.to_onnx.as_tensorflow import FLOAT, Body, Options, restates
from nbconvert_kit.hub.tensorflow.analysis.facts import Described, Known
from nbconvert_kit.hub.tensorflow.analysis.shapes import rule
from nbconvert_kit.hub.tensorflow.to_onnx import table
from nbconvert_kit.hub.tensorflow.to_onnx.elementwise import Formula
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter

_INPUT, _OUTPUT, _FORGET = range(3)
"""The gates, in ONNX's order."""


@dataclass(frozen=True)
class Cell:
    """Weights have ONNX's order of gates: input, output, forget, cell."""

    kernel: Array
    recurrent: Array
    bias: Array
    peepholes: Array | None
    projection: Array | None
    projection_bias: Array | None
    cell_clip: float
    projection_clip: float


@restates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(body: Body, x: FileTensor, *rest: FileTensor | None, attrs: Options) -> str:
    """After `x` come 17 weights, the two states, and the scales of layer norm."""
    has_layer_norm = any(rest[19:])
    is_tanh = attrs["fused_activation_function"] == "TANH"
    if has_layer_norm or attrs.get("diagonal_recurrent_tensors") or not is_tanh:
        raise UnsupportedError("with layer norm, diagonal weights or another activation than tanh")
    weights = [None if tensor is None else body.value(tensor) for tensor in rest[:17]]
    input_peephole, forget_peephole, output_peephole = weights[8:11]
    peepholes = None
    if forget_peephole is not None:
        peepholes = _gates(input_peephole, forget_peephole, forget_peephole[:0], output_peephole)
    cell = Cell(
        kernel=_gates(*weights[0:4]),
        recurrent=_gates(*weights[4:8]),
        bias=_gates(*weights[11:15]),
        peepholes=peepholes,
        projection=weights[15],
        projection_bias=weights[16],
        cell_clip=attrs["cell_clip"],
        projection_clip=attrs["proj_clip"],
    )
    state = [body.variable(tensor) for tensor in rest[17:19]]
    sequence = x if attrs["time_major"] else body.op("Transpose", x, [1, 0, 2])
    first = [body.state[name] for name in state]
    steps, *last = body.ops("TfliteLstm", sequence, *first, count=3, T=[FLOAT] * 3, cell=cell)
    body.state.update(zip(state, last, strict=True))
    return steps if attrs["time_major"] else body.op("Transpose", steps, [1, 0, 2])


def _gates(input_: Array | None, forget: Array | None, cell: Array | None, output: Array | None) -> Array:
    """A missing input gate is one minus the forget gate."""
    if forget is None or cell is None or output is None:
        raise ValueError("a gate has no weights")
    return np.concatenate([-forget if input_ is None else input_, output, forget, cell])


@rule("TfliteLstm")
def lstm_shapes(x: Known, *_: Known, cell: Cell) -> list[Described]:
    """Every step's result, the last of them, and the last memory."""
    steps, batch = x.shape[:2]
    width = cell.recurrent.shape[1]
    return [(steps, batch, width), (batch, width), (batch, len(cell.bias) // 4)]


@table.kernel("TfliteLstm")
def lstm_kernel(
    builder: Emitter, x: table.Tensor, hidden: table.Tensor, memory: table.Tensor, *, cell: Cell
) -> list[str]:
    units, width = len(cell.bias) // 4, cell.recurrent.shape[1]
    # ONNX's LSTM can't clip its cell, which grows by less than 1 in each step.
    starts_empty = memory.fact.value is not None and not memory.value.any()
    is_short = isinstance(x.shape[0], int) and x.shape[0] <= cell.cell_clip
    never_clips = cell.cell_clip <= 0 or (starts_empty and is_short)
    if cell.projection is not None or not never_clips:
        initial = [builder.reshaped(hidden, [-1, width]), builder.reshaped(memory, [-1, units])]
        return _scanned(builder, x, initial, cell)
    bias = np.concatenate([cell.bias, np.zeros_like(cell.bias)])
    weights = (cell.kernel[None], cell.recurrent[None], bias[None])
    peepholes = None if cell.peepholes is None else cell.peepholes[None]
    first = [builder.reshaped(value, [1, -1, units]) for value in (hidden, memory)]
    steps, *last = builder.add_many(
        "LSTM", x, *weights, None, *first, peepholes, outputs=3, hidden_size=units
    )
    return [builder.add("Squeeze", steps, [1]), *(builder.add("Squeeze", value, [0]) for value in last)]


def _scanned(builder: Emitter, x: table.Tensor, initial: list[str], cell: Cell) -> list[str]:
    units, width, body = len(cell.bias) // 4, cell.recurrent.shape[1], builder.subgraph()
    batch = x.shape[1] if isinstance(x.shape[1], int) else None
    specs = [
        TensorSpec(f"{builder.scope}/{name}", FLOAT, (batch, size))
        for name, size in (("hidden", width), ("memory", units), ("gates", 4 * units))
    ]
    hidden, memory = _step(body, cell, *map(body.input, specs))
    for value, spec in ((hidden, specs[0]), (memory, specs[1]), (hidden, specs[0])):
        body.output(value, spec)
    gates = builder.add("Add", builder.add("MatMul", x, cell.kernel.T), cell.bias)
    *last, steps = builder.add_many("Scan", *initial, gates, body=body, num_scan_inputs=1, outputs=3)
    return [steps, *last]


def _step(builder: Emitter, cell: Cell, hidden: str, memory: str, gates: str) -> tuple[str, str]:
    f = Formula(builder, FLOAT, {})
    total = f.Add(gates, f.MatMul(hidden, cell.recurrent.T))
    *sums, candidate = builder.add_many("Split", total, axis=1, num_outputs=4, outputs=4)

    def gate(number: int, seen: str) -> str:
        if cell.peepholes is None:
            return f.Sigmoid(sums[number])
        return f.Sigmoid(f.Add(sums[number], f.Mul(seen, cell.peepholes.reshape(3, -1)[number])))

    def clipped(value: str, limit: float) -> str:
        return f.Clip(value, -limit, limit) if limit > 0 else value

    kept = f.Mul(gate(_FORGET, memory), memory)
    written = f.Mul(gate(_INPUT, memory), f.Tanh(candidate))
    memory = clipped(f.Add(kept, written), cell.cell_clip)
    hidden = f.Mul(gate(_OUTPUT, memory), f.Tanh(memory))
    if cell.projection is None:
        return hidden, memory
    hidden = f.MatMul(hidden, cell.projection.T)
    hidden = hidden if cell.projection_bias is None else f.Add(hidden, cell.projection_bias)
    return clipped(hidden, cell.projection_clip), memory
