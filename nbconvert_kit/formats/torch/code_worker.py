"""Runs generated code as its users will. Imported in a worker only."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from nbconvert_kit.codegen.running import Script
from nbconvert_kit.core import progress
from nbconvert_kit.core.garbage_collection import defer_full_gc
from nbconvert_kit.core.profiling import median_seconds
from nbconvert_kit.core.runtime import Call, Result
from nbconvert_kit.core.specs import Feeds, Results

with defer_full_gc():  # collections are a tenth of this import's time
    import torch

_loaded = lru_cache(maxsize=2)(Script.load)


def _call(script: Script, feeds: Feeds) -> Results:
    module = _loaded(script)
    tensors = [torch.from_numpy(np.array(feeds[name], order="C")) for name in script.inputs]
    with torch.no_grad():
        results = module(*tensors)
    results = results if isinstance(results, tuple) else (results,)
    return {name: result.detach().numpy() for name, result in zip(script.outputs, results, strict=True)}


def run(script: Script, calls: Sequence[Feeds]) -> list[Results]:
    return [_call(script, feeds) for feeds in progress.each(calls)]


def drive(script: Script, driver: Callable[[Call], Result]) -> Result:
    return driver(partial(_call, script))


def latency(script: Script, feeds: Feeds) -> float:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return median_seconds(partial(_call, script, feeds))
    finally:
        torch.set_num_threads(threads)
