"""Actions that write a model or a report: to the server's disk, or to the browser's."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import nbconvert_kit as nk
from nbconvert_kit.api import staging
from nbconvert_kit.api.model import Model
from nbconvert_kit.api.save import check_is_no_source, noting_doubts
from nbconvert_kit.api.save import save as save_quietly
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.widgets.actions.transferring import Reply
from nbconvert_kit.widgets.messages import Message
from nbconvert_kit.widgets.session import Session
from nbconvert_kit.widgets.transfers import Download

Product = Literal["model", "report"]


class _ExistsError(ModelError):
    """Its argument is the path of a file that would be replaced."""


def save(session: Session, product: Product, path: str) -> None:
    """A file that exists is replaced only by a button that names it, and that holds for this stage alone."""
    destination = staging.destination(path.strip(), product)
    _save(session, session.model, product, destination, may_replace=False)


def _save(session: Session, model: Model, product: Product, destination: Path, may_replace: bool) -> None:
    opened = [file for stage in session.stages.all for file in stage.change.files]

    def check_place(place: Path) -> None:
        check_is_no_source(place, opened)
        if os.path.lexists(place) and not may_replace:
            raise _ExistsError(destination.with_name(place.name))

    def work() -> None:
        try:
            check_place(staging.resolved(destination))
            doubt = _write(session, model, product, destination, check_place)
        except _ExistsError as error:
            [existing] = error.args
            steps = {f"Replace {existing}": lambda: _save(session, model, product, destination, True)}
            text = f"{existing} exists, so nothing was saved. Choose another name, or:"
            session.message = Message(text, failed=True, next_steps=steps)
            return
        if product == "model":
            session.saved[model] = destination
        session.message = _outcome(session, model, f"Saved {destination}.", doubt)

    session.start("Saving", work)


def download(session: Session, reply: Reply, id: str, product: Product, path: str) -> None:
    """The page then asks for the pieces."""
    model = session.model
    name = staging.destination(path.strip(), product).name

    def work() -> None:
        transfer = Download()
        doubt = _write(session, model, product, transfer.folder / name)
        transfer.pack(name)
        transfer.outcome = _outcome(session, model, f"Sent {transfer.name} to your browser.", doubt)
        session.transfers[id] = transfer
        reply({"name": transfer.name, "size": transfer.size}, [])

    session.start(f"Preparing {name}", work)


def _write(
    session: Session,
    model: Model,
    product: Product,
    path: Path,
    check_place: Callable[[Path], None] = lambda place: None,
) -> str:
    """Returns the warning of a check that saving itself makes, which no one would see in this thread."""
    with noting_doubts() as doubts:
        if product == "model":
            save_quietly(model, path, check_place)
        else:
            nk.report(model, path, session.comparisons.get(model))
    return " ".join(doubts)


def _outcome(session: Session, model: Model, text: str, doubt: str) -> Message:
    return Message(f"{text} {doubt}", failed=True) if doubt else Message(text, session.check_of(model))


ACTIONS = (save, download)
