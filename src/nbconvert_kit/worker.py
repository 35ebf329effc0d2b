"""Runs heavy runtimes outside the user's process.

A native crash or an interrupt then costs a message, log noise stays out of cells, and the source
can run on one core while the other converts.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from nbconvert_kit.core import progress
from nbconvert_kit.core.blob import Blob, spool
from nbconvert_kit.core.errors import ModelError

POLL_SECONDS = 0.1
LOG_LINES_SHOWN = 4


class Worker:
    """A process that starts on first use, answers one call at a time and restarts after a crash."""

    def __init__(self, title: str, preload: str, environment: Mapping[str, str] | None = None) -> None:
        """`preload` is a module of ours, such as "formats.onnx.runtime", that is imported at start."""
        self.title = title
        self._preload = preload
        self._environment = environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()
        self._starting = threading.Lock()
        self._turn = threading.Lock()
        atexit.register(self.stop)

    def start(self) -> subprocess.Popen[bytes]:
        """Return at once; the process does its imports in the background."""
        with self._starting:
            if self._process is None or self._owner != os.getpid() or self._process.poll() is not None:
                self._owner, self._log = os.getpid(), Blob(".log")
                environment = {
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                    "NBCONVERT_KIT_SPOOL": str(spool()),
                    **self._environment,
                }
                with self._log.path.open("wb") as log:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-m", "nbconvert_kit.worker_main", self._preload],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=log,
                        env=environment,
                        start_new_session=True,  # an interrupt must not reach idle workers
                    )
            return self._process

    def stop(self) -> None:
        with self._starting:
            process, self._process = self._process, None
        if process is not None and self._owner == os.getpid():
            process.kill()
            process.wait()

    def call(self, function: str, *args: Any, **kwargs: Any) -> Any:
        """Call "module:function" of this package in the worker. Pass blobs by `.path`, or they are copied."""
        request = pickle.dumps((function, args, kwargs), pickle.HIGHEST_PROTOCOL)
        while not self._turn.acquire(timeout=POLL_SECONDS):
            progress.checkpoint()
        try:
            reply: Future[tuple[bool, Any]] = Future()
            threading.Thread(target=self._exchange, args=(self.start(), request, reply), daemon=True).start()
            succeeded, value = wait(reply)
        except BaseException:
            self.stop()
            raise
        finally:
            self._turn.release()
        if succeeded:
            return value
        if isinstance(value, ModelError):
            raise value
        message, trace = value
        raise ModelError(f"{self.title} failed on this model: {message}") from RuntimeError(trace)

    def _exchange(self, process: subprocess.Popen[bytes], request: bytes, reply: Future[Any]) -> None:
        assert process.stdin and process.stdout
        log = self._log
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            reply.set_result(pickle.load(process.stdout))
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            cause = (
                "was killed, most likely for lack of memory" if status == -9 else f"crashed (status {status})"
            )
            last_lines = log.path.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
            headline = f"{self.title} {cause}. Your session is unharmed, and the next call starts it anew."
            reply.set_exception(ModelError("\n".join([headline, *last_lines])))
        except Exception as error:
            reply.set_exception(error)


def wait(future: Future[Any]) -> Any:
    """`future.result()`, but open to interrupts and cancellation."""
    while not future.done():
        progress.checkpoint()
        with suppress(TimeoutError):
            future.exception(POLL_SECONDS)
    return future.result()
