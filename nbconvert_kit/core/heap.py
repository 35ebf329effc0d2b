"""Gives freed memory back to the system, after work on a large model."""

import ctypes
import sys


def trim() -> None:
    """glibc keeps freed blocks of a few megabytes, the size of most weights, for the life of the process."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if malloc_trim:
        malloc_trim(0)
