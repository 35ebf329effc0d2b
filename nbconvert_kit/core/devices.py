"""The hardware that a model is shipped to, and what that hardware's own software says of a file."""

from dataclasses import dataclass

from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.runtime import Runtime


@dataclass(frozen=True)
class Device:
    title: str
    is_integer_only: bool = False
    """Converting for it means precision="int8", with integer inputs and outputs."""


@dataclass(frozen=True)
class DeviceRun:
    """A way to run the file that the check uses besides the format's own runtime."""

    label: str
    """For the verdict, such as "LiteRT's GPU accelerator in float16"."""
    runtime: Runtime
    """Only its `run_saved` is called."""
    precision: str = "float32"
    """The arithmetic that the device uses where the file says float32."""
    tolerance: float | None = None
    """Of an output's largest value, where the device's standard allows more error than a CPU makes."""
    is_slow: bool = False
    """Whether a call takes seconds, as on an emulated GPU. It then gets two samples."""


@dataclass(frozen=True)
class Survey:
    runs: tuple[DeviceRun, ...] = ()
    remark: str = ""
    """A sentence for the verdict: whose software took the file, or that only rules were applied."""
    findings: tuple[Finding, ...] = ()
    """An error stops the conversion, and the others become notes of its Step."""
