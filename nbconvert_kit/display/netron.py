"""Netron in a cell: one sandboxed page that holds the viewer and the graph, and needs no server."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING

from nbconvert_kit.core.arguments import as_list, check_arguments, check_type
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.outline import Node
from nbconvert_kit.core.shown import Shown
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.display import marks
from nbconvert_kit.display.changes import Side, last_step
from nbconvert_kit.display.scene import Scene, own_names, pack

if TYPE_CHECKING:
    from nbconvert_kit.api.model import Model
    from nbconvert_kit.inspect.summary import Summary
    from nbconvert_kit.verify.result import Comparison

VIEWER = Path(__file__).with_name("viewer")
# Never index.js or browser.js: they hold Netron's telemetry and its expiry date.
NETRON_FILES = ("view.js", "base.js", "grapher.js", "dagre.js", "grapher.css", "index.html")
GRAPH_BUDGET = 150_000
"""Characters that a graph may take in the page, so that a view stays under 300 kB."""
NEIGHBOURS = 60


@dataclass(frozen=True, repr=False)
class View(Shown):
    """A graph, drawn by Netron when it is shown. `page` is a whole HTML document."""

    page: str
    caption: str
    nodes: Sequence[Node]
    height: int
    summary: Summary
    check: Comparison | None

    def __repr__(self) -> str:
        return f"{self.caption}: {listed((node.op for node in self.nodes), 12)}"


def view(
    model: Model,
    *,
    highlight: object = (),
    around: object = (),
    step: Side | None = None,
    errors: Mapping[str, float] | None = None,
    times: Mapping[str, float] | None = None,
    height: int = 480,
    **unknown: object,
) -> View:
    """Draw a model's own graph, however broken, without its weights.

    `highlight` lights nodes up, and `around` draws only their neighbourhood. Both take names of nodes or
    tensors, findings, or the result of `find`. `step` draws the graph "before" or "after" the last step,
    with its changes marked. `errors` colours nodes or tensors by relative error, and `times`
    by their share of the time.
    """
    if unknown:
        raise ModelError(
            f"`view` has no {listed(unknown)}. It takes highlight, around, step, errors, times and height."
        )
    check_arguments(view, step=step, errors=errors, times=times)
    check_type("height", height, float)
    for keyword, amounts in (("errors", errors), ("times", times)):
        for amount in (amounts or {}).values():
            check_type(f"{keyword}[name]", amount, float)

    changes = last_step(model, step) if step else None
    if changes:
        model = changes.model
    whole = Scene(model.file, apart=changes.unpaired if changes else frozenset())
    centre = _known_names(around, whole)
    highlighted = _known_names(highlight, whole) or centre
    visit = highlighted or list(changes.names if changes else ())
    if errors:
        colours = marks.by_error(errors)
    elif times:
        colours = marks.by_time(times)
    else:
        colours = [marks.highlighted(highlighted), *(changes.marks if changes else ())]
        colours.append(marks.state(spec.name for spec in model.file.state))

    scene = whole.around(centre, NEIGHBOURS) if centre else whole
    scene, graph, placed, has_attributes = _within_budget(scene, colours, visit)
    caption = _caption(whole, scene, has_attributes)
    return View(
        page(graph, placed), caption, scene.nodes, int(height), model.summary(), model.conversion_check
    )


def _caption(whole: Scene, drawn: Scene, has_attributes: bool) -> str:
    """What is drawn, and what is left out."""
    caption = counted(len(whole.outline.nodes), "node")
    if not has_attributes:
        caption += ", too many to show their attributes"
    if drawn is not whole:
        caption = f"{len(drawn.nodes):,} of {caption}; view(around=name) shows another part"
    signatures = whole.file.signatures
    if len(signatures) > 1:
        caption += f"; of the signatures {listed(signatures)}, model.signatures[name].view() draws each"
    return caption


def page(scene: str = "", placed_marks: str = "") -> str:
    """The viewer with a packed scene or, given none, one that waits for scenes from its parent."""
    template = Template((VIEWER / "page.html").read_text("utf-8"))
    return template.substitute(files=_files(), scene=scene, marks=placed_marks)


def _within_budget(scene: Scene, colours: list[marks.Mark], visit: list[str]) -> tuple[Scene, str, str, bool]:
    """Give up first the attributes, then the nodes farthest from those to visit."""
    has_attributes = True
    while True:
        graph = scene.packed(attributes=has_attributes)
        placed = marks.packed(scene, colours, visit)
        excess = (len(graph) + len(placed)) / GRAPH_BUDGET
        if excess <= 1 or (len(scene.nodes) <= 1 and not has_attributes):
            return scene, graph, placed, has_attributes
        if has_attributes:
            has_attributes = False
        else:
            scene = scene.around(visit, max(1, int(0.9 * len(scene.nodes) / excess)))


def _known_names(chosen: object, scene: Scene) -> list[str]:
    if chosen is None:
        return []
    names: list[str] = []
    for item in as_list(chosen):
        name = getattr(item, "name", None)  # of a match, a node or a tensor
        if isinstance(item, Finding):
            names += own_names(scene.outline, item.nodes)
        elif isinstance(name, str):
            names.append(name)
        elif not isinstance(item, str):
            raise ModelError(
                f"`view` takes names, findings or the result of `find`, not a {type(item).__name__}."
            )
        elif scene.locate([item]):
            names.append(item)
        else:
            raise ModelError(f"No node or tensor is named {item!r}. Look for it with model.find(name=...).")
    return names


@cache
def _files() -> str:
    netron = find_spec("netron")
    assert netron and netron.origin
    paths = [Path(netron.origin).with_name(name) for name in NETRON_FILES]
    paths += [*sorted(VIEWER.glob("*.js")), VIEWER / "controls.html"]
    files = {path.name: re.sub(r"(?m)^ +", "", path.read_text("utf-8")) for path in paths}
    # Netron brackets shapes with characters that only East Asian fonts have.
    files["view.js"] = files["view.js"].replace(r"\u3008", " ⟨").replace(r"\u3009", "⟩")
    files["zip.js"] = "export const Archive = { import() {} };"  # the view imports it, for files
    return pack(files)
