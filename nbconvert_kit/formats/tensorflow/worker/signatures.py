"""Opens a SavedModel with `tf.saved_model.load` and calls a signature, as its users do."""

from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from nbconvert_kit.core import progress
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.formats.tensorflow.worker.python_package import as_array, explained


def call(
    folder: Path,
    tags: Sequence[str],
    signature: str,
    calls: Sequence[Feeds],
    *,
    optimizes: bool,
    reloads: bool,
) -> list[Results]:
    """Feeds and results go by the signature's own keys. Loading again is the way to reset state."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not optimizes})
    loaded = None
    results = []
    for feeds in progress.each(calls):
        if loaded is None or reloads:
            with explained(is_loading=True):
                loaded = tf.saved_model.load(str(folder), tags=tags)
        with explained():
            arguments = {key: tf.constant(array) for key, array in feeds.items()}
            outputs = loaded.signatures[signature](**arguments)
        results.append({key: as_array(tensor.numpy()) for key, tensor in outputs.items()})
    return results
