"""What is wrong with a model, and the fixes on offer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.specs import Feeds

if TYPE_CHECKING:
    from nbconvert_kit.core.editor import Editor
    from nbconvert_kit.core.model_file import ModelFile
    from nbconvert_kit.core.translation import Origin

Severity = Literal["error", "warning", "info"]


class Fix(ABC):
    """A repair or a hand edit. Subclasses are frozen dataclasses, so that they pickle, compare and hash."""

    keeps_results: ClassVar[bool] = True
    """`convert` applies such a fix unasked, and still checks against the model before it."""
    is_repeatable: ClassVar[bool] = True
    """False where the result depends on more than the fix's fields, as on what `nk.rewrite` has defined."""

    @property
    @abstractmethod
    def description(self) -> str:
        """What it does, as a short imperative phrase."""

    @property
    @abstractmethod
    def code(self) -> str:
        """The Python expression that makes it, such as `nk.fixes.bind('phase_train', False)`."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What users should know of it, for its Step."""
        return ()

    @abstractmethod
    def apply(self, file: ModelFile, editor: Editor[ModelFile]) -> ModelFile:
        """Return the changed model, or raise a ModelError that says why the fix doesn't apply."""

    def bound_inputs(self, file: ModelFile) -> Feeds:
        """What `file`, the model before this fix, must be fed to compute what the fixed one does."""
        return {}

    def origins(self, file: ModelFile) -> Mapping[str, Origin]:
        """The tensors of `file` that this fix renames, by their new names."""
        return {}

    def __repr__(self) -> str:
        return self.code


@dataclass(frozen=True)
class Finding(Shown):
    """One cause, with the nodes that it concerns. The first fix is the recommended one.

    An "error" blocks conversion until it is fixed.
    """

    code: str
    severity: Severity
    message: str
    nodes: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()

    def __str__(self) -> str:
        calls = [f"model.patch({fix.code})" for fix in self.fixes]
        width = max(map(len, calls), default=0)
        offers = [
            f"    {call:{width}}  {fix.description}" for call, fix in zip(calls, self.fixes, strict=True)
        ]
        return "\n".join([self.message, *offers])


class Findings(tuple[Finding, ...], Shown):
    """The result of a diagnosis."""

    def __repr__(self) -> str:
        return "\n".join(f"{finding.severity}: {finding}" for finding in self) or "Nothing wrong was found."


class BlockedError(ModelError):
    """A refusal that lists every blocker at once."""

    def __init__(self, findings: Iterable[Finding], headline: str = "Can't convert this model yet") -> None:
        self.findings = Findings(findings)
        self.headline = headline
        super().__init__(self.findings, headline)

    def __str__(self) -> str:
        return "\n".join([f"{self.headline}:", *(f"- {finding}" for finding in self.findings)])
