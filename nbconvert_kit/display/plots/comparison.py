"""The plots of a comparison."""

import textwrap
from collections.abc import Callable, Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nbconvert_kit.core.arguments import check_arguments
from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.metrics import TOP_K, peak, real
from nbconvert_kit.core.quantization import range_of
from nbconvert_kit.core.specs import Array
from nbconvert_kit.core.text import counted, listed
from nbconvert_kit.display.plots.style import BLUE, GREY, VERMILION, Plot, fitted, label
from nbconvert_kit.verify.result import Comparison
from nbconvert_kit.verify.verdict import percent

POINTS = 4000
CHANNELS = 4
CELL_INCHES = 9.0
"""The width that a notebook's cell has room for."""
MAP_INCHES = 2.1
MARGIN_INCHES = 1.2
"""What the ticks and the label of the vertical axis take."""
NAME_INCHES = 0.7
"""With less room than this, layers are numbered and not named."""
EXACT = 1e-8
"""Where an error of zero is drawn on a logarithmic axis."""
USUALLY_CHANNELS_LAST = ("tflite", "keras", "tensorflow")
"""Decides how to draw a feature map whose sizes don't tell its layout."""

Pair = tuple[Array, Array]


def plot(comparison: Comparison, kind: str, of: str | None, width: float = CELL_INCHES) -> Figure:
    """No wider than `width` inches, so that its text needs no shrinking."""
    check_arguments(plot, kind=kind, of=of)
    if kind not in _KINDS:
        raise ModelError(f"There is no plot {kind!r}. Choose from {listed(map(repr, _KINDS), len(_KINDS))}.")
    if comparison.evidence is None and kind != "overview":
        raise ModelError(f"There is nothing to plot, because {comparison.reason}")
    figure = _KINDS[kind](comparison, of, width)
    if kind == "overview" or comparison.simulated:
        title = textwrap.fill(comparison.headline if kind == "overview" else "simulated", 110, max_lines=3)
        figure.suptitle(title, x=0.01, ha="left", fontsize=10, fontweight="bold", parse_math=False)
    return figure


def _overview(comparison: Comparison, of: str | None, width: float) -> Figure:
    if comparison.evidence is None:
        return Plot(width, 0.8)
    rows = [["scatter", "histogram"]]
    if comparison.layers:
        rows.insert(0, ["layers", "layers"])
    figure = Plot(width, 0.3 + 2.9 * len(rows))
    panels = figure.subplot_mosaic(rows)  # type: ignore[arg-type]
    if comparison.layers:
        _draw_layers(panels["layers"], comparison)
    name, pair = _subject(comparison, of)
    _draw_scatter(panels["scatter"], name, pair)
    _draw_histogram(panels["histogram"], name, pair)
    return figure


def _subject(comparison: Comparison, of: str | None) -> tuple[str, Pair]:
    name = comparison.worst_output.name if of is None else of
    expected, actual = comparison.values(name)
    if expected.dtype.kind in "OSU":
        raise ModelError(f"{name!r} holds text, which can't be plotted.")
    return name, (real(expected), real(actual))


def _small_plot(width: float) -> Plot:
    width = min(width, 5.5)
    return Plot(width, 0.7 * width)


def _room(axes: Axes) -> float:
    """The inches that a title has. The figure is not laid out yet, so its columns count as equal."""
    figure, place = axes.figure, axes.get_subplotspec()
    assert isinstance(figure, Figure) and place
    return figure.get_figwidth() * len(place.colspan) / place.get_gridspec().ncols - MARGIN_INCHES


def _single(draw: Callable[[Axes, str, Pair], None]) -> Callable[[Comparison, str | None, float], Figure]:
    def make(comparison: Comparison, of: str | None, width: float) -> Figure:
        figure = _small_plot(width)
        draw(figure.subplots(), *_subject(comparison, of))
        return figure

    return make


def _layers(comparison: Comparison, of: str | None, width: float) -> Figure:
    if not comparison.layers:
        raise ModelError("No layers were matched. Compare with `layers=True`.")
    figure = Plot(width, min(3.6, 0.75 * width))
    _draw_layers(figure.subplots(), comparison)
    return figure


