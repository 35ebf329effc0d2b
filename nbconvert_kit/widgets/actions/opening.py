"""Actions that find a model, and open it."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import nbconvert_kit as nk
from nbconvert_kit.api.model import Model
from nbconvert_kit.core import urls
from nbconvert_kit.core.errors import CancelledError, ModelError
from nbconvert_kit.sources.locate import MODELS_SHOWN, SeveralModelsError, hub_id_of
from nbconvert_kit.widgets import forms
from nbconvert_kit.widgets.files import Browser
from nbconvert_kit.widgets.messages import Message
from nbconvert_kit.widgets.session import Opening, Session

TRUST = "Trust its code, and open it again"


def browse(session: Session, folder: str, part: str = "", first: int = 0) -> None:
    session.browser = Browser(Path(os.path.normpath(folder)), part.strip(), first)


def load(session: Session, **texts: str) -> None:
    start_opening(session, from_form(**texts))


def from_form(source: str, trust: str = "", **texts: str) -> Opening:
    options = forms.read(forms.OPEN, texts)
    if trust:
        options["trust"] = True
    return Opening(source, options)


def start_opening(session: Session, opening: Opening, *, may_wait: bool = False) -> None:
    session.start("Loading", lambda: open_now(session, opening), may_wait=may_wait)


def reopening(session: Session, opening: Opening, **options: object) -> Callable[[], None]:
    """A next step that opens the same source with further options."""
    return lambda: start_opening(session, Opening(opening.source, {**opening.options, **options}))


def open_now(session: Session, opening: Opening) -> None:
    source = opening.source
    try:
        model = source if isinstance(source, Model) else nk.load(source, **opening.options)
    except CancelledError:
        raise
    except ModelError as error:
        session.message = _refusal(session, opening, error)
        is_path = isinstance(source, str | os.PathLike) and not urls.is_url(str(source))
        session.unopened = str(source) if is_path else ""
        session.tab = "open"
        return

    if "member" in opening.options:
        session.stages.names[model] = Path(opening.options["member"]).name
    if model is not source:
        session.openings[model] = opening
    session.unopened = ""
    session.tab = "model"
    session.enter(model)
    if session.findings:
        session.tab = "findings"


def _refusal(session: Session, opening: Opening, error: ModelError) -> Message:
    """The error, with a button for the next step that it names."""
    if isinstance(error, SeveralModelsError):
        members = list(error.members.items())[:MODELS_SHOWN]
        choices = {f"{name} ({kind})": reopening(session, opening, member=name) for name, kind in members}
        more = " Others can be named as `member`, under Options." if len(error.members) > MODELS_SHOWN else ""
        return Message(f"{error.headline}.{more} Choose one:", next_steps=choices)

    message = Message.of(error)
    if message.mentions("trust=True"):
        return replace(message, next_steps={TRUST: reopening(session, opening, trust=True)})
    hub_id = hub_id_of(opening.source)
    if hub_id:  # a mistyped path must not go to the network, so this takes a click
        from_hub = reopening(session, Opening(f"hf://{hub_id}", opening.options))
        text = f"{opening.source} is no model's file. It may be a model on Hugging Face."
        return Message(text, next_steps={f"Download {hub_id} from Hugging Face": from_hub})
    return message


ACTIONS = (browse, load)
