"""What runs a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from nbconvert_kit.core.errors import UnavailableError
from nbconvert_kit.core.specs import Feeds, Results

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

    def latency(self, feeds: Feeds) -> float | None:
        """Median seconds for one call on one thread; None where the real runtime is absent."""
        return None