def _draw_layers(axes: Axes, comparison: Comparison) -> None:
    errors = np.array([layer.error for layer in comparison.layers])
    is_finite = np.isfinite(errors)
    depth = np.arange(1, len(errors) + 1)
    top = max(errors[is_finite].max(initial=0) * 10, 1e-3)
    heights = np.where(is_finite, np.maximum(errors, EXACT), top)
    is_crowded = len(errors) > 150
    style = {
        "linestyle": "none" if is_crowded else "-",
        "linewidth": 0.7,
        "markersize": 2 if is_crowded else 3.5,
    }
    axes.semilogy(depth, np.where(is_finite, heights, np.nan), marker="o", color=BLUE, **style)
    if not is_finite.all():
        axes.plot(
            depth[~is_finite],
            heights[~is_finite],
            "x",
            color=VERMILION,
            label="NaN, infinity or another shape",
        )
        axes.legend(loc="lower right", fontsize=8, frameon=False)
    divergence = comparison.first_divergence
    if divergence:
        index = comparison.layers.index(divergence.layer)
        is_left = index < len(errors) / 2
        axes.axvline(depth[index], color=VERMILION, linestyle=":", linewidth=1)
        axes.plot(depth[index], heights[index], "D", color=VERMILION, markersize=7)
        axes.annotate(
            fitted("first to differ: ", divergence.name, _room(axes) / 2, 9),
            (depth[index], 0.97),
            (6 if is_left else -6, 0),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            ha="left" if is_left else "right",
            va="top",
            color=VERMILION,
            fontsize=9,
            parse_math=False,
        )
    axes.set_ylim(EXACT / 2, top * 10)
    _label_decades(axes, lambda error: percent(error) if error < 1e4 else f"{100 * error:.0e}%")
    name_inches = _room(axes) / len(errors)
    if name_inches >= NAME_INCHES:
        names = [fitted("", layer.name, 0.85 * name_inches, 8) for layer in comparison.layers]
        axes.set_xticks(depth, names, parse_math=False)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", alpha=0.25)
    title = f"Error along depth, in {len(errors):,} of {counted(comparison.layer_count, 'layer')}"
    label(axes, title, "layers, from input to output", "largest difference / largest value")


def _label_decades(axes: Axes, text: Callable[[float], str]) -> None:
    """For a logarithmic vertical axis. Its default ticks, with their formulas, take half of a plot's time."""
    axes.yaxis.set_major_formatter(lambda value, position: text(value))
    axes.minorticks_off()


def _finite(axes: Axes, pair: Pair) -> Pair:
    """The values that can be drawn; the plot says what is left out."""
    expected, actual = pair
    if expected.shape != actual.shape:
        text = f"The shapes differ: {list(expected.shape)} and {list(actual.shape)}."
        expected = actual = np.zeros(0)
    else:
        drawn = np.isfinite(expected) & np.isfinite(actual)
        text = "" if drawn.all() else f"{counted(int((~drawn).sum()), 'value')} not finite"
        expected, actual = expected[drawn], actual[drawn]
    axes.text(0.02, 0.98, text, transform=axes.transAxes, va="top", color=VERMILION, fontsize=9)
    return expected, actual


