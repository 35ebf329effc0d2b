"""Inputs and outputs that take and give 8-bit integers in place of real numbers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.model_file import ModelFile
from nbconvert_kit.core.quantization import Quantization, Range
from nbconvert_kit.core.state import fed_back
from nbconvert_kit.core.text import listed
from nbconvert_kit.quantize.plans import is_moderate


class IntegerPort(NamedTuple):
    dtype: np.dtype
    steps: Quantization
    """As for int8, whichever the type is."""
    is_fixed: bool = True
    """If not, it is an output that may keep the steps that its layer computes in."""


def integer_ports(
    file: ModelFile, io: str | None, measured: Mapping[str, Range], *, symmetric: bool = False
) -> dict[str, IntegerPort]:
    """For each float32 input and output. State and its next value share their steps."""
    if io is None:
        return {}
    names = [spec.name for spec in file.inputs + file.outputs if spec.dtype == np.float32]
    unfit = [name for name in names if name not in measured or not is_moderate(measured[name])]
    if unfit:
        raise ModelError(
            f"8 bits can't hold {listed(map(repr, unfit))}, which on the samples holds NaN, a mask or other "
            "values beyond 65,504. Leave `io` out, so that inputs and outputs stay float32."
        )
    ranges = {name: measured[name] for name in names}
    fixed = {spec.name for spec in file.inputs}
    for state, following in fed_back(file).items():
        if state in ranges:
            lows, highs = zip(ranges[state], ranges[following], strict=True)
            ranges[state] = ranges[following] = min(lows), max(highs)
            fixed.add(following)
    steps_for = Quantization.symmetric if symmetric else Quantization.spanning
    return {name: IntegerPort(np.dtype(io), steps_for(span), name in fixed) for name, span in ranges.items()}
