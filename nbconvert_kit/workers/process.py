"""A process that holds a runtime, and the calls into it.

A native crash or an interrupt then costs a message, log noise stays out of cells, and the source
can run on one core while the other converts.
"""

from __future__ import annotations

import atexit
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from nbconvert_kit.core import progress, system
from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import ExhaustedError, ModelError
from nbconvert_kit.core.spool import PARENT_VARIABLE

if TYPE_CHECKING:
    from nbconvert_kit.workers.main import Reply

Result = TypeVar("Result")

POLL_SECONDS = 0.1
LOG_LINES_SHOWN = 4
KILLED = -9
"""The exit status after SIGKILL, which is how Linux and macOS end a process that takes too much memory."""
TIMEOUT_SECONDS = 600
"""For one step of a call, such as a sample: from one `progress.checkpoint` in the worker to the next."""


class Worker:
    """A process that starts on first use, answers one call at a time and restarts after a crash."""

    def __init__(self, title: str, preload: str, environment: Mapping[str, str] | None = None) -> None:
        """`preload` is a module of ours, such as "hub.onnxruntime_worker", that is imported at start."""
        self.title = title
        self._preload = preload
        self._environment = environment or {}
        self._reset()
        atexit.register(self.stop)
        system.after_fork(self._reset)

    def _reset(self) -> None:
        """A forked child starts its own worker, and must not inherit locks that another thread held."""
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        self._calling = threading.Lock()

    def start(self) -> subprocess.Popen[bytes]:
        """Return at once; the process does its imports in the background."""
        with self._starting:
            if self._process is None or self._process.poll() is not None:
                self._process = self._spawn()
            self._scratch.path.mkdir(exist_ok=True)  # a cleaner of temporary files may have taken it
            return self._process

    def _spawn(self) -> subprocess.Popen[bytes]:
        self._log = Blob(".log", is_scratch=True)
        self._scratch = Blob.empty_folder(is_scratch=True)
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            PARENT_VARIABLE: str(self._scratch.path),
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._scratch.path)),
            "OPENBLAS_NUM_THREADS": "1",  # its idle threads would double the cost of importing NumPy
            **self._environment,
        }
        with self._log.path.open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "nbconvert_kit.workers.main", self.title, self._preload],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                # An interrupt must not reach idle workers.
                start_new_session=True,
                creationflags=system.OWN_PROCESS_GROUP,
            )

    def stop(self) -> None:
        with self._starting:
            process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):
                    pipe.close()

    def module(self, name: str) -> RemoteModule:
        """Stands for a module of ours, such as "formats.tflite.worker", whose functions run in the worker.

        Import the real one under `TYPE_CHECKING`, and mypy checks every call.
        """
        return RemoteModule(self, name)

    def call(self, function: str, *args: Any, **kwargs: Any) -> Any:
        """Call "module:function" of this package in the worker. Pass blobs by `.path`, or they are copied."""
        request = pickle.dumps((function, args, kwargs), pickle.HIGHEST_PROTOCOL)
        while not self._calling.acquire(timeout=POLL_SECONDS):
            progress.checkpoint()
        try:
            reply: Future[Reply] = Future()
            threading.Thread(target=self._exchange, args=(self.start(), request, reply), daemon=True).start()
            result, error, trace = self._within_time_limit(reply)
        except BaseException:
            self.stop()
            raise
        finally:
            self._calling.release()
        if error is None:
            return result
        raise error from (RuntimeError(trace) if trace else None)

    def _within_time_limit(self, reply: Future[Reply]) -> Reply:
        remaining = seconds = _time_limit()
        while remaining > 0:
            with suppress(TimeoutError):
                return wait(reply, remaining)
            last_checkpoint = self._scratch.path.stat().st_mtime
            remaining = last_checkpoint + seconds - time.time()
        raise ExhaustedError(
            f"{self.title} gave no answer in {seconds:g} seconds and was stopped. The model may loop or "
            "wait forever. If it is only slow, raise os.environ['NBCONVERT_KIT_TIMEOUT']."
        )

    def _exchange(self, process: subprocess.Popen[bytes], request: bytes, reply: Future[Reply]) -> None:
        assert process.stdin and process.stdout
        log = self._log
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            reply.set_result(pickle.load(process.stdout))
        except (EOFError, OSError, pickle.UnpicklingError):
            reply.set_exception(self._crash_error(process.wait(), log))
        except Exception as error:
            reply.set_exception(error)

    def _crash_error(self, status: int, log: Blob) -> ModelError:
        last_lines: list[str] = []
        with suppress(OSError):  # at exit, the log goes first
            last_lines = log.path.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        rest = "\n".join(["Your session is unharmed, and the next call starts it anew.", *last_lines])
        if status == KILLED:
            return ExhaustedError(f"{self.title} was killed, most likely for lack of memory. {rest}")
        return ModelError(f"{self.title} crashed (status {status}). {rest}")


class RemoteModule:
    def __init__(self, worker: Worker, name: str) -> None:
        self._worker = worker
        self._name = name

    def __getattr__(self, function: str) -> Callable[..., object]:
        return partial(self._worker.call, f"{self._name}:{function}")


def _time_limit() -> float:
    text = os.environ.get("NBCONVERT_KIT_TIMEOUT") or TIMEOUT_SECONDS
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ModelError(f"NBCONVERT_KIT_TIMEOUT is {text!r}. Set it to a number of seconds, or to 'inf'.")


def wait(future: Future[Result], timeout: float = math.inf) -> Result:
    """`future.result()`, but open to interrupts and cancellation."""
    deadline = time.monotonic() + timeout
    while not future.done() and time.monotonic() < deadline:
        progress.checkpoint()
        with suppress(TimeoutError):
            future.exception(POLL_SECONDS)
    return future.result(0)
