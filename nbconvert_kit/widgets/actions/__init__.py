"""What each control does: one public call, and a note of its result in the session.

An action is a function of the session and of the values that the page sends, most of them text.
"""

from collections.abc import Callable, Mapping

from nbconvert_kit.widgets.actions import (
    changing,
    looking,
    measuring,
    next_steps,
    opening,
    saving,
    transferring,
)
from nbconvert_kit.widgets.session import Session

_FUNCTIONS: tuple[Callable[..., None], ...] = (
    *looking.ACTIONS,
    *next_steps.ACTIONS,
    *opening.ACTIONS,
    *changing.ACTIONS,
    *measuring.ACTIONS,
    *saving.ACTIONS,
    *transferring.ACTIONS,
)
ACTIONS = {function.__name__: function for function in _FUNCTIONS}


def perform(session: Session, action: str, values: Mapping[str, object]) -> None:
    """Do it, and show the outcome."""
    message = session.message
    session.attempt(lambda: ACTIONS[action](session, **values))
    if action in transferring.PIECEWISE and session.message is message and session.transfers:
        session.progressed()
    else:
        session.changed()
