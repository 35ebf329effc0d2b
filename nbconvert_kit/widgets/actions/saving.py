"""Actions that write a model or a report: to the server's disk, or to the browser's."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import nbconvert_kit as nk
from nbconvert_kit.api import staging
from nbconvert_kit.api.save import check_is_no_source
from nbconvert_kit.api.save import save as save_quietly
from nbconvert_kit.widgets.actions.transferring import Reply
from nbconvert_kit.widgets.messages import Message
from nbconvert_kit.widgets.session import Session
from nbconvert_kit.widgets.transfers import Download

Product = Literal["model", "report"]


def save(session: Session, product: Product, path: str) -> None:
    """A file that exists is replaced only by a button that names it, and that holds for this stage alone."""
    model, write = session.model, _writer(session, product)
    destination = staging.destination(path.strip(), product)
    place = staging.resolved(destination)
    check_is_no_source(place, [file for stage in session.stages.all for file in stage.change.files])

    def work() -> None:
        write(destination)
        if product == "model":
            session.saved[model] = destination
        session.message = Message(f"Saved {destination}.", session.check_of(model))

    def start() -> None:
        session.start("Saving", work)

    if os.path.lexists(place):
        text = f"{destination} exists, so nothing was saved. Choose another name, or:"
        session.message = Message(text, failed=True, next_steps={f"Replace {destination}": start})
    else:
        start()


def download(session: Session, reply: Reply, id: str, product: Product, path: str) -> None:
    """The page then asks for the pieces."""
    model, write = session.model, _writer(session, product)
    name = staging.destination(path.strip(), product).name

    def work() -> None:
        session.transfers[id] = transfer = Download(name, write)
        session.message = Message(f"Sent {transfer.name} to your browser.", session.check_of(model))
        reply({"name": transfer.name, "size": transfer.size}, [])

    session.start(f"Preparing {name}", work)


def _writer(session: Session, product: Product) -> Callable[[Path], object]:
    """A message shows the verdict, in place of the warning that `Model.save` gives."""
    model, comparison = session.model, session.comparison
    if product == "model":
        return lambda path: save_quietly(model, path)
    return lambda path: nk.report(model, path, comparison)


ACTIONS = (save, download)
