"""Waits for one runtime in a thread while the caller works, or waits for another."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self, TypeVar

from nbconvert_kit.core import progress

Result = TypeVar("Result")


class Background:
    """Unlike an executor, it cancels what is still running on exit, so that an interrupt never waits."""

    def __init__(self) -> None:
        self._listener = progress.Listener(lambda stage, done: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._listener.cancelled.set()

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()

        def run() -> None:
            try:
                with progress.listening(self._listener):
                    future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
