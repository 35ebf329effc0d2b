"""Recurrent layers that are one operator. Keras's are traced as CudnnRNN, so that they stay whole."""

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.hub.tensorflow.analysis.facts import Fact
from nbconvert_kit.hub.tensorflow.graph import Attributes
from nbconvert_kit.hub.tensorflow.to_onnx.emitter import Emitter
from nbconvert_kit.hub.tensorflow.to_onnx.table import Tensor, kernel

# The ONNX operator, and where cuDNN keeps each of its gates: iofc from ifco, and zrh from rzh.
_CUDNN_CELLS = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2]), "rnn_tanh": ("RNN", [0])}
# Where each version keeps ONNX's gates, which are input, output, forget and cell.
_BLOCK_GATES = {"BlockLSTM": [0, 3, 2, 1], "BlockLSTMV2": [0, 3, 1, 2]}
_FORGET_GATE = 2
_BLOCK_GATE_OUTPUTS, _BLOCK_CELL_OUTPUT = (0, 2, 3, 4, 5), 1


@kernel("CudnnRNN")
def cudnn_rnn(
    builder: Emitter,
    x: Tensor,
    hidden: Tensor,
    cell: Tensor,
    params: Tensor,
    *,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
) -> list[str]:
    """`params` holds each gate's input weights, then each one's recurrent weights, then both biases."""
    layers, _, units = hidden.shape
    is_one_plain_layer = rnn_mode in _CUDNN_CELLS and layers == 1 and input_mode == "linear_input"
    if not is_one_plain_layer or not isinstance(units, int):
        raise UnsupportedError("has several layers or directions, a ReLU, or no input weights")
    op, order = _CUDNN_CELLS[rnn_mode]
    rows = len(order) * units
    weights, recurrence, biases = np.split(params.value, [-rows * (units + 2), -rows * 2])
    learned = (
        _in_gate_order(weights, order).reshape(1, rows, -1),
        _in_gate_order(recurrence, order).reshape(1, rows, -1),
        biases.reshape(2, len(order), units)[:, order].reshape(1, -1),
    )
    state = [hidden, cell] if op == "LSTM" else [hidden]
    steps, *last_state = builder.add_many(
        op,
        x,
        *learned,
        None,  # the lengths
        *state,
        outputs=1 + len(state),
        hidden_size=units,
        linear_before_reset=1 if op == "GRU" else None,
    )
    return [builder.add("Squeeze", steps, [1]), last_state[0], last_state[-1], ""]


def _in_gate_order(values: Array, order: list[int]) -> Array:
    """A new array with one row for each gate."""
    return values.reshape(len(order), -1)[order]


@kernel("BlockLSTM BlockLSTMV2")
def block_lstm(
    builder: Emitter,
    steps: Tensor,
    x: Tensor,
    cell: Tensor,
    hidden: Tensor,
    *learned: Tensor,
    attrs: Attributes,
) -> list[str]:
    """Of its seven outputs, ONNX has the hidden state at every step, and the cell's at the last."""
    _refuse_unlike_onnx(builder, steps, x, attrs)
    joint_weights, input_peephole, forget_peephole, output_peephole, bias = (one.value for one in learned)
    order, units = _BLOCK_GATES[builder.kind], len(bias) // 4
    joint_weights = _in_gate_order(joint_weights.T, order).reshape(1, 4 * units, -1)
    bias = _in_gate_order(bias, order)
    if builder.kind == "BlockLSTM":
        bias[_FORGET_GATE] += attrs.get("forget_bias", 1.0)
    both_biases = np.concatenate([bias, np.zeros_like(bias)]).reshape(1, -1)
    peepholes = None
    if attrs.get("use_peephole"):
        peepholes = np.concatenate([input_peephole, output_peephole, forget_peephole])[None]
    hidden_steps, _, last_cell = builder.add_many(
        "LSTM",
        x,
        joint_weights[..., :-units],
        joint_weights[..., -units:],
        both_biases,
        None,  # the lengths
        builder.add("Unsqueeze", hidden, [0]),
        builder.add("Unsqueeze", cell, [0]),
        peepholes,
        hidden_size=units,
        outputs=3,
    )
    facts = list(builder.results)
    facts[_BLOCK_CELL_OUTPUT] = Fact(x.dtype, (1, *builder.result.shape[1:]))
    builder.results = facts
    return ["", last_cell, "", "", "", "", builder.add("Squeeze", hidden_steps, [1])]


def _refuse_unlike_onnx(builder: Emitter, steps: Tensor, x: Tensor, attrs: Attributes) -> None:
    cell_clip = attrs.get("cell_clip", 3.0 if builder.kind == "BlockLSTM" else 0.0)
    if cell_clip > 0 or any(map(builder.place.is_read, _BLOCK_GATE_OUTPUTS)):
        raise UnsupportedError("clips its cell, or has its gates read by other nodes")
    runs_to_end = steps.fact.value is not None and steps.fact.value.item() == x.shape[0]
    if not runs_to_end or not builder.place.only_last_is_read(_BLOCK_CELL_OUTPUT):
        raise UnsupportedError("stops early, or has the cell's earlier states read by other nodes")
