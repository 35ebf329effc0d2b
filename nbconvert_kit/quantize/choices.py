"""The numbers that a target's rewriter writes, as calibration chose them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nbconvert_kit.core.quantization import Range, Rounded
from nbconvert_kit.core.specs import Array
from nbconvert_kit.quantize.weight import Weight


class Operand(NamedTuple):
    """One use of a constant. Two layers that share a constant may each get other values for it."""

    layer: str
    """The name of the layer's first result."""
    position: int
    """Among the layer's inputs."""


@dataclass(frozen=True)
class Choices:
    """Tensors and layers go by their names in the target's float32 graph."""

    ranges: Mapping[str, Range] = field(default_factory=dict)
    """What the int8 steps of each activation should cover. One without a range stays in float."""
    values: Mapping[Operand, Array] = field(default_factory=dict)
    """float32 constants that replace the graph's own: rescaled weights and corrected biases.

    They only give the right results together, so each holds at whatever level its layer is written.
    """
    rounded: Mapping[Operand, Rounded] = field(default_factory=dict)
    """The weights that are already rounded. Any other is rounded by `Weight`, which needs no samples.

    Layers that get the same `integers` object share one stored copy.
    """
    rescaled: Mapping[str, Array] = field(default_factory=dict)
    """The inner tensors that `values` makes larger than the source's, and by what, to broadcast."""

    def integers(self, operand: Operand, weight: Weight, axis: int, *, in_int4: bool = False) -> Rounded:
        """As the samples rounded this weight, or else by itself. `axis` is that of its output channels."""
        chosen = self.rounded.get(operand)
        if chosen and bool(chosen.steps.block) == in_int4:
            return chosen
        return weight.int4(1 - axis) if in_int4 else weight.int8(axis)
