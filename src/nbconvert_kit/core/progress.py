"""Long work announces its stages here; whoever listens shows them and may cancel the work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from nbconvert_kit.core.context import assigned
from nbconvert_kit.core.errors import CancelledError


@dataclass(frozen=True)
class Listener:
    on_stage: Callable[[str, float], None]
    """Called with what is starting and the share of the whole that is done."""
    cancelled: threading.Event = field(default_factory=threading.Event)


current: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with assigned(current, listener):
        yield


def checkpoint() -> None:
    """Call this often in long loops: it raises once the work is cancelled."""
    if (listener := current.get()) and listener.cancelled.is_set():
        raise CancelledError("Cancelled. Nothing was changed.")


def stage(label: str, done: float) -> None:
    checkpoint()
    if listener := current.get():
        listener.on_stage(label, done)
