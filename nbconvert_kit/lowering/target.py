"""What a target can express, and the passes that make a graph fit it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from nbconvert_kit.lowering.graph import Dtype, Graph, Node

Pass: TypeAlias = Callable[[Graph, "Target"], Graph]
"""Gives a graph with the same inputs, whose outputs have the same values."""

MOST_UNROLLED_STEPS = 1024
"""The limit on unrolling where straight code is the only way."""


def _no_objection(node: Node) -> str | None:
    return None


@dataclass(frozen=True)
class Target:
    """Lowering rewrites a graph until it fits this, or refuses it with every reason."""

    title: str
    operators: Collection[str]
    """The core operators that the writer has. The pass `decompose` builds others from them."""
    objection: Callable[[Node], str | None] = _no_objection
    """Why the writer can't take this use of an operator that it has, completing "<operator> ...".

    The node is then decomposed like a missing operator, or refused with this text.
    """
    passes: Sequence[Pass] = field(kw_only=True)
    """Run in order. `pipeline.PASSES` is the usual list, to which a target may add its own."""
    fallback: Target | None = None
    """What runs the nodes that this target can't take, as a CPU does for an accelerator.

    Only what the fallback can't take either is refused.
    """
    trainable: bool = False
    """Whether people go on training the result. Scales and shifts then stay apart from the weights."""
    unrolled_steps: int = 32
    """A loop with a fixed count up to this becomes straight code, which every runtime runs faster."""

    channels_last: bool = True
    """The layout of convolutions, pools and resizes."""
    last_axis_only: Collection[str] = ()
    """Operators with an `axis` that must be the last one, such as Softmax."""
    explicit_padding: bool = False
    """If false, windows are unpadded or have `same` set, and other padding is a Pad of its own."""
    max_rank: int = 8
    max_ranks: Mapping[str, int] = field(default_factory=dict)
    """Lower limits for single operators."""

    integer_types: Collection[Dtype] | None = None
    """The only types that the writer holds integers in, int32 among them; None if it has them all.

    Narrower types are made to wrap around as in the source. Without int64, wider ones must fit int32.
    """
    float64_operators: Collection[str] = ("Cast",)
    """The core operators that take float64 tensors. Unless they suffice, float64 becomes float32."""

    @property
    def unrolling_limit(self) -> int:
        return self.unrolled_steps if "While" in self.operators else MOST_UNROLLED_STEPS

    def objection_to(self, node: Node) -> str | None:
        """Why the writer can't take a node as it is, apart from its rank and padding."""
        if node.op in self.operators:
            return self.objection(node)
        if node.op == "While":
            return f"runs a number of steps that is not fixed, and a {self.title} file holds no loops"
        return f"has no counterpart in {self.title}"

    def rank_limit(self, op: str) -> int:
        return self.max_ranks.get(op, self.max_rank)
