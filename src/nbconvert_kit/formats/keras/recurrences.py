"""Traces the usual recurrent layers as one operator each, where Keras would write a loop.

Every target then gets its own LSTM or GRU. Such a graph is only translated: it runs on no CPU.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from nbconvert_kit.core.specs import Array

# cuDNN's name for the cell, and where Keras keeps each of its gates.
_CELLS = {"LSTM": ("lstm", [0, 1, 2, 3]), "GRU": ("gru", [1, 0, 2]), "SimpleRNN": ("rnn_tanh", [0])}
_USUAL = {"activation": "tanh", "recurrent_activation": "sigmoid", "reset_after": True, "time_major": False}


def stand_ins(model: Any) -> list[tuple[Any, Callable[..., Any]]]:
    """Each such layer, with the function to run in place of its `call`."""
    return [(layer, _stand_in(layer)) for layer in model._flatten_layers() if _is_usual(layer)]


def _is_usual(layer: Any) -> bool:
    kind = type(layer)
    if kind.__name__ not in _CELLS or kind.__module__.partition(".")[0] not in ("keras", "tf_keras"):
        return False
    config = layer.get_config()
    is_plain = layer.compute_dtype == "float32" and not layer.stateful
    return is_plain and all(config.get(key, value) == value for key, value in _USUAL.items())


def _parameters(layer: Any, order: list[int]) -> Array:
    kernel, recurrence, *bias = layer.get_weights()
    biases = np.zeros((2, kernel.shape[1]), np.float32)
    if bias:
        biases[: bias[0].ndim] = bias[0]
    return np.concatenate(
        [part.reshape(len(order), -1)[order].ravel() for part in (kernel.T, recurrence.T, *biases)]
    )


def _stand_in(layer: Any) -> Callable[..., Any]:
    (mode, order), own_call = _CELLS[type(layer).__name__], layer.call
    parameters, count = _parameters(layer, order), 2 if mode == "lstm" else 1

    def call(*args: Any, **kwargs: Any) -> Any:
        is_masked = any(mask is not None for mask in tf.nest.flatten(kwargs.get("mask")))
        if len(args) != 1 or is_masked or kwargs.get("training"):
            return own_call(*args, **kwargs)
        x, *state = (t for t in tf.nest.flatten([args, kwargs.get("initial_state")]) if t is not None)
        state = state or [tf.zeros([tf.shape(x)[0], layer.units])] * count
        steps = tf.transpose(x[:, ::-1] if layer.go_backwards else x, [1, 0, 2])
        ends = {"input_h": state[0][None], "input_c": state[-1][None]}
        every, *last, _ = tf.raw_ops.CudnnRNN(
            input=steps, **ends, params=parameters, rnn_mode=mode, is_training=False
        )
        state = [tf.squeeze(value, 0) for value in last[:count]]
        result = tf.transpose(every, [1, 0, 2]) if layer.return_sequences else state[0]
        return (result, *state) if layer.return_state else result

    return call
