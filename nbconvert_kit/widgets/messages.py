"""What the bar at the bottom of the workbench says, and the buttons that it offers as next steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbconvert_kit.core.errors import CancelledError, ModelError

if TYPE_CHECKING:
    from nbconvert_kit.verify.result import Comparison

NextSteps = Mapping[str, Callable[[], None]]
"""By the label of their button. They go with their message, so none can act on a later model or name."""


@dataclass(frozen=True)
class Message:
    text: str
    check: Comparison | None = None
    """Its verdict and reason follow the text."""
    word: str | None = None
    """Shown in place of the verdict, for an edit that was meant to change the results."""
    failed: bool = False
    next_steps: NextSteps = field(default_factory=dict)

    @classmethod
    def of(cls, error: Exception) -> Message:
        text = str(error) if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        return cls(text, failed=not isinstance(error, CancelledError))

    @property
    def tone(self) -> str:
        """The name of its colour in the style sheet."""
        if self.failed:
            return "error"
        if self.check is None or self.word not in (None, self.check.verdict):
            return "info"
        return self.check.verdict

    def mentions(self, *phrases: str) -> bool:
        whole = f"{self.text} {self.check.reason if self.check else ''}"
        return any(phrase in whole for phrase in phrases)
