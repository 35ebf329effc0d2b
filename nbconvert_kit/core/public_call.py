"""What surrounds every function and method that users call."""

from collections.abc import Iterator
from contextlib import contextmanager

from nbconvert_kit.core.blobs import sealing
from nbconvert_kit.core.errors import as_model_errors
from nbconvert_kit.core.garbage_collection import defer_full_gc


@contextmanager
def public_call() -> Iterator[None]:
    """A decorator: whatever fails is a ModelError, and the files of the Models that it makes are sealed."""
    try:
        with as_model_errors(), defer_full_gc(), sealing():
            yield
    except KeyboardInterrupt as interrupt:
        # IPython shows this in place of a traceback through our own frames.
        vars(interrupt)["_render_traceback_"] = lambda: ["KeyboardInterrupt: stopped. Nothing was changed."]
        raise
