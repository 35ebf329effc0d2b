"""What runs a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.core.specs import Feeds, Results

Call = Callable[[Feeds], Results]
Result = TypeVar("Result")

RuntimeKind = Literal["own", "third party", "translation"]
"""The format's own runtime, someone else's implementation of it, or our translation to another format."""


class Runtime(ABC):
    """Runs one ModelFile. But for `run_steps`, every call starts from the model's initial state.

    It raises UnavailableError where this machine can't run the model, ExhaustedError where the model
    hangs or runs out of memory, and another ModelError where the model refuses the call.
    """

    title: str
    kind: RuntimeKind = "own"

    def start(self) -> None:  # noqa: B027
        """Start up in the background, because a call will come soon."""

    @abstractmethod
    def run_saved(self, calls: Sequence[Feeds]) -> list[Results]:
        """Open the bytes that `save` writes as users will: with the stock loader and its default settings.

        Nothing is repaired, cast or renamed on the way: feeds and results have the file's names and types.
        """

    @abstractmethod
    def run(self, calls: Sequence[Feeds], tensors: Sequence[str] | None = None) -> list[Results]:
        """Compute the graph as it is written, without a graph optimizer, mending faults of form.

        Gives the outputs or, if given, these `tensors`: any outputs or inner ones.
        """

    def run_steps(self, calls: Sequence[Feeds]) -> list[Results]:
        """Like `run_saved`, but each call finds the `state` that the one before it has left."""
        raise UnavailableError(f"{self.title} can't carry this model's state from one call to the next.")

    def drive(self, driver: Callable[[Call], Result]) -> Result:
        """Open the saved bytes once, as `run_saved` does, and let `driver` call them as it likes.

        It is pickled to where the model runs, so a cache that it feeds back is not copied between processes.
        """
        return driver(lambda feeds: self.run_saved([feeds])[0])

    def latency(self, feeds: Feeds) -> float | None:
        """Median seconds for one call on one thread; None where the real runtime is absent."""
        return None
