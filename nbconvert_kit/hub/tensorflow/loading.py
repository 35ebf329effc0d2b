"""What the workers that open Keras files and SavedModels have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

KEPT_MODEL_BYTES = 500_000_000
"""A larger model is opened anew for each call, so that other runtimes have the memory in between."""


@contextmanager
def one_variable_label() -> Iterator[None]:
    """Meanwhile all new variables get the same name, which in TensorFlow 2 is only a label for messages.

    TensorFlow compiles and keeps a function for each distinct name, which is up to half of a loader's work.
    """
    import tensorflow as tf

    def create(next_creator: Callable[..., tf.Variable], **settings: object) -> tf.Variable:
        with tf.name_scope(""):  # or the layer's name would go before it
            return next_creator(**settings | {"name": "variable"})

    with tf.variable_creator_scope(create):
        yield
