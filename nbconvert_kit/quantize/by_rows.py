"""Works through a large array in blocks of rows that fit the processor's cache, on several cores."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nbconvert_kit.core import progress
from nbconvert_kit.core.specs import Array

BLOCK_VALUES = 1 << 17
MOST_THREADS = 4


def fill_by_rows(result: Array, function: Callable[..., Array], *arrays: Array) -> None:
    """`result[:] = function(*arrays)`, for a function that treats each row by itself."""
    progress.checkpoint()
    rows, block_count = len(result), math.ceil(arrays[0].size / BLOCK_VALUES)
    threads = min(os.cpu_count() or 1, MOST_THREADS, block_count, rows)
    if not threads:
        return
    block_count = min(threads * math.ceil(block_count / threads), rows)
    bounds = np.linspace(0, rows, block_count + 1, dtype=int)

    def fill(thread: int) -> None:
        for start, end in zip(bounds[thread::threads], bounds[thread + 1 :: threads], strict=False):
            result[start:end] = function(*(array[start:end] for array in arrays))

    # NumPy releases the GIL. A pool that outlived the call would hang in a forked process.
    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(fill, thread) for thread in range(1, threads)]
        fill(0)
        for other in others:
            other.result()
