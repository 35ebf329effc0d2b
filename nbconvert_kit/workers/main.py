"""The program that a Worker runs: it answers pickled calls from its standard input, one at a time."""

import gc
import os
import pickle
import queue
import re
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from nbconvert_kit.core import errors, heap, progress
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.garbage_collection import defer_full_gc
from nbconvert_kit.core.spool import PARENT_VARIABLE

Reply = tuple[object, ModelError | None, str | None]
"""A call's result, or its error with the traceback of an unforeseen one."""

_IDLE_SECONDS = 0.02
_COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")


class _Heartbeat(threading.Event):
    """Never set. Each checkpoint asks, which touches the folder that the owner watches for progress."""

    def is_set(self) -> bool:
        with suppress(FileNotFoundError):  # after a cleaner of temporary files, the next call makes it again
            os.utime(os.environ[PARENT_VARIABLE])
        return False


def _listen(pipe: BinaryIO, requests: queue.SimpleQueue[bytes]) -> None:
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(pipe))
    os._exit(0)  # the pipe closes only when the user's process is gone


def _next_request(requests: queue.SimpleQueue[bytes]) -> bytes:
    """A worker that is left idle gives back the memory that its last call freed."""
    with suppress(queue.Empty):
        return requests.get(timeout=_IDLE_SECONDS)
    heap.trim()
    return requests.get()


@defer_full_gc()
def _answer(request: bytes, title: str) -> Reply:
    try:
        function, args, kwargs = pickle.loads(request)
        module, name = function.split(":")
        return getattr(import_module(f"nbconvert_kit.{module}"), name)(*args, **kwargs), None, None
    except ModelError as error:
        return None, error, None
    except Exception as error:
        return None, _as_model_error(error, title), traceback.format_exc()


def _as_model_error(error: Exception, title: str) -> ModelError:
    """A runtime may refuse a model with any exception, so only those of our own code can be our bug."""
    if isinstance(error, errors.PROGRAMMING_ERRORS) and errors.is_raised_here(error):
        return errors.internal_error(error)
    message = _COLOR_CODE.sub("", str(error)).strip() or type(error).__name__
    return errors.machine_error(error) or ModelError(f"{title} failed on this model: {message}")


def _preload(module: str) -> None:
    """What imports make lives as long as the process, so the garbage collector need never look at it."""
    gc.disable()
    with suppress(ImportError):  # the first call reports it
        import_module(f"nbconvert_kit.{module}")
    gc.freeze()
    gc.enable()


def main(title: str, preload: str) -> None:
    pipe, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # On Windows, a library that touches standard input would wait for the thread that reads the pipe.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a runtime prints goes to the log
    if sys.platform == "linux":
        with suppress(OSError):  # when memory runs out, Linux then kills this process and not the user's
            Path("/proc/self/oom_score_adj").write_text("1000")
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    _preload(preload)
    progress.current.set(progress.Listener(cancelled=_Heartbeat()))
    while True:
        pickle.dump(_answer(_next_request(requests), title), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
