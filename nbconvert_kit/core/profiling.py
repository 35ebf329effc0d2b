"""How every runtime measures latency, and what its own profiler reports."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbconvert_kit.core import progress

FEWEST_RUNS = 5
MOST_RUNS = 30
SECONDS_OF_RUNS = 0.5


@dataclass(frozen=True)
class Kernel:
    """One step that the runtime timed."""

    op: str
    """In the runtime's own words."""
    tensors: tuple[str, ...]
    """The file's tensors that it is known to compute; none if the runtime added the step itself."""
    seconds: float


@dataclass(frozen=True)
class Timings:
    kernels: tuple[Kernel, ...]
    notes: tuple[str, ...] = ()


class Cost(NamedTuple):
    """Of the saved file, in a process of its own."""

    latency: float
    """Median seconds for one call on one thread."""
    peak_memory: int | None
    """The bytes by which opening and running it grow that process; None where the system doesn't say."""


def median_seconds(run: Callable[[], object], budget: float = 0.3) -> float:
    """The median over at least three runs and about `budget` seconds, after a warm-up."""
    run()
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def runs() -> Iterator[int]:
    """Counts the runs of a profile, of which the first is a warm-up."""
    deadline = time.perf_counter() + SECONDS_OF_RUNS
    for number in range(MOST_RUNS + 1):
        if number > FEWEST_RUNS and time.perf_counter() > deadline:
            return
        progress.checkpoint()
        yield number


def typical(samples: Sequence[Sequence[Sequence[Kernel]]]) -> tuple[Kernel, ...]:
    """From the kernels of each run on each sample: the median over runs, and the mean over samples."""
    seconds: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
    for repeats in samples:
        by_run: dict[tuple[str, tuple[str, ...]], list[float]] = {}
        for number, kernels in enumerate(repeats):
            for kernel in kernels:
                times = by_run.setdefault((kernel.op, kernel.tensors), [0.0] * len(repeats))
                times[number] += kernel.seconds
        for key, times in by_run.items():
            seconds[key] += statistics.median(times) / len(samples)
    return tuple(Kernel(op, tensors, total) for (op, tensors), total in seconds.items())


def milliseconds(seconds: float) -> str:
    """For example "14.2 ms"."""
    rounded = float(f"{seconds * 1000:.3g}")
    return f"{rounded:g} ms" if seconds else "< 0.001 ms"
