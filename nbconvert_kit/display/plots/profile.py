"""The plot of a profile."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbconvert_kit.core.profiling import milliseconds
from nbconvert_kit.display.plots.style import BLUE, GREY, Plot, label, shortened

if TYPE_CHECKING:
    from nbconvert_kit.api.profile import Profile

BARS = 12


def plot(profile: Profile) -> Figure:
    by_op: dict[str, float] = defaultdict(float)
    for layer in profile.layers:
        by_op[layer.op] += layer.seconds
    figure = Plot(height=1.2 + 0.27 * min(len(profile.layers), BARS + 1))
    layers, operators = figure.subplots(1, 2, width_ratios=[3, 2])
    _draw(layers, [(layer.name, layer.seconds) for layer in profile.slowest])
    _draw(operators, sorted(by_op.items(), key=lambda item: -item[1]))
    operators.set_ylim(layers.get_ylim())
    label(layers, "Slowest layers")
    label(operators, "By operator")
    title = textwrap.fill(profile.headline, 110)
    figure.suptitle(title, x=0.01, ha="left", fontsize=10, fontweight="bold", parse_math=False)
    return figure


def _draw(axes: Axes, times: Sequence[tuple[str, float]]) -> None:
    """`times` come slowest first."""
    bars, others = list(times[:BARS]), times[BARS:]
    colours = [BLUE] * len(bars)
    if others:
        bars.append((f"the other {len(others):,}", sum(seconds for _, seconds in others)))
        colours.append(GREY)
    lengths = [seconds for _, seconds in bars]
    total = sum(lengths) or 1.0
    drawn = axes.barh(range(len(bars)), lengths, 0.6, color=colours)
    texts = [f"{milliseconds(seconds)}, {seconds / total:.0%}" for seconds in lengths]
    axes.bar_label(drawn, texts, padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), [shortened(name) for name, _ in bars], parse_math=False)
    axes.set(xticks=[], xlim=(0, 1.6 * (max(lengths, default=0) or 1)), ylim=(len(bars) - 0.5, -0.6))
    axes.spines["bottom"].set_visible(False)
