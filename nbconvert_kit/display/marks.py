"""Colours on a graph: chosen nodes, and errors or times by layer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nbconvert_kit.display.scene import Scene, pack

# Darker means worse, so that the order survives colour blindness.
ERROR_BANDS = (
    (1e-1, "error over 10%", "#7a0f3d", "#fff"),
    (1e-2, "error over 1%", "#cf3e2b", "#fff"),
    (1e-3, "error over 0.1%", "#f59b42", "#000"),
    (1e-4, "error over 0.01%", "#fde293", "#000"),
    (-1.0, "error up to 0.01%", "#cfe6f2", "#000"),
)
TIME_BANDS = (
    (0.2, "time over 20%", "#3f1d78", "#fff"),
    (0.05, "time over 5%", "#7050b8", "#fff"),
    (0.01, "time over 1%", "#b9a5e3", "#000"),
    (-1.0, "time up to 1%", "#e9e3f5", "#000"),
)
Bands = Iterable[tuple[float, str, str, str]]
"""From the highest down: the amount that a band starts above, its label, its fill and its text's colour."""


@dataclass(frozen=True)
class Mark:
    """`names` are of nodes or tensors."""

    label: str
    fill: str
    text_colour: str
    names: tuple[str, ...]


def packed(scene: Scene, marks: Iterable[Mark], visit: Iterable[str]) -> str:
    """The marks for a scene, and the nodes that the viewer steps through."""
    placed = []
    for mark in marks:
        nodes = scene.locate(mark.names)
        if nodes:
            colours = {"fill": mark.fill, "text": mark.text_colour}
            placed.append({"label": mark.label, **colours, "nodes": nodes})
    return pack({"marks": placed, "visit": scene.locate(visit)})


def highlighted(names: Iterable[str]) -> Mark:
    return Mark("marked", "#ffd54a", "#000", tuple(names))


def on_cpu(names: Iterable[str]) -> Mark:
    return Mark("falls to the CPU", "#d55e00", "#fff", tuple(names))


def state(names: Iterable[str]) -> Mark:
    return Mark("uses state", "#009e73", "#fff", tuple(names))


def by_error(errors: Mapping[str, float]) -> list[Mark]:
    nan_as_worst = {name: math.inf if math.isnan(error) else error for name, error in errors.items()}
    return _banded(nan_as_worst, ERROR_BANDS)


def by_time(times: Mapping[str, float]) -> list[Mark]:
    total = sum(times.values()) or 1.0
    return _banded({name: time / total for name, time in times.items()}, TIME_BANDS)


def _banded(amounts: Mapping[str, float], bands: Bands) -> list[Mark]:
    marks = []
    ceiling = math.inf
    for floor, label, fill, text in bands:
        names = tuple(name for name, amount in amounts.items() if floor < amount <= ceiling)
        marks.append(Mark(label, fill, text, names))
        ceiling = floor
    return marks
