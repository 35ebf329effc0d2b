"""Cold time and peak memory of a command, with all its processes counted together."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """The peak of the summed resident memory. Pages that processes share count once for each."""
    succeeded: bool
    output: str

    @property
    def printed_seconds(self) -> list[float]:
        """The times that the program measured itself, and printed as "seconds 1.5"."""
        return [float(line.split()[1]) for line in self.output.splitlines() if line.startswith("seconds ")]


def _resident(root: psutil.Process) -> int:
    """Until a new child has started its program, it shows its parent's address space, which counts once."""
    by_address_space = {}
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = process.memory_info()
                by_address_space[memory.vms, tuple(process.cmdline())] = memory.rss
    return sum(by_address_space.values())


def cold(command: Sequence[object], cwd: Path | None = None, env: Mapping[str, str] | None = None) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(
            list(map(str, command)), cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        while process.poll() is None:
            peak = max(peak, _resident(process))
            time.sleep(SAMPLE_SECONDS)
        seconds = time.perf_counter() - start
        log.seek(0)
        return Cost(seconds, peak / 1e6, process.returncode == 0, log.read())


def cold_python(code: str, *arguments: object, python: object = sys.executable) -> Cost:
    """Run `code` in a new interpreter. Raises if it fails."""
    cost = cold([python, "-c", code, *arguments])
    if not cost.succeeded:
        raise RuntimeError(cost.output[-2000:])
    return cost


def ratio_text(ratios: Iterable[float]) -> str:
    """The geometric mean, with the range."""
    values = list(ratios)
    return f"{statistics.geometric_mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """As Markdown."""
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]
    )
