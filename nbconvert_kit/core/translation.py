"""What a reader or a writer is asked for, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.specs import Array, Feeds


@dataclass(frozen=True)
class Origin:
    """The source tensor that a converted tensor holds: `converted == source.transpose(permutation)`."""

    tensor: str
    permutation: tuple[int, ...] | None = None
    gains: Array | None = field(default=None, compare=False)
    """Where a lower precision has scaled the channels: `converted / gains` is what equals the source."""

    def after(self, earlier: Origin) -> Origin:
        """Follow this origin through `earlier`, the origin of `self.tensor`."""
        permutation = self.permutation or earlier.permutation
        if self.permutation and earlier.permutation:
            permutation = tuple(earlier.permutation[axis] for axis in self.permutation)
        gains = earlier.gains
        if gains is not None and self.permutation:
            missing_axes = (1,) * (len(self.permutation) - gains.ndim)
            gains = gains.reshape(missing_axes + gains.shape).transpose(self.permutation)
        if self.gains is not None:
            gains = self.gains if gains is None else self.gains * gains
        return Origin(earlier.tensor, permutation, gains)


Made = TypeVar("Made", bound=ModelFile, covariant=True)


@dataclass(frozen=True)
class Translation(Generic[Made]):
    """A model in another format, with its provenance.

    `origins` is keyed by the new tensor names. Inputs and outputs keep their order, and need an
    entry only when they are renamed or transposed. `notes` go into the Step that users see.
    """

    file: Made
    origins: Mapping[str, Origin] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    exact: Callable[[], Translation[ModelFile]] | None = None
    """Where `file` keeps a quantized source in integer kernels: the same with float32 kernels."""
    can_be_shrunk: bool = True
    """False where `file` has a form that suits only its own precision, as Winograd's convolutions do."""


@dataclass(frozen=True)
class Request:
    """What `convert` asks of every writer. Options of one target alone are keywords of its `write`."""

    precision: str = "float32"
    calibration: Sequence[Feeds] = ()
    example_shapes: Callable[[], Mapping[str, tuple[int, ...]]] = dict
    """Input shapes on which the source really ran. A call waits for that run."""
    io: str | None = None
    """Either "int8" or "uint8", where inputs and outputs of real numbers are to become integers."""
    device: str | None = None
    """One of the format's `devices`, or None for the CPU."""
    in_float32: Translation[ModelFile] | None = None
    """What `write` gave for the same source and settings, for a quantizer to start from."""
