"""What NVIDIA's builder is given, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
ShapeRange = tuple[Shape, Shape, Shape]
"""An input's least, usual and greatest shape."""
Profile = Mapping[str, ShapeRange]
"""For each input with a free size."""


@dataclass(frozen=True)
class Refusal:
    node: int | None
    """Its position in the graph, where the parser gives one."""
    reason: str


@dataclass(frozen=True)
class Outcome:
    last_stage: Literal["parsing", "building"]
    refusals: tuple[Refusal, ...] = ()
    inputs_holding_sizes: tuple[str, ...] = ()
    """The builder needs a range for their values, which only the user knows."""
    can_run: bool = False
