"""Runs a Darknet model in OpenCV."""

import numpy as np

from nbconvert_kit.core.specs import Array
from nbconvert_kit.formats.darknet import cfg
from nbconvert_kit.formats.darknet.layers import BOX_COLUMNS, INPUT
from nbconvert_kit.hub.layered.layer import Layer
from nbconvert_kit.hub.layered.model import LayeredFile, text_of
from nbconvert_kit.hub.layered.runtime import WORKER, LayerOutputs, OpenCVRuntime


def start() -> None:
    WORKER.start()


def runtime_for(file: LayeredFile) -> OpenCVRuntime:
    return DarknetRuntime(file)


class DarknetRuntime(OpenCVRuntime):
    def description(self) -> str:
        _, *sections = cfg.parse(text_of(self.file.description))
        _, channels, height, width = self.file.trace.tensors[INPUT].shape
        lines = ["[net]", f"channels={channels}", f"height={height}", f"width={width}"]
        for section in sections[: self.file.layers[-1].position + 1]:
            lines.append(f"[{section.kind}]")
            lines += [f"{key}={value}" for key, value in _for_opencv(section).items()]
        return "\n".join(lines)

    def layers_to_fetch(self, layer: Layer) -> list[str]:
        return [layer.name, _table_of(layer)] if layer.kind == "region" else [layer.name]

    def result(self, layer: Layer, index: int, fetched: LayerOutputs) -> Array:
        value = fetched[layer.name]
        if layer.kind != "region":
            return value
        table = fetched[_table_of(layer)]
        return _with_suppressed_scores(value, table.reshape(value.shape))


def _for_opencv(section: cfg.Section) -> dict[str, str]:
    settings = dict(section.settings)
    if section.kind == "yolo":
        settings |= {"thresh": "0", "nms_threshold": "0"}  # or OpenCV sets low scores to zero
        settings.setdefault("mask", ",".join(map(str, range(int(settings["num"])))))
    if section.kind == "shortcut":
        settings.pop("beta", None)  # OpenCV refuses even Darknet's default
    return settings


def _table_of(region: Layer) -> str:
    """OpenCV's layer that holds a head's raw predictions, with a row for each box."""
    return f"permute_{region.position}"


def _with_suppressed_scores(boxes: Array, table: Array) -> Array:
    """In a YOLOv2 head, OpenCV always zeroes the scores of boxes that overlap. Only those are filled in."""
    logits = table[..., BOX_COLUMNS:]
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    objectness = boxes[..., BOX_COLUMNS - 1 : BOX_COLUMNS]
    unsuppressed = objectness * odds / odds.sum(axis=-1, keepdims=True)
    scores = boxes[..., BOX_COLUMNS:]
    return np.concatenate([boxes[..., :BOX_COLUMNS], np.where(scores == 0, unsuppressed, scores)], axis=-1)
