"""Keeps Python's garbage collector from making the work on a large graph slower than linear."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nbconvert_kit.core import system

_NEW_OBJECTS = 20_000
_NEVER = 2**30
_lock = threading.Lock()
_usual_thresholds = gc.get_threshold()


@contextmanager
def defer_full_gc() -> Iterator[None]:
    """Collect only the newest objects, and seldom. Older generations hold every node built so far."""
    global _usual_thresholds
    if not _lock.acquire(blocking=False):  # an enclosing call, or another thread's, has done it
        yield
        return
    try:
        _usual_thresholds = gc.get_threshold()
        gc.set_threshold(_NEW_OBJECTS if _usual_thresholds[0] else 0, _NEVER, _NEVER)
        yield
    finally:
        _resume()


def _resume() -> None:
    if _lock.locked():
        gc.set_threshold(*_usual_thresholds)
        _lock.release()


# A pool's process is forked in the middle of a call, which it never finishes.
system.after_fork(_resume)
