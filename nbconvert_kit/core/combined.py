"""A model with several signatures, in a format whose files hold one."""

import re
from collections.abc import Mapping
from pathlib import Path

from nbconvert_kit.core.description import Description
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.outline import Outline
from nbconvert_kit.core.quantization import Quantization
from nbconvert_kit.core.signatures import Signature
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec


class CombinedFile(ModelFile):
    """A file for each signature. What is not about all of them is the first one's."""

    def __init__(self, parts: Mapping[str, ModelFile], obstacle: str = "") -> None:
        """`obstacle` says why these can't be one file, where the format's files may hold several."""
        self.obstacle = obstacle
        self.parts = dict(parts)
        self.default = next(iter(parts.values()))
        self.format = self.default.format  # type: ignore[misc]

    @property
    def signatures(self) -> Mapping[str, Signature]:
        return {name: Signature(part.inputs, part.outputs, part.state) for name, part in self.parts.items()}

    def with_signature(self, name: str) -> ModelFile:
        return self.parts[name]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.default.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.default.outputs

    @property
    def state(self) -> tuple[TensorSpec, ...]:
        return self.default.state

    @property
    def initial_state(self) -> Feeds:
        return self.default.initial_state

    @property
    def app_description(self) -> Description:
        return self.default.app_description

    @property
    def optional_inputs(self) -> Feeds:
        return self.default.optional_inputs

    @property
    def quantization(self) -> Mapping[str, Quantization]:
        return self.default.quantization

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def outline(self) -> Outline:
        return self.default.outline

    @property
    def detailed_outline(self) -> Outline:
        return self.default.detailed_outline

    def weight(self, name: str) -> Array:
        return self.default.weight(name)

    def native(self) -> object:
        return self.default.native()

    def paths(self, path: Path) -> dict[str, Path]:
        """Where `save` writes each signature: the first at `path`, and the others beside it."""
        first, *others = self.parts
        paths = {first: path}
        for name in others:
            word = re.sub(r"[^\w-]", "_", name)
            # Some disks don't tell upper case from lower.
            taken = {other.name.lower() for other in paths.values()}
            while f"{path.stem}.{word}{path.suffix}".lower() in taken:
                word += "_"
            paths[name] = path.with_name(f"{path.stem}.{word}{path.suffix}")
        return paths

    def save(self, path: Path) -> None:
        for name, own_path in self.paths(path).items():
            self.parts[name].save(own_path)

    @property
    def is_checked_on_saving(self) -> bool:
        return any(part.is_checked_on_saving for part in self.parts.values())


def default_of(file: ModelFile) -> ModelFile:
    """A file of the format's own class."""
    return file.default if isinstance(file, CombinedFile) else file
