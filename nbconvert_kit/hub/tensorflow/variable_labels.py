"""Lets a stock loader make a model's variables sooner. Imported in a worker only."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import tensorflow as tf


def one_variable_label() -> AbstractContextManager[None]:
    """Meanwhile all new variables get the same name, which in TensorFlow 2 is only a label for messages.

    TensorFlow compiles and keeps a function for each distinct name, which is up to half of a loader's work.
    """
    scope: AbstractContextManager[None] = tf.variable_creator_scope(_create)
    return scope


def _create(next_creator: Callable[..., tf.Variable], **settings: object) -> tf.Variable:
    with tf.name_scope(""):  # or the layer's name would go before it
        return next_creator(**settings | {"name": "variable"})
