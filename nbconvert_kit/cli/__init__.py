"""The `nbconvert-kit` command: the same calls as in a notebook."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from nbconvert_kit.cli.arguments import parser
from nbconvert_kit.cli.commands import FAILED, Outcome
from nbconvert_kit.cli.hints import options_for
from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.garbage_collection import defer_full_gc
from nbconvert_kit.core.text import printable

INTERRUPTED = 130
_CLEAR_LINE = "\r\x1b[K"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Wrong usage exits with 2."""
    words = sys.argv[1:] if arguments is None else arguments
    options = parser().parse_args(words)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as in a worker
    atexit.register(gc.freeze)  # or Python spends a second on collecting PyTorch's modules as it exits
    try:
        try:
            with defer_full_gc(), _stages_shown():
                outcome, stream = options.run(options), sys.stdout
        except ModelError as error:
            outcome, stream = Outcome(str(error), FAILED), sys.stderr
        _show(outcome.text, stream)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    if hints := options_for(outcome.text, options.usage(), words):
        _show(hints, sys.stderr)
    return outcome.status


def _show(text: str, stream: TextIO) -> None:
    """A model's names could hold a terminal's control codes."""
    print(*map(printable, text.split("\n")), sep="\n", file=stream, flush=True)


@contextmanager
def _stages_shown() -> Iterator[None]:
    """In a terminal, one line says what long work is doing, and is gone afterwards."""
    if not sys.stderr.isatty():
        yield
        return

    def write(text: str) -> None:
        print(_CLEAR_LINE + printable(text), end="", file=sys.stderr, flush=True)

    try:
        with progress.listening(progress.Listener(lambda stage, done: write(f"{stage}..."))):
            yield
    finally:
        write("")
