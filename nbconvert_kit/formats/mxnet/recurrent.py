"""The rule for MXNet's fused RNN, LSTM and GRU."""

from typing import NamedTuple

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array, Size
from nbconvert_kit.formats.mxnet.table import NetBuilder, rule
from nbconvert_kit.hub.layered.refusals import WeightsError

_CELLS = {
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [1, 0, 2]),
    "rnn_tanh": ("RNN", [0]),
    "rnn_relu": ("RNN", [0]),
}
"""ONNX's operator, and MXNet's gates in ONNX's order."""


class _Weights(NamedTuple):
    """Those of one layer, as ONNX takes them."""

    input: Array
    recurrence: Array
    bias: Array


@rule("RNN")
def recurrent(
    builder: NetBuilder,
    x: str,
    parameters: str,
    *states: str,
    state_size: int,
    num_layers: int,
    mode: str,
    bidirectional: bool = False,
    p: float = 0,
    state_outputs: bool = False,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
) -> list[str]:
    if use_sequence_length:
        raise UnsupportedError("with sequence lengths is not translated")
    op, gates = _CELLS[mode]
    directions = 2 if bidirectional else 1
    steps, batch, features = builder.shape(x)
    layers = _unpacked(builder.constants[parameters], gates, num_layers, directions, state_size, features)
    state_shape = builder.join(directions, builder.sizes(x, 1, 2), state_size)

    final_states = []
    for index, weights in enumerate(layers):
        start, end = index * directions, (index + 1) * directions
        own_states = [builder.add("Slice", state, [start], [end]) for state in states]
        sequence, *final = builder.add_many(
            op,
            x,
            *weights,
            None,  # the lengths
            *(builder.add("Expand", state, state_shape) for state in own_states),
            outputs=1 + len(states),
            hidden_size=state_size,
            direction="bidirectional" if bidirectional else None,
            linear_before_reset=1 if op == "GRU" else None,
            activations=["Relu"] * directions if mode == "rnn_relu" else None,
        )
        x = builder.reshape(
            builder.add("Transpose", sequence, perm=[0, 2, 1, 3]), 0, 0, directions * state_size
        )
        builder.declare_shape(x, parameters, [steps, batch, directions * state_size])
        for state in final:
            builder.declare_shape(state, parameters, [directions, batch, state_size])
        final_states.append(final)
    return [x, *(builder.add("Concat", *by_layer, axis=0) for by_layer in zip(*final_states, strict=True))]


def _unpacked(
    values: Array, gates: list[int], layer_count: int, directions: int, units: int, features: Size
) -> list[_Weights]:
    """`values` is one vector: two matrices for each layer and direction, and then two biases for each."""
    rows, later_width = len(gates) * units, directions * units
    # Each row of each direction has one number for every feature of the first layer, and these others.
    other_columns = (layer_count - 1) * later_width + layer_count * (units + 2)
    columns, rest = divmod(values.size, directions * rows)
    first_width = columns - other_columns
    if rest or first_width < 1 or (isinstance(features, int) and features != first_width):
        raise WeightsError(f"has {values.size:,} parameters, which is not the number that its sizes need")

    def in_onnx_order(matrices: Array) -> Array:
        return matrices.reshape(directions, len(gates), -1)[:, gates].reshape(directions, rows, -1)

    biases = values[-layer_count * directions * 2 * rows :].reshape(
        layer_count, directions, 2, len(gates), -1
    )
    layers, start = [], 0
    for index in range(layer_count):
        width = later_width if index else first_width
        end = start + directions * rows * (width + units)
        matrices = values[start:end].reshape(directions, -1)
        for_input, for_state = matrices[:, : rows * width], matrices[:, rows * width :]
        bias = biases[index][:, :, gates].reshape(directions, -1)
        layers.append(_Weights(in_onnx_order(for_input), in_onnx_order(for_state), bias))
        start = end
    return layers
