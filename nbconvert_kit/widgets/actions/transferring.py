"""Actions that move a file's pieces. The page sends the next piece, or asks for it, once it has a reply."""

from collections.abc import Callable, Mapping
from typing import Literal

from nbconvert_kit.widgets.actions.measuring import choose_samples
from nbconvert_kit.widgets.actions.opening import from_form, start_opening
from nbconvert_kit.widgets.messages import Message
from nbconvert_kit.widgets.session import Session
from nbconvert_kit.widgets.transfers import Download, Upload

Reply = Callable[[Mapping[str, object], list[bytes]], None]
"""Sends values and buffers to the page that asked."""


def begin_upload(session: Session, reply: Reply, id: str, names: list[str], size: int) -> None:
    session.transfers[id] = Upload(names, size)
    session.message = None
    reply({}, [])


def upload_piece(session: Session, reply: Reply, id: str, index: int, piece: bytes) -> None:
    upload = session.transfers.get(id)
    if not isinstance(upload, Upload):  # it was cancelled
        return
    try:
        upload.append(index, piece)
    except OSError:
        session.transfers.pop(id).close()
        raise
    reply({}, [])


def finish_upload(
    session: Session, id: str, purpose: Literal["model", "samples"], fields: dict[str, str]
) -> None:
    upload = session.transfers.pop(id, None)
    if not isinstance(upload, Upload):
        return
    if purpose == "model":
        opening = from_form(**fields | {"source": str(upload.finish())})
        start_opening(session, opening, may_wait=True)  # a step may be running
    else:
        choose_samples(session, **fields | {"path": str(upload.finish("samples"))})


def download_piece(session: Session, reply: Reply, id: str) -> None:
    download = session.transfers.get(id)
    if not isinstance(download, Download):
        return
    reply({}, [download.next_piece()])
    if download.bytes_done == download.size:
        session.transfers.pop(id).close()
        session.message = download.outcome


def cancel_transfer(session: Session, id: str) -> None:
    transfer = session.transfers.pop(id, None)
    if transfer:
        transfer.close()
        session.message = Message(f"{transfer.title} was cancelled. Nothing of it was kept.")


ACTIONS = (begin_upload, upload_piece, finish_upload, download_piece, cancel_transfer)
PIECEWISE = (upload_piece.__name__, download_piece.__name__)
"""These come many times a second, and change only the progress that is shown."""
