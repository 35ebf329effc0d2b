"""The panels: each shows a template of `page/`, filled from the session."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import traitlets
from anywidget import AnyWidget

from nbconvert_kit.api.model import Model
from nbconvert_kit.core.code import call
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.display import html
from nbconvert_kit.widgets import files, forms, plots, tradeoff_chart
from nbconvert_kit.widgets.actions.next_steps import with_controls
from nbconvert_kit.widgets.details import details
from nbconvert_kit.widgets.messages import Message
from nbconvert_kit.widgets.preview import preview
from nbconvert_kit.widgets.session import Session

if TYPE_CHECKING:
    from nbconvert_kit.verify.result import Comparison

PAGE = Path(__file__).with_name("page")
STYLES = (Path(html.__file__).with_name("templates") / "results.css", PAGE / "workbench.css")
TABS = {
    "model": "Model",
    "findings": "Findings",
    "edit": "Edit",
    "samples": "Samples",
    "convert": "Convert",
    "tradeoffs": "Trade-offs",
    "compare": "Compare",
    "profile": "Profile",
    "code": "Code",
    "save": "Save",
}


class Panel(AnyWidget):
    _esm = "".join((PAGE / name).read_text("utf-8") for name in ("transfers.js", "panel.js"))
    _css = "".join(path.read_text("utf-8") for path in STYLES)
    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, name: str, session: Session) -> None:
        super().__init__()
        self._name, self._session = name, session
        self._images = lru_cache(16)(plots.images)
        self._comparison: Comparison | None = None
        self.lacks_plot = False
        """Whether it shows a new verdict without its plot, which takes longer. A second refresh adds it."""
        self._slow_helpers = {
            "plot": self._plot,
            "preview": lru_cache(1)(preview),
            "source_code": lru_cache(1)(_source_code),
        }

    def refresh(self) -> None:
        self.lacks_plot = False
        needs_model = self._name not in ("timeline", "status", "open")
        template = "empty" if needs_model and not self._session.stages.current else self._name
        self.html = html.fill(
            f"widgets/page/{template}.html", session=self._session, **_HELPERS, **self._slow_helpers
        )

    def _plot(self, comparison: Comparison, kind: str) -> tuple[list[str], str]:
        if comparison is self._comparison:
            return self._images(comparison, kind)
        self._comparison, self.lacks_plot = comparison, True
        return [], "Drawing the plot…"


def _tabs(session: Session) -> dict[str, str]:
    """Code is there only for the targets that can be saved as code."""
    has_code = session.model.format in ("torch", "keras") and session.model.conversion_check is not None
    return {name: title for name, title in TABS.items() if name != "code" or has_code or session.tab == name}


def _source_code(model: Model) -> tuple[str, str]:
    """The text, or else why there is none."""
    from nbconvert_kit.api.source_code import code_of

    try:
        text = code_of(model)
    except ModelError as error:
        return "", str(error)
    return (text, "") if text else ("", "Convert to PyTorch or Keras, and the result's code shows here.")


def _message(session: Session) -> Message | None:
    message = session.message
    return with_controls(session, message) if message else None


def _code(session: Session) -> str:
    saved = session.saved.get(session.model)
    return session.model.history.code + (f"\n{call('model.save', saved)}" if saved else "")


_HELPERS = {
    "code": _code,
    "details": details,
    "files": files,
    "forms": forms,
    "message": _message,
    "plots": plots,
    "tradeoff_chart": tradeoff_chart,
    "tabs": _tabs,
}
