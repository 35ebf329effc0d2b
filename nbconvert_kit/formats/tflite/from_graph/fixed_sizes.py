"""A device plans its memory and its kernels once, so every size of a file for it is fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nbconvert_kit.core.findings import BlockedError, Finding
from nbconvert_kit.core.specs import Size, TensorSpec
from nbconvert_kit.core.text import listed

_EXAMPLE_SIZE = 128


def pins(inputs: Sequence[TensorSpec], options: Mapping[str, object]) -> dict[str, tuple[Size, ...]]:
    """For a device, a free batch becomes 1."""
    if not options.get("device"):
        return {}
    pinned = zip(inputs, map(_with_one_sample, inputs), strict=True)
    return {new.name: new.shape for old, new in pinned if new.shape and new.shape != old.shape}


def fixed_inputs(inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """With a free batch as 1. Only users can choose the other free sizes."""
    pinned = [_with_one_sample(spec) for spec in inputs]
    free = [spec for spec in pinned if spec.shape and not spec.is_static]
    if not free:
        return pinned
    shapes = {spec.name: tuple(map(_example, spec.shape or ())) for spec in free}
    message = (
        f"A device needs fixed sizes. Pin the free ones of {listed(free)}, with your own numbers: "
        f"nk.load(model, inputs={shapes!r})."
    )
    raise BlockedError([Finding("free-size", "error", message, tuple(shapes))])


def _with_one_sample(spec: TensorSpec) -> TensorSpec:
    if spec.shape is None or len(spec.shape) < 2 or isinstance(spec.shape[0], int):
        return spec
    return replace(spec, shape=(1, *spec.shape[1:]))


def _example(size: Size) -> int:
    return size if isinstance(size, int) else _EXAMPLE_SIZE
