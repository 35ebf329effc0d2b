"""Where the results of `nk.tradeoffs` stand in the plot of error against cost. Places are percentages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbconvert_kit.core.profiling import milliseconds
from nbconvert_kit.core.text import byte_size
from nbconvert_kit.formats import registry
from nbconvert_kit.verify.verdict import percent

if TYPE_CHECKING:
    from nbconvert_kit.api.tradeoffs import Option

COSTS = {"size": "Size", "latency": "Time for one run", "peak_memory": "Peak memory"}
"""By the attribute of an Option."""
SMALLEST_ERROR = 1e-7
"""Where an error of zero is drawn, on an axis that is logarithmic."""
COST_TICKS = 4


@dataclass(frozen=True)
class Point:
    index: int
    x: float
    y: float
    label: str
    verdict: str


@dataclass(frozen=True)
class Tick:
    place: float
    label: str


@dataclass(frozen=True)
class Chart:
    points: list[Point]
    costs: list[Tick]
    errors: list[Tick]


def chart(options: Sequence[Option], cost: str) -> Chart:
    """Of the options that have a model, an error and this cost."""
    costs, exponents = {}, {}
    for index, option in enumerate(options):
        has_error = option.error is not None and math.isfinite(option.error)
        if option.model and has_error and getattr(option, cost):
            costs[index] = getattr(option, cost)
            exponents[index] = math.log10(max(option.error or 0, SMALLEST_ERROR))
    if not costs:
        return Chart([], [], [])

    right = 1.08 * max(costs.values())
    bottom, top = math.floor(min(exponents.values())), math.floor(max(exponents.values())) + 1

    def height(exponent: float) -> float:
        return round(100 * (exponent - bottom) / (top - bottom), 1)

    points = []
    for index, amount in costs.items():
        option = options[index]
        label = f"{registry.TITLES[option.target]} {option.label}: {option.verdict}"
        x = round(100 * amount / right, 1)
        points.append(Point(index, x, height(exponents[index]), label, option.verdict.split()[0]))
    errors = [Tick(height(exponent), percent(10.0**exponent)) for exponent in range(bottom, top + 1)]
    return Chart(points, _cost_ticks(right, milliseconds if cost == "latency" else byte_size), errors)


def _cost_ticks(right: float, text: Callable[[float], str]) -> list[Tick]:
    """At round numbers, from zero."""
    rough = right / COST_TICKS
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    amounts = [step * count for count in range(int(right / step) + 1)]
    return [Tick(round(100 * amount / right, 1), text(amount) if amount else "0") for amount in amounts]
