"""The errors that users see."""

from typing import Any


class ModelError(Exception):
    """Something about a model or a request is wrong. The message names the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our own frames.
        return f"{type(self).__name__}: {self}".splitlines()


class MismatchError(ModelError):
    """A converted model computes something else. Both it and the evidence are kept for inspection."""

    def __init__(self, message: str, model: Any = None, comparison: Any = None) -> None:
        super().__init__(message)
        self.model = model
        self.comparison = comparison


class CancelledError(ModelError):
    """The user stopped the work."""
