"""How a module is called: the place of each tensor among its arguments, and which sizes are free."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array, Feeds, TensorSpec
from nbconvert_kit.formats.torch.nesting import Nested

OPSET = 20
"""Of every export. It is the first with Gelu."""
MAX_LENGTH = 2**17
Free = Mapping[str, int | Sequence[int] | Mapping[int, str | range | None]]
"""For each input, the axes that stay free; or those axes, each with its name or the sizes that it takes."""
Sizes = Mapping[str, int]
"""A size for each free axis, by the axis's name."""


@dataclass(frozen=True)
class Lengths:
    """In tokens, for a model that generates. None stands for the default."""

    cache: int
    prefill: int | None = None
    encoder: int | None = None

    def __post_init__(self) -> None:
        for name, length in vars(self).items():
            if length is not None and not 1 < length <= MAX_LENGTH:
                raise ModelError(f"`{name}_length` must be from 2 to {MAX_LENGTH:,} tokens, not {length}.")
        if self.prefill and self.prefill > self.cache:
            raise ModelError(f"`prefill_length` can't be over `cache_length`, which is {self.cache}.")


@dataclass(frozen=True)
class Slot:
    """Stands among the arguments where an input goes."""

    name: str
    shape: None = None
    """Whatever has a shape is a leaf to `nesting`."""


@dataclass(frozen=True)
class Call:
    args: tuple[Nested, ...]
    kwargs: Mapping[str, Nested]
    inputs: tuple[TensorSpec, ...]
    """Every free axis has a name, and axes of one name are equal."""
    example: Feeds
    is_example_real: bool = True
    """False if it was made up from shapes."""
    limits: Mapping[str, range] = field(default_factory=dict)
    """The only sizes that some free axes need to take."""
    state: tuple[str, ...] = ()
    """The module's own tensors that a call changes. They are the last inputs and the last outputs."""
    changes_weights: bool = True
    """False once a call on the example has left every weight as it was."""
    outputs: Mapping[str, str] = field(default_factory=dict)
    """Each output's name, with the name that it has in the module's result."""
    entry: Callable[..., Nested] | None = None
    """Takes the module and the arguments, and calls it. Without one, the module takes them itself."""

    @property
    def sizes(self) -> dict[str, int]:
        """Those of the example."""
        return {axis: self.example[name].shape[position] for name, position, axis in self.free_axes()}

    def free_axes(self) -> Iterator[tuple[str, int, str]]:
        """The input, the position and the name of each."""
        for spec in self.inputs:
            for position, size in enumerate(spec.shape or ()):
                if isinstance(size, str):
                    yield spec.name, position, size

    def allows(self, sizes: Sizes) -> bool:
        return all(size in self.limits[axis] for axis, size in sizes.items() if axis in self.limits)

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {spec.name: shape_at(spec, sizes) for spec in self.inputs}

    def resized(self, sizes: Sizes) -> Feeds:
        """The example, cropped or repeated to these sizes."""
        return {name: _resized(self.example[name], shape) for name, shape in self.shapes(sizes).items()}

    def variations(self, sizes: Sizes) -> Iterator[Feeds]:
        """Samples of these sizes, from the one that shows most to the one that a module surely takes."""
        random = np.random.default_rng(0)
        resized = self.resized(sizes)
        varied = {name: _varied(array, random) for name, array in resized.items()}
        yield varied
        floats = {name: array for name, array in varied.items() if array.dtype.kind == "f"}
        yield {**resized, **floats}
        if len(floats) < len(resized):  # the example's lengths or indices may not suit these sizes
            yield {name: floats.get(name, np.ones_like(array)) for name, array in resized.items()}

    def with_fixed(self, axes: set[str]) -> "Call":
        """The same call, with these axes at the example's sizes."""
        fixed = {axis: size for axis, size in self.sizes.items() if axis in axes}
        inputs = tuple(
            replace(spec, shape=tuple(fixed.get(str(size), size) for size in spec.shape or ()))
            for spec in self.inputs
        )
        return replace(self, inputs=inputs)


def shape_at(spec: TensorSpec, sizes: Sizes) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else sizes[str(size)] for size in spec.shape or ())


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _varied(array: Array, random: np.random.Generator) -> Array:
    """Values that differ from place to place, since zeros or repeats would hide padding and cropping."""
    if not array.size or not array.ndim:
        return array
    is_constant = array.min() == array.max()
    if array.dtype.kind == "f":
        scale = 1.0 if is_constant and not array.any() else np.abs(array)
        return np.asarray(scale * random.uniform(0.5, 1.0, array.shape) * np.copysign(1, array), array.dtype)
    if not is_constant:
        return array
    varied = random.integers(0, 2, array.shape).astype(array.dtype)
    varied[..., 0] = array[..., 0]  # no row of a mask may hide everything
    return varied
