"""Actions that change only what is shown."""

from nbconvert_kit.display.scene import own_names
from nbconvert_kit.formats import registry
from nbconvert_kit.widgets.search import search as find_hits
from nbconvert_kit.widgets.session import Focus, Goal, Overlay, Session


def show_tab(session: Session, name: str) -> None:
    session.tab = name
    if name in ("convert", "compare"):  # TensorFlow takes seconds to start, and so does filling in a form
        registry.runtime(session.model.file).start()


def show_stage(session: Session, number: int) -> None:
    session.message = None
    session.enter(session.stages.numbered(number))


def show_signature(session: Session, name: str) -> None:
    session.message = None
    session.enter(session.model.signatures[name])


def show_overlay(session: Session, name: Overlay) -> None:
    """A search goes on in the graph that is then drawn."""
    query = session.focus.query
    session.focus = Focus(overlay=name, query=query)
    if query:
        session.focus.hits = find_hits(session.drawn.file, query)


def show_finding(session: Session, index: int) -> None:
    finding = (session.findings or ())[index]
    session.focus = Focus(highlighted=own_names(session.model.file.outline, finding.nodes))


def show_ends(session: Session) -> None:
    """The inputs and outputs, whose edits stand for `nk.load(inputs=, outputs=)`."""
    session.focus = Focus()
    session.tab = "edit"


def search(session: Session, query: str) -> None:
    query = query.strip()
    hits = find_hits(session.drawn.file, query) if query else None
    session.focus = Focus(session.focus.overlay, query=query, hits=hits)
    session.tab = "edit"
    if hits:
        show_hits(session, 0)


def show_hits(session: Session, index: int) -> None:
    session.focus.highlighted = tuple((session.focus.hits or [])[index].kinds)


def highlight(session: Session, names: list[str]) -> None:
    session.focus.highlighted = tuple(names)


def inspect(session: Session, name: str | None = None, reveal: bool = False) -> None:
    session.focus.picked = name
    session.tab = "edit"
    if reveal and name:
        session.focus.highlighted = (name,)


def choose_target(session: Session, target: str) -> None:
    _set_goal(session, Goal(target))


def choose_device(session: Session, device: str) -> None:
    _set_goal(session, Goal(session.goal.target, device or None))


def _set_goal(session: Session, goal: Goal) -> None:
    session.goal = goal
    if session.focus.overlay not in session.overlays:
        session.focus = Focus()


def choose_plot(session: Session, kind: str) -> None:
    session.plot = kind


def choose_cost(session: Session, cost: str) -> None:
    session.cost = cost


def cancel(session: Session) -> None:
    job = session.jobs.current
    if job:
        job.cancel()


ACTIONS = (
    show_tab,
    show_stage,
    show_signature,
    show_overlay,
    show_finding,
    show_ends,
    search,
    show_hits,
    highlight,
    inspect,
    choose_target,
    choose_device,
    choose_plot,
    choose_cost,
    cancel,
)
