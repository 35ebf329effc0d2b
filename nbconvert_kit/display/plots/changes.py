"""The samples whose answer changed, as pictures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.display.pictures import as_picture, middle_plane
from nbconvert_kit.display.plots.style import Plot, shortened
from nbconvert_kit.verify.verdict import percent

if TYPE_CHECKING:
    from nbconvert_kit.api.scoring import Changes, KeptSample

COLUMNS = 6
MASKS = 4


def plot(changes: Changes) -> Figure:
    if not changes:
        raise ModelError("There is nothing to plot, because the answer changed on no sample.")
    if changes.unit == "pixel":
        return _masks(changes.kept[:MASKS])
    columns = min(len(changes.kept), COLUMNS)
    rows = math.ceil(len(changes.kept) / columns)
    figure = Plot(1.5 * max(columns, 2), 2.1 * rows)
    for position, kept in enumerate(changes.kept, start=1):
        change = kept.change
        lines = [f"#{change.index}"]
        for role in ("truth", "reference", "candidate"):
            answer = getattr(change, role)
            if answer is not None:
                first_name = str(answer).partition(",")[0]  # ImageNet's labels list synonyms
                lines.append(f"{role}: {shortened(first_name, 14)}")
        _draw(figure.add_subplot(rows, columns, position), _picture(kept.feeds), "\n".join(lines))
    return figure


def _masks(samples: Sequence[KeptSample]) -> Figure:
    figure = Plot(height=2.3 * len(samples))
    for panels, kept in zip(figure.subplots(len(samples), 4, squeeze=False), samples, strict=True):
        expected, actual = (middle_plane(mask) for mask in kept.answers)
        _draw(panels[0], _picture(kept.feeds), f"#{kept.change.index}")
        _draw(panels[1], expected % 20, "reference", colours="tab20", largest=19)
        _draw(panels[2], actual % 20, "candidate", colours="tab20", largest=19)
        _draw(panels[3], expected != actual, f"changed: {percent(kept.change.share)}", colours="Reds")
    return figure


def _draw(axes: Axes, picture: Array, title: str, colours: str = "gray", largest: int = 1) -> None:
    axes.imshow(picture, cmap=colours, vmin=0, vmax=largest, interpolation="nearest")
    axes.set_title(title, loc="left", fontsize=8, parse_math=False)
    axes.set(xticks=[], yticks=[])


def _picture(feeds: Feeds) -> Array:
    """The first input that may be an image, from 0 to 1."""
    for value in feeds.values():
        picture = as_picture(value)
        if picture is not None:
            return np.asarray((picture - picture.min()) / (np.ptp(picture) or 1))
    raise ModelError("These samples are no pictures. `to_pandas()` gives the index of each.")
