"""One model in one format."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, TypeVar, TypeVarTuple

from nbconvert_kit.core.description import Description
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE, Signature
from nbconvert_kit.core.specs import Array, Feeds, Size, TensorSpec

InputChoice = Mapping[str, tuple[Size, ...] | None]
"""Tensors to use as inputs, each with the shape to pin or None to leave it."""
_CACHE = "_cached"


class ModelFile(ABC):
    """What a model holds: immutable, picklable, and independent of the file that it came from.

    Its `Format` does the work on it: diagnosing, editing, translating and running.
    Nothing but `native` imports a framework into the user's process.
    """

    format: ClassVar[str]

    @property
    def signatures(self) -> Mapping[str, Signature]:
        """Each distinct way to call the model, the default one first."""
        return {DEFAULT_SIGNATURE: Signature(self.inputs, self.outputs, self.state)}

    def with_signature(self, name: str) -> ModelFile:
        """The same model with one of its `signatures` as the only one. It copies no weights."""
        assert list(self.signatures) == [name], "a format with several signatures overrides this"
        return self

    @property
    @abstractmethod
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Of the default signature, as are `outputs` and `state`."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    def state(self) -> tuple[TensorSpec, ...]:
        return ()

    @property
    def initial_state(self) -> Feeds:
        """What its state, hidden or exposed, holds before the first call. Zeros may be left out."""
        return {}

    @property
    def optional_inputs(self) -> Feeds:
        """The inputs that may be left out, such as training flags, with their value at inference."""
        return {}

    @property
    def allowed_shapes(self) -> Mapping[str, Sequence[tuple[int, ...]]]:
        """For each input that takes only some of the shapes that its spec admits, examples of them."""
        return {}

    def accepts(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the file's own limits let this input have this shape."""
        return True

    def accepts_together(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether one call may have all these input shapes."""
        return all(self.accepts(name, shape) for name, shape in shapes.items())

    @property
    def precision(self) -> str:
        """The lowest precision that it computes in, as `convert` names it."""
        return "float32"

    @property
    def quantization(self) -> Mapping[str, Quantization]:
        """For each input and output that holds quantized integers, how they stand for real numbers."""
        return {}

    @property
    def pixel_scaling(self) -> Mapping[str, tuple[Array, Array]]:
        """For each input that takes an image's pixels, the scale and bias that the model applies to them."""
        return {}

    @property
    def app_description(self) -> Description:
        """The images, labels and metadata that the file states."""
        return Description()

    @property
    @abstractmethod
    def size(self) -> int:
        """Bytes when saved."""

    @property
    @abstractmethod
    def outline(self) -> Outline:
        """Works however broken the graph is, and reads no weights."""

    @property
    def detailed_outline(self) -> Outline:
        """The outline with the shapes and multiply-adds that take longer to work out."""
        return self.outline

    @abstractmethod
    def weight(self, name: str) -> Array:
        """The value of one of `outline.weights`."""

    @abstractmethod
    def native(self) -> object:
        """A new object of the framework's own type."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write to `path`, in an empty folder. Whatever is left in that folder is moved into place."""

    @property
    def is_checked_on_saving(self) -> bool:
        """Whether `save` writes new bytes, which the stock loader may run differently from the graph."""
        return False

    def __getstate__(self) -> dict[str, object]:
        """Without what is `cached`, which can be several models' worth of files."""
        return {name: value for name, value in vars(self).items() if name != _CACHE}


File = TypeVar("File", bound=ModelFile)
Derived = TypeVar("Derived")
Arguments = TypeVarTuple("Arguments")


def cached(function: Callable[[File, *Arguments], Derived]) -> Callable[[File, *Arguments], Derived]:
    """Work something out once for each file and other arguments, and keep it while the file lives."""

    @functools.wraps(function)
    def recall(file: File, *arguments: *Arguments) -> Derived:
        known: dict[object, Derived] = vars(file).setdefault(_CACHE, {})
        key = function.__module__, function.__qualname__, arguments
        if key not in known:
            known[key] = function(file, *arguments)
        return known[key]

    return recall
