"""Gives freed memory back to the system, after work on a large model."""

import ctypes
import gc
import sys

LARGE_BYTES = 25_000_000


def release_after(model_size: int, *, of_this_call: bool = False) -> None:
    """Modules and lowered graphs are cycles, which would hold their weights while the next step runs.

    `of_this_call` skips older objects, of which importing a framework makes millions.
    """
    if model_size > LARGE_BYTES:
        gc.collect(1 if of_this_call else 2)
        trim()


def trim() -> None:
    """glibc keeps freed blocks of a few megabytes, the size of most weights, for the life of the process."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if malloc_trim:
        malloc_trim(0)
