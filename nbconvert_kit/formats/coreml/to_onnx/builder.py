"""The ONNX builder, with Core ML's 16-bit types widened."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from nbconvert_kit.core.blobs import Blob
from nbconvert_kit.core.refusals import Refusals, UnsupportedError
from nbconvert_kit.core.specs import Array, TensorSpec
from nbconvert_kit.hub import builder as hub
from nbconvert_kit.hub.builder import Operand
from nbconvert_kit.hub.builder import Value as Value

WIDER: dict[np.dtype, np.dtype] = {
    np.dtype(np.float16): np.dtype(np.float32),
    np.dtype(np.int16): np.dtype(np.int32),
    np.dtype(np.uint16): np.dtype(np.int32),
}
"""Types that onnxruntime and most targets barely compute in."""


def widened(dtype: np.dtype) -> np.dtype:
    return WIDER.get(dtype, dtype)


def widened_spec(spec: TensorSpec) -> TensorSpec:
    return spec if spec.dtype is None else replace(spec, dtype=widened(spec.dtype))


class Builder(hub.Builder):
    """Everything is computed in the `widened` type of what Core ML declares."""

    def __init__(
        self, names: Iterable[str], mapped: Iterable[tuple[Blob, memoryview]], refusals: Refusals
    ) -> None:
        super().__init__(reserved=names, mapped=mapped, refusals=refusals)
        self.folded: set[str] = set()
        """The results of layers that turned out to be constants."""
        self.lacks_batch_axis = False
        """Whether a neural network's [sequence, batch, channels, height, width] is being read at rank 4."""
        # By the array's id. The array is kept with its name, so that no other can take that id.
        self._weight_names: dict[int, tuple[str, Array]] = {}

    def store(self, weight: Array, name: str | None) -> None:
        """Keep a weight under its own name, in this graph, whichever inner graph uses it first."""
        if weight.nbytes > hub.SHARED_BYTES:
            stored = self.constant(weight, name)
            if weight.dtype in WIDER:
                stored = self.cast(stored, widened(weight.dtype))
            self._weight_names[id(weight)] = stored, weight

    def operand(self, value: Operand) -> str:
        if not isinstance(value, np.ndarray):
            return super().operand(value)
        if id(value) in self._weight_names:
            return self._weight_names[id(value)][0]
        return self.constant(value.astype(widened(value.dtype), copy=False))

    def spec(self, value: Operand) -> TensorSpec:
        spec = super().spec(value)
        return spec if isinstance(value, str) else widened_spec(spec)

    def dtype(self, value: Operand) -> np.dtype:
        dtype = self.spec(value).dtype
        if dtype is None:
            raise UnsupportedError("reads a tensor of unknown type")
        return dtype

    def fixed_sizes(self, value: Operand, start: int = 0, end: int | None = None) -> list[int]:
        """The sizes of the axes from `start` to `end`, for a rule that can't do without them."""
        sizes = self.sizes(value, start, end)
        if isinstance(sizes, str):
            raise UnsupportedError("needs a size that is only known at run time")
        return list(sizes.tolist())

    def full(self, shape: Operand, filling: Array | np.generic) -> str:
        """`shape` may be of any numeric type."""
        return super().full(self.cast(shape, np.int64), filling.astype(widened(filling.dtype)))
