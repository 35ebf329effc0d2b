"""A module, with whatever its file or its library says about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from nbconvert_kit.core.specs import Feeds, TensorSpec
from nbconvert_kit.formats.torch.call import Free
from nbconvert_kit.formats.torch.nesting import Nested
from nbconvert_kit.formats.torch.preprocessing import Processor


@dataclass(frozen=True)
class Example:
    """What a user would otherwise pass as `inputs=` and `free=`."""

    inputs: Nested
    free: Free
    is_guessed: bool = False
    """Whether `free` is only what models of this kind usually allow, and may be narrowed."""


@dataclass(frozen=True)
class Source:
    module: torch.nn.Module
    example: Callable[[], Example] | None = None
    labels: tuple[str, ...] = ()
    preprocessor_for: Callable[[Sequence[TensorSpec]], Callable[..., Feeds] | None] = lambda inputs: None
    missing_weights: frozenset[str] = frozenset()
    """Those that its file lacks, which hold random numbers."""
    tokenizer: Callable[[], Processor | None] = lambda: None