def _draw_scatter(axes: Axes, name: str, pair: Pair) -> None:
    expected, actual = _finite(axes, pair)
    if expected.size > POINTS:  # an even selection, and the worst, which it would miss
        worst = np.argpartition(np.abs(actual - expected), -POINTS // 10)[-POINTS // 10 :]
        picked = np.union1d(np.random.default_rng(0).integers(0, expected.size, POINTS), worst)
        expected, actual = expected[picked], actual[picked]
    middle = float(expected.mean()) if expected.size else 0.0
    axes.axline((middle, middle), slope=1, color=GREY, linewidth=0.8, linestyle="--")
    axes.scatter(expected, actual, s=18 if expected.size < 200 else 5, color=BLUE, alpha=0.6, linewidths=0)
    label(axes, fitted("Values of ", name, _room(axes)), "reference", "candidate")


def _draw_histogram(axes: Axes, name: str, pair: Pair) -> None:
    expected, actual = _finite(axes, pair)
    difference = actual.astype(np.float64) - expected
    reach = peak(difference) or EXACT
    axes.stairs(*np.histogram(difference, bins=41, range=(-reach, reach)), fill=True, color=BLUE)
    if difference.size > 200:
        axes.set_yscale("log")
        axes.set_ylim(bottom=0.5)
        _label_decades(axes, "{:,.0f}".format)
    else:
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.ticklabel_format(axis="x", scilimits=(-2, 3))
    label(axes, fitted("Differences in ", name, _room(axes)), "candidate − reference", "values")


def _maps(comparison: Comparison, of: str | None, width: float) -> Figure:
    if of is None and comparison.first_divergence:
        of = comparison.first_divergence.layer.name
    name, (expected, actual) = _subject(comparison, of)
    if expected.shape != actual.shape or not expected.size:
        raise ModelError(
            f"{name!r} has the shapes {list(expected.shape)} and {list(actual.shape)}, so no maps."
        )
    assert comparison.evidence
    is_channels_last = comparison.evidence.pairing.reference.file.format in USUALLY_CHANNELS_LAST
    expected, actual = _as_maps(expected, is_channels_last), _as_maps(actual, is_channels_last)
    with np.errstate(invalid="ignore"):
        differences = actual - expected
    channel_errors = np.nan_to_num(np.abs(differences), nan=np.inf).max((1, 2))
    worst = np.argsort(-channel_errors, kind="stable")[: min(CHANNELS, int(width / MAP_INCHES))]
    figure = Plot(min(width, 2.25 * len(worst) if len(worst) > 1 else 6), 5.0)
    grid = figure.subplots(3, len(worst), squeeze=False)
    for column, channel in zip(grid.T, worst, strict=True):
        _draw_maps(figure, column, expected[channel], actual[channel], differences[channel])
        column[0].set_title(f"channel {channel}" if len(expected) > 1 else "", fontsize=9)
    for axes, title in zip(grid[:, 0], ("reference", "candidate", "difference"), strict=True):
        axes.set_ylabel(title, fontsize=9)
    start = "Channels that differ most in " if len(expected) > 1 else ""
    caption = fitted(start, name, figure.get_figwidth() - 0.2)
    figure.supxlabel(caption, fontsize=10, parse_math=False)
    return figure


def _draw_maps(figure: Figure, column: Iterable[Axes], *maps: Array) -> None:
    """Both models' maps on one scale, and their difference on its own. What is not finite is black."""
    finite = [picture[np.isfinite(picture)] for picture in maps]
    low, high = range_of(np.concatenate(finite[:2]))
    reach = peak(finite[2]) or EXACT
    scales = [("cividis", low, high)] * 2 + [("RdBu_r", -reach, reach)]
    for axes, picture, (colours, bottom, top) in zip(column, maps, scales, strict=True):
        is_square = max(picture.shape) <= 3 * min(picture.shape)
        image = axes.imshow(
            picture, cmap=colours, vmin=bottom, vmax=top, aspect="equal" if is_square else "auto"
        )
        axes.set(xticks=[], yticks=[], facecolor="black")
        figure.colorbar(image, ax=axes, shrink=0.85, format="%.2g").ax.tick_params(labelsize=8)


def _as_maps(value: Array, is_channels_last: bool) -> Array:
    """As [channel, row, column], for the first of a batch."""
    if value.ndim < 4:
        return np.atleast_2d(value[0] if value.ndim == 3 else value)[None]
    first, middle, last = value.shape[1], value.shape[2], value.shape[-1]
    is_square_first = first == middle != last
    is_square_last = first != middle == last
    if is_square_first or (is_channels_last and not is_square_last):
        value = np.moveaxis(value, -1, 1)
    return value[0].reshape(value.shape[1], -1, value.shape[-1])


def _top_k(comparison: Comparison, of: str | None, width: float) -> Figure:
    assert comparison.evidence
    ranks = comparison.evidence.ranks
    name = next(iter(ranks), "") if of is None else of
    if name not in ranks:
        raise ModelError(
            f"Top-k agreement needs an output of scores. This model has {listed(ranks) or 'none'}."
        )
    count = min(TOP_K, comparison.evidence.outputs[name][0].shape[-1])
    shares = 100 * np.cumsum(ranks[name])[:count] / ranks[name].sum()
    figure = _small_plot(width)
    axes = figure.subplots()
    bars = axes.bar(np.arange(1, count + 1), shares, color=BLUE)
    axes.bar_label(bars, [f"{np.floor(share * 10) / 10:g}" for share in shares], fontsize=8)
    axes.set(xticks=range(1, count + 1), ylim=(0, 108))
    title = fitted(f"Top-k agreement on {counted(int(ranks[name].sum()), 'row')} of ", name, _room(axes))
    label(axes, title, "the reference's best is in the candidate's top k", "% of rows")
    return figure


_KINDS: dict[str, Callable[[Comparison, str | None, float], Figure]] = {
    "overview": _overview,
    "layers": _layers,
    "scatter": _single(_draw_scatter),
    "histogram": _single(_draw_histogram),
    "maps": _maps,
    "top_k": _top_k,
}
