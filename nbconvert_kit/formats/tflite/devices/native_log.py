"""Device software says what it did only in its log. For workers, whose output no one else reads."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")
_STREAMS = (1, 2)
_CHATTER = re.compile(r"INFO|WARNING|I\d{4} |└")
_LINES_SHOWN = 3


def native_log(work: Callable[[], Result]) -> tuple[Result, str]:
    """The result of `work`, and what it printed meanwhile, from native code too.

    A RuntimeError, which native code raises with no details, gets the causes from the log.
    """
    originals = [os.dup(stream) for stream in _STREAMS]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        for stream in _STREAMS:
            os.dup2(log.fileno(), stream)
        try:
            result = work()
        except RuntimeError as error:
            log.seek(0)
            causes = [line for line in log.read().splitlines() if line and not _CHATTER.match(line)]
            raise RuntimeError(" ".join(causes[:_LINES_SHOWN]) or str(error)) from error
        finally:
            sys.stdout.flush()
            for stream, original in zip(_STREAMS, originals, strict=True):
                os.dup2(original, stream)
                os.close(original)
        log.seek(0)
        return result, log.read()
