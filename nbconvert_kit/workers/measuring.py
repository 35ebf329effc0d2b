"""Measures in a new process, where no earlier model has left memory or a library behind."""

import atexit
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from nbconvert_kit.core.profiling import Cost
from nbconvert_kit.workers.process import Worker


@contextmanager
def new_worker(title: str, preload: str) -> Iterator[Worker]:
    worker = Worker(title, preload)
    try:
        yield worker
    finally:
        worker.stop()
        atexit.unregister(worker.stop)


def cost(title: str, module: str, *arguments: object) -> Cost:
    """`module` is one of ours whose function `latency` opens a model and times it."""
    with new_worker(title, module) as worker:
        return Cost(*worker.call("workers.measuring:_latency_and_growth", module, arguments))


def _latency_and_growth(module: str, arguments: tuple[object, ...]) -> Cost:
    latency = import_module(f"nbconvert_kit.{module}").latency
    with suppress(OSError):  # makes Linux forget the peak so far, which includes unpickling the sample
        Path("/proc/self/clear_refs").write_text("5")
    before = _peak_resident_bytes()
    seconds = latency(*arguments)
    after = _peak_resident_bytes()
    return Cost(seconds, None if before is None or after is None else after - before)


def _peak_resident_bytes() -> int | None:
    if sys.platform == "linux":  # its `ru_maxrss` starts from the parent's
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
