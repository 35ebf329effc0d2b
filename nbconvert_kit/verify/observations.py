"""What a check saw, as plain facts and numbers. `verdict.decide` draws the conclusion."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nbconvert_kit.core.metrics import TOLERANCE

Unit = Literal["class", "token", "pixel", "anchor"]


@dataclass(frozen=True)
class Deviation:
    """A value that is further from the reference than allowed, and has no excuse."""

    index: tuple[int, ...]
    expected: float
    difference: float
    allowed: float
    error: float
    """The difference over the largest magnitude of its tensor, on that sample."""


@dataclass(frozen=True)
class Answers:
    """How many classes, tokens, pixels or anchors were compared, and how many of them changed."""

    unit: Unit
    count: int = 0
    changed: int = 0
    clearly_changed: int = 0
    """Without the near-ties, where the reference all but gave the candidate's answer itself."""
    foreground: int = 0
    """Those that are not their sample's commonest answer, such as background or a blank, in both models."""
    without_a_winner: int = 0
    """Those of an output that is only guessed to hold scores, in which no value stands out."""

    @property
    def may_be_no_answers(self) -> bool:
        return 2 * self.without_a_winner > self.count

    @property
    def agreement(self) -> float:
        return (self.count - self.changed) / self.count


@dataclass(frozen=True)
class Measurement:
    """One output, or one tensor that feeds an output, over all samples."""

    name: str
    precision: str = "float32"
    """The lower precision that it is judged at, which comes from the request or from its own ancestors."""
    tolerance: float = TOLERANCE
    """In float32, the difference that is allowed, as a share of the largest magnitude."""
    defect: str = ""
    """NaN, another shape or a collapse, which no precision excuses."""
    when: str = ""
    """Which sample showed the fault, as a phrase, if it is not an ordinary one."""

    error: float = 0.0
    """The largest difference over the reference's largest magnitude."""
    sample_error: float = 0.0
    """The same within one ordinary sample, for the worst of them."""
    excused: int = 0
    deviation: Deviation | None = None
    integers: int = 0
    """How many integers, booleans or strings were compared; 0 for floats."""
    changed_integers: int = 0

    rms_error: float = 0.0
    small_values_error: float = 0.0
    """The RMS error of the channels that are far smaller than the others, such as scores beside boxes."""
    is_list: bool = False
    """Whether each sample gives one list of numbers, in which every single value counts."""
    answers: Answers | None = None

    is_random: bool = False
    is_unstable: bool = False
    has_nan: bool = False
    has_moved: bool = False
    """Whether the reference changed from sample to sample, by clearly more than the two models differ."""
    is_exercised: bool = True
    missed_branches: tuple[str, ...] = ()

    feeders: tuple[Measurement, ...] = ()
    is_guessed: bool = False
    """For a feeder: neither provenance nor a name says that the candidate's tensor is the same one."""


@dataclass(frozen=True)
class Observations:
    outputs: tuple[Measurement, ...] = ()
    samples: int = 0
    added_samples: int = 0
    """Generated beside the user's own, to reach what those did not."""
    are_samples_generated: bool = False
    max_error: float | None = None
    min_agreement: float | None = None

    candidate_failure: str = ""
    """How the candidate failed on a sample that the reference ran on, as a sentence."""
    obstacle: str = ""
    """Why the two models could not be compared, as a sentence."""

    missing_outputs: tuple[str, ...] = ()
    other_signatures: tuple[str, ...] = ()
    """The reference's signatures that the candidate lacks."""
    state: tuple[str, ...] = ()
    translated_format: str = ""
    """The reference's format, if all that ran was our own translation of it."""
    in_float32: Observations | None = None
    """For a conversion to a lower precision: the check of the same conversion in float32."""
    further: tuple[tuple[str, Observations], ...] = ()
    """More checks that must agree too, each with a phrase that names it, such as "signature 'decode'"."""
    remarks: tuple[str, ...] = ()
    """Sentences that qualify any verdict, and so stand in its reason."""
