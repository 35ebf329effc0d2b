"""Lets the signatures of one model round their common weights alike, so that a file stores them once."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbconvert_kit.core.context import assigned

if TYPE_CHECKING:
    from nbconvert_kit.quantize.statistics import Moments


@dataclass
class SharedCalibration:
    """The first signature that has a weight decides how it is rounded."""

    has_samples: bool | None = None
    """Whether the first signature had any. None until that is shrunk."""
    moments: dict[Hashable, Moments] = field(default_factory=dict)


current: ContextVar[SharedCalibration | None] = ContextVar("shared calibration", default=None)


def sharing_calibration() -> AbstractContextManager[None]:
    """Surrounds the conversions of all signatures."""
    return assigned(current, SharedCalibration())
