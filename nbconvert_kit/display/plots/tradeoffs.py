"""The plot of `nk.tradeoffs`: one row for each model, so that no label can hide another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.display.plots.style import BLUE, GREY, VERMILION, Plot, label
from nbconvert_kit.formats import registry

if TYPE_CHECKING:
    from nbconvert_kit.api.tradeoffs import Option

SMALLEST_ERROR = 1e-7


def plot(options: Sequence[Option]) -> Figure:
    if not options:
        raise ModelError("There is nothing to plot, because no conversion succeeded. The table says why.")
    figure = Plot(height=1.0 + 0.27 * len(options))
    sizes, latencies, memories, errors = figure.subplots(1, 4, sharey=True, width_ratios=[2, 2, 2, 3])
    colours = [BLUE if option.verdict.startswith("agrees") else VERMILION for option in options]
    _draw_bars(sizes, [(option.size, option.row.size) for option in options], colours)
    _draw_bars(latencies, [(option.latency, option.row.latency) for option in options], colours)
    _draw_bars(memories, [(option.peak_memory, option.row.memory) for option in options], colours)
    _draw_errors(errors, options, colours)
    for row in range(1, len(options)):
        if options[row].target != options[row - 1].target:
            for axes in figure.axes:
                axes.axhline(row - 0.5, color=GREY, linewidth=0.5)
    names = [f"{registry.TITLES[option.target]} {option.label}" for option in options]
    sizes.set_yticks(range(len(options)), names)
    label(sizes, "Size")
    label(latencies, "Latency, one thread")
    label(memories, "Peak memory")
    label(errors, "Error", "largest difference / largest value")
    return figure


def _draw_bars(axes: Axes, amounts: Sequence[tuple[float | None, str]], colours: Sequence[str]) -> None:
    """Each amount comes with its text."""
    lengths = [amount or 0 for amount, _ in amounts]
    bars = axes.barh(range(len(amounts)), lengths, 0.6, color=colours)
    axes.bar_label(bars, [text or "not measured" for _, text in amounts], padding=3, fontsize=8)
    axes.set(xticks=[], xlim=(0, 1.6 * (max(lengths) or 1)))
    axes.spines["bottom"].set_visible(False)


def _draw_errors(axes: Axes, options: Sequence[Option], colours: Sequence[str]) -> None:
    left = SMALLEST_ERROR / 2
    for row, (option, colour) in enumerate(zip(options, colours, strict=True)):
        error = max(option.error or 0, SMALLEST_ERROR)
        text = option.row.error + " " + option.verdict.removeprefix("agrees").strip()
        axes.semilogx([left, error], [row, row], color=colour, linewidth=1, marker="o", markevery=[1])
        axes.annotate(text, (error, row), (6, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set(xlim=(left, 300), ylim=(len(options) - 0.5, -0.5))
    axes.set_xticks([1e-6, 1e-4, 1e-2, 1], ["0.0001%", "0.01%", "1%", "100%"])
    axes.minorticks_off()
