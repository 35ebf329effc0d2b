"""The buttons beside a message."""

from collections.abc import Callable
from dataclasses import replace

from nbconvert_kit.widgets.actions import looking, opening
from nbconvert_kit.widgets.messages import Message
from nbconvert_kit.widgets.session import Session


def with_controls(session: Session, message: Message) -> Message:
    """The message with a button for each keyword that it asks for, since a user who clicks can't pass one."""
    steps: dict[str, Callable[[], None]] = {}
    if session.stages.current and session.tab != "open":
        if message.mentions("samples=", "nk.photos") and session.tab != "samples":
            steps["Choose samples"] = lambda: looking.show_tab(session, "samples")
        if message.mentions("trust=True") and session.loaded in session.openings:
            steps[opening.TRUST] = opening.reopening(session, session.openings[session.loaded], trust=True)
    return replace(message, next_steps={**message.next_steps, **steps})


def take_next_step(session: Session, label: str) -> None:
    steps = with_controls(session, session.message).next_steps if session.message else {}
    if label in steps:  # or the message has been replaced since the click
        steps[label]()


ACTIONS = (take_next_step,)
