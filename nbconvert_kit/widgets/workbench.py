"""`nk.workbench`: the panels, put together."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import ipywidgets
from IPython.display import DisplayHandle, display

from nbconvert_kit.api.model import Model
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.display import html
from nbconvert_kit.widgets.actions import perform
from nbconvert_kit.widgets.actions.opening import open_now
from nbconvert_kit.widgets.graph import Graph
from nbconvert_kit.widgets.panels import TABS, Panel
from nbconvert_kit.widgets.session import Opening, Session

PANELS = ("open", "timeline", "graph", *TABS)
WIDE_TABS = ("tradeoffs", "code")
"""These take the graph's place as well."""


def workbench(source: object = None) -> Workbench:
    """Inspect, diagnose, patch, convert, compare and save by clicking.

    `source` is a Model, or anything that `nk.load` takes. Left out, the workbench asks for a file.
    """
    return Workbench(source)


class Workbench(ipywidgets.VBox):
    def __init__(self, source: object = None) -> None:
        self._session = session = Session(self._refresh, self._show_progress)
        names = ("open", "timeline", "tabs", *TABS, "tools", "status")
        self._panels = {name: Panel(name, session) for name in names}
        self._graph = Graph(session)
        self._shown_alone: set[str] = set()
        self._records: list[DisplayHandle] = []
        self._recorded: object = None
        self._drawing = threading.RLock()
        super().__init__(self._arrange(), _dom_classes=("nk-bench",))
        self.add_class(f"nk-live-{self.model_id}")
        for widget in (self._graph, *self._panels.values()):
            widget.on_msg(self._on_message)
        if source is not None:
            session.attempt(lambda: open_now(session, Opening(source)))
        self._refresh()

    @property
    def model(self) -> Model | None:
        """The Model of the stage that is shown; None until one is open."""
        return self._session.stages.current

    @property
    def code(self) -> str:
        """A cell that makes `model` again."""
        return self.model.history.code if self.model else ""

    def panel(self, name: str) -> ipywidgets.Widget:
        """One panel, to show in a cell of its own. It stays in step with the rest."""
        if not isinstance(name, str) or name not in PANELS:
            raise ModelError(f"There is no panel {name!r}. Choose from {', '.join(map(repr, PANELS))}.")
        self._shown_alone.add(name)
        self._refresh()
        parts = [self._panels["tools"], self._graph] if name == "graph" else [self._panels[name]]
        return _box("nk-bench", *parts, self._panels["status"])

    def _arrange(self) -> list[ipywidgets.Widget]:
        panels = self._panels
        self._sheets = {name: _box("nk-sheet", panels[name]) for name in ("open", *TABS)}
        side = _box("nk-column", *(self._sheets[name] for name in TABS))
        self._body = _box("nk-body", side, _box("nk-column", panels["tools"], self._graph))
        return [panels["timeline"], self._sheets["open"], panels["tabs"], self._body, panels["status"]]

    def _on_message(self, sender: ipywidgets.Widget, message: dict[str, Any], buffers: list[bytes]) -> None:
        values = dict(message["values"])
        if message.get("wants_reply"):
            values["reply"] = partial(_reply, sender, values["id"])
        if buffers:
            values["piece"] = buffers[0]
        perform(self._session, message["action"], values)

    def _show_progress(self) -> None:
        with self._drawing:
            self._panels["status"].refresh()

    def _refresh(self) -> None:
        with self._drawing:
            session = self._session
            hidden = self._sheets.keys() - self._shown_alone - {session.tab}
            shown = [panel for name, panel in self._panels.items() if name not in hidden]
            for widget in (self._graph, *shown):
                session.attempt(widget.refresh)  # one panel's trouble must not freeze the others
            for name, sheet in self._sheets.items():
                _set_shown(sheet, name == session.tab)
            for widget in (self._panels["tabs"], self._body):
                _set_shown(widget, session.tab != "open")
            _set_class(self._body, "nk-wide", session.tab in WIDE_TABS)
            is_busy = session.jobs.current is not None
            _set_class(self, "nk-busy", is_busy)
            if not is_busy and self._recorded is not self.model:
                self._recorded = self.model
                for record in self._records:
                    record.update(self._record(), raw=True)
            for panel in shown:
                if panel.lacks_plot:
                    session.attempt(panel.refresh)

    def _record(self) -> dict[str, str]:
        """What a saved notebook shows, where the widget is gone. It is hidden while the widget lives."""
        page = html.fill("widgets/page/record.html", model=self.model, code=self.code, key=self.model_id)
        return {"text/html": page, "text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        # Written out, since ipywidgets 7 and 8 have different methods for it.
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        display({"application/vnd.jupyter.widget-view+json": view, "text/plain": "Workbench"}, raw=True)
        self._records.append(display(self._record(), raw=True, display_id=True))

    def __repr__(self) -> str:
        return f"Workbench: {self.model!r}" if self.model else "Workbench with no model open"


def _box(style: str, *children: ipywidgets.Widget) -> ipywidgets.VBox:
    return ipywidgets.VBox(children, _dom_classes=(style,))


def _set_shown(widget: ipywidgets.DOMWidget, is_shown: bool) -> None:
    widget.layout.display = None if is_shown else "none"


def _set_class(widget: ipywidgets.DOMWidget, name: str, is_set: bool) -> None:
    if is_set:
        widget.add_class(name)
    else:
        widget.remove_class(name)


def _reply(sender: ipywidgets.Widget, id: str, values: Mapping[str, object], buffers: list[bytes]) -> None:
    sender.send({"id": id, **values}, buffers)
