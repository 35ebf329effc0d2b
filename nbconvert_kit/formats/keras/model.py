"""A Keras model in a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.errors import UnavailableError, attempt
from nbconvert_kit.core.findings import Finding
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.formats.keras import safety
from nbconvert_kit.formats.keras.aliases import KerasModel
from nbconvert_kit.formats.keras.architecture import Architecture, parse
from nbconvert_kit.formats.keras.opening import Recipe, open_model
from nbconvert_kit.formats.keras.outline import outline_of, place_weights, state_of
from nbconvert_kit.formats.keras.storage import Stored
from nbconvert_kit.formats.keras.workers import worker

_KINDS = {".keras": ".keras", ".h5": ".h5", ".hdf5": ".h5"}
"""The kind of file that each suffix asks for."""


@dataclass(frozen=True, eq=False)
class KerasFile(ModelFile):
    stored: Stored
    trusted: bool = False
    custom_names: frozenset[str] = frozenset()
    custom_objects: bytes = b""
    """The user's own classes and functions, pickled by value so that the worker can have them."""
    pinned: tuple[TensorSpec, ...] = ()
    """The inputs with the sizes that the user chose. The file itself keeps its own."""

    format = "keras"

    @classmethod
    def with_code(
        cls, stored: Stored, custom_objects: Mapping[str, object] | None, trusted: bool
    ) -> KerasFile:
        if not custom_objects:
            return cls(stored, trusted)
        import cloudpickle

        return cls(stored, trusted, frozenset(custom_objects), cloudpickle.dumps(dict(custom_objects)))

    def __reduce__(self) -> tuple[object, ...]:
        return KerasFile, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def architecture(self) -> Architecture:
        return parse(self.stored.config)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.pinned or tuple(self.architecture.inputs)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        known = self.outline.tensors
        return tuple(known.get(name, TensorSpec(name, None, None)) for name in self.architecture.outputs)

    @cached_property
    def state(self) -> tuple[TensorSpec, ...]:
        if self.has_code and not self.obstacles:
            with attempt():  # only its graph shows the variables that custom code changes
                return self._traced().state
        return state_of(self.architecture.calls, self.outline.tensors)

    @property
    def initial_state(self) -> Feeds:
        return self._traced().initial_state if self.state else {}

    def _traced(self) -> ModelFile:
        from nbconvert_kit.formats.keras.tracing import plain_trace

        return plain_trace(self).graph

    @property
    def size(self) -> int:
        return self.stored.file.size

    @cached_property
    def outline(self) -> Outline:
        return outline_of(self.stored, self.architecture, self.inputs)

    @cached_property
    def _weight_paths(self) -> dict[str, str]:
        groups = place_weights(self.stored, self.architecture.calls).values()
        return {name: path for group in groups for name, path in group.items()}

    def weight(self, name: str) -> Array:
        return self.stored.array(self._weight_paths[name])

    @cached_property
    def _code(self) -> safety.Code:
        return safety.code_in(self.stored.config, self.stored.generation)

    @property
    def has_code(self) -> bool:
        """Whether it needs more than stock Keras."""
        return bool(self._code.custom or self._code.unsafe)

    @property
    def obstacles(self) -> list[Finding]:
        """Why Keras can't be asked to open it: a missing package, or code that is missing or not trusted."""
        return safety.obstacles(self._code, self.stored.generation, self.custom_names, self.trusted)

    @cached_property
    def _lacks_modules(self) -> bool:
        if self.stored.generation == 2:
            return False
        return any(call.is_operation and not call.module for call in self.architecture.calls)

    @property
    def recipe(self) -> Recipe:
        """The only way to Keras, so that nothing runs code which isn't trusted."""
        if obstacles := self.obstacles:
            causes = "\n".join(f"- {finding}" for finding in obstacles)
            raise UnavailableError(f"Can't run this model yet:\n{causes}")
        stored = self.stored
        return Recipe(
            stored.file.path, stored.generation, self.trusted, self.custom_objects, self._lacks_modules
        )

    def native(self) -> KerasModel:
        return open_model(self.recipe)

    def save(self, path: Path) -> None:
        self.as_saved(path.suffix).copy_to(path)

    def as_saved(self, suffix: str = "") -> Blob:
        """The bytes that `save` writes: the file as it is, unless stock Keras would not open that."""
        own_kind = self.stored.file.path.suffix
        kind = _KINDS.get(suffix.lower(), own_kind)
        is_mendable = self._lacks_modules and not self.obstacles
        if kind == own_kind and not is_mendable:
            return self.stored.file
        rewritten = Blob(kind)
        worker.save_as(self.recipe, rewritten.path)
        return rewritten

    def recipe_for(self, saved: Blob) -> Recipe:
        return replace(self.recipe, path=saved.path, lacks_modules=False)
