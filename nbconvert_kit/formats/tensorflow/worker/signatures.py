"""Opens a SavedModel with `tf.saved_model.load` and calls a signature, as its users do."""

from collections.abc import Callable, Sequence
from pathlib import Path

import tensorflow as tf

from nbconvert_kit.core import progress
from nbconvert_kit.core.runtime import Call, Result
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.formats.tensorflow.worker.python_package import as_array, explained
from nbconvert_kit.hub.tensorflow.variable_labels import one_variable_label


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
    results = []
    run = None
    for feeds in progress.each(calls):
        if run is None or reloads:
            run = _loaded(folder, tags, signature, optimizes=optimizes)
        results.append(run(feeds))
    return results


def drive(folder: Path, tags: Sequence[str], signature: str, driver: Callable[[Call], Result]) -> Result:
    return driver(_loaded(folder, tags, signature, optimizes=True))


def _loaded(folder: Path, tags: Sequence[str], signature: str, *, optimizes: bool) -> Call:
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not optimizes})
    with explained(is_loading=True), one_variable_label():
        loaded = tf.saved_model.load(str(folder), tags=tags)

    def run(feeds: Feeds) -> Results:
        progress.checkpoint()
        with explained():
            arguments = {key: tf.constant(array) for key, array in feeds.items()}
            outputs = loaded.signatures[signature](**arguments)
        return {key: as_array(tensor.numpy()) for key, tensor in outputs.items()}

    return run
