"""The recurrent layers of the neural network format."""

from collections.abc import Sequence

import numpy as np

from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.coreml.network_weights import weight
from nbconvert_kit.formats.coreml.proto import Message
from nbconvert_kit.formats.coreml.to_onnx import recurrent, tensors
from nbconvert_kit.formats.coreml.to_onnx.builder import Builder, Value
from nbconvert_kit.formats.coreml.to_onnx.layers import ACTIVATIONS, CHANNELS
from nbconvert_kit.formats.coreml.to_onnx.table import layer

LSTM_GATES = ("inputGate", "forgetGate", "outputGate", "blockInput")
GRU_GATES = ("resetGate", "outputGate", "updateGate")
"""In the order in which the MIL operators take them."""


def _as_sequence(builder: Builder, params: Message, x: Value) -> Value:
    """[steps, batch, features]."""
    return builder.reshape(x, [0, -1, params.inputVectorSize])


def _initial_state(builder: Builder, params: Message, sequence: Value, given: Value | None) -> Value:
    """[batch, features]."""
    if given is not None:
        return builder.reshape(given, [-1, params.outputVectorSize])
    return builder.full(builder.join(builder.sizes(sequence, 1, 2), params.outputVectorSize), tensors.ZERO)


def _in_layer_form(builder: Builder, x: Value, results: Sequence[Value]) -> list[Value]:
    """With the features as channels, and the batch axes of `x`."""
    batch = builder.sizes(x, 1, CHANNELS)
    return [builder.reshape(result, [-1], batch, builder.sizes(result, -1), [1, 1]) for result in results]


def _joined(stored: Message, gates: Sequence[str], part: str, *shape: int) -> Array:
    return np.concatenate([weight(getattr(stored, gate + part), *shape) for gate in gates])


def _matrices(params: Message, stored: Message, gates: Sequence[str]) -> tuple[Array, Array]:
    """For the input and for the state."""
    width = params.outputVectorSize
    return (
        _joined(stored, gates, "WeightMatrix", width, params.inputVectorSize),
        _joined(stored, gates, "RecursionMatrix", width, width),
    )


def _activation_name(activation: Message) -> str:
    kind = activation.WhichOneof("NonlinearityType")
    hard = activation.sigmoidHard
    if kind == "sigmoidHard" and not np.allclose([hard.alpha, hard.beta], [0.2, 0.5]):
        raise UnsupportedError("with an unusual hard sigmoid can't be read")
    return str(ACTIVATIONS.get(kind, kind))


def _direction(is_reversed: bool) -> str:
    return "reverse" if is_reversed else "forward"


def _lstm(
    builder: Builder,
    params: Message,
    x: Value,
    states: Sequence[Value],
    stored: Message,
    activations: Sequence[Message],
    direction: str,
) -> list[Value]:
    options, width = params.params, params.outputVectorSize
    if options.coupledInputAndForgetGate:
        raise UnsupportedError("with coupled gates can't be read")
    bias = np.repeat(np.array([0, options.forgetBias, 0, 0], np.float32), width)
    if options.hasBiasVectors:
        bias += _joined(stored, LSTM_GATES, "BiasVector", width)
    peephole = None
    if options.hasPeepholeVectors:
        peephole = _joined(stored, LSTM_GATES[:3], "PeepholeVector", width)
    sequence = _as_sequence(builder, params, x)
    hidden, cell = [*states, None, None][:2]
    gate_activation, cell_activation, output_activation = map(_activation_name, activations)
    results = recurrent.lstm(
        builder,
        sequence,
        _initial_state(builder, params, sequence, hidden),
        _initial_state(builder, params, sequence, cell),
        *_matrices(params, stored, LSTM_GATES),
        bias,
        peephole,
        direction=direction,
        output_sequence=options.sequenceOutput,
        clip=options.cellClipThreshold or None,
        recurrent_activation=gate_activation,
        cell_activation=cell_activation,
        activation=output_activation,
    )
    return _in_layer_form(builder, x, results)


@layer("uniDirectionalLSTM")
def one_way_lstm(builder: Builder, params: Message, x: Value, *states: Value) -> list[Value]:
    direction = _direction(params.reverseInput)
    return _lstm(builder, params, x, states, params.weightParams, params.activations, direction)


@layer("biDirectionalLSTM")
def two_way_lstm(builder: Builder, params: Message, x: Value, *states: Value) -> list[Value]:
    forward_weights, backward_weights = params.weightParams
    forward = _lstm(builder, params, x, states[:2], forward_weights, params.activationsForwardLSTM, "forward")
    backward = _lstm(
        builder, params, x, states[2:], backward_weights, params.activationsBackwardLSTM, "reverse"
    )
    return [builder.add("Concat", forward[0], backward[0], axis=CHANNELS), *forward[1:], *backward[1:]]


@layer("gru")
def gru(builder: Builder, params: Message, x: Value, state: Value | None = None) -> list[Value]:
    sequence = _as_sequence(builder, params, x)
    gate_activation, output_activation = map(_activation_name, params.activations)
    results = recurrent.gru(
        builder,
        sequence,
        _initial_state(builder, params, sequence, state),
        *_matrices(params, params, GRU_GATES),
        _joined(params, GRU_GATES, "BiasVector") if params.hasBiasVectors else None,
        direction=_direction(params.reverseInput),
        output_sequence=params.sequenceOutput,
        recurrent_activation=gate_activation,
        activation=output_activation,
    )
    return _in_layer_form(builder, x, results)


@layer("simpleRecurrent")
def simple_recurrent(builder: Builder, params: Message, x: Value, state: Value | None = None) -> list[Value]:
    sequence = _as_sequence(builder, params, x)
    results = recurrent.rnn(
        builder,
        sequence,
        _initial_state(builder, params, sequence, state),
        weight(params.weightMatrix, params.outputVectorSize, -1),
        weight(params.recursionMatrix, params.outputVectorSize, -1),
        weight(params.biasVector) if params.hasBiasVector else None,
        direction=_direction(params.reverseInput),
        output_sequence=params.sequenceOutput,
        activation=_activation_name(params.activation),
    )
    return _in_layer_form(builder, x, results)
