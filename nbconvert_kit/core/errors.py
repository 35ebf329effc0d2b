"""The errors that users see, and how any other exception becomes one of them."""

import errno
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

PACKAGE = "nbconvert_kit"
DETAIL_CHARACTERS = 200
PROGRAMMING_ERRORS = (AssertionError, AttributeError, NameError, TypeError)
"""No file, however damaged, excuses these: a reader must check a value's type before it relies on it."""
INCONSISTENCIES = (ArithmeticError, LookupError, RecursionError, StopIteration, ValueError)
"""What a reader meets when a file parses, but its indices, names or sizes don't fit together."""


class ModelError(Exception):
    """Something about a model or a request is wrong. The message names the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our own frames.
        return f"{type(self).__name__}: {self}".splitlines()


class MismatchError(ModelError):
    """A converted model computes something else. Both it and the evidence are kept for inspection."""

    LOOK_CLOSER = "To look closer, catch this error: `.comparison` has the plots, and `.model` the result."

    def __init__(self, message: str, model: Any = None, comparison: Any = None) -> None:
        super().__init__(message)
        self.model = model
        self.comparison = comparison


class UnavailableError(ModelError):
    """The model can't be run here, whatever its inputs: a package is missing, or its code isn't trusted."""


class ExhaustedError(ModelError):
    """A run was stopped because it gave no answer in time, or ran out of memory."""


class CancelledError(ModelError):
    """The user stopped the work."""


class InternalError(ModelError):
    """A bug in this package. Nothing catches it to carry on."""

    def _render_traceback_(self) -> list[str]:
        return "".join(traceback.format_exception(self)).splitlines()


@contextmanager
def attempt(failures: list[ModelError] | None = None) -> Iterator[None]:
    """Carry on after a ModelError, noting it in `failures`, unless it is a cancellation or our bug."""
    try:
        yield
    except (CancelledError, InternalError):
        raise
    except ModelError as error:
        if failures is not None:
            failures.append(error)


@contextmanager
def as_model_errors() -> Iterator[None]:
    """For work on a model that is open already, where an unforeseen exception is the machine's or our bug.

    A mistake in a function of the user's passes unchanged.
    """
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        explained = machine_error(error)
        if explained is None and _is_from_users_code(error):
            raise
        raise explained or internal_error(error) from error


@contextmanager
def reading(subject: str) -> Iterator[None]:
    """For parsing a file. What a parser raises means damage, and a programming error is our bug."""
    with as_model_errors():
        try:
            yield
        except (ModelError, *PROGRAMMING_ERRORS):
            raise
        except Exception as error:
            if machine_error(error) or _is_from_users_code(error):
                raise
            advice = "Download or export it again."
            if isinstance(error, INCONSISTENCIES) and is_raised_here(error):
                cause = "it seems damaged"
                advice += " If its own framework opens it, this is a bug in nbconvert-kit: please report it."
            else:
                cause = "it is cut short or damaged"
            raise ModelError(f"Can't read {subject}: {cause} ({_detail(error)}). {advice}") from error


def machine_error(error: Exception) -> ModelError | None:
    """The error to show if this machine is the cause, and neither the model nor our code."""
    if isinstance(error, MemoryError):
        return ExhaustedError(
            f"There is not enough memory for this model ({_detail(error)}). "
            "Check the sizes that it declares, or use smaller inputs or a larger machine."
        )
    if isinstance(error, ImportError) and not (error.name or "").startswith(PACKAGE):
        return UnavailableError(f"This needs a package that is missing or broken: {error}")
    if not isinstance(error, OSError):
        return None
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return ModelError(
            f"The disk of the temporary folder is full ({error.strerror}). "
            "Free some space, or start Python with TMPDIR set to a larger disk."
        )
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return ModelError(
            "Too many files are open. Delete models that you no longer need, or raise `ulimit -n`."
        )
    if isinstance(error, PermissionError):
        return ModelError(f"{error}. Give yourself access to it.")
    if isinstance(error, FileNotFoundError) or error.errno in (errno.EIO, errno.ELOOP, errno.ENAMETOOLONG):
        return ModelError(f"{error}. Check that path and its disk, and load the model again.")
    return None


def internal_error(error: Exception) -> InternalError:
    own = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_own(frame)]
    place = ""
    if own:
        frame, line = own[-1]
        place = f" in {frame.f_globals['__name__']}, line {line}"
    return InternalError(
        f"This is a bug in nbconvert-kit: {_detail(error)}{place}. Please report it, with the traceback."
    )


def is_raised_here(error: Exception) -> bool:
    """Whether our own code raised it, and not a library that we called."""
    frames = _frames(error)
    return bool(frames) and _is_own(frames[-1])


def _is_from_users_code(error: Exception) -> bool:
    """Whether it arose in a function that the user gave us, or in the user's own call of one of ours."""
    for frame in reversed(_frames(error)):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # such as the context managers above
            continue
        if _is_own(frame):
            return False
        if not _is_library(frame):
            return True
    return True


def _frames(error: Exception) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _top_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_own(frame: FrameType) -> bool:
    return _top_package(frame) == PACKAGE


def _is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_installed = "site-packages" in file or "dist-packages" in file or file.endswith((".pyx", ".pxi"))
    return is_installed or _top_package(frame) in sys.stdlib_module_names


def _detail(error: Exception) -> str:
    message = str(error).strip()[:DETAIL_CHARACTERS]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
