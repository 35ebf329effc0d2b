"""The widgets that show a session: panels of HTML, and the graph."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path

import traitlets
from anywidget import AnyWidget

import nbconvert_kit as nk
from nbconvert_kit.api.model import Model
from nbconvert_kit.core.code import call
from nbconvert_kit.core.specs import Array
from nbconvert_kit.display import html, marks, netron
from nbconvert_kit.display.changes import last_step
from nbconvert_kit.display.scene import Scene, constants, drawn_outline
from nbconvert_kit.verify.result import Comparison
from nbconvert_kit.widgets import files
from nbconvert_kit.widgets.session import Session

WEIGHTS_SHOWN = 12
PAGE = Path(__file__).with_name("page")
STYLES = (Path(html.__file__).with_name("templates") / "results.css", PAGE / "workbench.css")


class Panel(AnyWidget):
    """Shows the template of its name in `page/`."""

    _esm = (PAGE / "panel.js").read_text("utf-8")
    _css = "".join(path.read_text("utf-8") for path in STYLES)
    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, name: str, session: Session) -> None:
        super().__init__()
        self._name, self._session = name, session
        self._plot = lru_cache(16)(_plot)

    def refresh(self) -> None:
        session = self._session
        needs_model = self._name not in ("timeline", "status", "open")
        template = "empty" if needs_model and not session.stages.current else self._name
        self.html = html.fill(
            f"widgets/page/{template}.html",
            session=session,
            files=files,
            plot=self._plot,
            code=_code,
            details=_details,
        )


class Graph(AnyWidget):
    """Netron, which stays loaded while scenes and marks change."""

    _esm = (PAGE / "graph.js").read_text("utf-8")
    page = traitlets.Unicode().tag(sync=True)
    drawing = traitlets.Tuple(("", "")).tag(sync=True)

    def __init__(self, session: Session) -> None:
        super().__init__(page=netron.page())
        self._session = session
        self._scene = lru_cache(4)(_scene)
        self._shown: object = None

    def refresh(self) -> None:
        session, focus = self._session, self._session.focus
        if not session.stages.current:
            return
        comparison = session.comparison if focus.overlay == "errors" else None
        wanted = (session.model, focus.overlay, focus.highlighted, comparison)
        if wanted == self._shown:
            return
        self._shown = wanted
        colours: list[marks.Mark] = []
        visit = focus.highlighted
        if comparison:
            colours = marks.by_error({layer.candidate_tensor: layer.error for layer in comparison.layers})
            if not visit and comparison.first_divergence:
                visit = (comparison.first_divergence.layer.candidate_tensor,)
        elif focus.overlay in ("before", "after"):
            colours = list(last_step(session.model, focus.overlay).marks)
            visit = visit or tuple(name for mark in colours for name in mark.names)
        scene, packed = self._scene(session.drawn)
        self.drawing = (packed, marks.packed(scene, [marks.highlighted(focus.highlighted), *colours], visit))


def _scene(model: Model) -> tuple[Scene, str]:
    scene = Scene(model.file)
    return scene, scene.packed()


def _plot(comparison: Comparison, kind: str) -> tuple[str, str]:
    """An image as narrow as the panel, or else why there is none."""
    try:
        figure = comparison.plot(kind)
    except nk.ModelError as error:
        return "", str(error)
    if kind != "maps":
        figure.set_size_inches(4.6, 2.9)
    return html.picture(figure), ""


def _code(session: Session) -> str:
    saved = session.saved.get(session.model)
    return session.model.history.code + (f"\n{call('model.save', saved)}" if saved else "")


def _details(session: Session) -> dict[str, object]:
    """The picked node, tensor or weight, and the edits that apply to it or else to the whole model."""
    model, name = session.drawn, session.focus.picked
    outline = drawn_outline(model.file)
    node = next((node for node in outline.nodes if node.name == name), None)
    weight_behind = constants(outline)
    tensors = [name] if name else []
    computed = []
    if node:
        tensors = [*node.inputs, *node.outputs]
        computed = [tensor for tensor in node.inputs if tensor and tensor not in weight_behind]
    weights = [weight_behind.get(tensor, tensor) for tensor in tensors]
    return {
        "node": node,
        "outline": outline,
        "weights": _weights(model, [weight for weight in weights if weight in outline.weights]),
        "computed": computed,
        "offers": nk.fixes.offers(model, name) if model is session.model else [],
    }


def _weights(model: Model, names: list[str]) -> dict[str, Array]:
    try:
        return {name: model.file.weight(name) for name in names[:WEIGHTS_SHOWN]}
    except nk.ModelError:  # a graph without its checkpoint
        return {}
