"""What a runtime's own profiler reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    """One step that the runtime timed."""

    op: str
    """In the runtime's own words."""
    nodes: tuple[str, ...]
    """The file's nodes whose work it does: several if they were fused, none if the runtime added it."""
    seconds: float


@dataclass(frozen=True)
class Timings:
    kernels: tuple[Kernel, ...]
    notes: tuple[str, ...] = ()


def milliseconds(seconds: float) -> str:
    """For example "14.2 ms"."""
    rounded = float(f"{seconds * 1000:.3g}")
    return f"{rounded:g} ms"
