"""The workbench's graph: Netron, which stays loaded while scenes and marks change."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import traitlets
from anywidget import AnyWidget

from nbconvert_kit.api.model import Model
from nbconvert_kit.display import marks, netron
from nbconvert_kit.display.changes import last_step
from nbconvert_kit.display.scene import Scene
from nbconvert_kit.widgets.session import Session


@dataclass(frozen=True)
class _Overlay:
    colours: Sequence[marks.Mark]
    visit: Sequence[str] = ()
    """The nodes that the viewer steps through, unless others are highlighted."""
    apart: frozenset[str] = frozenset()


class Graph(AnyWidget):
    _esm = (Path(__file__).with_name("page") / "graph.js").read_text("utf-8")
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
        measured = {
            "errors": session.comparison,
            "time": session.profiles.get(session.model),
            "cpu": session.nodes_on_cpu,
        }
        wanted = (session.model, focus.overlay, focus.highlighted, measured.get(focus.overlay))
        if wanted == self._shown:
            return
        self._shown = wanted
        overlay = _overlay(session)
        scene, packed = self._scene(session.drawn, overlay.apart)
        highlighted = [marks.highlighted(focus.highlighted)]
        visit = focus.highlighted or overlay.visit
        self.drawing = (packed, marks.packed(scene, [*highlighted, *overlay.colours], visit))


def _scene(model: Model, apart: frozenset[str]) -> tuple[Scene, str]:
    scene = Scene(model.file, apart=apart)
    return scene, scene.packed()


def _overlay(session: Session) -> _Overlay:
    name, model, comparison = session.focus.overlay, session.model, session.comparison
    if name == "before" or name == "after":
        changes = last_step(model, name)
        return _Overlay(changes.marks, changes.names, changes.unpaired)
    if name == "errors" and comparison:
        errors = {layer.candidate_tensor: layer.error for layer in comparison.layers}
        divergence = comparison.first_divergence
        return _Overlay(marks.by_error(errors), [divergence.layer.candidate_tensor] if divergence else [])
    if name == "time":
        times = session.profiles[model].times
        return _Overlay(marks.by_time(times), sorted(times, key=times.__getitem__)[-1:])
    if name == "cpu":
        return _Overlay([marks.on_cpu(session.nodes_on_cpu)], session.nodes_on_cpu)
    return _Overlay([marks.state(spec.name for spec in model.file.state)])
