"""A comparison's plots, as images for a narrow panel."""

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.display import html
from nbconvert_kit.verify.result import Comparison

WIDTH_INCHES = 4.2
"""Drawn this narrow, a plot's text keeps its size in the panel."""


def kinds(comparison: Comparison) -> dict[str, str]:
    """Those that have something to show, with their titles."""
    if comparison.evidence is None:
        return {}
    found = {"scatter": "Reference against candidate", "histogram": "Error histogram"}
    if comparison.layers:
        found["layers"] = "Error along depth"
    if comparison.evidence.ranks:
        found["top_k"] = "Top-k agreement"
    return {**found, "maps": "Feature maps"}


def image(comparison: Comparison, kind: str) -> tuple[str, str]:
    """The address of an image, or else why there is none."""
    from nbconvert_kit.display.plots import plot

    try:
        return html.picture(plot(comparison, kind, None, WIDTH_INCHES)), ""
    except ModelError as error:
        return "", str(error)
