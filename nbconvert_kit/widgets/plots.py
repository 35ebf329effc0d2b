"""A comparison's plots, as images for a narrow panel."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.display import html

if TYPE_CHECKING:
    from nbconvert_kit.api.scoring import Changes
    from nbconvert_kit.verify.result import Comparison

WIDTH_INCHES = 4.2
"""Drawn this narrow, a plot's text keeps its size in the panel."""
SAMPLES_IN_A_ROW = 3


def kinds(comparison: Comparison) -> dict[str, str]:
    """Those that have something to show, with their titles."""
    if comparison.evidence is None:
        return {}
    found = {"scatter": "Reference against candidate", "histogram": "Error histogram"}
    if comparison.layers:
        found["layers"] = "Error along depth"
    if comparison.changed:
        found["changed"] = "Samples whose answer changed"
    if comparison.evidence.ranks:
        found["top_k"] = "Top-k agreement"
    return {**found, "maps": "Feature maps"}


def images(comparison: Comparison, kind: str) -> tuple[list[str], str]:
    """The addresses of the images, or else why there are none."""
    from nbconvert_kit.display.plots.comparison import plot

    try:
        if kind == "changed" and comparison.changed:
            return _changed_samples(comparison.changed), ""
        return [html.picture(plot(comparison, kind, None, WIDTH_INCHES))], ""
    except ModelError as error:
        return [], str(error)


def _changed_samples(changes: Changes) -> list[str]:
    """An image for each row of samples."""
    addresses = []
    for start in range(0, len(changes.kept), SAMPLES_IN_A_ROW):
        figure = replace(changes, kept=changes.kept[start : start + SAMPLES_IN_A_ROW]).plot()
        figure.set_figwidth(WIDTH_INCHES)
        addresses.append(html.picture(figure))
    return addresses
