"""The Model: what users hold. Each method hands its work to the module that does it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbconvert_kit.core.artifact import Artifact, Origin
from nbconvert_kit.core.findings import Findings, Fix
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.specs import Array, TensorSpec

if TYPE_CHECKING:
    from nbconvert_kit.comparison.result import Comparison


@dataclass(frozen=True)
class Change:
    """How a Model came from the one before it: by a `fix`, or by a conversion that left `origins`."""

    title: str
    code: str
    notes: tuple[str, ...] = ()
    before: Model | None = None
    fix: Fix | None = None
    origins: Mapping[str, Origin] = field(default_factory=dict)


@dataclass(frozen=True)
class Step(Shown):
    """What was done, the Model after it, and the Python line that repeats it."""

    title: str
    model: Model
    code: str
    notes: tuple[str, ...] = ()


class History(tuple[Step, ...], Shown):
    """The steps that led to a Model, oldest first."""


@dataclass(frozen=True, eq=False, repr=False)
class Model(Shown):
    """An immutable model in one format. Make one with `nk.load`."""

    artifact: Artifact
    change: Change
    comparison: Comparison | None = None
    """The check of the last step, if that converted the model or changed its results."""

    @property
    def format(self) -> str:
        return self.artifact.format

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.artifact.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.artifact.outputs

    @property
    def native(self) -> Any:
        """A new copy of the framework's own object."""
        return self.artifact.native()

    @property
    def history(self) -> History:
        earlier = self.change.before.history if self.change.before else ()
        return History((*earlier, Step(self.change.title, self, self.change.code, self.change.notes)))

    def diagnose(self, target: str | None = None) -> Findings:
        """What is wrong with the model and, given a target, what blocks the way to it."""
        return Findings(self.artifact.findings(target))

    def patch(self, *fixes: Fix) -> Model:
        """A new Model with these fixes applied or, with none given, every recommended one."""
        from nbconvert_kit.patching import patch

        return patch(self, fixes)

    def convert(self, to: str, **options: Any) -> Model:
        """Convert, run the result, and compare it with this model."""
        from nbconvert_kit.converting import convert

        return convert(self, to, **options)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        return self.artifact.run([feeds])[0]

    def view(self, **options: Any) -> Any:
        """Netron, inline."""
        from nbconvert_kit.display.netron import view

        return view(self, **options)

    def save(self, path: str | PathLike[str]) -> Path:
        self.artifact.save(Path(path))
        return Path(path)
