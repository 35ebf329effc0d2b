"""What users may ask of a Core ML package, checked before any work is done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nbconvert_kit.core.description import Labels, labels_of, metadata_of
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.images import Image, by_input, images_of
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.core.text import listed
from nbconvert_kit.formats.coreml.systems import OLDEST_SYSTEMS

FIRST_PROGRAM_VERSION = 6
NO_INPUTS_VERSION = 9
PRECISION_VERSIONS = {
    "float32": 6,
    "float16": 6,
    "int8-weights": 7,
    "int8-weights-only": 7,
    "int8": 8,
    "int4-weights": 9,
}
_TARGETS = {version: oldest for version, oldest in OLDEST_SYSTEMS.items() if version >= FIRST_PROGRAM_VERSION}
TARGET_VERSIONS = {
    **{f"iOS{oldest.ios}": version for version, oldest in _TARGETS.items()},
    **{f"macOS{oldest.macos}": version for version, oldest in _TARGETS.items()},
}
MOST_LISTED_SHAPES = 128

Shape = tuple[int | range, ...]
Shapes = list[Shape]
"""One shape that may hold ranges, or several without, of which the first is the default."""


@dataclass(frozen=True)
class Options:
    """The keywords of `write`, for a source with these `inputs`."""

    inputs: Sequence[TensorSpec]
    target_version: int | None = None
    images: Mapping[str, Image] = field(default_factory=dict)
    shapes: Mapping[str, Shapes] = field(default_factory=dict)
    labels: Labels | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, inputs: Sequence[TensorSpec], keywords: Mapping[str, object]) -> Options:
        target, shapes = keywords.get("minimum_deployment_target"), keywords.get("shapes")
        return cls(
            inputs,
            None if target is None else _target_version(target),
            images_of(keywords.get("images"), inputs),
            {} if shapes is None else _shapes(shapes, inputs),
            _distinct(labels_of(keywords.get("labels"))),
            metadata_of(keywords.get("metadata")),
        )

    def version_for(self, precision: str) -> int:
        """The version of the specification to write: by default the oldest that can hold the model."""
        if precision not in PRECISION_VERSIONS:
            choices = listed(PRECISION_VERSIONS, len(PRECISION_VERSIONS))
            raise ModelError(f"Core ML has no precision {precision!r}. Choose from {choices}.")
        needed, cause = PRECISION_VERSIONS[precision], precision
        if not self.inputs:
            needed, cause = NO_INPUTS_VERSION, "A model without inputs"
        if self.target_version is not None and self.target_version < needed:
            raise ModelError(
                f"{cause} needs {OLDEST_SYSTEMS[needed]}. Raise minimum_deployment_target, or leave it out."
            )
        return self.target_version or needed

    def pins(self) -> dict[str, tuple[Size, ...]]:
        """The new shape of each input of which these options fix a free size."""
        pinned = {}
        for spec in self.inputs:
            if not spec.shape:
                continue
            own_sizes = _fixed_sizes([spec.shape])
            sizes = _fixed_sizes(self.shapes.get(spec.name, [spec.shape]))
            has_batch_of_one = spec.name in self.images or (self.labels is not None and len(sizes) > 1)
            if has_batch_of_one and sizes[0] is None:
                sizes[0] = 1
            if sizes != own_sizes:
                pinned[spec.name] = tuple(sizes)
        return pinned


def _fixed_sizes(shapes: Sequence[Sequence[Size | range]]) -> list[Size]:
    """For each axis, the size that all of these shapes have there, or None."""
    fixed: list[Size] = []
    for sizes in zip(*shapes, strict=True):
        is_common = len(set(sizes)) == 1
        fixed.append(sizes[0] if is_common and isinstance(sizes[0], int) else None)
    return fixed


def _target_version(target: object) -> int:
    name = str(getattr(target, "name", target))  # it may be one of coremltools.target
    for known_name, version in TARGET_VERSIONS.items():
        if known_name.lower() == name.replace(" ", "").lower():
            return version
    raise ModelError(
        f"{target!r} is no deployment target with ML Programs. Choose from {listed(TARGET_VERSIONS, 10)}."
    )


def _shapes(given: object, inputs: Sequence[TensorSpec]) -> dict[str, Shapes]:
    shapes = {spec.name: _shapes_of(spec, choice) for spec, choice in by_input("shapes", given, inputs)}
    lists = {name: choices for name, choices in shapes.items() if len(set(choices)) > 1}
    lengths = set(map(len, lists.values()))
    if len(lengths) > 1:
        raise ModelError(
            "Core ML pairs the listed shapes of several inputs by position. Make the lists equally long."
        )
    if max(lengths, default=0) > MOST_LISTED_SHAPES:
        raise ModelError(f"Core ML takes at most {MOST_LISTED_SHAPES} listed shapes. Give ranges instead.")
    distinct = {name: list(dict.fromkeys(choices)) for name, choices in shapes.items()}
    # Paired lists keep their repeats, which hold a position.
    return distinct | lists if len(lists) > 1 else distinct


def _shapes_of(spec: TensorSpec, choice: object) -> Shapes:
    if isinstance(choice, list | tuple) and choice and isinstance(choice[0], list | tuple):
        return [_shape(spec, shape, may_range=len(choice) == 1) for shape in choice]
    return [_shape(spec, choice, may_range=True)]


def _shape(spec: TensorSpec, given: object, *, may_range: bool) -> Shape:
    if not isinstance(given, list | tuple) or not all(_is_size(size, may_range) for size in given):
        raise ModelError(
            f"Give the shapes of {spec.name!r} as one with ranges, such as (1, 3, range(32, 513), 64), "
            "or as a list of fixed ones."
        )
    shape = tuple(size if isinstance(size, range) else int(size) for size in given)
    if spec.shape is None:
        return shape
    if len(shape) != len(spec.shape):
        raise ModelError(f"{spec} can't take the shape {shape}. Give it {len(spec.shape)} sizes.")
    pairs = list(zip(spec.shape, shape, strict=True))
    if any(isinstance(own, int) and own != asked for own, asked in pairs):
        freed = tuple(own if own == asked else None for own, asked in pairs)
        raise ModelError(
            f"{spec} can't take the shape {shape}: only a free size can vary. "
            f"Free it first: model = model.patch(nk.fixes.set_shape({spec.name!r}, {freed}))"
        )
    return shape


def _is_size(size: object, may_range: bool) -> bool:
    if isinstance(size, range):
        return may_range and size.step == 1 and 0 < size.start < size.stop
    return isinstance(size, int | np.integer) and bool(size > 0)


def _distinct(labels: Labels | None) -> Labels | None:
    if not labels:
        return None
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise ModelError(f"`labels` has {label!r} twice, so a dictionary would lose one. Make them differ.")
    return labels
