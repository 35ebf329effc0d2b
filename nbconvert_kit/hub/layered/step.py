"""What a rule is given to translate one layer, and the operations that rules of both formats use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nbconvert_kit.core import limits
from nbconvert_kit.core.refusals import UnsupportedError
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import counted, listed, printable
from nbconvert_kit.hub.builder import Builder, Operand
from nbconvert_kit.hub.layered.layer import Layer, Shape
from nbconvert_kit.hub.layered.refusals import InvalidLayerError, WeightsError
from nbconvert_kit.hub.values import AttributeValue


@dataclass(frozen=True)
class Tensor:
    """A float32 tensor of the ONNX graph. Both formats fix every size."""

    name: str
    shape: Shape


Rule = Callable[..., Tensor | list[Tensor]]
"""Takes a Step and the layer's inputs, and gives its outputs."""


class Step:
    """Hands out a layer's settings and weights, and notes which, so that none is passed over in silence."""

    def __init__(self, builder: Builder, layer: Layer, content: memoryview | None) -> None:
        """`content` is the weights file. Without it, every weight is zeros of the shape that is asked for."""
        self.builder = builder
        self.layer = layer
        self.weight_shapes: list[Shape] = []
        self.multiply_adds: int | None = None
        self._content = content
        self._unread = dict.fromkeys(layer.settings)

    def check_all_was_read(self) -> None:
        if self._unread:
            raise UnsupportedError(f"sets {printable(listed(self._unread))}, which can't be translated")
        if self.weight_shapes and not self.layer.are_weights_located:
            raise UnsupportedError("has weights that can't be found, since they follow a refused layer's")
        if len(self.weight_shapes) < len(self.layer.weights):
            stored = counted(len(self.layer.weights), "array")
            raise WeightsError(f"has {stored} in the weights file, but takes {len(self.weight_shapes)}")

    # Settings. One without a default is required.

    def texts(self, key: str) -> tuple[str, ...]:
        self._unread.pop(key, None)
        return self.layer.settings.get(key, ())

    def text(self, key: str, default: object = None) -> str:
        values = self.texts(key)
        if not values and default is None:
            raise InvalidLayerError(f"lacks the setting {key}")
        return values[-1] if values else str(default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.text(key, default).lower() in ("true", "t", "1")

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self.text(key, default))

    def integers(self, key: str) -> list[int]:
        return [int(text) for text in self.texts(key)]

    def number(self, key: str, default: float | None = None) -> float:
        return float(self.text(key, default))

    def numbers(self, key: str) -> list[float]:
        return [float(text) for text in self.texts(key)]

    def require(self, key: str, value: str) -> None:
        """Refuse any value of this setting but its default."""
        if self.text(key, value).lower() != value.lower():
            raise UnsupportedError(f"sets {key} to other than {value}, which can't be translated")

    # Weights, which are asked for in the order in which they are stored

    def array(self, role: str, *shape: int) -> Array:
        index = len(self.weight_shapes)
        self.weight_shapes.append(shape)
        if self._content is None or not self.layer.are_weights_located:
            return np.broadcast_to(np.float32(0), shape)
        if index >= len(self.layer.weights):
            raise WeightsError(f"has no {role} in the weights file")
        stored = self.layer.weights[index]
        # Old Caffe files pad every shape to four axes.
        if (1,) * (4 - len(stored.shape)) + stored.shape != (1,) * (4 - len(shape)) + shape:
            raise WeightsError(f"needs its {role} in the shape {list(shape)}, not {list(stored.shape)}")
        return stored.array(self._content).reshape(shape)

    def weight(self, role: str, *shape: int) -> str:
        name = self.layer.weight_name(len(self.weight_shapes))
        return self.builder.constant(self.array(role, *shape), name)

    # Nodes

    def add(
        self, op: str, x: Tensor, *others: Operand, shape: Shape | None = None, **attributes: AttributeValue
    ) -> Tensor:
        """The result has the shape of `x`, unless `shape` is given."""
        shape = x.shape if shape is None else shape
        if min(shape, default=1) < 1 or math.prod(shape) > limits.MAX_FILLED_ELEMENTS:
            raise InvalidLayerError(f"would give the shape {list(shape)} from {list(x.shape)}")
        operands = [other.name if isinstance(other, Tensor) else other for other in others]
        return Tensor(self.builder.add(op, x.name, *operands, output=None, **attributes), shape)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        if math.prod(shape) != math.prod(x.shape):
            raise InvalidLayerError(f"can't reshape {list(x.shape)} to {list(shape)}")
        return x if shape == x.shape else self.add("Reshape", x, list(shape), shape=shape)

    def transpose(self, x: Tensor, *order: int) -> Tensor:
        if sorted(order) != list(range(len(x.shape))):
            raise InvalidLayerError(f"can't put the axes of {list(x.shape)} in the order {list(order)}")
        return self.add("Transpose", x, perm=list(order), shape=tuple(x.shape[axis] for axis in order))

    def slice(self, x: Tensor, axis: int, start: int, end: int) -> Tensor:
        if not 0 <= start < end <= x.shape[axis]:
            raise InvalidLayerError(f"can't take {start}:{end} from axis {axis} of {list(x.shape)}")
        return self.add("Slice", x, [start], [end], [axis], shape=_with_size(x.shape, axis, end - start))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len({_with_size(part.shape, axis, 1) for part in parts}) > 1:
            raise InvalidLayerError(f"can't join {listed(list(part.shape) for part in parts)} on axis {axis}")
        shape = _with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=axis, shape=shape)

    def combine(self, op: str, x: Tensor, other: Tensor) -> Tensor:
        """Element by element, with no broadcasting."""
        if x.shape != other.shape:
            raise InvalidLayerError(f"needs inputs of one shape, not {list(x.shape)} and {list(other.shape)}")
        return self.add(op, x, other)

    def dense(self, x: Tensor, units: int, *, has_bias: bool) -> Tensor:
        rows, features = x.shape
        kernel = self.weight("kernel", units, features)
        bias = self.weight("bias", units) if has_bias else None
        self.multiply_adds = rows * features * units
        return self.add("Gemm", x, kernel, bias, transB=1, shape=(rows, units))


def image_shape(x: Tensor) -> tuple[int, int, int, int]:
    if len(x.shape) != 4:
        raise UnsupportedError(f"reads {list(x.shape)}, and not [batch, channels, height, width]")
    return x.shape


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
