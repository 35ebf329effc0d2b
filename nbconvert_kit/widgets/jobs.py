"""Runs one long step at a time off the kernel's main thread, which must stay free to hear Cancel."""

import threading
from collections import deque
from collections.abc import Callable

from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import ModelError


class Job:
    """`progressed` is called whenever `stage` or `done` changes."""

    def __init__(self, title: str, work: Callable[[], object], progressed: Callable[[], None]) -> None:
        self.title = title
        self.stage = ""
        self.done = 0.0
        self._work = work
        self._progressed = progressed
        self._listener = progress.Listener(self._advance)

    def run(self) -> None:
        with progress.listening(self._listener):
            self._work()

    def cancel(self) -> None:
        self._listener.cancelled.set()
        self._advance("Cancelling", self.done)

    def _advance(self, stage: str, done: float) -> None:
        self.stage, self.done = stage, done
        self._progressed()


class Jobs:
    """`finished` is called after each job."""

    def __init__(self, finished: Callable[[], None]) -> None:
        self._finished = finished
        self._queue: deque[Job] = deque()
        self._lock = threading.Lock()

    @property
    def current(self) -> Job | None:
        with self._lock:
            return self._queue[0] if self._queue else None

    def start(self, job: Job, *, may_wait: bool = False) -> None:
        """A click is refused while another job runs, since it was meant for the stage that is still shown."""
        with self._lock:
            if self._queue and not may_wait:
                raise ModelError(f"Not started, because another step was under way ({self._queue[0].title}).")
            self._queue.append(job)
            if len(self._queue) == 1:
                threading.Thread(target=self._run_all, name="workbench step", daemon=True).start()

    def _run_all(self) -> None:
        job = self.current
        while job:
            job.run()
            with self._lock:
                self._queue.popleft()
                job = self._queue[0] if self._queue else None
            self._finished()
