"""Opens a SavedModel with `tf.saved_model.load` and calls a signature, as its users do."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import tensorflow as tf

from nbconvert_kit.core import progress
from nbconvert_kit.core.runtime import Call, Result
from nbconvert_kit.core.specs import Feeds, Results
from nbconvert_kit.formats.tensorflow.plan import Lifetime
from nbconvert_kit.formats.tensorflow.worker.python_package import as_array, explained
from nbconvert_kit.hub.tensorflow.loading import one_variable_label


def call(
    folder: Path,
    tags: tuple[str, ...],
    signature: str,
    calls: Sequence[Feeds],
    *,
    optimizes: bool,
    lifetime: Lifetime,
) -> list[Results]:
    """Feeds and results go by the signature's own keys."""
    _use_optimizer(optimizes)
    load = _kept if lifetime == "kept" else _loaded
    results = []
    run = None
    for feeds in progress.each(calls):
        if run is None or lifetime == "one call":
            run = load(folder, tags, signature)
        results.append(run(feeds))
    return results


def drive(folder: Path, tags: tuple[str, ...], signature: str, driver: Callable[[Call], Result]) -> Result:
    _use_optimizer(True)
    return driver(_loaded(folder, tags, signature))


def _loaded(folder: Path, tags: tuple[str, ...], signature: str) -> Call:
    with explained(is_loading=True), one_variable_label():
        loaded = tf.saved_model.load(str(folder), tags=tags)

    def run(feeds: Feeds) -> Results:
        progress.checkpoint()
        with explained():
            arguments = {key: tf.constant(array) for key, array in feeds.items()}
            outputs = loaded.signatures[signature](**arguments)
        return {key: as_array(tensor.numpy()) for key, tensor in outputs.items()}

    return run


_kept = lru_cache(maxsize=1)(_loaded)


def _use_optimizer(optimizes: bool) -> None:
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not optimizes})
