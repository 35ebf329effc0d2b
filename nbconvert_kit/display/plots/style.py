"""What every plot shares."""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

# From Okabe and Ito's palette, which readers with any kind of colour blindness can tell apart.
BLUE, VERMILION, GREY = "#0072B2", "#D55E00", "#767676"
TITLE_POINTS = 10


class Plot(Figure):
    """A Figure that shows itself in a notebook without pyplot, which is not safe in threads."""

    def __init__(self, width: float = 9.0, height: float = 3.2, **options: Any) -> None:
        defaults: dict[str, Any] = {"figsize": (width, height), "layout": "constrained", "facecolor": "white"}
        super().__init__(**(defaults | options))

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=100)
        return image.getvalue()


def label(axes: Axes, title: str, x: str = "", y: str = "") -> None:
    """Names from a model stay text: a dollar sign starts no formula."""
    axes.set_title(title, loc="left", fontsize=TITLE_POINTS, parse_math=False)
    axes.set_xlabel(x, fontsize=9, parse_math=False)
    axes.set_ylabel(y, fontsize=9, parse_math=False)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def fitted(start: str, name: str, inches: float, points: float = TITLE_POINTS) -> str:
    """`start`, and as much of the end of the name as leaves the whole no wider than this."""
    font = FontProperties(size=points)
    limit = 60
    while True:
        text = start + shortened(name, limit)
        width, _, _ = text_to_path.get_text_width_height_descent(text, font, ismath=False)
        if width <= 72 * inches or limit <= 4:
            return text
        limit = max(4, min(limit, len(name)) - 2)


def shortened(name: str, limit: int = 40) -> str:
    """On one line, keeping the end, where a layer's name is most telling."""
    text = " ".join(name.split())
    return text if len(text) <= limit else "…" + text[1 - limit :]
