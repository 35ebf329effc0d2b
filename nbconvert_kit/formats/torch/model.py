"""A PyTorch module, how it is called, and its export."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nbconvert_kit.core.combined import CombinedFile
from nbconvert_kit.core.errors import ModelError, UnavailableError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.formats.torch.call import Call

if TYPE_CHECKING:
    import torch

    from nbconvert_kit.core.generation import Continuation, Prompt
    from nbconvert_kit.formats.torch.preprocessing import Processor
    from nbconvert_kit.hub.model import OnnxFile

_MODULE_IS_GONE = "The PyTorch module is gone. Pass it again: nk.compare(module, model)."


@dataclass(frozen=True)
class Export:
    """A module as ONNX, and what goes with it."""

    file: OnnxFile
    samples: tuple[Feeds, ...]
    """The example if it is real or holds the first state, and one for each further case of free sizes."""
    notes: tuple[str, ...]
    labels: tuple[str, ...] = ()
    preprocessor: Callable[..., Feeds] | None = None
    is_direct: bool = False
    """Whether `direct` wrote it, and not PyTorch's own exporter."""


class TorchModule(ModelFile):
    """Runs as the module does, and in all else is its export.

    The tensors that a call changes are inputs and outputs here, so nothing is left for `state`.
    """

    format = "torch"

    def __init__(
        self, module: torch.nn.Module, call: Call, outputs: tuple[TensorSpec, ...], export: Export | None
    ) -> None:
        """`export` is None for a module that is only compared with."""
        self._module: torch.nn.Module | None = module
        self._weak_module: weakref.ref[torch.nn.Module] | None = weakref.ref(module)
        self._outputs = outputs
        self.call = call
        self.export = export
        self.copies_weights = True
        """Whether each call gets its own weights, lest it write to the owner's."""

    def release(self) -> None:
        """From now on the module lives only as long as its owner keeps it, who may also change it."""
        self._module = None
        self.copies_weights = True

    def __getstate__(self) -> dict[str, object]:
        """The module and its arguments may be of classes that don't pickle."""
        return super().__getstate__() | {
            "_module": None,
            "_weak_module": None,
            "call": replace(self.call, args=(), kwargs={}),
        }

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.call.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._outputs

    @property
    def initial_state(self) -> Feeds:
        return {name: self.call.example[name] for name in self.call.state}

    def accepts(self, name: str, shape: tuple[int, ...]) -> bool:
        sizes = {axis: shape[position] for owner, position, axis in self.call.free_axes() if owner == name}
        return self.call.allows(sizes)

    @property
    def onnx(self) -> OnnxFile:
        if self.export is None:
            raise ModelError("This module was only run. To export it, use nk.load(module, inputs=example).")
        return self.export.file

    @property
    def size(self) -> int:
        return self.onnx.size if self.export else 0

    @property
    def outline(self) -> Outline:
        return self.onnx.outline if self.export else Outline((), {}, frozenset())

    def weight(self, name: str) -> Array:
        return self.onnx.weight(name)

    def native(self) -> torch.nn.Module:
        module = self._weak_module() if self._weak_module else None
        if module is None:
            raise UnavailableError(_MODULE_IS_GONE)
        return module

    def save(self, path: Path) -> None:
        self.onnx.save(path)


@dataclass(frozen=True)
class Preparation:
    """What is known of how a generating model's prompts are made, and its tokens read."""

    example: Feeds = field(default_factory=dict)
    """Inputs of the encoder, if there is one."""
    preprocessor: Callable[..., Feeds] | None = None
    tokenizer: Processor | None = None


class GeneratingModule(CombinedFile):
    """A transformers model that continues prompts in PyTorch, and in all else is its exports."""

    def __init__(
        self,
        module: torch.nn.Module,
        exports: Mapping[str, ModelFile],
        preparation: Preparation,
        notes: tuple[str, ...] = (),
    ) -> None:
        super().__init__(exports)
        self.format = "torch"  # type: ignore[misc]
        self.preparation, self.notes = preparation, notes
        self.recorded: Sequence[Continuation] = ()
        """What it made of the prompts of its own check. That stays the reference once the module is gone."""
        self._module: torch.nn.Module | None = module

    def release(self, recorded: Sequence[Continuation]) -> None:
        self._module, self.recorded = None, recorded

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_module": None}

    def continuations(self, prompts: Sequence[Prompt]) -> list[Continuation]:
        from nbconvert_kit.formats.torch import greedy

        if self._module is None:
            raise UnavailableError(_MODULE_IS_GONE)
        return greedy.continuations(self._module, prompts)
